"""Where a descent goes next: BFGS's direction, and under constraints that of sequential quadratic programming.

Lengths are in extents, and the loss is in units of its first slope.
"""

import jax
import jax.numpy as jnp

from jswarm.core.branching import when
from jswarm.core.struct import Struct
from jswarm.swarm.basis import product
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import Matrix, Point, Scalar
from jswarm.swarm.stages.curvature import Dense, Limited, blank_curvature
from jswarm.swarm.stages.differences import stencil_for
from jswarm.swarm.stages.multipliers import multiplier_change
from jswarm.swarm.state import State


class Heading(Struct):
    """A direction, and what it was worked out from.

    Attributes:
        rate: The slope of the merit along `direction`.
        slopes: Those of the loss and then of each constraint, where the direction starts.
        unit: The loss's first slope; 0 before there is one.
        pull: The force that the model's curvature balances with a step of `direction`.
        multipliers: Lagrange's, for the constraints and then, with a dense model, the lower and the upper walls.
        penalties: The weight of each constraint in the merit; `margins` keep it that far inside.
        stencil: The steps of the next differences; None for the axes.
    """

    direction: Point
    rate: Scalar
    slopes: jax.Array
    unit: Scalar
    curvature: Dense | Limited
    updates: Scalar
    pull: Point
    multipliers: jax.Array
    penalties: jax.Array
    margins: jax.Array
    stencil: Matrix | None

    @classmethod
    def blank(cls, state: State) -> "Heading":
        zeros, values = jnp.zeros_like(state.best), state.best_score.constraints
        count, curvature = 0 if values is None else len(values), blank_curvature(zeros)
        walls = 2 * len(zeros) if count and isinstance(curvature, Dense) else 0
        return cls(
            direction=zeros,
            rate=zeros[0],
            slopes=jnp.zeros((1 + count, len(zeros)), zeros.dtype),
            unit=zeros[0],
            curvature=curvature,
            updates=jnp.int32(0),
            pull=zeros,
            multipliers=jnp.zeros(count + walls, zeros.dtype),
            penalties=jnp.zeros(count, zeros.dtype),
            margins=jnp.zeros(count, zeros.dtype),
            stencil=curvature.matrix if isinstance(curvature, Dense) and state.space.is_real and not count else None,
        )

    def rise(self, scores: Scores, base: Scores) -> jax.Array:
        """The merit of `scores` above that of `base`: the loss, and a price for breaking each constraint."""
        rise = scores.above(base) / self.unit
        if scores.constraints is not None and base.constraints is not None:
            rise += jax.vmap(self._price)(scores.constraints) - self._price(base.constraints)
        return jnp.where(jnp.isnan(rise), jnp.inf, rise).astype(self.rate.dtype)

    def turned(self, state: State, point: Point, score: Scores, slopes: jax.Array, step: Point) -> "Heading":
        """The next heading, from the `slopes` at `point`, which `step` led to; 0 if they were measured again."""
        first, steepest = self.unit == 0, jnp.abs(slopes[0]).max()
        unit = jnp.where(first, jnp.where(steepest > 0, steepest, 1), self.unit)
        slopes = slopes.at[0].divide(unit)
        weights = jnp.append(jnp.ones(1, unit.dtype), self.multipliers[: len(self.penalties)])
        gradient, change = product(weights, slopes), product(weights, slopes - self.slopes)
        at_lower, at_upper = point <= state.space.lower, point >= state.space.upper
        if len(self.penalties):
            change = self._damped(step, change)
        if not self._has_walls:
            change = jnp.where((at_lower | at_upper) & (step == 0), 0, change)
        along = jnp.sum(step * change)
        curved = along > jnp.finfo(unit.dtype).eps * jnp.linalg.norm(step) * jnp.linalg.norm(change)
        cautious = 0.3 / jnp.maximum(jnp.linalg.norm(slopes[0]), 1)
        curvature = when(first, lambda curvature: curvature.scaled(cautious), self.curvature)
        curvature = when(curved, lambda curvature: curvature.updated(step, change, self.updates == 0), curvature)
        new = self.replace(slopes=slopes, unit=unit, curvature=curvature, updates=self.updates + curved)
        free = jnp.zeros(len(point), bool).at[state.space.reals].set(True) & (state.extent > 0)
        if not self._has_walls:
            free &= ~((at_lower & (gradient > 0)) | (at_upper & (gradient < 0)))
        if score.constraints is not None:
            return new._constrained(state, point, score.constraints.astype(unit.dtype), free)
        direction = -free.astype(unit.dtype) * curvature.times(free * gradient)
        direction = jnp.where((at_lower & (direction < 0)) | (at_upper & (direction > 0)), 0, direction)
        if self.stencil is not None and isinstance(curvature, Dense):
            noise = score.rounding / unit + jnp.sum(state.space.rounding * jnp.abs(gradient * point / state.units))
            new = new.replace(stencil=stencil_for(state, point, curvature.matrix, noise.astype(unit.dtype)))
        return new.replace(direction=direction, rate=jnp.sum(direction * gradient))

    @property
    def _has_walls(self) -> bool:
        return len(self.multipliers) > len(self.penalties)

    def _price(self, values: jax.Array) -> Scalar:
        return jnp.sum(self.penalties * jnp.maximum(values + self.margins, 0))

    def _damped(self, step: Point, change: Point) -> Point:
        """Powell's (1978) remedy for a Lagrangian that does not curve upward."""
        expected = self.pull * jnp.sum(step * self.direction) / jnp.sum(self.direction**2)
        modelled, along = jnp.sum(step * expected), jnp.sum(step * change)
        trust = jnp.where(along < 0.2 * modelled, 0.8 * modelled / (modelled - along), 1)
        return trust * change + (1 - trust) * expected

    def _constrained(self, state: State, point: Point, values: jax.Array, free: Point) -> "Heading":
        count, normals = len(values), self.slopes[1:]
        # Aiming a few roundings inside makes the last point feasible, and not merely nearly so.
        margins = 4 * product(jnp.abs(normals), state.space.rounding * jnp.abs(point) / state.units)
        excess = values + margins
        if self._has_walls:
            identity, space = jnp.eye(len(point), dtype=point.dtype), state.space
            gaps = jnp.concatenate([(space.lower - point) / state.units, (point - space.upper) / state.units])
            normals, excess = (
                jnp.concatenate([normals, -identity, identity]),
                jnp.append(excess, jnp.maximum(gaps, -1e3)),
            )
        normals = normals * free[None]
        images = jax.vmap(self.curvature.times)(normals) * free[None]
        residual = free * self.slopes[0] + product(self.multipliers, normals)
        drift = -free.astype(point.dtype) * self.curvature.times(residual)
        change = multiplier_change(product(normals, images.T), excess + product(normals, drift), self.multipliers)
        direction, multipliers = drift - product(change, images), jnp.maximum(self.multipliers + change, 0)
        needed = 1.5 * multipliers[:count]
        new = self.replace(
            direction=direction,
            pull=-residual - product(change, normals),
            multipliers=multipliers,
            penalties=jnp.maximum(needed, (needed + self.penalties) / 2),
            margins=margins,
        )
        priced = new._price(values + product(self.slopes[1:], direction)) - new._price(values)
        return new.replace(rate=jnp.sum(self.slopes[0] * direction) + priced)
