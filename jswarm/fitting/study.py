"""A study file: read, and checked before any work."""

import difflib
import inspect
import pkgutil
import runpy
import sys
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jswarm.sweeps.comparison import sign_of

_KEYS: dict[str, tuple[type | tuple[type, ...], str]] = {
    "function": (str, 'text such as "experiment.py:run"'),
    "seeds": ((int, list), "a count or a list"),
    "static": (list, "a list of names"),
    "traced": (list, "a list of names"),
    "width": (int, "a whole number"),
    "grid": (dict, "a section, [grid]"),
    "methods": (list, "written as [[methods]], once for each method"),
    "ablation": (dict, "a section, [ablation]"),
    "report": (dict, "a section, [report]"),
}
_REPORT_KEYS: dict[str, tuple[type | tuple[type, ...], str]] = {
    "value": (str, "a column's name"),
    "better": (str, '"lower" or "higher"'),
    "baseline": ((str, int, float, dict), "a method's value or settings"),
    "within": ((str, list), "a setting's name, or a list of them"),
}


@dataclass(frozen=True)
class Study:
    """`grids` has a grid for each method. `function` is None for the built-in one, which trains a network."""

    function: Callable[..., Any] | None
    seeds: Any
    grids: list[dict[str, Any]]
    parts: dict[str, dict[str, Any]]
    report: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)


def read_study(path: Path) -> Study:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML file in UTF-8: {error}") from error
    if not content:
        raise ValueError(f"{path} is empty; a study needs at least a [grid] of settings")
    _check_section(content, _KEYS, "a study")
    report = content.get("report", {})
    _check_section(report, _REPORT_KEYS, "[report]")
    if ("value" in report) != ("better" in report):
        raise ValueError('[report] needs both a value to compare and better = "lower" or "higher"')
    sign_of(report.get("better", "lower"))

    methods, parts = content.get("methods") or [{}], content.get("ablation", {})
    if not all(isinstance(method, dict) for method in methods):
        raise ValueError(f"methods must be {_KEYS['methods'][1]}")
    if not all(isinstance(changes, dict) for changes in parts.values()):
        raise ValueError('each part in [ablation] needs the settings that switch it off: "name" = { setting = value }')
    if parts and len(methods) > 1:
        raise ValueError("an [ablation] takes one method apart, so it cannot go with several [[methods]]")
    grids = [_freeze({**content.get("grid", {}), **method}) for method in methods]
    parts = {name: _freeze(changes) for name, changes in parts.items()}
    names = [name for grid in (*grids, *parts.values()) for name in grid]

    function = _load_function(content["function"], path.parent) if "function" in content else None
    if function is not None:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            refuse_unknown(names, [parameter.name for parameter in parameters], content["function"])
        if parts and "value" not in report:
            raise ValueError("an [ablation] of your own function needs a value and better in [report]")
    within = report.get("within", [])
    refuse_unknown([within] if isinstance(within, str) else within, names, "the grid")
    options: dict[str, Any] = {name: content[name] for name in ("static", "traced", "width") if name in content}
    return Study(function, content.get("seeds", 10), grids, parts, report, options)


def refuse_unknown(names: Collection[Any], valid: Collection[str], owner: str) -> None:
    """Refuse the first name that is not valid, and offer the nearest that is."""
    for name in names:
        if name not in valid:
            if name in _KEYS and owner != "a study":
                raise ValueError(f"{name!r} belongs at the top of the study, above the first [section]")
            nearest = difflib.get_close_matches(str(name).lower(), valid, n=1, cutoff=0.5)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(valid) or 'none'}"
            raise ValueError(f"{owner} has no {name!r}; {advice}")


def _check_section(section: Mapping[str, Any], keys: Mapping[str, tuple[Any, str]], owner: str) -> None:
    refuse_unknown(section, keys, owner)
    for name, value in section.items():
        kind, description = keys[name]
        if not isinstance(value, kind):
            raise ValueError(f"{name} must be {description}, not {value!r}")


def _freeze(grid: Mapping[str, Any]) -> dict[str, Any]:
    """Make the lists within a setting's values into tuples, which models can hash."""

    def freeze(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: freeze(item) for name, item in value.items()}
        return tuple(map(freeze, value)) if isinstance(value, list) else value

    return freeze(dict(grid))


def _load_function(reference: str, folder: Path) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ValueError(f'function must be written "file.py:name" or "package.module:name", not {reference!r}')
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
