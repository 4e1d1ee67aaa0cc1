"""The `Cutter` that `prune` uses: statistics summed over batches, and linear algebra in float64."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.models.network import Network, Variables
from jswarm.pruning.batches import Batches
from jswarm.pruning.cut import Cutter
from jswarm.pruning.flow import by_path
from jswarm.pruning.greedy import remove_greedily
from jswarm.pruning.moments import Moments, measure, sensitivities
from jswarm.pruning.regression import metric_of
from jswarm.pruning.structure import Reader, Structure

# Rows of each layer's outputs behind the sensitivities, which only weigh errors and need not be precise.
_SENSITIVITY_ROWS = 4096

_measure = jax.jit(measure, static_argnums=(0, 1))
_sensitivities = jax.jit(sensitivities, static_argnums=(0, 1))
_merged = jax.jit(Moments.merged, donate_argnums=0)
_metric_of = jax.jit(metric_of)


def measure_batches(
    network: Network, batches: Batches, readers: tuple[Reader, ...], variables: Variables, original: Variables | None
) -> list[Moments]:
    total: list[Moments] = []
    for batch in batches:
        moments = _measure(network, readers, variables, original, batch)
        # Waiting keeps dispatch from running ahead of the work, with every batch in memory.
        total = jax.block_until_ready(list(map(_merged, total, moments) if total else moments))
    for reader, each in zip(readers, total, strict=True):
        if not np.isfinite(np.asarray(each.covariance).diagonal()).all():
            raise ValueError(f"the inputs of {reader.kernel} are NaN or too large on x, so they have no statistics")
    return total


def output_metrics(structure: Structure, variables: Variables, batches: Batches, key: jax.Array) -> dict[str, Any]:
    """For each reader, how much an error in its outputs changes the model's."""
    if not structure.differentiable or not structure.readers:
        return {}
    positions = min(reader.positions for reader in structure.readers)
    sample = batches.thinned(-(-_SENSITIVITY_ROWS // positions)).sized_for(structure.largest)
    total: dict[str, jax.Array] = {}
    for number, batch in enumerate(sample):
        sums = _sensitivities(structure.network, structure.readers, variables, batch, jax.random.fold_in(key, number))
        total = jax.block_until_ready(jax.tree.map(jnp.add, total, sums) if total else sums)
    rows = float(sample.rows)
    return {each.kernel: _metric_of(total[each.kernel], rows * each.positions, rows) for each in structure.readers}


@functools.cache
def _compiled(function: Callable[..., Any], static: tuple[str, ...]) -> Any:
    return jax.jit(function, static_argnames=static)


def solve_in_float64(function: Callable[..., Any], *args: Any, **static: Any) -> Any:
    """`function` on the CPU, as accelerators are slow at float64 or lack it."""

    def widened(leaf: Any) -> Any:
        leaf = np.asarray(leaf)
        return leaf.astype(np.float64) if leaf.dtype.kind == "f" else leaf

    arrays = jax.tree.map(widened, args)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        results = jax.device_get(_compiled(function, tuple(static))(*arrays, **static))
    return jax.tree.map(jax.device_put, results)


def removal_curves(cutter: Cutter, variables: Variables, groups: Collection[int]) -> dict[int, np.ndarray]:
    """For each group, the squared output error that the default rule expects at each width, with the rest whole."""
    structure, leaves, curves = cutter.structure, by_path(variables), {}
    masks = structure.all_kept()
    for group in groups:
        readers = structure.readers_of(group)
        moments = dict(zip(readers, cutter.measure(readers, variables, None), strict=True))
        problem = cutter.problem(group, moments, leaves, masks)
        _, costs = cutter.solve(remove_greedily, *problem, masks[group], 1)
        # The one unit that stays has cost nothing, so it stands for the whole group here.
        errors = np.cumsum(np.sort(np.asarray(costs, np.float64)))
        curves[group] = np.append(np.inf, errors[::-1])
    return curves
