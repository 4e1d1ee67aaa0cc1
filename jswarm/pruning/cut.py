"""Cuts as masks on arrays of fixed shape. `cut` and `cut_pair` work under `jit` and `vmap`; `prune` shares `walk`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.models.network import Variables
from jswarm.pruning import criteria
from jswarm.pruning.arrays import namespace
from jswarm.pruning.flow import by_path, with_leaves
from jswarm.pruning.greedy import remove_greedily
from jswarm.pruning.moments import Moments, measure, random_signs, sensitivities
from jswarm.pruning.pairs import Thresholds, merge, merge_pairs, pair_scores
from jswarm.pruning.regression import Regression, metric_of
from jswarm.pruning.structure import Masks, Reader, Structure

type Cut = tuple[Variables, Masks]

# When pairs are cut down to a width, any two units may merge, and only a constant one folds.
ANY_PAIR = Thresholds(merge_above=-2.0, fold_below=1e-12, absolute=True)


def _precisely(function: Callable[..., Any], *args: Any) -> Any:
    # Accelerators round matrix products by default.
    with jax.default_matmul_precision("highest"):
        return function(*args)


@dataclasses.dataclass(frozen=True)
class Cutter:
    """How to choose units and make up for them.

    `measure(readers, variables, original)` gives `Moments`, and `solve(function, *args)` runs linear algebra.
    The moments, metrics and masks are all JAX arrays or all NumPy arrays.
    """

    structure: Structure
    measure: Callable[[tuple[Reader, ...], Variables, Variables | None], Sequence[Moments]]
    criterion: str = "default"
    compensate: bool = True
    key: jax.Array | None = None
    metrics: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    thresholds: Thresholds = ANY_PAIR
    solve: Callable[..., Any] = _precisely

    def walk(self, original: Variables, masks: Masks, widths: Mapping[int, Any]) -> Cut:
        """Cuts group `i` to `widths[i]` units, layer by layer, each on the outputs of the model as cut so far."""
        leaves, kept, waiting = by_path(original), list(masks), dict(widths)
        refits = self.compensate and self.criterion != "pairs"
        drifted = False
        for reader in self.structure.readers:
            if not widths.keys() & reader.inputs.groups:
                continue
            groups = [group for group in reader.inputs.groups if group in waiting]
            needed = [reader] if refits else []
            if self.criterion not in ("magnitude", "random"):
                needed += [other for group in groups for other in self.structure.readers_of(group)]
            readers = tuple(dict.fromkeys(needed))
            target = original if drifted and refits else None
            found = self.measure(readers, with_leaves(original, leaves), target) if readers else ()
            moments = dict(zip(readers, found, strict=True))
            for group in groups:
                kept[group], changed = self._choose(group, waiting.pop(group), moments, leaves, kept, original)
                leaves |= changed
            if refits:
                kernel, shift = self.solve(Regression.refit, self.regression(reader, moments[reader], leaves, kept))
            else:
                xp = namespace(kept[0])
                kernel = reader.matrix(leaves, xp)
                kernel = xp.where(reader.inputs.mask(kept, xp)[:, None], kernel, xp.zeros((), kernel.dtype))
                shift = xp.zeros(kernel.shape[1], kernel.dtype)
            leaves |= reader.stored(leaves, kernel, shift)
            drifted = True
        return with_leaves(original, leaves), tuple(kept)

    def regression(self, reader: Reader, moments: Moments, leaves: Mapping[str, Any], masks: Any) -> Regression:
        xp = namespace(moments.mean)
        kernel = reader.matrix(leaves, xp)
        return Regression(
            moments=moments.for_reader(reader),
            kernel=kernel.astype(moments.mean.dtype),
            alive=xp.asarray(reader.inputs.mask(masks, xp)),
            dtype=kernel.dtype,
            metric=self.metrics.get(reader.kernel),
        )

    def problem(
        self, group: int, moments: Mapping[Reader, Moments], leaves: Mapping[str, Any], masks: Any
    ) -> tuple[list[Regression], list[Any]]:
        """The regression of each layer that reads `group`, and the inputs in it that belong to each unit."""
        readers = self.structure.readers_of(group)
        regressions = [self.regression(reader, moments[reader], leaves, masks) for reader in readers]
        return regressions, [regressions[0].xp.asarray(reader.inputs.entries(group)) for reader in readers]

    def _choose(
        self,
        group: int,
        width: Any,
        moments: Mapping[Reader, Moments],
        leaves: Mapping[str, Any],
        masks: list[jax.Array],
        original: Variables,
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The group's new mask, and the leaves that the paper's merges have changed."""
        alive, changed = masks[group], dict[str, jax.Array]()
        if self.criterion == "magnitude":
            scores = criteria.magnitude(self.structure, group, by_path(original), namespace(alive))
        elif self.criterion == "random":
            key = jax.random.fold_in(jax.random.key(0) if self.key is None else self.key, group)
            scores = namespace(alive).asarray(jax.random.uniform(key, alive.shape))
        else:
            problem = self.problem(group, moments, leaves, masks)
            if self.criterion == "default":
                return self.solve(remove_greedily, *problem, alive, width)[0], {}
            if self.criterion == "pairs":
                alive, fits = self.solve(merge_pairs, *problem, alive, width, self.thresholds)
                for reader, fit in zip(self.structure.readers_of(group), fits, strict=True):
                    changed |= reader.stored(leaves, *fit) if self.compensate else {}
                return alive, changed
            scores = self.solve(criteria.summed_scores, *problem, self.criterion)
        return criteria.keep_highest(scores, alive, width), {}


def cut(
    structure: Structure,
    variables: Variables,
    masks: Masks,
    x: Any,
    widths: Sequence[Any] | jax.Array,
    criterion: str = "default",
    compensate: bool = True,
    key: jax.Array | None = None,
) -> Cut:
    """Cuts each group down to its entry of `widths`, which may be traced. At least one unit stays.

    Returns masked variables of the same shapes, and the new masks. If no unit goes, no weight changes.
    """
    criteria.check_criterion(criterion)
    if len(widths) != len(structure.groups):
        raise ValueError(f"got {len(widths)} widths for {len(structure.groups)} groups of units")
    masks = tuple(map(jnp.asarray, masks))
    variables, metrics = structure.mask(variables, masks), {}
    if len(structure.readers) > 1 and structure.differentiable and criterion in criteria.WEIGHTED:
        rows = len(jax.tree.leaves(x)[0])
        signs = random_signs(structure.network, variables, x, 0)
        sums = sensitivities(structure.network, structure.readers, variables, x, signs)
        metrics = {each.kernel: metric_of(sums[each.kernel], rows * each.positions, rows) for each in structure.readers}
    cutter = Cutter(structure, functools.partial(measure, structure.network, x), criterion, compensate, key, metrics)
    targets = {group: jnp.maximum(widths[group], 1) for group in range(len(masks))}
    changed, kept = cutter.walk(variables, masks, targets)
    same = jnp.array([jnp.array_equal(old, new) for old, new in zip(masks, kept, strict=True)], bool).all()
    changed = jax.tree.map(lambda old, new: old if old is new else jnp.where(same, old, new), variables, changed)
    return structure.mask(changed, kept), kept


def cut_pair(
    structure: Structure,
    variables: Variables,
    masks: Masks,
    x: Any,
    merge_above: Any,
    fold_below: Any,
    absolute: Any = False,
    compensate: bool = True,
) -> Cut:
    """Makes at most one cut by the paper's rule: a fold if any is due, or else the merge of the highest correlation.

    Args:
        merge_above: The paper's h1: the correlation above which the later of two units merges into the earlier.
        fold_below: The paper's h2: the sum of squared deviations over `x` under which a unit folds into the bias.
        absolute: Whether a strong negative correlation counts too.
        compensate: Whether the next layer takes over the unit's work (eq. 8 to 10).
    """
    variables, masks = structure.mask(variables, masks), tuple(map(jnp.asarray, masks))
    if not masks:
        return variables, masks
    thresholds = Thresholds(merge_above=merge_above, fold_below=fold_below, absolute=absolute)
    cutter = Cutter(structure, functools.partial(measure, structure.network, x))
    moments = dict(zip(structure.readers, cutter.measure(structure.readers, variables, None), strict=True))
    leaves, kept = by_path(variables), list(masks)
    scores = [pair_scores(*cutter.problem(g, moments, leaves, masks), masks[g], thresholds) for g in range(len(masks))]
    best = jnp.stack([score.max() for score in scores])
    for group, score in enumerate(scores):
        due = (jnp.argmax(best) == group) & (best[group] > -jnp.inf)
        unit, partner = jnp.divmod(jnp.argmax(score), len(score))
        kept[group] = masks[group] & ~(due & (jnp.arange(len(score)) == unit))
        if compensate:
            problem = cutter.problem(group, moments, leaves, masks)
            for reader, regression, entries in zip(structure.readers_of(group), *problem, strict=True):
                kernel = merge(regression, entries, regression.kernel, unit, partner, due)
                leaves |= reader.stored(leaves, kernel, cutter.solve(regression.shift, kernel))
    return structure.mask(with_leaves(variables, leaves), tuple(kept)), tuple(kept)
