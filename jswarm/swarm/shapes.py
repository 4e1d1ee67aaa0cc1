"""The shapes of a search's arrays, for signatures."""

from typing import Annotated

import jax

type Scalar = Annotated[jax.Array, "()"]
type Point = Annotated[jax.Array, "(dimensions,)"]
type Points = Annotated[jax.Array, "(particles, dimensions)"]
type PerParticle = Annotated[jax.Array, "(particles,)"]
type Matrix = Annotated[jax.Array, "(dimensions, dimensions)"]
