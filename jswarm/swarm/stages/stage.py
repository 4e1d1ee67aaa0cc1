"""What a relay asks of a stage."""

from typing import Any, ClassVar

import jax

from jswarm.core.struct import Struct
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import Point, Points, Scalar
from jswarm.swarm.space import Space
from jswarm.swarm.state import State

# A full matrix of this many rows costs about as much to update as a cheap loss does to score.
MOST_FOR_MATRIX = 200


class Course(Struct):
    """What a stage may read of the whole run.

    Attributes:
        state: The relay's state, for its space, extent, counts and best point.
        point: The point that was handed on, or the best that this turn has found since; `score` is its score.
        budget: The evaluations of the whole run; `left` of them remain, and this turn may have `allowed`.
        differentiable: Whether `learn` can be given true slopes.
    """

    state: State
    point: Point
    score: Scores
    budget: Scalar
    left: Scalar
    allowed: Scalar
    differentiable: bool

    @property
    def space(self) -> Space:
        return self.state.space


class RelayStage(Struct):
    """A method that asks for a batch of points, learns from their scores, and so on until it has finished.

    Its memory is a `Struct` whose field `wanted` is the size of the next batch, or 0 at the end. A batch can be large,
    so the relay fetches its points a few at a time.
    """

    # Whether it hands on the best point of its own turn, even if it was handed a better one.
    explores: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.stored_as

    def spread_over(self, spread: Any) -> "RelayStage":
        """With the relay's `spread`, if it scatters points itself."""
        return self

    def most(self, space: Space) -> int:
        """The size of its largest batch."""
        raise NotImplementedError

    def blank(self, key: jax.Array, course: Course) -> Any:
        """Its memory before its first turn."""
        raise NotImplementedError

    def begin(self, key: jax.Array, course: Course, memory: Any, elsewhere: Points) -> Any:
        """Starts a turn. `elsewhere` has four random points."""
        raise NotImplementedError

    def points(self, course: Course, memory: Any, rows: jax.Array) -> Points:
        """These rows of the batch, within the bounds. Rows past its end may be anything."""
        raise NotImplementedError

    def learn(self, key: jax.Array, course: Course, memory: Any, scores: Scores, slopes: jax.Array | None) -> Any:
        """Takes the batch's scores, padded to `most`, and the true slopes at its one point if it wanted them."""
        raise NotImplementedError

    def wants_slopes(self, memory: Any) -> Scalar | None:
        """Whether the batch is one point, to be differentiated; None for never."""
        return None
