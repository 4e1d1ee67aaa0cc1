"""Matches the chunks in a folder to the runs that a sweep asks for, and refuses those of another study."""

from jswarm.sweeps.plan import GroupPlan
from jswarm.sweeps.program import list_versions
from jswarm.sweeps.results import Chunk
from jswarm.sweeps.settings import naming_advice
from jswarm.sweeps.store import SweepFolder


def find_saved(folder: SweepFolder, plans: list[GroupPlan]) -> list[Chunk]:
    """The saved chunks that these plans would make again."""
    for plan in plans:
        for name, label in plan.group.labels.items():
            if " at 0x" in str(label):
                raise ValueError(f"a value of {name} has no name that a later run would know: {naming_advice(name)}")
    saved, by_group = folder.read(), {plan.group.name: plan for plan in plans}
    shared = [chunk for chunk in saved if chunk.group in by_group]
    if saved and not shared:
        raise ValueError(
            f"{folder.name} holds a different study: none of its settings ({saved[0].group or 'no settings'}) is in "
            "this one. Choose another folder, or keep an earlier setting in the grid"
        )
    for chunk in shared:
        if chunk.digest != by_group[chunk.group].digest:
            raise ValueError(
                f"{folder.name} holds a different study: {_what_changed(chunk)}. Choose another folder; "
                "jswarm.load_sweep still reads this one"
            )
    folder.create()
    return shared


def _what_changed(chunk: Chunk) -> str:
    where = f" (at {chunk.group})" if chunk.group else ""
    old = [f"{name} {then}" for name, now in list_versions().items() if (then := chunk.environment[name]) != now]
    return f"the function or its data has changed{where}" + f", perhaps as it ran with {', '.join(old)}" * bool(old)
