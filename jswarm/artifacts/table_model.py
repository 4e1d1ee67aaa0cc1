"""A pruned network together with everything that it needs to read a table and answer in the user's terms."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from jswarm.artifacts import run_folder, storage
from jswarm.data.tables.encoding import Encoder, Target
from jswarm.data.tables.table import Source, Table
from jswarm.models.mlp import MLP

_NETWORK, _SIDECAR = "model.safetensors", "table.json"
_FORMAT, _VERSION = "jswarm-table", 1
_ACTIVATIONS: dict[Any, Any] = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}


@dataclass(frozen=True, eq=False)
class TableModel:
    """What `jswarm fit --out` saves, and what a fitted estimator holds as `model_`.

    Attributes:
        network: A plain `MLP` of the pruned width.
        variables: Its weights.
        encoder: Turns columns into the network's inputs.
        target: The name of what is predicted, and its labels or its scaling.
        offsets: Added to the logits before the largest is taken, to serve a metric such as F1.
        source: How the training file was laid out.
    """

    network: MLP
    variables: Any
    encoder: Encoder
    target: Target
    offsets: np.ndarray
    source: Source = Source()

    @property
    def hidden(self) -> int:
        """The number of hidden units."""
        return sum(self.network.hidden)

    @property
    def parameters(self) -> int:
        """The number of weights and biases."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.variables))

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """The network's outputs for encoded inputs.

        NumPy runs so small a network sooner than JAX could compile it for each width and number of rows.
        """
        x = x.astype(np.float64)
        for depth in range(len(self.network.hidden) + 1):
            layer = self.variables["params"][f"Dense_{depth}"]
            x = _ACTIVATIONS[self.network.activation](x) if depth else x
            x = x @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"])
        return x

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """Class numbers, or values in the target's units."""
        if self.target.labels is None:
            return outputs[:, 0] * self.target.scale + self.target.mean
        return (outputs + self.offsets).argmax(axis=1)

    def predict(self, data: pd.DataFrame | Table) -> np.ndarray:
        """The label or value for each row. Columns are found by name, and others are ignored."""
        decided = self.decide(self.outputs(self._encode(data)))
        return decided if self.target.labels is None else np.asarray(self.target.labels)[decided]

    def predict_proba(self, data: pd.DataFrame | Table) -> np.ndarray:
        """The probability of each of `target.labels`, for each row."""
        if self.target.labels is None:
            raise ValueError(f"the model predicts the number {self.target.name!r}, so it has no probabilities")
        return softmax(self.outputs(self._encode(data)), axis=1)

    def _encode(self, data: pd.DataFrame | Table) -> np.ndarray:
        return self.encoder.encode(self.encoder.parse(data if isinstance(data, Table) else Table(data)))

    def write(self, folder: Path) -> None:
        """Put the model's files into a folder that `run_folder.writing` has opened."""
        storage.save(folder / _NETWORK, self.network, self.variables)
        sidecar = {
            "format": _FORMAT,
            "version": _VERSION,
            "categories": self.encoder.categories,
            "mean": self.encoder.mean.tolist(),
            "scale": self.encoder.scale.tolist(),
            "target": asdict(self.target),
            "offsets": self.offsets.tolist(),
            "source": asdict(self.source),
        }
        (folder / _SIDECAR).write_text(json.dumps(sidecar, indent=2) + "\n")

    def save(self, folder: str | Path, *, replace: bool = False) -> None:
        """Write a folder for `jswarm predict`, `jswarm export` and `load`. It must be new, unless `replace` is set."""
        with run_folder.writing(Path(folder), "table", replace=replace) as staging:
            self.write(staging)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a folder that `jswarm fit --out` or `save` wrote."""
        folder = run_folder.opened(folder, "table")
        sidecar = json.loads((folder / _SIDECAR).read_bytes())
        if (sidecar["format"], sidecar["version"]) != (_FORMAT, _VERSION):
            raise ValueError(f"{folder / _SIDECAR} has version {sidecar['version']}; this jswarm reads {_VERSION}")
        network, variables, _ = storage.load(folder / _NETWORK)
        encoder = Encoder(sidecar["categories"], np.array(sidecar["mean"]), np.array(sidecar["scale"]))
        target = Target(**sidecar["target"])
        return cls(network, variables, encoder, target, np.array(sidecar["offsets"]), Source(**sidecar["source"]))
