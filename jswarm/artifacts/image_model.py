"""A trained PD-CNN together with all that it needs to read a picture and answer with the user's label."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from PIL import Image
from scipy.special import softmax

from jswarm.artifacts import run_folder, storage
from jswarm.data.images.image_set import Preparation
from jswarm.models.network import Variables
from jswarm.models.pdcnn import PDCNN

_FILE = "model.safetensors"
_FORMAT, _VERSION = "jswarm-images", 1
_BLOCK = 64

type Pictures = np.ndarray | Sequence[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class ImageModel:
    """What `jswarm fit --out` saves for images.

    Its methods take file names, Pillow images or uint8 arrays, of any size. A uint8 array of images in the network's
    own shape, as `load_images` gives, is taken to be prepared already.
    """

    network: PDCNN
    variables: Variables = dataclasses.field(repr=False)
    labels: tuple[str, ...]
    preparation: Preparation

    def classify(self, pictures: Pictures) -> np.ndarray:
        """The place in `labels` of each picture's class."""
        return np.concatenate([np.empty(0, int), *(logits.argmax(axis=1) for logits in self._logits(pictures))])

    def predict(self, pictures: Pictures) -> np.ndarray:
        """The label of each picture."""
        return np.asarray(self.labels)[self.classify(pictures)]

    def predict_proba(self, pictures: Pictures) -> np.ndarray:
        """The probability of each of `labels`, for each picture."""
        return softmax(np.concatenate([np.empty((0, len(self.labels))), *self._logits(pictures)]), axis=1)

    def write(self, folder: Path) -> None:
        """Put the model into a folder that `run_folder.writing` has opened."""
        about = {"labels": self.labels, "preparation": dataclasses.asdict(self.preparation)}
        storage.save(folder / _FILE, self.network, self.variables, {"format": _FORMAT, "version": _VERSION, **about})

    def save(self, folder: str | Path, *, replace: bool = False) -> None:
        """Write a folder for `jswarm predict`, `jswarm export` and `load`. It must be new, unless `replace` is set."""
        with run_folder.writing(Path(folder), "images", replace=replace) as staging:
            self.write(staging)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a folder that `jswarm fit --out` or `save` wrote."""
        folder = run_folder.opened(folder, "images")
        network, variables, about = storage.load(folder / _FILE)
        if (about["format"], about["version"]) != (_FORMAT, _VERSION):
            raise ValueError(f"{folder / _FILE} has version {about['version']}; this jswarm reads {_VERSION}")
        preparation = Preparation(**about["preparation"] | {"shape": tuple(about["preparation"]["shape"])})
        return cls(network, variables, tuple(about["labels"]), preparation)

    def _logits(self, pictures: Pictures) -> Iterator[np.ndarray]:
        if isinstance(pictures, str | os.PathLike | Image.Image):
            pictures = [pictures]
        for start in range(0, len(pictures), _BLOCK):
            block = pictures[start : start + _BLOCK]
            if getattr(block, "shape", ())[1:] != self.preparation.shape or getattr(block, "dtype", None) != np.uint8:
                block = [self._prepare(picture) for picture in block]
            # Blocks of one size compile once.
            padded = np.zeros((_BLOCK, *self.preparation.shape), np.uint8)
            padded[: len(block)] = block
            yield np.asarray(_apply(self.network, self.variables, padded))[: len(block)]

    def _prepare(self, picture: Any) -> np.ndarray:
        if isinstance(picture, str | os.PathLike):
            return self.preparation.read(Path(picture))
        if not isinstance(picture, Image.Image):
            pixels = np.asarray(picture)
            if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or pixels.shape[2:] > (4,):
                raise ValueError(
                    f"each image must be uint8 (height, width, channels), not {pixels.dtype} {pixels.shape}"
                )
            picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
        return self.preparation(picture)


@functools.partial(jax.jit, static_argnums=0)
def _apply(network: PDCNN, variables: Variables, images: jax.Array) -> Any:
    return network.apply(variables, images)
