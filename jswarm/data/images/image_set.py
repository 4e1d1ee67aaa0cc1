"""Labelled images as arrays of bytes, and how a picture file becomes one of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

type Part = tuple[np.ndarray, np.ndarray]

RESAMPLING = Image.Resampling.BILINEAR
LARGEST_SIDE = 512
# Formats that Pillow decodes itself, without calling another program.
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("BMP", "GIF", "JPEG", "PPM", "PNG", "TIFF", "WEBP")


@dataclass(frozen=True)
class Preparation:
    """Turns any picture into an input of the network. It is saved with a model, so prediction matches training.

    Attributes:
        shape: Height, width and channels (1 or 3) of the result.
        ink: For handwriting, the share of the side that the strokes fill once they are made bright on black,
            cropped and centred. None only resizes.
        framed: The side of pictures that are framed already, as the set's own are, and so are not cropped.
    """

    shape: tuple[int, int, int]
    ink: float | None = None
    framed: int | None = None

    def __post_init__(self) -> None:
        if not all(1 <= side <= LARGEST_SIDE for side in self.shape[:2]):
            raise ValueError(f"the image size must be from 1 to {LARGEST_SIDE}, not {self.shape[0]} x {self.shape[1]}")

    def __call__(self, picture: Image.Image) -> np.ndarray:
        height, width, channels = self.shape
        picture = _opaque(picture).convert("L" if channels == 1 else "RGB")
        if self.ink is not None:
            picture = _bright_on_dark(picture)
            if picture.size != (self.framed, self.framed):
                return self._crop(picture, self.ink).reshape(self.shape)
        return np.asarray(picture.resize((width, height), RESAMPLING)).reshape(self.shape)

    def read(self, file: Path | IO[bytes], name: object = None) -> np.ndarray:
        """Prepare a picture file, turned upright as its camera recorded."""
        with open_picture(file, name) as picture:
            try:
                upright = ImageOps.exif_transpose(picture)
            except (OSError, SyntaxError, ValueError) as error:
                raise ValueError(f"{name or file} is cut off or damaged: {error}") from error
        return self(upright)

    def _crop(self, picture: Image.Image, share: float) -> np.ndarray:
        pixels = np.asarray(picture)
        paper = int(np.median(_border(pixels)))
        ink = Image.fromarray(np.maximum(pixels, paper) - np.uint8(paper))
        box = Image.fromarray(np.asarray(ink) > (int(pixels.max()) - paper) / 4).getbbox()
        if box is None:
            return np.zeros(self.shape, np.uint8)
        left, top, right, bottom = box
        side = round(max(right - left, bottom - top) / share)
        left, top = (left + right - side) // 2, (top + bottom - side) // 2
        square = ink.crop((left, top, left + side, top + side)).convert("F")
        strokes = np.asarray(square.resize((self.shape[1], self.shape[0]), RESAMPLING))
        return np.round(strokes * (255 / strokes.max())).astype(np.uint8)


@dataclass(frozen=True)
class ImageSet:
    """Images as uint8 (count, height, width, channels), with int32 labels that index `labels`.

    Attributes:
        train: The training images and labels.
        test_pieces: The set's own test part, if any, in pieces. A large set reads each piece when it is reached.
        labels: The name of each class.
        preparation: Brings a new picture into the same form.
    """

    train: Part
    test_pieces: Sequence[Part]
    labels: tuple[str, ...]
    preparation: Preparation

    @cached_property
    def test(self) -> Part | None:
        """The whole test part, or None where the set has none."""
        if len(self.test_pieces) < 2:
            return next(iter(self.test_pieces), None)
        x, y = zip(*self.test_pieces, strict=True)
        return np.concatenate(x), np.concatenate(y)


def open_picture(file: Path | IO[bytes], name: object = None) -> Image.Image:
    """Read a picture's header; its pixels are decoded on use."""
    try:
        return Image.open(file, formats=_FORMATS)
    except (FileNotFoundError, PermissionError):
        raise
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name or file} is too large: {error}") from error
    except (OSError, ValueError) as error:
        raise ValueError(f"{name or file} is not a picture that can be read ({', '.join(SUFFIXES)})") from error


def common_preparation(sizes: list[tuple[int, int]], colour: bool, side: int | None) -> Preparation:
    """The median (height, width) of `sizes`, scaled so that its longer side is `side`, or else at most 64."""
    size = np.median(sizes, axis=0)
    longest = min(size.max(), 64) if side is None else side
    height, width = (math.ceil(length * longest / size.max()) for length in size)
    return Preparation((height, width, 3 if colour else 1))


def empty_images(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Room for images, aligned to 64 bytes so that JAX on a CPU can use it without a copy."""
    size = count * math.prod(shape)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].reshape(count, *shape)


def _opaque(picture: Image.Image) -> Image.Image:
    """Eight bits a channel and no transparency. `convert` alone would clip deep pixels and expose hidden ones."""
    if picture.mode.startswith("I"):
        return Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.mode == "F":
        pixels = np.nan_to_num(np.asarray(picture))
        return Image.fromarray((pixels * (255 if pixels.max() <= 1 else 1)).round().clip(0, 255).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture
    picture = picture.convert("RGBA")
    grey, alpha = np.moveaxis(np.asarray(picture.convert("LA")), -1, 0)
    # White strokes on nothing would vanish on white.
    backdrop = "black" if (grey[alpha > 0] > 223).all() else "white"
    return Image.alpha_composite(Image.new("RGBA", picture.size, backdrop), picture)


def _border(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _bright_on_dark(picture: Image.Image) -> Image.Image:
    pixels = np.asarray(picture)
    paper = np.median(_border(pixels))
    return ImageOps.invert(picture) if paper - pixels.min() > pixels.max() - paper else picture
