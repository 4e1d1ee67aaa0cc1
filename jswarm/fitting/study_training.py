"""What a study runs when it names no function: split a data set, train an MLP, perhaps prune it, and score it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jswarm.data.builtin import BUILT_IN
from jswarm.data.tables.problem import read_problem
from jswarm.fitting.held_out import HeldOut
from jswarm.fitting.study import Study, refuse_unknown, with_none
from jswarm.models.mlp import MLP
from jswarm.training.path import prune_path
from jswarm.training.recipe import PRESETS, Recipe
from jswarm.training.train import train
from jswarm.training.trainers import TRAINERS, named_trainer

_SETTINGS_OF = {name: named.settings for name, named in TRAINERS.items() if "studies" in named.uses}
_TRAINING = ("steps", "evaluations", "loss", "batch_size", "weight_decay", "patience")
_DATA = ("data", "target", "task")
_PRUNING = (*(field.name for field in dataclasses.fields(Recipe)), "batch_size")  # type: ignore[arg-type]
_COMMON = (*_DATA, "trainer", "hidden", "activation", "prune")
_TEXT = (*_DATA, "trainer", "activation", "loss", "walls", "neighbourhood", "toward", "prune", "criterion", "pick")


def prepare_training(study: Study, folder: Path, note: Callable[[str], None]) -> tuple[Study, Callable[..., Any]]:
    """The study with its defaults filled in, and its function. The data's paths are relative to `folder`."""
    tables = {}
    for settings in study.settings:
        _check(settings)
    for data, target, task in dict.fromkeys(map(_source, study.settings)):
        problem = read_problem(data, folder=folder, target=target, task=task)
        if data not in BUILT_IN:
            note(" ".join([f"{data}: {problem.target.task} of {problem.target.name!r}.", *problem.describe()]))
        tables[data, target, task] = HeldOut.of(problem)
    report = {"value": "score", "better": "higher", "within": list(_DATA)}
    # The arrays travel with the function, so a Dask worker needs no copy of the files.
    return study.with_defaults(report), functools.partial(_run, tables)


def _source(settings: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(str(settings[name]) if name in settings else None for name in _DATA)


def _preset(settings: Mapping[str, Any]) -> str | None:
    prune = settings.get("prune", False)
    if isinstance(prune, bool):
        return "default" if prune else None
    if prune not in PRESETS:
        raise ValueError(f"prune is true, false or a preset ({', '.join(PRESETS)}), not {prune!r}")
    return prune


def _check(settings: Mapping[str, Any]) -> None:
    trainer = settings.get("trainer", "smpso")
    refuse_unknown([trainer], _SETTINGS_OF, "the list of trainers")
    preset = _preset(settings)
    own = [*_COMMON, *(_PRUNING if preset else _TRAINING), *_SETTINGS_OF[trainer]]
    for name, value in settings.items():
        if name not in own and name in (*_PRUNING, *_TRAINING):
            raise ValueError(f"{name!r} applies only {'without' if preset else 'with'} prune = true")
        if name not in own and any(name in names for names in _SETTINGS_OF.values()):
            raise ValueError(f"{trainer} has no {name!r}; give each trainer its own settings under [[methods]]")
        refuse_unknown([name], own, f"training with {trainer}")
        word_allowed = name in _TEXT or value in ("none", "auto") or (name, value) == ("spread", "model")
        if isinstance(value, str) and not word_allowed:
            raise ValueError(f"{name} cannot be the text {value!r}; write numbers, true and false without quotes")
        if name in ("bounds", "spread") and isinstance(value, int | float) and (name == "bounds" or value < 0):
            raise ValueError(f"a list holds a setting's values, so write one range as {name} = [[-1, 1]]")
    if "data" not in settings:
        raise ValueError('a study needs data = "iris", "wisconsin" or a table\'s path in its [grid], or a function')
    # A run sees its floats only as tracers, so their values are checked here.
    named_trainer(trainer, preset or "default", **_pick(settings, *_SETTINGS_OF[trainer]))


def _pick(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return with_none({name: settings[name] for name in names if name in settings})


def _run(tables: Mapping[tuple, HeldOut], key: jax.Array, **given: Any) -> dict[str, Any]:
    table, trainer, preset = tables[_source(given)], given.get("trainer", "smpso"), _preset(given)
    model = MLP(outputs=table.outputs, **_pick(given, "hidden", "activation"))
    optimizer = named_trainer(trainer, preset or "default", **_pick(given, *_SETTINGS_OF[trainer]))
    (training, score), key = table.draw(key), jax.random.fold_in(key, 1)
    if preset:
        path = prune_path(model, training, key, optimizer=optimizer, preset=preset, **_pick(given, *_PRUNING))
        stage, history = path.stage(), path.history
        variables, loss = stage.variables, stage.loss
        # A layer of one unit cannot be cut, so the path does not count it.
        size: dict[str, Any] = {"units": stage.widths.sum() + model.hidden.count(1), "parameters": stage.parameters}
    else:
        fit = train(model, training, key, optimizer=optimizer, **_pick(given, *_TRAINING))
        variables, loss, history = fit.variables, fit.loss, fit.history
        size = {"units": sum(model.hidden), "parameters": sum(leaf.size for leaf in jax.tree.leaves(variables))}
    curves = {"loss_curve": history["loss"], "evaluation_curve": history["evaluations"]}
    spent = history["evaluations"][-1]
    return {"score": score(model.apply, variables), "training_loss": loss, **size, "evaluations_used": spent, **curves}
