"""A pruned network together with everything that it needs to read a table and answer in the user's terms."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

from jswarm.artifacts.folder_model import FolderModel
from jswarm.core.formats import Format
from jswarm.data.tables.encoding import Columns, Encoded, Encoder, Target
from jswarm.data.tables.files import open_table
from jswarm.data.tables.table import Dialect, Table
from jswarm.models.mlp import MLP
from jswarm.models.network import Variables

# Version 2 added the ends at which inputs are clipped, and more of the dialect.
_FORMAT = Format("jswarm-table", 2, "a table model's encoding")
_ARRAYS = ("mean", "scale", "low", "high")
_ACTIVATIONS: dict[Any, Any] = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}

type TableLike = pd.DataFrame | Table | str | Path | ArrayLike


@dataclass(frozen=True, eq=False)
class TableModel(FolderModel):
    """What `jswarm fit --out` saves, and what a fitted estimator holds as `model_`.

    Attributes:
        network: A plain `MLP` of the pruned width.
        variables: Its weights.
        encoder: Turns columns into the network's inputs.
        target: The name of what is predicted, and its labels or its scaling.
        offsets: Added to the logits before the largest is taken, to serve a metric such as F1.
        source: How the training file was written.

    >>> x, y = jswarm.load_dataset("iris")
    >>> jswarm.SwarmClassifier(4, trainer="gradient", steps=210).fit(x[::2], y[::2]).model_.save("flowers")
    >>> _ = open("new.csv", "w").write("5.1,3.5,1.4,0.2")
    >>> jswarm.TableModel.load("flowers").predict("new.csv")
    array([0])
    """

    kind: ClassVar[str] = "table"
    sidecar: ClassVar[str] = "table.json"
    network: MLP
    variables: Variables = field(repr=False)
    encoder: Encoder
    target: Target
    offsets: np.ndarray
    source: Dialect = Dialect()

    @property
    def labels(self) -> list[Any] | None:
        """The classes, or None for a regression."""
        return self.target.labels

    @property
    def hidden(self) -> int:
        """The number of hidden units."""
        return sum(self.network.hidden)

    @property
    def parameters(self) -> int:
        """The number of weights and biases."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.variables))

    def outputs(self, x: Encoded) -> np.ndarray:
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

    def read(self, path: str | Path, **options: Any) -> Table:
        """A file to predict on, with the options of `read_table`.

        If it or the training file has no header, columns count by place, with the target or without.
        """
        table, names = open_table(Path(path), training=self.source, **options), self.source.names
        if self.source.has_header and table.dialect.has_header:
            return table
        inputs = [name for name in names if name != self.target.name]
        if len(table.names) not in (len(names), len(inputs)):
            raise ValueError(
                f"without a header, the table needs the {len(names)} columns of the training file in their order, "
                f"or the {len(inputs)} other than the target, but it has {len(table.names)}"
            )
        return replace(table, frame=table.frame.set_axis(inputs if len(table.names) == len(inputs) else names, axis=1))

    def predict(self, data: TableLike) -> np.ndarray:
        """The label or value for each row. A data frame or a file gives its columns by name, and an array by place."""
        decided = self.decide(self.outputs(self.encoder.encode(self._columns(data))))
        return decided if self.labels is None else np.asarray(self.labels)[decided]

    def predict_proba(self, data: TableLike) -> np.ndarray:
        """The probability of each of `labels`, for each row."""
        if self.labels is None:
            raise ValueError(f"the model predicts the number {self.target.name!r}, so it has no probabilities")
        return softmax(self.outputs(self.encoder.encode(self._columns(data))), axis=1)

    def doubts(self, data: TableLike) -> list[str]:
        """A line each that counts the cells that are missing, unseen, or far outside the training rows."""
        lines = []
        for kind, counts in self.encoder.doubts(self._columns(data)).items():
            where = ", ".join(f"{count:,} in {name[:40]!r}" for name, count in list(counts.items())[:5])
            lines += [f"Cells {kind}: {sum(counts.values()):,} ({where}{', ...' * (len(counts) > 5)})."] * bool(counts)
        return lines

    def _columns(self, data: TableLike) -> Columns:
        if isinstance(data, str | Path):
            data = self.read(data)
        elif not isinstance(data, Table | pd.DataFrame):
            names = list(self.encoder.categories)
            if np.shape(data)[1:] != (len(names),):
                raise ValueError(f"the model needs rows of {len(names)} values, not an array of shape {np.shape(data)}")
            data = pd.DataFrame(data if isinstance(data, list) else np.asarray(data), columns=names)
        return self.encoder.parse(data if isinstance(data, Table) else Table(data, training=self.source))

    def about(self) -> dict[str, Any]:
        encoder = asdict(self.encoder) | {name: np.asarray(getattr(self.encoder, name)).tolist() for name in _ARRAYS}
        parts = {"target": asdict(self.target), "offsets": self.offsets.tolist(), "source": asdict(self.source)}
        return _FORMAT.header(**encoder, **parts)

    @classmethod
    def of(cls, network: MLP, variables: Variables, about: Any, path: str | Path) -> Self:
        stored = _FORMAT.read(about, path)
        arrays = {name: np.array(stored[name]) for name in _ARRAYS if name in stored}
        encoder = Encoder(stored["categories"], **arrays, sparse=stored.get("sparse", False))
        target, source = Target(**stored["target"]), Dialect(**stored["source"])
        return cls(network, variables, encoder, target, np.array(stored["offsets"]), source)
