"""The keywords that the optimisers' functions pass on, for type checkers. Their classes say what each means."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import jax
from jax.typing import ArrayLike

from jswarm.swarm.mutations import Mutations
from jswarm.swarm.parts import Part

type Coefficient = ArrayLike | Callable[[Any], ArrayLike]


class SharedKeywords(TypedDict, total=False):
    bounds: Any
    spread: Any
    chunk: int | None
    devices: Sequence[jax.Device] | None


class RelayKeywords(SharedKeywords, total=False):
    particles: int


class OptimizerKeywords(SharedKeywords, total=False):
    walls: Literal["clip", "reflect", "wrap", "redraw"]
    restart_after: ArrayLike | None
    parts: Sequence[Part]


class CSOKeywords(OptimizerKeywords, total=False):
    social: ArrayLike


class SwarmKeywords(OptimizerKeywords, total=False):
    inertia: Coefficient
    cognitive: Coefficient
    social: Coefficient
    max_velocity: Any
    neighbourhood: Any
    learn_basis: bool | Literal["auto"]
    basis_rate: Coefficient
    mutations: Mutations | None


class CLPSOKeywords(SwarmKeywords, total=False):
    refresh_after: ArrayLike


class SMPSOKeywords(SwarmKeywords, total=False):
    halve: bool
    weakest: float
    weak_above: ArrayLike | None
    early: ArrayLike | None
    personal_limit: ArrayLike | None
    global_limit: ArrayLike | None
    reset_counters: bool
    toward: Literal["start", "origin"]
