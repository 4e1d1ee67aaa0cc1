"""A folder with a subfolder of pictures for each class, or `train` and `test` folders of that kind."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from jswarm.data.images.image_set import (
    SUFFIXES,
    ImageSet,
    Part,
    Preparation,
    common_preparation,
    empty_images,
    open_picture,
)

# In order of preference as the test part.
_HELD_OUT = ("test", "testing", "val", "valid", "validation")
_TRAINING = ("train", "training")
_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


def load_folder(folder: Path, size: int | None) -> ImageSet:
    """Read every picture at one size, in colour if any has it. Other files are named in a warning and left out."""
    parts = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    train_name = next((name for name in _TRAINING if name in parts), None)
    # A class may be called "train" too, but then it holds pictures and no folders.
    if train_name is None or not any(path.is_dir() for path in _entries(parts[train_name])):
        train, test = _classes(folder), None
    else:
        train = _classes(parts[train_name])
        test = next((_classes(parts[name]) for name in _HELD_OUT if name in parts), None)
    labels = tuple(train)
    if unseen := sorted(set(test or ()) - set(labels)):
        raise ValueError(f"the test part of {folder} has the class {unseen[0]!r}, which its training part lacks")
    sizes, colours = zip(*(_header(path) for paths in train.values() for path in paths), strict=True)
    preparation = common_preparation(list(sizes), any(colours), size)
    return ImageSet(
        _read(train, labels, preparation), [_read(test, labels, preparation)] if test else [], labels, preparation
    )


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


def _header(path: Path) -> tuple[tuple[int, int], bool]:
    """The upright height and width of a picture, and whether it is stored in colour."""
    with open_picture(path) as picture:
        # A PNG would be decoded whole in search of a tag that only cameras write.
        sideways = "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = picture.size if sideways else (picture.height, picture.width)
        return size, Image.getmodebase(picture.mode) != "L"


def _read(classes: dict[str, list[Path]], labels: tuple[str, ...], preparation: Preparation) -> Part:
    numbers = {label: number for number, label in enumerate(labels)}
    files = [(path, numbers[label]) for label, paths in classes.items() for path in paths]
    images = empty_images(len(files), preparation.shape)
    for row, (path, _) in enumerate(files):
        images[row] = preparation.read(path)
    return images, np.array([number for _, number in files], np.int32)
