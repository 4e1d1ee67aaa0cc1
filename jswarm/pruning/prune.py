"""`prune`: a trained model in, a really smaller one out."""

from collections.abc import Collection
from typing import Any

import jax

from jswarm.models.network import Keywords
from jswarm.pruning.amounts import Widths
from jswarm.pruning.pruner import Pruner
from jswarm.pruning.shrink import Pruned
from jswarm.pruning.subject import MEMORY


def prune(
    model: Any,
    variables: Any = None,
    x: Any = None,
    *,
    keep: float | None = None,
    widths: Widths | None = None,
    tolerance: float | None = None,
    parameters: int | float | None = None,
    multiply_adds: int | float | None = None,
    merge_above: float | None = None,
    fold_below: float | None = None,
    round_to: int = 1,
    uniform: bool = False,
    skip: Collection[str] | str = (),
    low_rank: bool = False,
    logits: bool = False,
    criterion: str | None = None,
    compensate: bool = True,
    key: jax.Array | None = None,
    memory: float = MEMORY,
    progress: bool = True,
    eval_kwargs: Keywords | None = None,
) -> Pruned:
    """Removes units, channels and attention heads from a trained model, and refits the layers after them.

    Say how much with one of `keep`, `widths`, `tolerance`, `parameters`, `multiply_adds` or the paper's
    thresholds. Each layer keeps at least one unit, outputs are never cut, and the arguments are left unchanged.

    Args:
        model: A linen or NNX module, a `function(params, x)`, or a model with its weights such as `train` returns.
        variables: All its collections, or a function's parameters. Leave it out if the model holds its weights.
        x: Typical inputs, without labels: an array or a pytree of them, or a list, loader or generator of batches.
        keep: The fraction of each layer's units that stays.
        widths: The units that stay: by layer name, or one number for each layer that can be cut, or one for all.
        tolerance: Prune as far as the error of each output, on rows that are held out, stays within this.
        parameters: A budget, shared among the layers by cost: a count, or a float up to 1 for a fraction.
        multiply_adds: Likewise, for one example.
        merge_above: The paper's h1: merge pairs of units whose correlation is above this in absolute value.
        fold_below: The paper's h2: fold units whose squared deviations sum to less than this over `x`.
        round_to: A layer that is cut keeps a multiple of this many units.
        uniform: Whether layers whose names differ only in their numbers keep one width, and heads their size.
        skip: Layers that stay whole. A name may hold `*`, or be that of an enclosing module.
        low_rank: Whether a budget or a tolerance may also factor layers in two.
        logits: Whether the outputs are scores for a softmax, so that only the likely classes matter.
        criterion: "default", "pairs", "magnitude", "sensitivity", "weight_decay" or "random".
        compensate: Whether the next layers make up for the removed units.
        key: For the random criterion; by default a fixed one.
        memory: Bytes for the activations of `x`. If they need more, a sample of its rows is used.
        progress: Whether a long job shows its progress in a terminal or a notebook.
        eval_kwargs: The model's arguments for evaluation, besides a switch such as `train`, which is set for you.

    Returns:
        `.model`, `.variables`, `.predict(x)` and `.report`.

    >>> model, x = jswarm.MLP(hidden=(8,), outputs=2), np.random.default_rng(0).normal(size=(40, 3))
    >>> small = jswarm.prune(model, model.init(key, x), x, keep=0.5)
    >>> small.report.widths, small.predict(x).shape
    ({'Dense_0': 4}, (40, 2))
    """
    pruner = Pruner(
        model,
        variables,
        x,
        skip=skip,
        low_rank=low_rank,
        logits=logits,
        memory=memory,
        progress=progress,
        eval_kwargs=eval_kwargs,
    )
    return pruner.prune(
        keep=keep,
        widths=widths,
        tolerance=tolerance,
        parameters=parameters,
        multiply_adds=multiply_adds,
        merge_above=merge_above,
        fold_below=fold_below,
        round_to=round_to,
        uniform=uniform,
        criterion=criterion,
        compensate=compensate,
        key=key,
    )
