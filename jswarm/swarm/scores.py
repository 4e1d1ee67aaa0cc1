"""How good points are, and how they compare."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import Struct
from jswarm.swarm.shapes import PerParticle


class Scores(Struct):
    """The score of one point, or of one in each row. Feasible points rank first, and then the lowest loss.

    Attributes:
        violation: With constraints, the total by which the point breaks them.
        remainder: What rounding took from a float64 loss that was told to a float32 search. It breaks ties.
        constraints: The value of each constraint, along a last axis, for the optimisers that model them.
    """

    loss: jax.Array
    violation: jax.Array | None = None
    remainder: jax.Array | None = None
    constraints: jax.Array | None = None

    @classmethod
    def of(cls, loss: jax.Array, constraints: jax.Array | None = None) -> "Scores":
        """From losses, and the values that must be at most 0."""
        if constraints is None:
            return cls(loss=loss)
        return cls(loss=loss, violation=jnp.maximum(constraints, 0).sum(axis=-1), constraints=constraints)

    def cleaned(self) -> "Scores":
        """A loss that is not finite becomes the worst score there is."""
        finite = jnp.isfinite(self.loss)
        scores = self.replace(loss=jnp.where(finite, self.loss, jnp.inf))
        if self.violation is None:
            return scores
        return scores.replace(violation=jnp.where(finite & ~jnp.isnan(self.violation), self.violation, jnp.inf))

    def like(self, other: "Scores") -> "Scores":
        """With just the optional parts that `other` has."""
        remainder = jnp.zeros_like(self.loss) if self.remainder is None else self.remainder
        return self.replace(
            remainder=None if other.remainder is None else remainder,
            constraints=None if other.constraints is None else self.constraints,
        )

    def unscored(self, *rows: int) -> "Scores":
        """The worst score, with the parts of this single one, for each of `rows`."""
        return jax.tree.map(lambda part: jnp.full((*rows, *part.shape), jnp.inf, part.dtype), self)

    def __getitem__(self, index: Any) -> "Scores":
        return jax.tree.map(lambda values: values[index], self)

    def put(self, rows: jax.Array | int, new: "Scores") -> "Scores":
        """With `new` at these rows. Rows past the end are dropped."""
        return jax.tree.map(lambda values, part: values.at[rows].set(part, mode="drop"), self, new)

    def beats(self, other: "Scores") -> jax.Array:
        better = self.loss < other.loss
        if self.remainder is not None and other.remainder is not None:
            better |= (self.loss == other.loss) & jnp.isfinite(self.loss) & (self.remainder < other.remainder)
        if self.violation is None or other.violation is None:
            return better
        return (self.violation < other.violation) | ((self.violation == other.violation) & better)

    def above(self, other: "Scores") -> jax.Array:
        """This loss less the other, with all the digits that were told."""
        if self.remainder is None or other.remainder is None:
            return self.loss - other.loss
        return (self.loss - other.loss) + (self.remainder - other.remainder)

    @property
    def rounding(self) -> jax.Array:
        """The least difference that the loss can show."""
        eps = float(jnp.finfo(self.loss.dtype).eps)
        return (eps if self.remainder is None else eps**2) * jnp.abs(self.loss)

    def where(self, chosen: jax.Array, other: "Scores") -> "Scores":
        def pick(ours: jax.Array, theirs: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(chosen, range(jnp.ndim(chosen), ours.ndim)), ours, theirs)

        return jax.tree.map(pick, self, other)

    def ranks(self) -> PerParticle:
        """0 for the best point, and so on. Ties go to the earlier one."""
        count = len(self.loss)
        # Comparing all pairs vectorises, and beats a sort for swarms of the usual size.
        if count > 128:
            return jnp.zeros(count, jnp.int32).at[self.order()].set(jnp.arange(count, dtype=jnp.int32))
        ours, theirs = self[:, None], self[None, :]
        ahead = theirs.beats(ours) | (~ours.beats(theirs) & jnp.tri(count, k=-1, dtype=bool))
        return ahead.sum(axis=1, dtype=jnp.int32)

    def order(self) -> PerParticle:
        """The indices of the points, best first."""
        return jnp.lexsort(jax.tree.leaves([self.remainder, self.loss, self.violation]))

    def first(self) -> jax.Array:
        """The index of the best point."""
        *ties, last = jax.tree.leaves([self.violation, self.loss, self.remainder])
        level = jnp.ones(last.shape, bool)
        for values in ties:
            level &= values == jnp.min(values, where=level, initial=jnp.inf)
        return jnp.argmin(jnp.where(level, jnp.minimum(last, jnp.finfo(last.dtype).max), jnp.inf) if ties else last)

    def merit(self) -> PerParticle:
        """One number for each point that sorts as the scores do."""
        plain = self.violation is None and self.remainder is None
        return self.loss if plain else self.ranks().astype(self.loss.dtype)


def with_remainders[T](tree: T, room: bool = True) -> T:
    """`tree`, with room in each of its scores for the digits of a float64 loss, or without."""

    def widen(node: Any) -> Any:
        if not isinstance(node, Scores) or (node.remainder is not None) == room:
            return node
        return node.replace(remainder=jnp.zeros_like(node.loss) if room else None)

    return jax.tree.map(widen, tree, is_leaf=lambda node: isinstance(node, Scores))


def split_losses(losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Float64 losses as float32 losses and remainders, which sort as they do even outside float32's range."""
    largest, finite = np.finfo(np.float32).max, np.isfinite(losses)
    losses = np.where(finite, losses, 0)
    size = np.abs(losses)
    rounded = np.where(size < 1e-30, 0, np.clip(losses, -largest, largest)).astype(np.float32)
    exponent = np.sign(losses) * (1100 + np.log2(np.maximum(size, 5e-324)))
    remainder = np.select([size > largest, size < 1e-30], [exponent, exponent * 1e-36], losses - rounded)
    return np.where(finite, rounded, np.float32(np.inf)), remainder.astype(np.float32)
