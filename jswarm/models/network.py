"""One way to call any Flax model."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import jax

from jswarm.core.tracing import Keyed

type Variables = dict[str, Any]

# The usual names of the switch between training and evaluation, and their values in training.
TRAINING_SWITCHES = {"train": True, "training": True, "is_training": True, "deterministic": False}


@dataclasses.dataclass(frozen=True)
class Network:
    """A model with its training and evaluation arguments. Equal networks share a compilation."""

    _model: Keyed
    train_kwargs: tuple[tuple[str, Any], ...]
    eval_kwargs: tuple[tuple[str, Any], ...]

    @classmethod
    def of(
        cls, model: Any, train_kwargs: Mapping[str, Any] | None = None, eval_kwargs: Mapping[str, Any] | None = None
    ) -> "Network":
        """Wraps a linen or NNX model. By default an argument such as `train` or `deterministic` is set for you."""
        if isinstance(model, Network):
            return model
        if "flax.nnx" in sys.modules and isinstance(model, sys.modules["flax.nnx"].Module):
            from jswarm.models.nnx import NNXModel

            model = NNXModel(model)
        if isinstance(model, type) or not (hasattr(model, "init") and hasattr(model, "apply")):
            raise ValueError(f"model must be an instance of a Flax module, not {model!r}")
        accepted = inspect.signature(model).parameters if callable(model) else {}
        switches = {name: value for name, value in TRAINING_SWITCHES.items() if name in accepted}
        if train_kwargs is None:
            train_kwargs = switches
        if eval_kwargs is None:
            eval_kwargs = {name: not value for name, value in switches.items()}
        return cls(Keyed.of(model), tuple(train_kwargs.items()), tuple(eval_kwargs.items()))

    @property
    def model(self) -> Any:
        return self._model.value

    def init(self, key: jax.Array, x: jax.Array) -> Variables:
        """New variables for inputs like `x`."""
        return dict(self.model.init({"params": key, "dropout": key}, x, **dict(self.eval_kwargs)))

    def predict(self, variables: Variables, x: jax.Array) -> Any:
        """The outputs in evaluation mode."""
        return self.model.apply(variables, x, **dict(self.eval_kwargs))

    def forward(self, variables: Variables, x: jax.Array, key: jax.Array) -> tuple[Any, Variables]:
        """The outputs in training mode, and the variables with their running statistics updated."""
        mutable = [name for name in variables if name != "params"]
        # Flax serves a stream of any other name from "params".
        rngs = {"params": key, "dropout": key}
        outputs, changed = self.model.apply(variables, x, rngs=rngs, mutable=mutable, **dict(self.train_kwargs))
        return outputs, {**variables, **changed}
