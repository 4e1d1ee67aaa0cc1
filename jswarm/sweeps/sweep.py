"""`sweep`: a function of a key and settings, run for every seed and setting."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jswarm.sweeps.engine import Progress, open_dispatcher, run_workloads
from jswarm.sweeps.plan import plan_group
from jswarm.sweeps.program import take_rows
from jswarm.sweeps.results import Chunk, build_table, identify_runs, mark_diverged
from jswarm.sweeps.resume import find_saved
from jswarm.sweeps.settings import Grid, expand_grid, expand_seeds, group_settings
from jswarm.sweeps.store import SweepFolder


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

    Returns:
        A row for each setting and seed, with the columns `seed`, the settings, the values and `diverged`. An array
        is one cell. `diverged` marks a run whose results are NaN or infinite, unless the function returns its own.
        `attrs["environments"]` lists the versions, hardware and widths that made the rows.

    Example:
        >>> table = sweep(lambda key, scale: {"draw": scale * jax.random.normal(key)}, 8, {"scale": [1.0, 2.0]})
        >>> list(table.columns), len(table)
        (['seed', 'scale', 'draw', 'diverged'], 16)
    """
    seed_list = expand_seeds(seeds)
    static, traced = ([names] if isinstance(names, str) else names for names in (static, traced))
    settings = expand_grid(grid, len(seed_list), static)
    groups = group_settings(settings, static, traced)
    plans = [plan_group(function, group, settings, seed_list, width) for group in groups]
    folder = None if out is None else SweepFolder(out)
    chunks = find_saved(folder, plans) if folder else []
    saved = {run for chunk in chunks for run in identify_runs(chunk.group, chunk.inputs)}
    workloads = {
        replace(plan.workload, inputs=take_rows(plan.workload.inputs, np.array(missing))): plan
        for plan in plans
        if (missing := [row for row, run in enumerate(plan.places) if run not in saved])
    }
    places = {run: place for plan in plans for run, place in plan.places.items()}
    report, done = progress or (lambda done, total: None), len(places.keys() & saved)
    report(done, len(places))
    with closing(open_dispatcher(devices, scheduler)) as dispatcher:
        for workload, rows, finished in run_workloads(list(workloads), dispatcher):
            plan, inputs = workloads[workload], take_rows(workload.inputs, rows)
            values = mark_diverged(dict(zip(finished.outputs.names, finished.outputs.arrays, strict=True)))
            # The digest reads all the data, so only a sweep that is saved pays for it.
            digest = plan.digest if folder else ""
            chunks.append(Chunk(plan.group.name, digest, plan.group.labels, finished.environment, inputs, values))
            if folder:
                folder.write(chunks[-1])
            done += rows.stop - rows.start
            report(done, len(places))
    shown = [{name: item.label for name, item in setting.items()} for setting in settings]
    return build_table(shown, np.repeat(np.arange(len(settings)), len(seed_list)), places, chunks)
