"""A study file: read, checked before any work, and run."""

import difflib
import inspect
import pkgutil
import runpy
import sys
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jswarm.sweeps.ablation import ablate
from jswarm.sweeps.comparison import Better
from jswarm.sweeps.settings import expand_grid
from jswarm.sweeps.sweep import sweep


class StudyReport(BaseModel):
    """The section `[report]`: what to compare."""

    model_config = ConfigDict(extra="forbid", strict=True)
    value: str | None = Field(default=None, description="a column's name")
    better: Better = Field(default="lower", description="'lower' or 'higher'")
    baseline: str | int | float | dict | None = Field(default=None, description="a method's value or settings")
    within: str | list[str] = Field(default=[], description="a setting's name, or a list of them")

    @property
    def blocks(self) -> list[str]:
        return [self.within] if isinstance(self.within, str) else self.within


class Study(BaseModel):
    """The keys of a study file. Each description ends the sentence "It must be ..."."""

    model_config = ConfigDict(extra="forbid", strict=True)
    function: str | None = Field(default=None, description='text such as "experiment.py:run"')
    suite: str | None = Field(default=None, description='"bbob", or text such as "problems.py:suite"')
    seeds: int | list[int] = Field(default=10, description="a count or a list")
    static: list[str] = Field(default=[], description="a list of names")
    traced: list[str] = Field(default=[], description="a list of names")
    width: int | None = Field(default=None, description="a whole number")
    workers: int | None = Field(default=None, description="a whole number")
    float64: bool = Field(default=False, description="true or false")
    grid: dict[str, Any] = Field(default={}, description="a section, [grid]")
    methods: list[dict[str, Any]] = Field(default=[], description="written as [[methods]], once for each method")
    ablation: dict[str, dict[str, Any]] = Field(default={}, description='a section of "part" = { setting = off }')
    report: StudyReport = Field(default=StudyReport(), description="a section, [report]")

    @property
    def grids(self) -> list[dict[str, Any]]:
        """A grid for each method, and then for each part of an ablation."""
        whole = [self.grid | method for method in self.methods or [{}]]
        return [_freeze(grid) for grid in (*whole, *(whole[0] | off for off in self.ablation.values()))]

    @property
    def settings(self) -> list[dict[str, Any]]:
        return [{name: item.value for name, item in setting.items()} for setting in expand_grid(self.grids)]

    def with_defaults(self, report: dict[str, Any], **keys: Any) -> "Study":
        """The same study, with these entries where its file has none."""
        given = self.model_dump(exclude_unset=True)
        return Study.model_validate(keys | given | {"report": report | given.get("report", {})})

    def run(self, function: Callable[..., Any], **options: Any) -> pd.DataFrame:
        """The table of the study's runs. `options` are those of `sweep`."""
        options |= {"static": self.static, "traced": self.traced, "width": self.width, "workers": self.workers}
        with jax.enable_x64(self.float64 or jax.config.jax_enable_x64):
            if self.ablation:
                return ablate(function, _freeze(self.ablation), self.seeds, self.grids[0], **options).runs
            return sweep(function, self.seeds, self.grids, **options)


def read_study(path: Path) -> Study:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        study = Study.model_validate(content)
    except ValidationError as error:
        raise ValueError(_explain(error.errors()[0])) from None
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML file in UTF-8: {error}") from error
    if not content:
        raise ValueError(f"{path} is empty; a study needs at least a [grid] of settings")
    if len({"value", "better"} & study.report.model_fields_set) == 1:
        raise ValueError('[report] needs both a value to compare and better = "lower" or "higher"')
    if study.function and study.suite:
        raise ValueError("a study has a function or a suite, not both; a suite's functions are listed under [grid]")
    if study.workers and not (study.function or study.suite):
        raise ValueError("workers is for a function or a suite in plain Python; training uses every core without it")
    if study.ablation and len(study.methods) > 1:
        raise ValueError("an [ablation] takes one method apart, so it cannot go with several [[methods]]")
    if study.ablation and study.function and not study.report.value:
        raise ValueError("an [ablation] of your own function needs a value and better in [report]")
    if not study.suite:
        refuse_unknown(study.report.blocks, [name for grid in study.grids for name in grid], "the grid")
    return study


def load_function(study: Study, folder: Path) -> Callable[..., Any]:
    """The study's own function, once it is known to take the study's settings."""
    function = load_named(str(study.function), folder)
    parameters = list(inspect.signature(function).parameters.values())[1:]
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        for grid in study.grids:
            refuse_unknown(grid, [parameter.name for parameter in parameters], str(study.function))
    return function


def load_named(reference: str, folder: Path) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ValueError(f'a function must be written "file.py:name" or "package.module:name", not {reference!r}')
    # As for a script, its neighbours can be imported.
    sys.path.insert(0, str((folder / source).parent.resolve()))
    if source.endswith(".py"):
        # Unlike an import, this makes Dask send the code itself, so workers need no copy of the file.
        contents = runpy.run_path(str(folder / source))
    else:
        try:
            contents = vars(pkgutil.resolve_name(source))
        except ModuleNotFoundError as error:
            raise ValueError(f"cannot import {source}: {error}") from error
    refuse_unknown([name], [key for key, value in contents.items() if callable(value)], source)
    return contents[name]


def refuse_unknown(names: Collection[Any], valid: Collection[str], owner: str) -> None:
    """Refuse the first name that is not valid, and offer the nearest that is."""
    for name in names:
        if name not in valid:
            if name in Study.model_fields:
                raise ValueError(f"{name!r} belongs at the top of the study, above the first [section]")
            nearest = difflib.get_close_matches(str(name).lower(), valid, n=1, cutoff=0.5)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(valid) or 'none'}"
            raise ValueError(f"{owner} has no {name!r}; {advice}")


def _explain(error: Mapping[str, Any]) -> str:
    name, *inner = error["loc"]
    owner, fields = "a study", Study.model_fields
    if name == "report" and inner:
        name, owner, fields = inner[0], "[report]", StudyReport.model_fields
    refuse_unknown([name], fields, owner)
    return f"{name} must be {fields[name].description}, not {error['input']!r}"


def with_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null, so a study writes "none"."""
    return {name: None if isinstance(value, str) and value == "none" else value for name, value in settings.items()}


def _freeze(value: Any) -> Any:
    """Makes lists into tuples, which models can hash."""
    if isinstance(value, dict):
        return {name: _freeze(item) for name, item in value.items()}
    return tuple(map(_freeze, value)) if isinstance(value, list) else value
