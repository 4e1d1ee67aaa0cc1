"""Matches the chunks in a folder to the runs that a sweep asks for, and refuses those of another study."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from jswarm.sweeps.plan import Plan
from jswarm.sweeps.program import list_versions
from jswarm.sweeps.settings import naming_advice
from jswarm.sweeps.store import Origin, Record, Store, identify_runs, select_rows


@dataclass(frozen=True)
class Saved:
    """What a folder holds of one plan, and the rows of the plan that are still to run."""

    parts: list[tuple[np.ndarray, dict[str, np.ndarray]]]
    origins: list[Origin]
    missing: np.ndarray
    width: int | None


def find_saved(store: Store, plans: list[Plan], width: int | None) -> list[Saved]:
    for plan in plans:
        for name, item in plan.group.static.items():
            if " at 0x" in str(item.label):
                raise ValueError(f"a value of {name} has no name that a later run would know: {naming_advice(name)}")
    by_group: dict[str, list[Record]] = defaultdict(list)
    for record in store.read():
        by_group[record.origin.group].append(record)
    if by_group and not any(plan.group.name in by_group for plan in plans):
        held = min(by_group) or "no settings"
        raise ValueError(
            f"{store.name} holds a different study: none of its settings ({held}) is in this one. "
            "Choose another folder, or keep an earlier setting in the grid"
        )
    saved = [_match(plan, by_group[plan.group.name], width, store.name) for plan in plans]
    store.create()
    return saved


def _match(plan: Plan, records: list[Record], width: int | None, folder: str) -> Saved:
    wanted = {run: row for row, run in enumerate(identify_runs(plan.inputs))}
    parts, origins = [], []
    for record in records:
        if record.origin.digest != plan.digest:
            raise ValueError(
                f"{folder} holds a different study: {_what_changed(record.origin)}. Choose another folder; "
                "jswarm.load_sweep still reads this one"
            )
        if width not in (None, record.origin.width):
            raise ValueError(
                f"{folder} was run with width={record.origin.width}, and width={width} would round otherwise"
            )
        runs = enumerate(identify_runs(record.inputs))
        if places := {row: plan.places[wanted.pop(run)] for row, run in runs if run in wanted}:
            parts.append(select_rows(record, places))
            origins.append(record.origin)
    return Saved(parts, origins, np.array(list(wanted.values()), int), records[0].origin.width if records else width)


def _what_changed(origin: Origin) -> str:
    where = f" (at {origin.group})" if origin.group else ""
    old = {name: origin.environment[name] for name, now in list_versions().items() if origin.environment[name] != now}
    versions = ", ".join(f"{name} {version}" for name, version in old.items())
    return f"the function or its data has changed{where}" + (
        f", perhaps because it was run with {versions}" * bool(old)
    )
