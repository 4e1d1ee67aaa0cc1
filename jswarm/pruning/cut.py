"""Cuts as masks on arrays of fixed shape. They work under `jit` and `vmap`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.models.network import Variables
from jswarm.pruning import criteria
from jswarm.pruning.arrays import solved
from jswarm.pruning.flow import by_path, with_leaves
from jswarm.pruning.moments import Sample
from jswarm.pruning.pairs import Thresholds, merge, pair_scores
from jswarm.pruning.pieces import Computation
from jswarm.pruning.sensitivity import Probes, Sensitivity, sense
from jswarm.pruning.structure import Masks, Structure
from jswarm.pruning.walk import Cutter, stored_fits

type Cut = tuple[Variables, Masks]


def _sample(structure: Structure, variables: Variables, x: Any) -> Sample:
    def predict(leaves: dict[str, jax.Array], x: Any) -> Any:
        return structure.network.predict(with_leaves(variables, leaves), x)

    return Sample(Computation(predict, by_path(variables)), [x], jnp)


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

    >>> from jswarm.pruning.structure import analyse
    >>> model, x = jswarm.MLP(hidden=(4,), outputs=1), np.linspace(0, 1, 9)[:, None]
    >>> structure = analyse(model, variables := model.init(key, x), x)
    >>> masked, masks = jax.jit(lambda width: cut(structure, variables, structure.all_kept(), x, [width]))(3)
    >>> int(masks[0].sum())
    3
    """
    criteria.check_criterion(criterion)
    if len(widths) != len(structure.groups):
        raise ValueError(f"got {len(widths)} widths for {len(structure.groups)} groups of units")
    masks = tuple(map(jnp.asarray, masks))
    variables = structure.mask(variables, masks)
    sample, leaves, sensitivity = _sample(structure, variables, x), by_path(variables), Sensitivity({}, 1)
    readers = [reader for reader in structure.readers if reader.inputs.groups]
    if len(readers) > 1 and structure.differentiable and criterion in criteria.WEIGHTED:
        sensitivity = sense(sample, leaves, readers, Probes())
    cutter = Cutter(structure, sample, sensitivity, criterion, compensate, key)
    changed, kept, _ = cutter.walk(leaves, masks, {group: jnp.maximum(widths[group], 1) for group in range(len(masks))})
    same = jnp.array([jnp.array_equal(old, new) for old, new in zip(masks, kept, strict=True)], bool).all()
    changed = {
        path: new if new is leaves[path] else jnp.where(same, leaves[path], new) for path, new in changed.items()
    }
    return structure.mask(with_leaves(variables, changed), kept), kept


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
    leaves, kept = by_path(variables), list(masks)
    cutter = Cutter(structure, _sample(structure, variables, x), Sensitivity({}, 1))
    moments = dict(cutter.survey(leaves, range(len(masks))))
    problems = [cutter.problem(group, moments[group], leaves, masks) for group in range(len(masks))]
    scores = [pair_scores(*problem, mask, thresholds) for problem, mask in zip(problems, masks, strict=True)]
    best = jnp.stack([score.max() for score in scores])
    for group, score in enumerate(scores):
        due = (jnp.argmax(best) == group) & (best[group] > -jnp.inf)
        unit, partner = jnp.divmod(jnp.argmax(score), len(score))
        kept[group] = masks[group] & ~(due & (jnp.arange(len(score)) == unit))
        if compensate:
            fits = []
            for regression, entries in zip(*cutter.problem(group, moments[group], leaves, masks), strict=True):
                kernel = merge(regression, entries, regression.kernel, unit, partner, due)
                fits.append((kernel, solved(regression.shift, kernel)))
            leaves |= stored_fits(structure.readers_of(group), leaves, fits)
    return structure.mask(with_leaves(variables, leaves), tuple(kept)), tuple(kept)
