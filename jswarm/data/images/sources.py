"""One way in for every source of labelled images."""

import os
from collections.abc import Collection
from pathlib import Path

import platformdirs

from jswarm.data.images import chinese, mnist
from jswarm.data.images.folder import load_folder
from jswarm.data.images.image_set import ImageSet
from jswarm.data.images.tfds import load_tfds

IMAGE_SETS = (*mnist.SOURCES, "chinese-mnist", "hcl2000")


def load_images(
    source: str | Path,
    *,
    data_dir: str | Path | None = None,
    size: int | None = None,
    classes: int | str | None = None,
    writers: int | Collection[int] | None = None,
) -> ImageSet:
    """Load labelled images: `.train` and `.test` are (uint8 images, int32 labels), and `.labels` names the classes.

    Args:
        source: "mnist" or "fashion-mnist", which are downloaded if need be; "chinese-mnist" or "hcl2000", from
            your own copy; a folder with a subfolder for each class; or the name of a TensorFlow Datasets set.
            A `Path` is always a folder.
        data_dir: Where sets are looked for, each in a folder of its name. By default `$JSWARM_DATA`.
        size: The longer side that pictures are resized to. By default 28 for Chinese handwriting, and otherwise
            the pictures' own, up to 64.
        classes: For HCL2000, how many characters to read from the start, or a string of those wanted.
        writers: For HCL2000, how many writers to read of each part, or their numbers.

    >>> import os, PIL.Image
    >>> for colour in ("black", "white"):
    ...     os.makedirs(f"squares/{colour}")
    ...     PIL.Image.new("L", (8, 8), colour).save(f"squares/{colour}/1.png")
    >>> images = jswarm.load_images("squares")
    >>> images.labels, images.train[0].shape
    (('black', 'white'), (2, 8, 8, 1))
    """
    root = data_dir or os.environ.get("JSWARM_DATA")
    root = Path(root).expanduser() if root else None
    name = source.lower().replace("_", "-") if isinstance(source, str) else None
    if name != "hcl2000" and (classes is not None or writers is not None):
        raise ValueError("classes and writers can be chosen only for hcl2000")
    if name in mnist.SOURCES:
        if size not in (None, 28):
            raise ValueError(f"{name} comes at 28 x 28 and cannot be resized")
        images = mnist.load_mnist(name, root)
    elif name in IMAGE_SETS:
        folder = (root or platformdirs.user_cache_path("jswarm") / "data") / name
        if name == "hcl2000":
            images = chinese.load_hcl2000(folder, size, classes, writers)
        else:
            images = chinese.load_chinese_mnist(folder, size)
    elif isinstance(source, Path) or Path(source).is_dir():
        images = load_folder(Path(source), size)
    # TFDS keeps a set in a folder of its name too.
    elif root and (root / source).is_dir() and not any((root / source).glob("**/dataset_info.json")):
        images = load_folder(root / source, size)
    elif (found := load_tfds(source, root, size)) is not None:
        images = found
    else:
        raise ValueError(
            f"{source!r} is not a file, a folder or a known data set: iris, wisconsin, {', '.join(IMAGE_SETS)}, "
            "or with the `tfds` extra a set of TensorFlow Datasets"
        )
    if len(images.labels) < 2:
        raise ValueError(f"{source} needs at least two classes, and has {len(images.labels)}")
    return images
