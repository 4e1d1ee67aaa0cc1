"""Random distortions of a batch of images, for `train(augment=...)`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jswarm.backend.device import apart


@dataclass(frozen=True)
class Jitter:
    """Shifts, turns and rescales each image a little. Called as `jitter(key, images)`.

    Images are (batch, height, width) with or without channels, and keep their type. Edge pixels fill the gaps.

    Attributes:
        shift: The largest shift, as a share of the side.
        degrees: The largest turn.
        zoom: The largest relative change of scale, drawn for each axis.

    >>> jswarm.Jitter(degrees=5)(key, jnp.ones((2, 8, 8), jnp.uint8)).shape
    (2, 8, 8)
    """

    shift: float = 0.05
    degrees: float = 10.0
    zoom: float = 0.1

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        batch, height, width = images.shape[:3]
        *draws, turn = jax.random.uniform(key, (5, batch, 1, 1), minval=-1.0)
        angle = jnp.deg2rad(self.degrees) * turn
        # Fused into their readers, these would be worked out again for every pixel.
        tall, wide, lower, right, cos, sin = apart((*draws, jnp.cos(angle), jnp.sin(angle)))
        down = (jnp.arange(height, dtype=jnp.float32)[None, :, None] - (height - 1) / 2) * (1 + self.zoom * tall)
        across = (jnp.arange(width, dtype=jnp.float32)[None, None] - (width - 1) / 2) * (1 + self.zoom * wide)
        rows = cos * down - sin * across + (height - 1) / 2 + self.shift * height * lower
        columns = sin * down + cos * across + (width - 1) / 2 + self.shift * width * right
        moved = _interpolate(images.reshape(batch, height, width, -1).astype(jnp.float32), rows, columns)
        if jnp.issubdtype(images.dtype, jnp.integer):
            moved = jnp.round(moved)
        return apart(moved.astype(images.dtype).reshape(images.shape))


def _interpolate(images: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Bilinear samples of each image. `map_coordinates` under `vmap` took a fifth of a whole training step."""
    padded = jnp.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0)))
    batch, height, width, channels = padded.shape
    low, top = jnp.modf(jnp.clip(rows, 0, height - 2)[..., None])
    far, left = jnp.modf(jnp.clip(columns, 0, width - 2)[..., None])
    image = jnp.arange(batch).reshape(-1, 1, 1, 1)
    corner = (image * height + top.astype(int)) * width + left.astype(int)
    corner = apart((corner * channels + jnp.arange(channels).reshape(1, 1, 1, -1)).ravel())

    def neighbour(offset: int) -> jax.Array:
        pixels = padded.ravel().at[corner + offset * channels]
        return pixels.get(mode="promise_in_bounds", wrap_negative_indices=False).reshape(images.shape)

    upper = neighbour(0) * (1 - far) + neighbour(1) * far
    lower = neighbour(width) * (1 - far) + neighbour(width + 1) * far
    return upper * (1 - low) + lower * low
