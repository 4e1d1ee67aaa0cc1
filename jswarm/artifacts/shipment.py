"""What every export format needs: a network, with the scaling before it and the decision after it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jswarm.models.mlp import MLP
from jswarm.models.network import Variables

# Past this ratio of mean to spread, as with timestamps, float32 inputs would lose what tells rows apart.
_FARTHEST_MEAN = 1e3


@dataclass(frozen=True, kw_only=True, eq=False)
class Shipment:
    """A model ready to leave Python.

    Attributes:
        shape: The shape of one input, and `dtype` its type.
        names: For a table, the name of each input. The network sees `(input - mean) / scale`, and 0 for NaN.
        labels: For a classifier, the classes. It predicts the one with the largest `logits + offsets`.
        output_scale: Otherwise it predicts `outputs * output_scale + output_mean`.
    """

    model: Any
    variables: Variables
    shape: tuple[int, ...]
    dtype: Any = np.float32
    names: list[str] | None = None
    mean: Any = None
    scale: Any = None
    labels: list[Any] | None = None
    offsets: Any = 0.0
    output_mean: float = 0.0
    output_scale: float = 1.0

    @classmethod
    def of_table(cls, table_model: Any) -> "Shipment":
        encoder, target = table_model.encoder, table_model.target
        return cls(
            model=table_model.network,
            variables=table_model.variables,
            shape=encoder.mean.shape,
            dtype=np.float64 if (np.abs(encoder.mean) > _FARTHEST_MEAN * encoder.scale).any() else np.float32,
            names=encoder.names,
            mean=encoder.mean,
            scale=encoder.scale,
            labels=target.labels,
            offsets=0.0 if target.labels is None else table_model.offsets,
            output_mean=target.mean,
            output_scale=target.scale,
        )

    def dense_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The kernel and bias of each layer of an MLP, in order."""
        assert isinstance(self.model, MLP)
        if callable(self.model.activation):
            raise ValueError("an MLP whose activation is a function exports to StableHLO only; give it by name")
        layers = (self.variables["params"][f"Dense_{index}"] for index in range(len(self.model.hidden) + 1))
        return [(np.asarray(layer["kernel"], np.float32), np.asarray(layer["bias"], np.float32)) for layer in layers]
