"""Switching the parts of a method off, one at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jswarm.sweeps.comparison import UNCLEAR, Better, compare
from jswarm.sweeps.settings import expand_grid
from jswarm.sweeps.statistics import NOTHING, WITHOUT
from jswarm.sweeps.sweep import sweep

type Parts = Sequence[str] | Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Ablation:
    """The runs of a method with each part off. `runs` is a sweep's table with the extra setting `without`."""

    runs: pd.DataFrame
    within: list[str]

    def effects(self, value: str, *, better: Better) -> pd.DataFrame:
        """What removing each part does to `value`, as `compare` reports it: the part helps if removal loses."""
        effects = compare(self.runs, value, better=better, by=WITHOUT, baseline=NOTHING, within=self.within)
        effects = effects.drop(columns="baseline").rename(columns={"method": WITHOUT, "verdict": "the_part"})
        effects[WITHOUT] = effects[WITHOUT].str.removeprefix(f"{WITHOUT} ")
        effects.attrs["value"] = value
        return effects.replace({"the_part": {"worse": "helps", "better": "hurts", UNCLEAR: "no clear effect"}})


def ablate(
    function: Callable[..., Any],
    parts: Parts,
    seeds: int | Iterable[int],
    grid: Mapping[str, Any] | None = None,
    **options: Any,
) -> Ablation:
    """Run a method whole, and then without each of its parts, on the same seeds.

    Args:
        function: As in `sweep`.
        parts: Names of boolean settings, each True except in its own turn; or a dict from each part's name to the
            settings that switch it off, such as `{"speed limit": {"max_velocity": float("inf")}}`.
        seeds: As in `sweep`.
        grid: The settings of the whole method. Where one has several values, the effects are reported for each.
        **options: Those of `sweep`.

    Example:
        >>> def run(key, noise, bias):
        ...     return {"error": noise * jax.random.uniform(key) + bias * 2.0}
        >>> jswarm.ablate(run, ["noise", "bias"], seeds=16).effects("error", better="lower")["wins"].tolist()
        [16, 16]
    """
    whole = dict(grid or {})
    if not isinstance(parts, Mapping):
        names = [parts] if isinstance(parts, str) else parts
        whole = {**dict.fromkeys(names, True), **whole}
        parts = {name: {name: False} for name in names}
    within = [name for name, values in whole.items() if len(expand_grid({name: values})) > 1]
    if not parts:
        raise ValueError("an ablation needs at least one part")
    for part, changes in parts.items():
        if part == NOTHING or not isinstance(changes, Mapping) or len(expand_grid(changes)) != 1:
            raise ValueError(f"the part {part!r} needs a name of its own, and one value for each setting it changes")
        if shared := [name for name in changes if name in within]:
            raise ValueError(f"the part {part!r} changes {shared[0]}, which has several values in the grid")
    runs = sweep(function, seeds, [whole, *({**whole, **changes} for changes in parts.values())], **options)
    runs.insert(1, WITHOUT, np.repeat([NOTHING, *parts], len(runs) // (len(parts) + 1)))
    runs.attrs["settings"] = [*within, WITHOUT]
    return Ablation(runs, within)
