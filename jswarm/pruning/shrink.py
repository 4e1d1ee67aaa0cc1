"""Turns masks into arrays that are really smaller, with a model that runs them."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import static
from jswarm.models.network import Network, Trained, Variables
from jswarm.pruning.batches import Batches, count_bytes
from jswarm.pruning.flow import by_path, with_leaves
from jswarm.pruning.narrowed import Narrowed
from jswarm.pruning.report import Change, LayerReport, Report
from jswarm.pruning.structure import Masks, Structure, analyse


class Pruned(Trained):
    """A smaller model: `model.apply(variables, x)` runs it, and `report` says what was cut."""

    report: Report = static()


def shrink(model: Any, variables: Variables, masks: Masks, x: Any, original: Variables | None = None) -> Pruned:
    """Drops the units that `masks` remove. The report's error is against `original`, by default `variables`."""
    batches = Batches.of(x)
    structure = analyse(model, variables, batches.example)
    if tuple(np.shape(mask) for mask in masks) != tuple((width,) for width in structure.widths):
        raise ValueError(f"masks must be one array for each group, of lengths {structure.widths}")
    if not all(np.any(mask) for mask in masks):
        raise ValueError("each mask must keep at least one unit")
    original = variables if original is None else original
    return shrunk(structure, variables, masks, batches.sized_for(structure.largest), original)


def sliced(structure: Structure, variables: Variables, masks: Sequence[Any]) -> Variables:
    """The arrays without the units that `masks` remove. NumPy cuts them, as JAX would compile for every width."""
    leaves = by_path(variables)
    for path, axes in structure.axes:
        if any(axis.groups for axis in axes):
            leaves[path] = np.asarray(leaves[path])[np.ix_(*(axis.mask(masks, np) for axis in axes))]
    return with_leaves(variables, leaves)


def shrunk(
    structure: Structure,
    variables: Variables,
    masks: Masks,
    batches: Batches,
    original: Variables,
    skipped: Collection[int] = (),
) -> Pruned:
    kept = [np.asarray(mask, bool) for mask in masks]
    small = jax.device_put(sliced(structure, variables, kept))

    layers = []
    for layer in structure.layers:
        units = tuple(np.flatnonzero(layer.units.mask(kept, np)).tolist())
        reason = layer.reason or ("skipped" if all(group in skipped for group in layer.units.groups) else None)
        layers.append(LayerReport(layer.name, layer.units.size, units, reason))
    before, after = structure.widths, tuple(int(mask.sum()) for mask in kept)
    model = structure.network.model
    if after != before:
        # A subclass may compute something else, so a model resizes itself only if its own class says how.
        if "resized" in vars(type(model)):
            model = model.resized({layer.name: len(layer.kept) for layer in layers if layer.reason is None})
        else:
            model = Narrowed.of(structure.network, variables, small)

    network = structure.network.running(model)
    report = Report(
        layers=tuple(layers),
        parameters=Change(structure.parameters(before), structure.parameters(after)),
        multiply_adds=Change(round(structure.multiply_adds(before)), round(structure.multiply_adds(after))),
        bytes=Change(count_bytes(variables), count_bytes(small)),
        error=output_error(structure.network, original, network, small, batches),
        rows=batches.rows,
    )
    return Pruned(network=network, variables=network.as_given(small), report=report)


def output_error(network: Network, original: Variables, other: Network, changed: Variables, batches: Batches) -> float:
    """The root mean square difference of the outputs, over the standard deviation of the original ones."""
    sums = (np.asarray(_squares(network, other, original, changed, batch), np.float64) for batch in batches)
    error, spread, size = sum(sums, np.zeros(3))
    # Outputs that never vary, as with one row, are their own scale.
    scale = spread if spread > 1e-12 * size else size
    return math.sqrt(error / (scale or 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _squares(network: Network, other: Network, original: Variables, changed: Variables, x: Any) -> jax.Array:
    total = jnp.zeros(3, jnp.float32)
    outputs = jax.tree.leaves(network.predict(original, x)), jax.tree.leaves(other.predict(changed, x))
    for pair in zip(*outputs, strict=True):
        old, new = (jnp.asarray(each, jnp.float32).reshape(-1, each.shape[-1] if each.ndim > 1 else 1) for each in pair)
        # An output may be infinite on purpose, as a masked logit is.
        difference, old = jnp.where(old == new, 0, old - new), jnp.where(jnp.isinf(old), 0, old)
        total += jnp.stack([jnp.sum(difference**2), jnp.sum((old - old.mean(0, keepdims=True)) ** 2), jnp.sum(old**2)])
    return total
