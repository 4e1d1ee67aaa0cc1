"""What an exported file computes: a network, with any scaling before it and any decision after it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.artifacts.storage import require_numbers
from jswarm.models.mlp import MLP
from jswarm.models.network import Trained

if TYPE_CHECKING:
    from jswarm.artifacts.image_model import ImageModel
    from jswarm.artifacts.table_model import TableModel

type Runner = Callable[[Any], dict[str, np.ndarray]]

_CHECKED_ROWS = 5


@dataclass(frozen=True)
class Interface:
    """What `export` wrote.

    Attributes:
        function: What the file computes.
        example: The rows on which the file was compared with it.
        names: For a table, the name of each column of the input.
        labels: For a classifier, the classes.
        wide: Whether the program holds 64-bit numbers.
    """

    function: Callable[[Any], Any] = field(repr=False)
    example: Any = field(repr=False)
    names: list[str] | None = None
    labels: list[Any] | None = None
    wide: bool = False

    @property
    def inputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of one row of each input, by name."""
        rows = named(self.example, "inputs").items()
        return {name: jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for name, array in rows}

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one row of the first input, as `dtype` is its type."""
        return jax.tree.leaves(self.example)[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.example)[0].dtype

    @classmethod
    def of_network(cls, trained: Trained, example: Any) -> Self:
        if example is None:
            if not isinstance(trained.model, MLP):
                raise ValueError("pass example=, a batch of inputs, so that their shape is known")
            kernel = trained.variables["params"]["Dense_0"]["kernel"]
            example = _noise(len(kernel)).astype(np.promote_types(kernel.dtype, np.float32))
        if isinstance(example, list) and all(np.isscalar(leaf) for leaf in jax.tree.leaves(example)):
            example = np.asarray(example)
        arrays = jax.tree.map(np.asarray, example)
        require_numbers("example", arrays)
        counts = {array.shape[:1] for array in jax.tree.leaves(arrays)}
        if len(counts) != 1 or counts <= {(), (0,)}:
            shapes = jax.tree.map(np.shape, arrays)
            raise ValueError(f"example must be arrays with the same number of rows, one or more, not {shapes}")
        rows = np.arange(_CHECKED_ROWS) % counts.pop()[0]
        example = jax.tree.map(lambda array: array[rows].astype(jax.dtypes.canonicalize_dtype(array.dtype)), arrays)
        return cls(trained.predict, example)

    @classmethod
    def of_images(cls, trained: Trained, images: "ImageModel") -> Self:
        example = (128 + 40 * _noise(*images.preparation.shape)).clip(0, 255).astype(np.uint8)
        return cls(lambda x: _decision(trained.predict(x), 0.0), example, labels=list(images.labels))

    @classmethod
    def of_table(cls, trained: Trained, table: "TableModel") -> Self:
        from jswarm.data.tables.encoding import FARTHEST

        encoder, target = table.encoder, table.target
        inputs, outputs = table_types(table)
        low, high, mean, scale = (np.asarray(part, inputs)[None] for part in table_scaling(table).values())

        def function(x: jax.Array) -> Any:
            scaled = jnp.clip((jnp.clip(x, low, high) - mean) / scale, -FARTHEST, FARTHEST)
            found = trained.predict(jnp.where(jnp.isnan(x), 0, scaled).astype(jnp.float32))
            if target.labels is not None:
                return _decision(found, table.offsets)
            return found.astype(outputs) * outputs(target.scale) + outputs(target.mean)

        example = (mean + scale * _noise(mean.size)).astype(inputs)
        example[0, 0] = np.nan
        return cls(function, example, encoder.names, target.labels, wide=np.float64 in (inputs, outputs))


def table_scaling(table: "TableModel") -> dict[str, np.ndarray]:
    """The network sees `(clip(input, low, high) - mean) / scale`, and 0 for NaN."""
    encoder, largest = table.encoder, np.finfo(table_types(table)[0]).max
    parts = {name: getattr(encoder, name) for name in ("low", "high", "mean", "scale")}
    return {name: np.broadcast_to(part, encoder.mean.shape).clip(-largest, largest) for name, part in parts.items()}


def table_types(table: "TableModel") -> tuple[Any, Any]:
    """The types of the inputs and of the outputs: float64 where float32 would overflow, or merge different values."""

    def kind(mean: Any, scale: Any, *bounds: Any) -> Any:
        narrow = np.all((np.abs(mean) <= 1e3 * scale) & (scale > 1e-25) & (scale < 1e25))
        narrow &= all(np.all(np.isinf(bound) | (np.abs(bound) < 1e30)) for bound in bounds)
        return np.float32 if narrow else np.float64

    encoder = table.encoder
    return kind(encoder.mean, encoder.scale, encoder.low, encoder.high), kind(table.target.mean, table.target.scale)


def named(tree: Any, stem: str) -> dict[str, Any]:
    """The arrays by the names that a file gives them: a dict's keys, or `stem` with a tuple's places."""
    names = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        name = name if name and not name[0].isdigit() else f"{stem}_{name}".removesuffix("_")
        if name in names:
            raise ValueError(f"two arrays would both be named {name!r} in the file")
        names[name] = leaf
    return names


def _decision(logits: jax.Array, offsets: Any) -> dict[str, jax.Array]:
    best = jnp.argmax(logits + np.asarray(offsets, logits.dtype).reshape(1, -1), axis=1).astype(jnp.int32)
    return {"class": best, "probabilities": jax.nn.softmax(logits)}


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(_CHECKED_ROWS, *shape))
