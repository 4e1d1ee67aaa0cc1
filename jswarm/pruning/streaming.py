"""The `Cutter` that `prune` uses: statistics summed over batches, and linear algebra in float64."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl

from jswarm.models.network import Network, Variables
from jswarm.pruning.batches import Batches
from jswarm.pruning.cut import Cutter
from jswarm.pruning.flow import by_path, with_leaves
from jswarm.pruning.greedy import remove_greedily
from jswarm.pruning.moments import Moments, measure, random_signs, sensitivities
from jswarm.pruning.regression import Regression, metric_of
from jswarm.pruning.shrink import output_error
from jswarm.pruning.structure import Reader, Structure

# Rows of each layer's outputs behind the sensitivities, which only weigh errors and need not be precise.
_SENSITIVITY_ROWS = 4096
_TRIAL_ROWS = 512
_TRIAL_SHARE = 0.01  # a trial removes half a group, or more if that adds less than this share of its error
_THREADED_ELEMENTS = 2000**2

_measure = jax.jit(measure, static_argnums=(0, 2))
_sensitivities = jax.jit(sensitivities, static_argnums=(0, 1))
_merged = jax.jit(Moments.merged, donate_argnums=0)
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def measure_batches(
    network: Network, batches: Batches, readers: tuple[Reader, ...], variables: Variables, original: Variables | None
) -> list[Moments]:
    total: list[Moments] = []
    for batch in batches:
        moments = _measure(network, batch, readers, variables, original)
        # Waiting keeps dispatch from running ahead of the work, with every batch in memory.
        total = jax.block_until_ready(list(map(_merged, total, moments) if total else moments))
    for reader, each in zip(readers, total, strict=True):
        if not np.isfinite(np.asarray(each.covariance).diagonal()).all():
            raise ValueError(f"the inputs of {reader.kernel} are NaN or too large on x, so they have no statistics")
    return _in_float64(total)


def output_metrics(structure: Structure, variables: Variables, batches: Batches) -> dict[str, Any]:
    """For each reader, how much an error in its outputs changes the model's."""
    if not structure.differentiable or not structure.readers:
        return {}
    sample = _sample(structure, batches, _SENSITIVITY_ROWS)
    total: dict[str, jax.Array] = {}
    for number, batch in enumerate(sample):
        signs = random_signs(structure.network, variables, batch, number)
        sums = _sensitivities(structure.network, structure.readers, variables, batch, signs)
        total = jax.block_until_ready(jax.tree.map(jnp.add, total, sums) if total else sums)
    return {
        reader.kernel: solve_on_host(
            metric_of, _in_float64(total[reader.kernel]), sample.rows * reader.positions, sample.rows
        )
        for reader in structure.readers
    }


def solve_on_host(function: Callable[..., Any], *args: Any) -> Any:
    """BLAS threads spin while they wait, which makes small problems tens of times slower on a busy machine."""
    small = max(np.size(leaf) for leaf in jax.tree.leaves(args)) < _THREADED_ELEMENTS
    with _thread_pools().limit(limits=1 if small else None, user_api="blas"):
        return function(*args)


def _in_float64(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def removal_curves(
    cutter: Cutter, variables: Variables, groups: Collection[int], batches: Batches
) -> dict[int, np.ndarray]:
    """For each group, the squared output error that the default rule expects at each width, with the rest whole.

    The rule takes errors at different positions as independent, which in a convolution they are not. So that
    groups can be compared, each curve is scaled to pass through the measured error of one trial cut.
    """
    structure, leaves, curves = cutter.structure, by_path(variables), {}
    whole, sample = structure.all_kept(np), _sample(structure, batches, _TRIAL_ROWS)
    for group in groups:
        readers = structure.readers_of(group)
        moments = dict(zip(readers, cutter.measure(readers, variables, None), strict=True))
        problem = cutter.problem(group, moments, leaves, whole)
        last, costs = cutter.solve(remove_greedily, *problem, whole[group], 1)
        order = np.argsort(np.where(last, np.inf, costs))[:-1]
        expected = np.append(0, np.cumsum(costs[order]))  # by the number removed

        count = max(len(last) // 2, np.searchsorted(expected, _TRIAL_SHARE * expected[-1]))
        masks = (*whole[:group], ~np.isin(np.arange(len(last)), order[:count]), *whole[group + 1 :])
        trial: dict[str, jax.Array] = {}
        for reader in readers:
            regression = cutter.regression(reader, moments[reader], leaves, masks)
            trial |= reader.stored(leaves, *cutter.solve(Regression.refit, regression))
        error = output_error(structure.network, variables, structure.network, with_leaves(variables, trial), sample)
        curves[group] = np.append(np.inf, expected[::-1] * np.nan_to_num(error**2, nan=1e9) / (expected[count] or 1))
    return curves


def _sample(structure: Structure, batches: Batches, rows: int) -> Batches:
    """Enough examples to give every reader that many rows."""
    positions = min((reader.positions for reader in structure.readers), default=1)
    return batches.part(0, rows / (batches.rows * positions)).sized_for(structure.largest)
