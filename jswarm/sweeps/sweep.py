"""`sweep`: a function of a key and settings, run for every seed and setting."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd

from jswarm.sweeps.engine import Job, Progress, check_width, open_workers, run_jobs
from jswarm.sweeps.plan import plan_group
from jswarm.sweeps.program import take_rows
from jswarm.sweeps.results import build_table, mark_diverged
from jswarm.sweeps.resume import Saved, find_saved
from jswarm.sweeps.settings import Grid, expand_grid, expand_seeds, group_settings
from jswarm.sweeps.store import Origin, Record, Store, list_environments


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
    devices: Sequence[Any] | None = None,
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
    check_width(width)
    seed_list = expand_seeds(seeds)
    static, traced = ([names] if isinstance(names, str) else names for names in (static, traced))
    settings = expand_grid(grid, len(seed_list), static)
    plans = [plan_group(function, group, settings, seed_list) for group in group_settings(settings, static, traced)]
    store = None if out is None else Store(out)
    if store is None:
        saved = [Saved([], [], np.arange(len(plan.places)), width) for plan in plans]
    else:
        saved = find_saved(store, plans, width)

    jobs = {
        Job(plan.function, plan.traced, take_rows(plan.inputs, found.missing), found.width): (plan, found.missing)
        for plan, found in zip(plans, saved, strict=True)
        if found.missing.size
    }
    parts = [part for found in saved for part in found.parts]
    origins = [origin for found in saved for origin in found.origins]
    report = progress or (lambda done, total: None)
    done, total = sum(len(places) for places, _ in parts), len(settings) * len(seed_list)
    report(done, total)
    with closing(open_workers(devices, scheduler)) as workers:
        for job, rows, chunk in run_jobs(list(jobs), workers):
            plan, missing = jobs[job]
            values = mark_diverged(dict(zip(chunk.outputs.names, chunk.outputs.arrays, strict=True)))
            labels = {name: item.label for name, item in plan.group.static.items()}
            # The digest reads all the data, so only a sweep that is saved pays for it.
            origin = Origin(plan.group.name, plan.digest if store else "", labels, chunk.width, chunk.environment)
            if store:
                store.write(Record(origin, take_rows(job.inputs, rows), values))
            parts.append((plan.places[missing[rows]], values))
            origins.append(origin)
            done += rows.stop - rows.start
            report(done, total)

    shown = [{name: item.label for name, item in setting.items()} for setting in settings]
    setting_of_row = np.repeat(np.arange(len(settings)), len(seed_list))
    table = build_table(shown, setting_of_row, np.tile(seed_list, len(settings)), parts)
    table.attrs["environments"] = list_environments(origins)
    return table
