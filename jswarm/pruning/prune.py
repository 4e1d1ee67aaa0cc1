"""`prune`: a trained model in, a really smaller one out."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import flax.errors
import jax
import numpy as np

from jswarm.core.trees import is_traced, require_count
from jswarm.models.network import Variables, unpack
from jswarm.pruning.amounts import asked_widths, check_amount, find_groups, limit_of, rounded
from jswarm.pruning.batches import Batches
from jswarm.pruning.budget import Allocation
from jswarm.pruning.criteria import WEIGHTED, check_criterion
from jswarm.pruning.cut import ANY_PAIR, Cut, Cutter
from jswarm.pruning.flow import by_path
from jswarm.pruning.pairs import Thresholds
from jswarm.pruning.shrink import Pruned, output_error, shrunk
from jswarm.pruning.streaming import measure_batches, output_metrics, removal_curves, solve_on_host
from jswarm.pruning.structure import Structure, analyse


def prune(
    model: Any,
    variables: Any = None,
    x: Any = None,
    *,
    keep: float | None = None,
    widths: Mapping[str, int] | Sequence[int] | int | None = None,
    tolerance: float | None = None,
    parameters: int | float | None = None,
    multiply_adds: int | float | None = None,
    merge_above: float | None = None,
    fold_below: float | None = None,
    round_to: int = 1,
    skip: Collection[str] | str = (),
    criterion: str | None = None,
    compensate: bool = True,
    key: jax.Array | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
) -> Pruned:
    """Removes units and channels from a trained Flax model, and refits the layers that read them.

    Say how much with one of `keep`, `widths`, `tolerance`, `parameters`, `multiply_adds` or the paper's
    thresholds. Each layer keeps at least one unit, outputs are never cut, and the arguments are left unchanged.

    Args:
        model: A linen or NNX module, or a model that was pruned before.
        variables: All its collections. For an NNX module, None takes the weights that it holds.
        x: Typical inputs, without labels: an array, or a list, loader or generator of batches.
        keep: The fraction of each layer's units that stays.
        widths: The units that stay: by layer name, or one number for each layer that can be cut, or one for all.
        tolerance: Prune as far as `report.error` stays within this, on `x` and on a fifth of it that is held out.
        parameters: A budget, shared among the layers by cost: a count, or a float up to 1 for a fraction.
        multiply_adds: Likewise, for one example.
        merge_above: The paper's h1: merge pairs of units whose correlation is above this in absolute value.
        fold_below: The paper's h2: fold units whose squared deviations sum to less than this over `x`.
        round_to: A layer that is cut keeps a multiple of this many units.
        skip: Layers that stay whole. A name may hold `*`, or be that of an enclosing module.
        criterion: "default", "pairs", "magnitude", "sensitivity", "weight_decay" or "random".
        compensate: Whether the next layers make up for the removed units.
        key: For the random criterion; by default a fixed one.
        eval_kwargs: The model's arguments for evaluation, if they are not found by name.

    Returns:
        `.model`, `.variables` and `.report`.
    """
    by_pairs = merge_above is not None or fold_below is not None
    budgets = {"tolerance": tolerance, "parameters": parameters, "multiply_adds": multiply_adds}
    check_amount(keep=keep, widths=widths, **budgets, merge_above=merge_above, fold_below=fold_below)
    criterion = criterion or ("pairs" if by_pairs else "default")
    check_criterion(criterion)
    require_count("round_to", round_to)
    if by_pairs and (criterion != "pairs" or round_to != 1):
        raise ValueError("merge_above and fold_below go with criterion='pairs', and not with round_to")
    structure, variables, batches = prepare(model, variables, x, eval_kwargs)
    skipped = {group for name in ([skip] if isinstance(skip, str) else skip) for group in find_groups(structure, name)}
    free = [group for group in range(len(structure.groups)) if group not in skipped]

    by_cost = any(budget is not None for budget in budgets.values())
    thresholds = Thresholds(
        merge_above=(2.0 if by_pairs else ANY_PAIR.merge_above) if merge_above is None else merge_above,
        fold_below=fold_below or ANY_PAIR.fold_below,
        absolute=True,
    )
    # A refit flatters itself on its own rows, so a tolerance is also checked on rows that it has not seen.
    fitted, checked = batches, [batches]
    if tolerance is not None and batches.rows > 1:
        fitted, unseen = (batches.part(*span).sized_for(structure.largest) for span in [(0.2, 1), (0, 0.2)])
        checked = [unseen, batches]
    metrics = output_metrics(structure, variables, fitted) if by_cost or criterion in WEIGHTED else {}
    measure = functools.partial(measure_batches, structure.network, fitted)
    cutter = Cutter(structure, measure, criterion, compensate, key, metrics, thresholds, solve_on_host)

    def cut_to(targets: Any) -> Cut:
        smaller = {group: int(targets[group]) for group in free if targets[group] < structure.widths[group]}
        return cutter.walk(variables, structure.all_kept(np), smaller)

    def close_enough(cut: Cut) -> bool:
        errors = (output_error(structure.network, variables, structure.network, cut[0], rows) for rows in checked)
        return tolerance is not None and all(error <= tolerance for error in errors)

    if by_cost:
        size = structure.parameters if multiply_adds is None else structure.multiply_adds
        allocation = Allocation(structure.widths, removal_curves(cutter, variables, free, fitted), size, round_to)
        if tolerance is None:
            limit = limit_of(multiply_adds if parameters is None else parameters, size(structure.widths))
            cut = cut_to(allocation.within(limit, "multiply-adds" if parameters is None else "parameters"))
        else:
            cut = _furthest(allocation.path(), cut_to, close_enough)
    elif by_pairs:
        cut = cut_to([1] * len(structure.groups))
    else:
        asked = [keep * full for full in structure.widths] if keep else asked_widths(structure, widths, free)
        cut = cut_to([rounded(width, full, round_to) for width, full in zip(asked, structure.widths, strict=True)])
    return shrunk(structure, *cut, batches, variables, skipped)


def _furthest(path: Sequence[Any], cut_to: Callable[[Any], Cut], close_enough: Callable[[Cut], bool]) -> Cut:
    """By bisection, the cut furthest along `path` that is close enough. The path starts at the whole model."""
    best, passed, failed = cut_to(path[0]), 0, len(path)
    while failed - passed > 1:
        middle = (passed + failed) // 2
        if close_enough(cut := cut_to(path[middle])):
            best, passed = cut, middle
        else:
            failed = middle
    return best


def prepare(
    model: Any, variables: Variables | None, x: Any, eval_kwargs: Mapping[str, Any] | None = None
) -> tuple[Structure, Variables, Batches]:
    """Checks a user's model, variables and inputs, and finds the structure."""
    if x is None:
        variables, x = None, variables
    trained = unpack(model, variables, eval_kwargs=eval_kwargs)
    network, variables = trained.network, trained.network.collections(trained.variables)
    if is_traced(variables):
        raise ValueError("prune cannot be traced, as shapes depend on the data; under jit use prune_path")
    variables, batches = jax.device_put(variables), Batches.of(x)
    for path, leaf in by_path(variables).items():
        if jax.dtypes.issubdtype(leaf.dtype, np.floating) and np.isnan(leaf).any():
            raise ValueError(f"{path} holds NaN, so the model cannot be pruned")
    try:
        structure = analyse(network.pinned(variables, batches.example), variables, batches.example)
    except (flax.errors.FlaxError, TypeError, AttributeError) as error:
        shapes = jax.tree.map(lambda leaf: str(leaf.shape[1:]), batches.example)
        raise ValueError(
            f"the model does not run on x (inputs without labels; a row here is {shapes}): {error}"
        ) from error
    return structure, variables, batches.sized_for(structure.largest)
