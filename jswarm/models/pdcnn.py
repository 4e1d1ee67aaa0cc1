"""PD-CNN: the nine-layer convolutional network of Wang, Wang and Wang (2019)."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jswarm.models.mlp import ACTIVATIONS

CHOICES = {
    "activation": ("relu", "sigmoid", "tanh"),
    "pooling": ("max", "mean"),
    "dropout": ("none", "fixed", "adaptive"),
    "filters": ("noise", "smooth"),
}
_NOISE = nn.initializers.lecun_normal()


class Windows(NamedTuple):
    """One convolution's kernel and the pooling window after it, as (height, width)."""

    kernel: tuple[int, int]
    window: tuple[int, int]


class PDCNN(nn.Module):
    """Input, C1, S2, C3, S4, C5, F6, dropout and the output layer, which gives logits.

    It takes images of any size, shaped (batch, height, width, channels) or (batch, height, width).
    Integer pixels are divided by 255, so that a data set can stay in memory as bytes.

    Attributes:
        outputs: The number of classes.
        maps: Feature maps of the convolutions C1, C3 and C5.
        hidden: Units of the fully connected layer F6. With 0 the output layer reads C5's maps itself.
        kernels: Kernel sides of C1, C3 and C5. A kernel never outgrows its input.
        activation: "relu", "sigmoid" or "tanh".
        pooling: "max" or "mean". S2 and S4 then apply a trained weight and bias per map, and the activation.
        normalize: Whether each convolution's maps are batch-normalised.
        dropout: "fixed" drops each unit of F6 with chance `rate`; "adaptive" keeps it with the sigmoid of its
            pre-activation; "none". Outside training both give their expectation.
        rate: The chance of a drop under fixed dropout.
        filters: How the filters start: as "noise", or "smooth" with a mean of zero, which finds edges untrained.

    >>> variables = jax.eval_shape(jswarm.PDCNN().init, key, np.zeros((1, 28, 28), np.uint8))
    >>> variables["params"]["C1"]["kernel"].shape
    (5, 5, 1, 16)
    """

    outputs: int = 10
    maps: tuple[int, int, int] = (16, 32, 64)
    hidden: int = 128
    kernels: tuple[int, int, int] = (5, 3, 3)
    activation: Literal["relu", "sigmoid", "tanh"] = "relu"
    pooling: Literal["max", "mean"] = "max"
    normalize: bool = True
    dropout: Literal["none", "fixed", "adaptive"] = "fixed"
    rate: float = 0.1
    filters: Literal["noise", "smooth"] = "noise"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in ("maps", "kernels"):
            # Lists, as JSON gives them, would make the model unhashable.
            sizes = tuple(getattr(self, name))
            if len(sizes) != 3 or min(sizes) < 1:
                raise ValueError(f"{name} must be three positive numbers, not {sizes}")
            object.__setattr__(self, name, sizes)
        if not 0 <= self.rate < 1:
            raise ValueError(f"rate must be at least 0 and below 1, not {self.rate}")
        super().__post_init__()

    @classmethod
    def paper(cls, outputs: int = 10, **changes: Any) -> Self:
        """The paper's setting at LeNet-5's sizes: sigmoids, mean pooling and no normalisation."""
        setting: dict[str, Any] = {
            "maps": (6, 16, 120),
            "hidden": 84,
            "kernels": (5, 5, 5),
            "activation": "sigmoid",
            "pooling": "mean",
            "normalize": False,
        }
        return cls(outputs=outputs, **setting | changes)

    def resized(self, widths: Mapping[str, int]) -> Self:
        """The same network with new widths for the layers named, as `prune` asks for it."""
        maps = tuple(widths.get(name, maps) for name, maps in zip(("C1", "C3", "C5"), self.maps, strict=True))
        return self.clone(maps=maps, hidden=widths.get("F6", self.hidden))

    def stages(self, height: int, width: int) -> list[Windows]:
        """The kernels and pooling windows of C1, C3 and C5 for images of this size."""
        rows, columns = _fit_axis(height, self.kernels), _fit_axis(width, self.kernels)
        return [Windows(*zip(row, column, strict=True)) for row, column in zip(rows, columns, strict=True)]

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        activation = ACTIVATIONS[self.activation]
        x = _as_floats(images)
        for index, (maps, stage) in enumerate(zip(self.maps, self.stages(*x.shape[1:3]), strict=True)):
            name = f"C{2 * index + 1}"
            start = _smooth_filters if self.filters == "smooth" else _NOISE
            x = nn.Conv(maps, stage.kernel, padding="VALID", kernel_init=start, name=name)(x)
            # The activations are monotone, so taking the maximum first saves three quarters of the work after it.
            if self.pooling == "max":
                x = _windows(x, stage.window).max(axis=(2, 4))
            if self.normalize:
                x = nn.BatchNorm(not train, momentum=0.9, name=f"{name}_norm")(x)
            drive, x = x, activation(x)
            if self.pooling == "mean":
                x = _windows(x, stage.window).mean(axis=(2, 4))
            if name != "C5":
                x = activation(PoolingWeights(self.activation, name=f"S{2 * index + 2}")(x))
        drive = drive.reshape(x.shape[0], -1)
        if self.hidden:
            drive = nn.Dense(self.hidden, name="F6")(activation(drive))
        x = activation(drive)
        if self.dropout == "fixed":
            x = nn.Dropout(self.rate, deterministic=not train)(x)
        elif self.dropout == "adaptive":
            keep = nn.sigmoid(drive)
            if train:
                # The draw has no gradient; this gives the chance of keeping the gradient that it has on average.
                keep += jax.lax.stop_gradient(jax.random.bernoulli(self.make_rng("dropout"), keep) - keep)
            x = x * keep
        return nn.Dense(self.outputs, name="output")(x)


class PoolingWeights(nn.Module):
    """The weight and bias per map of a pooling layer (the paper's eq. 4)."""

    activation: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        # A sigmoid of a sigmoid is nearly constant, unless this layer starts by spreading (0, 1) over (-4, 4).
        scale, bias = (8.0, -4.0) if self.activation == "sigmoid" else (1.0, 0.0)
        shape = x.shape[-1:]
        weight = self.param("scale", nn.initializers.constant(scale), shape)
        offset = self.param("bias", nn.initializers.constant(bias), shape)
        return x * weight.reshape(1, 1, 1, -1) + offset.reshape(1, 1, 1, -1)


def _smooth_filters(key: jax.Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> jax.Array:
    noise = _NOISE(key, shape, dtype)
    if shape[0] * shape[1] == 1:
        # Its inputs are all positive, so with any other mean a unit would be always on or always off.
        return noise - noise.mean(axis=2, keepdims=True) if shape[2] > 1 else noise
    rows, columns = (
        np.exp(-(np.subtract.outer(range(side), range(side)) ** 2) / 2).astype(dtype) for side in shape[:2]
    )
    blurred = jnp.einsum("ai,bj,ijcm->abcm", rows, columns, noise)
    blurred -= blurred.mean(axis=(0, 1), keepdims=True)
    return blurred * (noise.std() / blurred.std())


def _fit_axis(size: int, kernels: tuple[int, ...]) -> list[tuple[int, int]]:
    """Kernel and window lengths along one axis. Wider windows keep F6 small on large images."""
    pooling = max(2, round(math.sqrt(size / 8)))
    lengths = []
    for kernel, window in zip(kernels, (pooling, pooling, 1), strict=True):
        kernel = min(kernel, size)
        size -= kernel - 1
        window = window if size >= 2 * window else 1
        size //= window
        lengths.append((kernel, window))
    return lengths


def _as_floats(images: jax.Array) -> jax.Array:
    if images.ndim not in (3, 4):
        raise ValueError(f"PDCNN takes images shaped (batch, height, width, channels), not {images.shape}")
    x = images if images.ndim == 4 else images[..., None]
    return x.astype(jnp.float32) / 255 if jnp.issubdtype(x.dtype, jnp.integer) else x


def _windows(x: jax.Array, window: tuple[int, int]) -> jax.Array:
    """Pooling windows on axes 2 and 4: on a CPU their gradient is quicker than that of `reduce_window`."""
    batch, height, width, maps = x.shape
    rows, columns = height // window[0], width // window[1]
    return x[:, : rows * window[0], : columns * window[1]].reshape(batch, rows, window[0], columns, window[1], maps)
