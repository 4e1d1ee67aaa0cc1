"""The ways of training, and the one list of their names."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal

import optax

from jswarm.swarm.clpso import clpso
from jswarm.swarm.cso import cso
from jswarm.swarm.mutations import Mutations
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.pso import pso, smpso
from jswarm.training.trainers.base import Trainer
from jswarm.training.trainers.gradient import Gradient
from jswarm.training.trainers.hybrid import hybrid
from jswarm.training.trainers.readout import readout
from jswarm.training.trainers.swarm import Search

type AnyTrainer = Optimizer | Trainer | optax.GradientTransformation | optax.MultiSteps
type Use = Literal["tables", "images", "studies"]

_PAPER_SWARM = {"inertia": 0.9, "cognitive": 2.0, "social": 2.0, "max_velocity": 0.5, "spread": (-1.0, 1.0)}


@dataclasses.dataclass(frozen=True)
class Named:
    """How to make a trainer, what offers it by name, and its settings in the paper's preset."""

    make: Callable[..., AnyTrainer]
    uses: tuple[Use, ...]
    paper: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> list[str]:
        """The names that `make` takes."""
        parameters = inspect.signature(self.make).parameters
        names = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
        if len(names) == len(parameters):
            return names
        made = self.make()
        classes: list[Any] = [type(getattr(made, "swarm", made)), *([Mutations] if self.make is smpso else [])]
        return list(dict.fromkeys([*names, *(field.name for kind in classes for field in dataclasses.fields(kind))]))


def _adam(learning_rate: Any = 0.01, b1: Any = 0.9, b2: Any = 0.999) -> AnyTrainer:
    return optax.adam(learning_rate, b1, b2)


def _sgd(learning_rate: Any = 0.01, momentum: Any = None, nesterov: bool = False) -> AnyTrainer:
    return optax.sgd(learning_rate, momentum, nesterov)


def _gradient(learning_rate: Any = 0.03, momentum: Any = None) -> AnyTrainer:
    return _adam(learning_rate) if momentum is None else _sgd(learning_rate, momentum)


def _hybrid(learning_rate: Any = 0.01, updates: int = 10, **settings: Any) -> AnyTrainer:
    return hybrid(hybrid().swarm.replace(**settings), _adam(learning_rate), updates)


def _readout(particles: int = 10, dropout: Any = 0.003, **settings: Any) -> AnyTrainer:
    return readout(pso(particles, **settings), dropout=dropout)


TRAINERS = {
    "smpso": Named(smpso, ("tables", "studies"), _PAPER_SWARM | {"toward": "origin"}),
    "pso": Named(pso, ("tables", "studies"), _PAPER_SWARM),
    "clpso": Named(clpso, ("studies",)),
    "cso": Named(cso, ("studies",)),
    "hybrid": Named(_hybrid, ("tables", "images", "studies")),
    "gradient": Named(_gradient, ("tables", "images"), {"learning_rate": 10.0, "momentum": 0.9}),
    "adam": Named(_adam, ("studies",)),
    "sgd": Named(_sgd, ("studies",)),
    "readout": Named(_readout, ("images",)),
    "swarm": Named(pso, ("images",)),
}


def check_trainer(name: str, use: Use | None = None) -> None:
    offered = [each for each, named in TRAINERS.items() if use is None or use in named.uses]
    if name not in offered:
        raise ValueError(f"unknown trainer {name!r}{f' for {use}' if use else ''}; choose from {', '.join(offered)}")


def named_trainer(name: str, preset: str = "default", **settings: Any) -> AnyTrainer:
    """A trainer such as "smpso", "pso", "gradient" or "hybrid", as a preset has it.

    `settings` go to its swarm, but for `learning_rate` and the like. "gradient" is Adam, or with a `momentum`, as in
    the paper's preset, plain backpropagation. There the swarms start in [-1, 1].

    >>> jswarm.named_trainer("hybrid", particles=16).swarm.particles
    16
    """
    check_trainer(name)
    if preset not in ("default", "paper"):
        raise ValueError(f"unknown preset {preset!r}; choose from default, paper")
    named = TRAINERS[name]
    if unknown := settings.keys() - set(named.settings):
        raise ValueError(f"{name} has no setting {min(unknown)!r}; it takes {', '.join(named.settings)}")
    return named.make(**(named.paper if preset == "paper" else {}) | settings)


def as_trainer(optimizer: AnyTrainer) -> Trainer:
    if isinstance(optimizer, Trainer):
        return optimizer
    return Search(swarm=optimizer) if isinstance(optimizer, Optimizer) else Gradient.of(optimizer)
