"""Labelled images as arrays of bytes, and how a picture file becomes one of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

type Labelled = tuple[np.ndarray, np.ndarray]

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
        levels: The values of black and white in pictures of deep integers ("I") and of floats ("F"). Without an
            entry, each such picture gives its own.
    """

    shape: tuple[int, int, int]
    ink: float | None = None
    framed: int | None = None
    levels: Mapping[str, Sequence[float]] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if not all(1 <= side <= LARGEST_SIDE for side in self.shape[:2]):
            raise ValueError(f"the image size must be from 1 to {LARGEST_SIDE}, not {self.shape[0]} x {self.shape[1]}")

    def __call__(self, picture: Image.Image) -> np.ndarray:
        height, width, channels = self.shape
        picture = _opaque(picture, self.levels).convert("L" if channels == 1 else "RGB")
        if self.ink is not None:
            picture = _bright_on_dark(picture)
            if picture.size != (self.framed, self.framed):
                return self._crop(picture, self.ink).reshape(self.shape)
        return np.asarray(picture.resize((width, height), RESAMPLING)).reshape(self.shape)

    def read(self, file: Path | IO[bytes], name: object = None) -> np.ndarray:
        """Prepare a picture file."""
        return self(decode(file, name))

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

    train: Labelled
    test_pieces: Sequence[Labelled]
    labels: tuple[str, ...]
    preparation: Preparation

    @cached_property
    def test(self) -> Labelled | None:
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


def decode(file: Path | IO[bytes], name: object = None) -> Image.Image:
    """A picture's pixels, turned upright as its camera recorded."""
    with open_picture(file, name) as picture:
        try:
            return ImageOps.exif_transpose(picture)
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"{name or file} is cut off or damaged: {error}") from error


def is_deep(mode: str) -> bool:
    """Whether a picture of this Pillow mode has more than eight bits to a pixel of grey."""
    return mode[0] in "IF"


def shared_levels(pictures: Iterable[Image.Image]) -> dict[str, tuple[float, float]]:
    """Black and white for deep pictures, the same for all so that a darker one stays darker."""
    ends: dict[str, list[float]] = {}
    for picture in pictures:
        pixels = np.asarray(picture)
        if is_deep(picture.mode) and len(known := pixels[np.isfinite(pixels)]):
            # A few dead or hot pixels do not count.
            ends.setdefault(picture.mode[0], []).extend(np.quantile(known, [1e-4, 1 - 1e-4], method="nearest").tolist())
    levels = {}
    for kind, values in ends.items():
        low, high = min(values), max(values)
        # A range that fills much of the usual one, such as 0 to 1 or to 4095, is that one.
        white = 1 if high <= 1 else 2 ** max(8, math.ceil(math.log2(high + 1))) - 1
        levels[kind] = (0, white) if low == high or (low >= 0 and high - low >= white / 4) else (low, high)
    return levels


def common_preparation(
    sizes: list[tuple[int, int]], colour: bool, side: int | None, deep: Iterable[Image.Image]
) -> Preparation:
    """The median (height, width) of `sizes`, scaled so that its longer side is `side`, or else at most 64."""
    size = np.median(sizes, axis=0)
    longest = min(size.max(), 64) if side is None else side
    height, width = (math.ceil(length * longest / size.max()) for length in size)
    return Preparation((height, width, 3 if colour else 1), levels=shared_levels(deep))


def empty_images(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Room for images, aligned to 64 bytes so that JAX on a CPU can use it without a copy."""
    size = count * math.prod(shape)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].reshape(count, *shape)


def _opaque(picture: Image.Image, levels: Mapping[str, Sequence[float]]) -> Image.Image:
    """Eight bits a channel and no transparency. `convert` alone would clip deep pixels and expose hidden ones."""
    if is_deep(picture.mode):
        black, white = levels.get(picture.mode[0]) or shared_levels([picture]).get(picture.mode[0], (0, 1))
        shares = np.nan_to_num((np.asarray(picture, np.float64) - black) / (white - black)).clip(0, 1)
        return Image.fromarray((shares * 255).round().astype(np.uint8))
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
