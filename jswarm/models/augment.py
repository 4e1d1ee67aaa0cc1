"""Random distortions of a batch of images, for `train(augment=...)`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Jitter:
    """Shifts, turns and rescales each image a little. Called as `jitter(key, images)`.

    Images are (batch, height, width) with or without channels, and keep their type. Edge pixels fill the gaps.

    Attributes:
        shift: The largest shift, as a share of the side.
        degrees: The largest turn.
        zoom: The largest relative change of scale, drawn for each axis.
    """

    shift: float = 0.05
    degrees: float = 10.0
    zoom: float = 0.1

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        draws = jax.random.uniform(key, (len(images), 5), minval=-1.0)
        moved = jax.vmap(self._move)(draws, images.reshape(*images.shape[:3], -1).astype(jnp.float32))
        if jnp.issubdtype(images.dtype, jnp.integer):
            moved = jnp.round(moved)
        return moved.astype(images.dtype).reshape(images.shape)

    def _move(self, draws: jax.Array, image: jax.Array) -> jax.Array:
        height, width = image.shape[:2]
        down = (jnp.arange(height, dtype=jnp.float32)[:, None] - (height - 1) / 2) * (1 + self.zoom * draws[0])
        across = (jnp.arange(width, dtype=jnp.float32)[None] - (width - 1) / 2) * (1 + self.zoom * draws[1])
        angle = jnp.deg2rad(self.degrees) * draws[2]
        rows = jnp.cos(angle) * down - jnp.sin(angle) * across + (height - 1) / 2 + self.shift * height * draws[3]
        columns = jnp.sin(angle) * down + jnp.cos(angle) * across + (width - 1) / 2 + self.shift * width * draws[4]

        def resample(channel: jax.Array) -> jax.Array:
            return jax.scipy.ndimage.map_coordinates(channel, [rows, columns], order=1, mode="nearest")

        return jax.vmap(resample, in_axes=2, out_axes=2)(image)
