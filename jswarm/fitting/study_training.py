"""What a study runs when it names no function: split a data set, train an MLP, perhaps prune it, and score it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jswarm
from jswarm.data.builtin import BUILT_IN
from jswarm.data.tables.encoding import Encoder
from jswarm.data.tables.problem import pose
from jswarm.data.tables.files import open_table
from jswarm.fitting.study import Study, StudyReport, refuse_unknown
from jswarm.swarm.mutations import Mutations
from jswarm.training.recipe import PRESETS, Recipe, named_trainer

_SWARMS = ("pso", "smpso", "clpso", "cso")
_GRADIENTS = {"adam": optax.adam, "sgd": optax.sgd}
_GRADIENT_SETTINGS = {"adam": ["learning_rate", "b1", "b2"], "sgd": ["learning_rate", "momentum", "nesterov"]}
_TRAINERS = (*_SWARMS, *_GRADIENTS, "hybrid")
_TRAINING = ("steps", "evaluations", "loss", "batch_size", "weight_decay", "patience")
_DATA = ("data", "target", "task")
_PRUNING = (*(field.name for field in dataclasses.fields(Recipe)), "batch_size")  # type: ignore[arg-type]
_COMMON = (*_DATA, "trainer", "hidden", "activation", "prune")
_TEXT = (*_DATA, "trainer", "activation", "loss", "walls", "neighbourhood", "toward", "prune", "criterion", "pick")


def prepare_training(study: Study, folder: Path, note: Callable[[str], None]) -> tuple[Callable[..., Any], StudyReport]:
    """The study's function and report. It checks the settings and reads the data, at paths relative to `folder`."""
    sets = {}
    for settings in study.settings:
        _check(settings)
        if (source := _source(settings)) not in sets:
            sets[source] = _read(folder, note, *source)
    report = {"value": "score", "better": "higher", "within": list(_DATA)} | study.report.model_dump(exclude_unset=True)
    # The arrays travel with the function, so a Dask worker needs no copy of the files.
    return functools.partial(_run, sets), StudyReport.model_validate(report)


def _source(settings: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(str(settings[name]) if name in settings else None for name in _DATA)


def _preset(settings: Mapping[str, Any]) -> str | None:
    prune = settings.get("prune", False)
    if isinstance(prune, bool):
        return "default" if prune else None
    if prune not in PRESETS:
        raise ValueError(f"prune is true, false or a preset ({', '.join(PRESETS)}), not {prune!r}")
    return prune


def _settings_of(trainer: str) -> list[str]:
    if trainer in _GRADIENTS:
        return _GRADIENT_SETTINGS[trainer]
    if trainer == "hybrid":
        return [*_settings_of("pso"), "learning_rate", "updates"]
    classes = [type(getattr(jswarm, trainer)()), *([Mutations] if trainer == "smpso" else [])]
    names = [field.name for kind in classes for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return [name for name in names if name not in ("mutations", "devices")]


def _check(settings: Mapping[str, Any]) -> None:
    trainer = settings.get("trainer", "smpso")
    refuse_unknown([trainer], _TRAINERS, "the list of trainers")
    preset = _preset(settings)
    own = [*_COMMON, *(_PRUNING if preset else _TRAINING), *_settings_of(trainer)]
    for name, value in settings.items():
        if name not in own and name in (*_PRUNING, *_TRAINING):
            raise ValueError(f"{name!r} applies only {'without' if preset else 'with'} prune = true")
        if name not in own and any(name in _settings_of(other) for other in _TRAINERS):
            raise ValueError(f"{trainer} has no {name!r}; give each trainer its own settings under [[methods]]")
        refuse_unknown([name], own, f"training with {trainer}")
        word_allowed = name in _TEXT or value in ("none", "auto") or (name, value) == ("spread", "model")
        if isinstance(value, str) and not word_allowed:
            raise ValueError(f"{name} cannot be the text {value!r}; write numbers, true and false without quotes")
        if name in ("bounds", "spread") and isinstance(value, int | float) and (name == "bounds" or value < 0):
            raise ValueError(f"a list holds a setting's values, so write one range as {name} = [[-1, 1]]")
    if "data" not in settings:
        raise ValueError('a study needs data = "iris", "wisconsin" or a table\'s path in its [grid], or a function')


def _read(
    folder: Path, note: Callable[[str], None], data: str, target: str | None, task: str | None
) -> tuple[np.ndarray, np.ndarray]:
    if data in BUILT_IN:
        if target or task:
            raise ValueError(f"{data} is built in, and takes no target or task")
        return jswarm.load_dataset(data)
    if not (folder / data).is_file():
        raise FileNotFoundError(f"data is {', '.join(BUILT_IN)} or a table's path, and {folder / data} is not a file")
    problem = pose(open_table(folder / data), target=target, task=task)
    left_out = [f"{name!r} is left out: {reason}." for name, reason in problem.left_out.items()]
    note(" ".join([f"{data}: {problem.target.task} of {problem.target.name!r}.", *left_out, *problem.notes]))
    # This scaling only makes float32 safe. Each run scales again, and fills the gaps, from its training rows alone.
    encoder = Encoder.learn(problem.columns)
    frame = pd.DataFrame({name: np.asarray(column) for name, column in problem.columns.items()})
    x = (encoder.expand(frame) - encoder.mean) / encoder.scale
    return x.astype(np.float32), problem.target.learn(problem.y).encode(problem.y)


def _make_optimizer(trainer: str, preset: str | None, settings: dict[str, Any]) -> Any:
    if preset and trainer in ("pso", "smpso"):
        return named_trainer(trainer, preset, **settings)
    if trainer in _SWARMS:
        return getattr(jswarm, trainer)(**settings)
    rate = settings.pop("learning_rate", 0.01)
    if trainer in _GRADIENTS:
        return _GRADIENTS[trainer](rate, **settings)
    usual = jswarm.hybrid()
    updates = settings.pop("updates", usual.updates)
    return jswarm.hybrid(dataclasses.replace(usual.swarm, **settings), optax.adam(rate), updates)


def _run(sets: Mapping[tuple, tuple[np.ndarray, np.ndarray]], key: jax.Array, **given: Any) -> dict[str, Any]:
    x, y = sets[_source(given)]
    # TOML has no null.
    settings = {**given, **{name: None for name, value in given.items() if isinstance(value, str) and value == "none"}}

    def pick(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names if name in settings}

    trainer, classifies = given.get("trainer", "smpso"), y.dtype.kind == "i"
    model = jswarm.MLP(outputs=int(y.max()) + 1 if classifies else 1, **pick("hidden", "activation"))
    preset = _preset(given)
    optimizer = _make_optimizer(trainer, preset, pick(*_settings_of(trainer)))
    split_key, train_key = jax.random.split(key)
    training, (x_test, y_test) = jswarm.split(split_key, x, y)
    if preset:
        options = pick(*_PRUNING)
        path = jswarm.prune_path(model, training, train_key, optimizer=optimizer, preset=preset, **options)
        stage, history = path.stage(), path.history
        variables, loss, units, parameters = stage.variables, stage.loss, stage.widths.sum(), stage.parameters
        # A layer of one unit cannot be cut, so the path does not count it.
        units += model.hidden.count(1)
    else:
        fit = jswarm.train(model, training, train_key, optimizer=optimizer, **pick(*_TRAINING))
        variables, loss, history, units = fit.variables, fit.loss, fit.history, sum(model.hidden)
        parameters = sum(leaf.size for leaf in jax.tree.leaves(variables))
    outputs = model.apply(variables, x_test)
    error = jnp.mean(outputs.argmax(-1) != y_test) if classifies else jnp.mean((outputs - y_test) ** 2) / y_test.var()
    return {
        "score": 1 - error,
        "training_loss": loss,
        "units": units,
        "parameters": parameters,
        "evaluations_used": history["evaluations"][-1],
        "loss_curve": history["loss"],
        "evaluation_curve": history["evaluations"],
    }
