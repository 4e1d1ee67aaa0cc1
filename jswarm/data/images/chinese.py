"""Chinese handwriting, always split by writer: Chinese MNIST, and a user's own copy of HCL2000."""

import io
import re
import tarfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jswarm.data.images.image_set import RESAMPLING, ImageSet, Labelled, Preparation, empty_images

_SIDE = 28
_ARCHIVE = "chinese_mnist_jpg.tar.gz"
_NUMERALS = tuple("零一二三四五六七八九十百千万亿")
# Writer, sheet and character, as Kaggle's copy names them or as the makers do: Locate{1,3,4}.jpg.
_PICTURE = re.compile(r"(?:input_|locate\W?)(\d+)[_,](\d+)[_,](\d+)\W?\.jpg", re.IGNORECASE)
_LAST_TRAINING_WRITER = 70

HCL_CHARACTERS = tuple(bytes([0xB0 + i // 94, 0xA1 + i % 94]).decode("gb2312") for i in range(3755))
_HCL_FILE = re.compile(r"(xx|hh)(\d{3})\.hcl", re.IGNORECASE)
_HCL_SIDE = 64
_HCL_RECORD = _HCL_SIDE**2 // 8


def load_chinese_mnist(folder: Path, size: int | None) -> ImageSet:
    """Chinese MNIST (Nazarpour and Chen 2017): writers 1 to 70 train, and the others test."""
    side = _SIDE if size is None else size
    preparation = Preparation((side, side, 1), ink=0.85)
    # Keyed by writer, sheet and character: the order is fixed, and a second copy of a picture counts once.
    images = {}
    for name, content in _numeral_files(folder):
        if match := _PICTURE.fullmatch(Path(name).name):
            writer, sheet, code = map(int, match.groups())
            if not 1 <= code <= len(_NUMERALS):
                raise ValueError(f"{name} is not of Chinese MNIST, whose characters count from 1 to {len(_NUMERALS)}")
            images[writer, sheet, code] = preparation.read(io.BytesIO(content), name)
    if not images:
        raise FileNotFoundError(
            f"Chinese MNIST is not in {folder}: put {_ARCHIVE}, or its pictures, named like Locate{{1,3,4}}.jpg or "
            "input_1_3_4.jpg, from doi 10.17634/137930-3 there"
        )
    names = np.array(sorted(images))
    x, y = np.stack([images[name] for name in sorted(images)]), names[:, 2].astype(np.int32) - 1
    trains = names[:, 0] <= _LAST_TRAINING_WRITER
    if trains.all() or not trains.any():
        raise ValueError(f"{folder} needs writers both up to {_LAST_TRAINING_WRITER}, to train, and above, to test")
    return ImageSet((x[trains], y[trains]), [(x[~trains], y[~trains])], _NUMERALS, preparation)


def _numeral_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    if not (folder / _ARCHIVE).is_file():
        yield from ((str(path), path.read_bytes()) for path in folder.rglob("*") if _PICTURE.fullmatch(path.name))
        return
    try:
        with tarfile.open(folder / _ARCHIVE) as archive:
            for member in archive:
                if member.isfile() and (file := archive.extractfile(member)):
                    yield member.name, file.read()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise ValueError(f"{folder / _ARCHIVE} is cut off or damaged") from error


def load_hcl2000(
    folder: Path, size: int | None, classes: int | str | None, writers: int | Collection[int] | None
) -> ImageSet:
    """HCL2000: the files xx001.hcl to xx700.hcl train, and hh001.hcl to hh300.hcl test."""
    side = _SIDE if size is None else size
    preparation = Preparation((side, side, 1), ink=1.0, framed=_HCL_SIDE)
    records = _records(classes)
    files: dict[str, dict[int, Path]] = {"xx": {}, "hh": {}}
    for path in sorted(folder.rglob("*")):
        if match := _HCL_FILE.fullmatch(path.name):
            files[match[1].lower()][int(match[2])] = path
    if not files["xx"] or not files["hh"]:
        raise FileNotFoundError(
            f"HCL2000 is not in {folder}: it cannot be downloaded, so put your copy's xx001.hcl to xx700.hcl "
            "(training) and hh001.hcl to hh300.hcl (test), or some of each, there"
        )
    train, test = (_choose_writers(files[prefix], writers, prefix) for prefix in ("xx", "hh"))
    labels = tuple(HCL_CHARACTERS[record] for record in records)
    return ImageSet(_read_writers(train, records, side), _Writers(test, records, side), labels, preparation)


@dataclass(frozen=True)
class _Writers(Sequence[Labelled]):
    """A piece for each writer, read on use: all the test writers together take nearly a gigabyte."""

    paths: list[Path]
    records: list[int]
    side: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, place: Any) -> Any:
        return _read_writers([self.paths[place]], self.records, self.side)


def _records(classes: int | str | None) -> list[int]:
    if isinstance(classes, str):
        characters = dict.fromkeys(re.findall(r"[^\s,，、]", classes))  # noqa: RUF001
        if unknown := [character for character in characters if character not in HCL_CHARACTERS]:
            raise ValueError(f"HCL2000 has no character {unknown[0]!r}")
        return [HCL_CHARACTERS.index(character) for character in characters]
    count = len(HCL_CHARACTERS) if classes is None else classes
    if not 2 <= count <= len(HCL_CHARACTERS):
        raise ValueError(f"classes must be from 2 to {len(HCL_CHARACTERS)}, not {count}")
    return list(range(count))


def _choose_writers(files: dict[int, Path], writers: int | Collection[int] | None, prefix: str) -> list[Path]:
    numbers = sorted(files)
    if isinstance(writers, int):
        numbers = numbers[: max(writers, 0)]
    elif writers is not None:
        numbers = [number for number in numbers if number in writers]
    if not numbers:
        raise ValueError(f"writers={writers} chooses none of the files {prefix}*.hcl")
    expected = _HCL_RECORD * (1 + len(HCL_CHARACTERS))
    for path in (files[number] for number in numbers):
        if path.stat().st_size != expected:
            raise ValueError(f"{path} has {path.stat().st_size:,} bytes, but an HCL2000 file has {expected:,}")
    return [files[number] for number in numbers]


def _read_writers(paths: list[Path], records: list[int], side: int) -> Labelled:
    images = empty_images(len(paths) * len(records), (side, side, 1))
    for path, target in zip(paths, images.reshape(len(paths), -1, side, side), strict=True):
        packed = np.fromfile(path, np.uint8, offset=_HCL_RECORD).reshape(-1, _HCL_RECORD)[records]
        pixels = np.unpackbits(packed, axis=1).reshape(-1, _HCL_SIDE, _HCL_SIDE) * np.uint8(255)
        target[:] = _resize_rows(_resize_rows(pixels, side), side)
    return images, np.tile(np.arange(len(records), dtype=np.int32), len(paths))


def _resize_rows(images: np.ndarray, length: int) -> np.ndarray:
    """Resize the rows of all images as one tall picture, and transpose each; twice is `Image.resize`."""
    strip = Image.fromarray(images.reshape(-1, images.shape[2]))
    resized = np.asarray(strip.resize((length, strip.height), RESAMPLING))
    return resized.reshape(len(images), -1, length).transpose(0, 2, 1)
