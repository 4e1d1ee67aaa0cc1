"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), from their idx files."""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
import pooch

from jswarm.data.images.image_set import ImageSet, Labelled, Preparation

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_SIDE = 28


@dataclass(frozen=True)
class Publication:
    """Where a set is published, and the SHA-256 of each of its `FILES`, gzipped."""

    url: str
    checks: tuple[str, ...]
    labels: tuple[str, ...]
    preparation: Preparation


# The addresses and checksums are those that TensorFlow Datasets records.
SOURCES = {
    "mnist": Publication(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        (
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        tuple("0123456789"),
        Preparation((_SIDE, _SIDE, 1), ink=20 / _SIDE, framed=_SIDE),
    ),
    "fashion-mnist": Publication(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        Preparation((_SIDE, _SIDE, 1)),
    ),
}


def load_mnist(name: str, data_dir: Path | None) -> ImageSet:
    """Read one of `SOURCES` from `data_dir` or the user's cache, downloading to the cache what neither has."""
    source = SOURCES[name]
    folders = [root / name for root in (data_dir, platformdirs.user_cache_path("jswarm") / "data") if root]
    paths = []
    for file, sha256 in zip(FILES, source.checks, strict=True):
        # Browsers unpack these files as they save them.
        candidates = [folder / f"{file}{suffix}" for folder in folders for suffix in (".gz", "")]
        path = next((path for path in candidates if path.is_file()), folders[-1] / f"{file}.gz")
        if not path.is_file():
            try:
                pooch.retrieve(source.url + path.name, sha256, path.name, path.parent)
            except (OSError, ValueError) as error:
                wanted = ", ".join(f"{file}.gz" for file in FILES)
                raise OSError(
                    f"could not download {path.name} ({error}); put {wanted} from {source.url} into {folders[0]}"
                ) from error
        paths.append(path)
    train, test = (_read_part(images, labels, len(source.labels)) for images, labels in (paths[:2], paths[2:]))
    return ImageSet(train, [test], source.labels, source.preparation)


def _read_part(images_path: Path, labels_path: Path, classes: int) -> Labelled:
    images, labels = _read_idx(images_path, (_SIDE, _SIDE)), _read_idx(labels_path, ())
    if len(images) != len(labels):
        raise ValueError(f"{images_path} holds {len(images)} images but {labels_path} holds {len(labels)} labels")
    if labels.max(initial=0) >= classes:
        raise ValueError(f"{labels_path} holds the label {labels.max()}, but the set has {classes} classes")
    return images[..., None], labels.astype(np.int32)


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    """An idx file of bytes: the magic number, a big-endian length for each axis, then the values."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{2 + len(item_shape)}I", content)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is cut off or damaged; delete it and try again") from error
    if magic != 0x801 + len(item_shape) or tuple(shape[1:]) != item_shape:
        raise ValueError(f"{path} is not an idx file of {'28 x 28 images' if item_shape else 'labels'}")
    values = np.frombuffer(content, np.uint8, offset=4 * (1 + len(shape)))
    if len(values) != math.prod(shape):
        raise ValueError(f"{path} is cut off or damaged; delete it and try again")
    return values.reshape(shape)
