"""Which of a folder's runs a sweep may use: those that it would make again, and no others."""

import contextlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jswarm.sweeps.engine import run_workloads
from jswarm.sweeps.plan import GroupPlan
from jswarm.sweeps.program import join_rows, list_versions, take_rows
from jswarm.sweeps.results import Chunk, identify_runs, list_runs
from jswarm.sweeps.settings import naming_advice
from jswarm.sweeps.store import REPLACED, SweepFolder
from jswarm.sweeps.workload import Dispatcher

# Each guess at the default of a new setting costs a trace.
_MOST_GUESSES = 64
_FEWEST_REPEATED = 3


def find_saved(folder: SweepFolder, plans: list[GroupPlan], dispatcher: Dispatcher) -> list[Chunk]:
    """The saved chunks of these plans. Afterwards the folder holds, of each of their groups, only today's version.

    Runs that are shown to be a plan's under another name or digest are saved again as its own. What they were, and
    the runs of a group that has changed, are set aside. If nothing at all is shared, it is another study.
    """
    by_group = {plan.group.name: plan for plan in plans}
    for plan in plans:
        for name, label in plan.group.labels.items():
            if " at 0x" in str(label):
                raise ValueError(f"a value of {name} has no name that a later run would know: {naming_advice(name)}")
    current = {(plan.group.name, plan.digest) for plan in plans}
    saved, versions = folder.read(), defaultdict(list)
    restored = [chunk for chunk in folder.read_replaced(current) if (chunk.group, chunk.digest) in current]
    for chunk in saved:
        versions[chunk.group, chunk.digest].append(chunk)
    kept = [chunk for version in current for chunk in versions.pop(version, [])] + restored
    done = list_runs(kept)
    unfinished = [plan for plan in plans if plan.missing(kept).size]

    carried, outdated, changed = (list[Chunk]() for _ in range(3))
    for (group, _), chunks in versions.items():
        if group not in by_group:
            again = _with_added_defaults(chunks, unfinished)
        elif all(map(_of_other_versions, chunks)) and _repeats(by_group[group], chunks, dispatcher):
            again = [_as_run_of(by_group[group], chunk, {}) for chunk in chunks]
        else:
            again, changed = [], [*changed, chunks[0]]
        carried += [chunk for chunk in again if list_runs([chunk]) - done]
        outdated += chunks if again or group in by_group else []
    if saved and not kept and not carried:
        raise ValueError(f"{folder.name} holds a different study: {_what_differs(changed, saved)}")
    if changed:
        warnings.warn(
            f"the function or its data has changed at {'; '.join(chunk.group for chunk in changed)}, so those runs are "
            f"made again. The old ones are kept in {folder.name}/chunks/{REPLACED}",
            stacklevel=3,
        )
    # In this order, a kill at any moment loses nothing.
    for chunk in carried:
        folder.write(chunk)
    folder.exchange(outdated, restored)
    return kept + carried


def _as_run_of(plan: GroupPlan, chunk: Chunk, added: dict[str, float]) -> Chunk:
    inputs = chunk.inputs | {name: np.full(len(chunk.inputs["seed"]), value) for name, value in added.items()}
    names = {"group": plan.group.name, "static": plan.group.labels, "value_names": plan.value_names}
    return replace(chunk, **names, digest=plan.digest, inputs=inputs)  # type: ignore[arg-type]


def _with_added_defaults(chunks: list[Chunk], plans: Iterable[GroupPlan]) -> list[Chunk]:
    """The chunks as runs of a plan with more settings, if for some values of those it is the very same program."""
    old = chunks[0]
    for plan in plans:
        if old.static.items() <= plan.group.labels.items() and old.inputs.keys() <= plan.workload.inputs.keys():
            for added in _guess_defaults(plan, [name for name in plan.group.traced if name not in old.inputs]):
                # A function may fail on a Python number where it took a traced one. Then that was not its default.
                with contextlib.suppress(Exception):
                    call = replace(plan.call, fixed=plan.call.fixed | added)
                    if (call.digest(take_rows(old.inputs, 0)) if added else plan.digest) == old.digest:
                        return [_as_run_of(plan, chunk, added) for chunk in chunks]
    return []


def _guess_defaults(plan: GroupPlan, names: list[str]) -> list[dict[str, float]]:
    """The combinations of these traced settings in the plan, those nearest to the function's signature first."""
    parameters = inspect.signature(plan.call.function).parameters
    combinations = dict.fromkeys(zip(*(plan.workload.inputs[name].tolist() for name in names), strict=True)) or [()]
    guesses = [dict(zip(names, values, strict=True)) for values in combinations]
    written = {name: parameters[name].default for name in names if name in parameters}
    return sorted(guesses, key=lambda guess: sum(guess[name] != value for name, value in written.items()))[
        :_MOST_GUESSES
    ]


def _of_other_versions(chunk: Chunk) -> bool:
    """Whether its digest may differ for no reason but the libraries that made it."""
    return chunk.digest.startswith("1:") or not list_versions().items() <= chunk.environment.items()


def _repeats(plan: GroupPlan, chunks: list[Chunk], dispatcher: Dispatcher) -> bool:
    """Whether the plan gives the stored results again, for a run of each setting and for a few runs at least."""
    stored = {run: (chunk, row) for chunk in chunks for row, run in enumerate(identify_runs("", chunk.inputs))}
    sample = list(dict.fromkeys([*{run[:-1]: run for run in stored}.values(), *list(stored)[:_FEWEST_REPEATED]]))
    inputs = join_rows([take_rows(stored[run][0].inputs, np.array([stored[run][1]])) for run in sample])
    for _, rows, finished in run_workloads([plan.on(inputs)], dispatcher):
        for chunk in plan.chunks(take_rows(inputs, rows), finished):
            for row, run in enumerate(identify_runs("", chunk.inputs)):
                then, now = take_rows(stored[run][0].values, stored[run][1]), take_rows(chunk.values, row)
                if then.keys() != now.keys() or not all(_equal(then[name], now[name]) for name in now):
                    return False
    return True


def _equal(then: np.ndarray, now: np.ndarray) -> bool:
    return np.array_equal(then, now, equal_nan=np.asarray(then).dtype.kind == np.asarray(now).dtype.kind == "f")


def _what_differs(changed: list[Chunk], saved: list[Chunk]) -> str:
    if not changed:
        held = saved[0].group or "no settings"
        return f"none of its settings ({held}) is in this one. Choose another folder, or keep an earlier setting"
    where, then = f" (at {changed[0].group})" * bool(changed[0].group), changed[0].environment
    old = ", ".join(f"{name} {then[name]}" for name, now in list_versions().items() if then[name] != now)
    cause = f", or it gives other numbers than it did with {old}" * bool(old)
    return f"the function or its data has changed{where}{cause}. Choose another folder; load_sweep still reads this one"
