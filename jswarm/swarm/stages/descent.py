"""A quasi-Newton descent: measure the slopes, turn, search along a line, and again."""

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.branching import when
from jswarm.core.struct import Struct, static
from jswarm.core.trees import require_count
from jswarm.swarm.scores import Scores
from jswarm.swarm.settings import require_flag
from jswarm.swarm.shapes import Point, Points, Scalar
from jswarm.swarm.space import Space
from jswarm.swarm.stages import differences
from jswarm.swarm.stages.heading import Heading
from jswarm.swarm.stages.stage import Course, RelayStage

# The ways to get slopes. Each is used until it leads nowhere, and then the next.
EXACT, FORWARD, CENTRAL, FINISHED = range(4)
_MOST_TRIES = 12


class Trial(Struct):
    """A point along the line, `length` times the direction away, whose merit is `rise` above the line's start."""

    length: Scalar
    rise: Scalar
    point: Point
    score: Scores
    slopes: jax.Array


class Walk(Struct):
    """A descent's memory.

    Attributes:
        point: Where it stands, and `step` how it got there, in extents.
        tries: The batches tried along the line; -1 while it measures slopes instead.
        length: The next length to try; `best` is the best so far.
        idle: The steps in a row that have gained next to nothing.
    """

    wanted: Scalar
    way: Scalar
    point: Point
    score: Scores
    step: Point
    heading: Heading
    tries: Scalar
    length: Scalar
    best: Trial
    idle: Scalar


class Descent(RelayStage):
    """See `jswarm.descent`."""

    stored_as = "descent"

    gradients: bool = True
    trials: int = static(1)

    def __post_init__(self) -> None:
        require_flag("gradients", self.gradients)
        require_count("trials", self.trials)

    def most(self, space: Space) -> int:
        if not len(space.reals):
            raise ValueError("a descent needs a real variable, and these are all integers: write 0.0 for 0")
        return max(2 * len(space.reals), self.trials)

    def blank(self, key: jax.Array, course: Course) -> Walk:
        heading, point, zero = Heading.blank(course.state), course.point, jnp.int32(0)
        here = Trial(length=heading.rate, rise=heading.rate, point=point, score=course.score, slopes=heading.slopes)
        return Walk(
            wanted=zero,
            way=jnp.int32(FINISHED),
            point=point,
            score=course.score,
            step=heading.direction,
            heading=heading,
            tries=zero,
            length=heading.rate,
            best=here,
            idle=zero,
        )

    def begin(self, key: jax.Array, course: Course, memory: Walk, elsewhere: Points) -> Walk:
        first = EXACT if self.gradients and course.differentiable else FORWARD
        way = jnp.where(jnp.isfinite(course.score.loss), first, FINISHED)
        return self._measuring(course, self.blank(key, course), way)

    def wants_slopes(self, memory: Walk) -> Scalar | None:
        return memory.way == EXACT if self.gradients else None

    def points(self, course: Course, memory: Walk, rows: jax.Array) -> Points:
        along = self._along(course, memory, self._lengths(memory)[rows])
        beside = jnp.where(
            memory.way == EXACT,
            memory.point[None],
            differences.probes(course.state, memory.point, memory.heading.stencil, memory.way == CENTRAL, rows),
        )
        return jnp.where(memory.tries >= 0, along, beside)

    def learn(self, key: jax.Array, course: Course, memory: Walk, scores: Scores, slopes: jax.Array | None) -> Walk:
        state, measuring, exact = course.state, memory.tries < 0, memory.way == EXACT
        true = jnp.full_like(memory.best.slopes, jnp.nan) if slopes is None else slopes * state.extent[None]
        walk = when(~measuring, lambda walk: self._tried(course, walk, scores[: self.trials], true), memory)
        # A true gradient came with the point that ended the line, so there is nothing to measure.
        arrived = exact & (walk.way == EXACT) & (walk.tries < 0)

        def turn(walk: Walk) -> Walk:
            measured = differences.slopes_from(
                state, walk.point, walk.heading.stencil, walk.way == CENTRAL, walk.score, scores, self._spare(course)
            )
            slopes = jnp.where(exact, jnp.where(measuring, true, walk.best.slopes), measured)
            return self._turned(course, walk, slopes)

        return when(measuring | arrived, turn, walk)

    def _spare(self, course: Course) -> int:
        """The points that workers can add to a forward difference while they would be idle."""
        count = len(course.space.reals)
        return min(-count % self.trials, count)

    def _lengths(self, walk: Walk) -> jax.Array:
        """The length to try, and for idle workers some on either side of it."""
        ranks = np.arange(1, self.trials + 1)
        return walk.length * (2.5 ** ((ranks // 2) * (-1.0) ** (ranks + 1) / max(1, self.trials / 8))).astype(
            walk.length.dtype
        )

    def _along(self, course: Course, walk: Walk, lengths: jax.Array) -> Points:
        points = walk.point[None] + lengths[:, None] * (walk.heading.direction * course.state.extent)[None]
        return jnp.clip(points, course.space.lower[None], course.space.upper[None])

    def _measuring(self, course: Course, walk: Walk, way: jax.Array) -> Walk:
        """About to measure the slopes, by the first way from `way` on that the budget allows."""
        count, spent = len(course.space.reals), course.state.counts["gradients"]
        # A gradient that misleads can still lead slowly downhill, so it gets a share of the budget and no more.
        share = jnp.where(course.budget > 50 * count, 0.25, 0.75)
        way = jnp.where((way == EXACT) & (spent >= share * course.budget), FORWARD, way)
        way = jnp.where((way > EXACT) & (way * count >= course.left), FINISHED, way).astype(jnp.int32)
        wanted = jnp.array([1, count + self._spare(course), 2 * count, 0], jnp.int32)[way]
        return walk.replace(wanted=wanted, way=way, tries=jnp.int32(-1))

    def _faltered(self, course: Course, walk: Walk, failed: Scalar) -> Walk:
        """About to measure the slopes, and by the next way if this one `failed`."""
        misled = failed & (walk.way == EXACT)
        heading = walk.heading.replace(
            unit=jnp.where(misled, 0, walk.heading.unit),
            updates=jnp.where(misled, 0, walk.heading.updates),
            multipliers=jnp.where(misled, 0, walk.heading.multipliers),
            penalties=jnp.where(misled, 0, walk.heading.penalties),
        )
        walk = walk.replace(heading=heading, step=jnp.where(failed, 0, walk.step), idle=jnp.where(failed, 0, walk.idle))
        return self._measuring(course, walk, walk.way + failed)

    def _turned(self, course: Course, walk: Walk, slopes: jax.Array) -> Walk:
        heading = walk.heading.turned(course.state, walk.point, walk.score, slopes, walk.step)
        # No first try goes further than across the starting range, or ten times the last step if that was longer.
        reach = jnp.maximum(2, 10 * jnp.abs(walk.step).max())
        length = jnp.minimum(1, reach / jnp.abs(heading.direction).max())
        walk = walk.replace(heading=heading, length=length, best=walk.best.replace(length=0 * length, rise=0 * length))
        downhill = (heading.rate < 0) & jnp.isfinite(heading.rate)
        stuck = self._faltered(course, walk, ~downhill)
        wanted = jnp.where(walk.way == EXACT, 1, self.trials).astype(jnp.int32)
        going = walk.replace(wanted=wanted, tries=jnp.int32(0))
        return jax.tree.map(
            lambda ours, theirs: ours if ours is theirs else jnp.where(downhill, ours, theirs), going, stuck
        )

    def _tried(self, course: Course, walk: Walk, scores: Scores, slopes: jax.Array) -> Walk:
        """Takes the scores of a batch along the line, and tries another length or moves."""
        heading, state = walk.heading, course.state
        rises = jnp.where(jnp.arange(self.trials) < walk.wanted, heading.rise(scores, walk.score), jnp.inf)
        chosen = jnp.argmin(rises)
        length, rise = self._lengths(walk)[chosen], rises[chosen]
        point = self._along(course, walk, length[None])[0]
        better = rise < walk.best.rise
        trial = Trial(length=length, rise=rise, point=point, score=scores[chosen], slopes=slopes)
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), trial, walk.best)
        found = best.rise < 0

        # The lowest point of the parabola through the start, with its slope there, and this trial.
        bend = rise - heading.rate * length
        ratio = jnp.where(bend > 0, -heading.rate * length / (2 * bend), jnp.inf)
        # Differences make slopes so much dearer than scores that a closer search pays.
        slack = jnp.where(walk.way == EXACT, 4, 1.15)
        close = ((1 / slack < ratio) & (ratio < slack)) | (len(heading.penalties) > 0)
        ratio = jnp.clip(ratio, jnp.where(jnp.isfinite(rise), 0.02, 0.2), jnp.where(found, 10, 0.5))
        least = differences.spacing(state, walk.point) * state.space.rounding**0.5
        vanishing = (jnp.abs(ratio * (point - walk.point)) <= least).all()
        unseen = -heading.rate * ratio * length * heading.unit <= walk.score.rounding
        over = (found & (close | ~better)) | (walk.tries >= _MOST_TRIES) | vanishing | (unseen & ~found)
        walk = walk.replace(best=best, length=ratio * length, tries=walk.tries + 1)
        return when(over, lambda walk: self._moved(course, walk, least), walk)

    def _moved(self, course: Course, walk: Walk, least: Point) -> Walk:
        best, found = walk.best, walk.best.rise < 0
        point, score = jnp.where(found, best.point, walk.point), best.score.where(found, walk.score)
        gain = -best.rise * walk.heading.unit
        slight = (gain <= 10 * score.rounding) | (jnp.abs(point - walk.point) <= 10 * least).all()
        # Far above the best of the run, the last digits of a local minimum are of no use.
        hopeless = gain < 0.01 * score.above(course.state.best_score)
        if score.violation is not None:
            hopeless &= course.state.best_score.violation == 0
        idle = jnp.where(slight | hopeless, walk.idle + 1, 0)
        walk = walk.replace(point=point, score=score, step=(point - walk.point) / course.state.units, idle=idle)
        failed = ~found | (idle >= 3)
        walk = walk.replace(way=jnp.where(failed & hopeless, CENTRAL, walk.way))
        return self._faltered(course, walk, failed)
