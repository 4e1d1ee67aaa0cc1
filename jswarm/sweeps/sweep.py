"""`sweep`: a function of a key and settings, run for every seed and setting."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jswarm.core.trees import require_count
from jswarm.sweeps.engine import Progress, PythonWorkers, open_dispatcher, run_workloads, tracing_for
from jswarm.sweeps.plan import GroupPlan, plan_group, takes_seed
from jswarm.sweeps.program import take_rows
from jswarm.sweeps.results import Chunk, build_table
from jswarm.sweeps.resume import find_saved
from jswarm.sweeps.settings import Grid, expand_grid, expand_seeds, group_settings
from jswarm.sweeps.store import SweepFolder
from jswarm.sweeps.workload import Dispatcher


def sweep(
    function: Callable[..., Any],
    seeds: int | Iterable[int] = 1,
    grid: Grid | None = None,
    *,
    static: Collection[str] = (),
    traced: Collection[str] = (),
    out: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    width: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    scheduler: Any = None,
    workers: Any = None,
) -> pd.DataFrame:
    """Run `function(key, **setting)` for every seed and setting, on every core or device.

    Settings that differ only in floats share one compilation. A later sweep of an equal function compiles nothing.

    Args:
        function: A traceable function that returns a dict of numbers and arrays, or any other pytree of them.
        seeds: A count, or the seeds themselves. Seed `i` is `jax.random.key(i)` in every setting, so runs are paired.
        grid: A dict from each name to its list of values, for all their combinations; or a list of such dicts, so
            that each method can have its own settings. A dict in place of a list gives the values names, as in
            `{"optimizer": {"pso": jswarm.pso(), "adam": optax.adam(0.01)}}`, and the table shows those.
        static: Float settings that the function needs as Python numbers. Each value costs a compilation.
        traced: Integer or boolean settings that change no shape, and so can share a compilation.
        out: A folder or fsspec URL where each finished chunk is saved. Runs that it already holds are not run again.
        progress: Called with the runs done and the runs in all, at the start and after each chunk.
        width: The runs that one device computes together, under `vmap`. The default is 1 on a CPU, and as many as fit
            in memory on an accelerator. Results are identical for the same hardware, versions and width.
        devices: The devices to shard over. The default is all of this host's.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, whose workers do the runs.
        workers: Call the function as plain Python, untraced, in this many processes (-1 for one a core) or on this
            executor; with `scheduler`, about this many at once on the cluster. If its first parameter is `seed`,
            it gets the seed itself in place of a key.

    Returns:
        A row for each setting and seed, with the columns `seed`, the settings, the values and `diverged`. An array
        is one cell. `diverged` marks a run whose results are NaN or infinite, unless the function returns its own.
        `attrs["environments"]` lists the versions, hardware and widths that made the rows; if there are several, the
        column `ran_on` has each row's.

    Example:
        >>> table = jswarm.sweep(lambda key, scale: {"draw": scale * jax.random.normal(key)}, 8, {"scale": [1.0, 2.0]})
        >>> list(table.columns), len(table)
        (['seed', 'scale', 'draw', 'diverged'], 16)
    """
    if workers is not None and (width, devices) != (None, None):
        raise ValueError("width and devices are for a traced function, and workers for a plain Python one")
    seed_list = expand_seeds(seeds)
    static, traced = ([names] if isinstance(names, str) else names for names in (static, traced))
    settings = expand_grid(grid, len(seed_list), static)
    groups = group_settings(settings, static, traced)
    folder = None if out is None else SweepFolder(out)
    with tracing_for(devices):
        plans = [plan_group(function, group, settings, seed_list, width, workers is not None) for group in groups]
        with closing(_dispatcher(function, plans, devices, scheduler, workers)) as dispatcher:
            chunks = find_saved(folder, plans, dispatcher) if folder else []
            chunks += _run_missing(plans, chunks, dispatcher, folder, progress or (lambda done, total: None))
    if folder:
        folder.tidy()
    by_group = {plan.group.name: plan for plan in plans}
    located = ((by_group[chunk.group].locate(chunk), chunk) for chunk in chunks)
    shown = [{name: item.label for name, item in setting.items()} for setting in settings]
    return build_table(shown, np.repeat(np.arange(len(settings)), len(seed_list)), located)


def _dispatcher(
    function: Callable[..., Any],
    plans: list[GroupPlan],
    devices: Sequence[jax.Device] | None,
    scheduler: Any,
    workers: Any,
) -> Dispatcher:
    if workers is None:
        return open_dispatcher(devices, scheduler)
    if scheduler is None and not hasattr(workers, "get_executor"):
        return PythonWorkers(workers, [plan.call for plan in plans])
    from jswarm.sweeps.cluster import Cluster

    if scheduler is not None and workers != -1:
        require_count("beside a scheduler, workers", workers)
    most = None if scheduler is None or workers == -1 else workers
    return Cluster(scheduler or workers, uses_jax=not takes_seed(function), most_slots=most)


def _run_missing(
    plans: list[GroupPlan], saved: list[Chunk], dispatcher: Dispatcher, folder: SweepFolder | None, progress: Progress
) -> Iterator[Chunk]:
    missing = {plan: plan.missing(saved) for plan in plans}
    workloads = {plan.on(take_rows(plan.workload.inputs, rows)): plan for plan, rows in missing.items() if rows.size}
    if folder and workloads:
        folder.put(None, b"")
    total = sum(len(plan.places) for plan in plans)
    progress(done := total - sum(map(len, missing.values())), total)
    for workload, rows, finished in run_workloads(list(workloads), dispatcher):
        plan = workloads[workload]
        for chunk in plan.chunks(take_rows(workload.inputs, rows), finished):
            # The digest costs a trace and reads all the data, so only a sweep that is saved pays for it.
            if folder:
                folder.write(replace(chunk, digest=plan.digest))
            yield chunk
        progress(done := done + rows.stop - rows.start, total)
