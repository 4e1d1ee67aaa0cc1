"""What a study runs when it names a suite: `benchmark`, with each method made from its name and settings."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jswarm.fitting.bbob import bbob
from jswarm.fitting.benchmark import Suite, name_bbob, solve, solve_in_python
from jswarm.fitting.study import Study, load_named, refuse_unknown, with_none
from jswarm.swarm.clpso import clpso
from jswarm.swarm.cso import cso
from jswarm.swarm.pso import default_swarm, pso, smpso
from jswarm.swarm.staging import cma

_PROBLEM = ("dimensions", "evaluations", "function")
_MAKERS: dict[str, Callable[..., Any]] = {make.__name__: make for make in (default_swarm, pso, smpso, clpso, cso, cma)}


def prepare_suite(study: Study, folder: Path) -> tuple[Study, Callable[..., Any]]:
    """The study with its defaults filled in, and its function."""
    grid = {"dimensions": 10, "evaluations": 10_000, "method": "default"} | study.grid
    suite: Suite = bbob if study.suite == "bbob" else load_named(str(study.suite), folder)
    if any("function" in method for method in study.methods) or not (suite is bbob or "function" in grid):
        raise ValueError("list the suite's functions once, under [grid], as in function = [1, 2, 3]")
    if suite is bbob:
        if study.workers:
            raise ValueError("workers is for a suite in plain Python; the traced BBOB uses every core without it")
        listed = grid.get("function")
        grid["function"] = name_bbob(listed if isinstance(listed, list | None) else [listed])
    traced = [*study.traced, *["function"] * (suite is bbob)]
    study = study.with_defaults({"value": "error", "better": "lower", "within": list(_PROBLEM)}, float64=True)
    study = study.model_copy(update={"grid": grid, "traced": traced})
    makers = _MAKERS | {"default": lambda: None}
    for settings in study.settings:
        if ":" in (name := str(settings["method"])) and name not in makers:
            makers[name] = load_named(name, folder)
        refuse_unknown([name], makers, "the list of methods")
        try:
            _make(makers, **{key: value for key, value in settings.items() if key not in _PROBLEM})
        except TypeError as error:
            raise ValueError(f"the method {name} cannot be made with these settings: {error}") from None
    return study, functools.partial(_run_in_python if study.workers else _run, suite, makers)


def _make(makers: Mapping[str, Callable[..., Any]], method: str, **settings: Any) -> Any:
    return makers[method](**with_none(settings))


def _run(suite: Suite, makers: Mapping[str, Callable[..., Any]], key: Any, **settings: Any) -> dict[str, Any]:
    problem = {name: settings.pop(name) for name in _PROBLEM}
    return solve(suite, key, method=_make(makers, **settings), **problem)


def _run_in_python(
    suite: Suite, makers: Mapping[str, Callable[..., Any]], seed: int, **settings: Any
) -> dict[str, Any]:
    problem = {name: settings.pop(name) for name in _PROBLEM}
    return solve_in_python(suite, seed, method=_make(makers, **settings), **problem)
