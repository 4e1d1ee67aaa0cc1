"""A folder with a subfolder of pictures for each class, or `train` and `test` folders of that kind."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from jswarm.data.images.image_set import (
    SUFFIXES,
    ImageSet,
    Labelled,
    Preparation,
    common_preparation,
    decode,
    empty_images,
    is_deep,
    open_picture,
)

_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


def load_folder(folder: Path, size: int | None) -> ImageSet:
    """Read every picture at one size, in colour if any has it. Other files are named in a warning and left out."""
    train, test = _parts(_unwrapped(folder))
    labels = tuple(train)
    if unseen := sorted(set(test) - set(labels)):
        raise ValueError(f"the test part of {folder} has the class {unseen[0]!r}, which its training part lacks")
    headers = {path: _header(path) for paths in train.values() for path in paths}
    colour = any(Image.getmodebase(mode) != "L" for _, mode in headers.values())
    deep = (decode(path) for path, (_, mode) in headers.items() if is_deep(mode))
    preparation = common_preparation([own for own, _ in headers.values()], colour, size, deep)
    return ImageSet(
        _read(train, labels, preparation), [_read(test, labels, preparation)] if test else [], labels, preparation
    )


def _parts(folder: Path) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """The pictures of each class for training and for testing, from folders with names like `training_set`."""

    def named(word: str) -> list[Path]:
        pattern = f"(?<![a-z])(?:{word})(?:ing)?(?:set|data|images|imgs)?(?![a-z])"
        return [path for path in _folders(folder) if re.search(pattern, path.name.lower())]

    trains, tests = named("train"), [*named("test"), *named("val|valid|validation|eval|dev")]
    # A class may be called "train" too, but then it holds no folders, and has other classes beside it.
    if not trains or not (_folders(trains[0]) or {*trains, *tests} == set(_folders(folder))):
        return _classes(folder), {}
    # A contest's test pictures come without their classes.
    test = next((path for path in tests if _folders(_unwrapped(path))), None)
    warn_left_out([path for path in _folders(folder) if path not in (trains[0], test)], "neither of the two parts")
    return _classes(_unwrapped(trains[0])), _classes(_unwrapped(test)) if test else {}


def _unwrapped(folder: Path) -> Path:
    """Past the folders around the classes, which unpacking an archive adds."""
    while len(inside := _folders(folder)) == 1 and (_folders(inside[0]) or inside[0].name == folder.name):
        if inside[0].is_symlink():
            return inside[0]
        folder = inside[0]
    return folder


def pictures_among(paths: Iterable[Path]) -> list[Path]:
    """The files among `paths`, and the pictures under the folders among them."""
    files = []
    for path in paths:
        pictures, others = find_pictures(path) if path.is_dir() else ([path], [])
        if not pictures:
            raise ValueError(f"{path} holds no pictures")
        warn_left_out(others)
        files += pictures
    return files


def find_pictures(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures at any depth under `folder`, and the other files, both in order of name."""
    pictures: list[Path] = []
    others: list[Path] = []
    for path in _entries(folder):
        if not path.is_dir():
            (pictures if path.suffix.lower() in SUFFIXES else others).append(path)
        elif not folder.resolve().is_relative_to(path.resolve()):
            found, skipped = find_pictures(path)
            pictures += found
            others += skipped
    return pictures, others


def warn_left_out(files: list[Path], reason: str = "not pictures") -> None:
    """Name the first few files that were not read."""
    if files:
        names = ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
        warnings.warn(f"left out as {reason}: {names}", stacklevel=2)


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in _LITTER)


def _folders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _classes(folder: Path) -> dict[str, list[Path]]:
    classes, strays = {}, []
    for path in _entries(folder):
        pictures, others = find_pictures(path) if path.is_dir() else ([], [])
        strays += others if pictures else [path]
        if pictures:
            classes[path.name] = pictures
    if not classes:
        raise ValueError(f"{folder} needs a subfolder of pictures ({', '.join(SUFFIXES)}) for each class")
    warn_left_out(strays, "not pictures of a class")
    return classes


def _header(path: Path) -> tuple[tuple[int, int], str]:
    """The upright height and width of a picture, and its Pillow mode."""
    with open_picture(path) as picture:
        # A PNG would be decoded whole in search of a tag that only cameras write.
        sideways = "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = picture.size if sideways else (picture.height, picture.width)
        return size, picture.mode


def _read(classes: dict[str, list[Path]], labels: tuple[str, ...], preparation: Preparation) -> Labelled:
    numbers = {label: number for number, label in enumerate(labels)}
    files = [(path, numbers[label]) for label, paths in classes.items() for path in paths]
    images = empty_images(len(files), preparation.shape)
    for row, (path, _) in enumerate(files):
        images[row] = preparation.read(path)
    return images, np.array([number for _, number in files], np.int32)
