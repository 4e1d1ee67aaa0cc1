"""Any image classification set of TensorFlow Datasets. One prepared as ArrayRecord is read without TensorFlow."""

import contextlib
import importlib.util
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jswarm.data.images.image_set import ImageSet, Labelled, common_preparation, empty_images

# `name`, `name/config` or `name:1.2.3`. A namespace would make TFDS fetch and run a stranger's code.
_NAME = re.compile(r"([a-z]\w*)(/[\w.-]+)?(:[\d.*]+)?", re.ASCII)
_SIZE_SAMPLE = 200


def load_tfds(name: str, data_dir: Path | None, size: int | None) -> ImageSet | None:
    """Read the set from `data_dir` or TFDS's own folder, preparing it there if need be. None for an unknown name."""
    match = _NAME.fullmatch(name)
    if match is None or importlib.util.find_spec("tensorflow_datasets") is None:
        return None
    try:
        builder = _prepared(name, match[1], data_dir)
        return None if builder is None else _read(builder, size)
    except ImportError as error:
        raise ValueError(f"TFDS needs the package {error.name} to prepare or read {name}; install it") from error


def _prepared(name: str, family: str, data_dir: Path | None) -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.read_only_builder import builder_from_files

    for folder in [data_dir, None] if data_dir else [None]:
        with contextlib.suppress(tfds.core.DatasetNotFoundError):
            return builder_from_files(name, data_dir=folder)
    # Asked for a name that it lacks, TFDS would go online for suggestions.
    if family not in tfds.list_builders(with_community_datasets=False):
        return None
    builder = tfds.builder(name, file_format="array_record")
    _columns(builder)
    try:
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except ImportError:
        raise
    except Exception as error:  # Each set's own code runs here, and fails in its own way.
        raise OSError(f"TFDS could not prepare {name} in {builder.data_dir}: {error}") from error
    return builder


def _columns(builder: Any) -> tuple[str, str]:
    """The names of the image and of its label."""
    import tensorflow_datasets as tfds

    features = builder.info.features
    keys = builder.info.supervised_keys or ("image", "label")
    kinds = (tfds.features.Image, tfds.features.ClassLabel)
    for key, kind in zip(keys[:2], kinds, strict=True):
        if not (isinstance(key, str) and key in features.keys() and isinstance(features[key], kind)):  # noqa: SIM118
            raise ValueError(f"the TFDS set {builder.name} is not one of images with a class each")
    return keys[0], keys[1]


def _examples(builder: Any, split: str) -> Iterable[dict[str, Any]]:
    import tensorflow_datasets as tfds

    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        return builder.as_data_source(split)
    return tfds.as_numpy(builder.as_dataset(split))


def _read(builder: Any, size: int | None) -> ImageSet:
    image, label = _columns(builder)
    splits = builder.info.splits
    if "train" not in splits:
        raise ValueError(f"the TFDS set {builder.name} has no train split, only {', '.join(splits)}")

    def picture(example: dict[str, Any]) -> Image.Image:
        return Image.fromarray(example[image][..., 0] if example[image].shape[2] == 1 else example[image])

    sample = list(map(picture, itertools.islice(_examples(builder, "train"), _SIZE_SAMPLE)))
    colour = any(len(one.getbands()) > 2 for one in sample)
    preparation = common_preparation([(one.height, one.width) for one in sample], colour, size, sample)

    def read_split(split: str) -> Labelled:
        x = empty_images(splits[split].num_examples, preparation.shape)
        y = np.empty(len(x), np.int32)
        count = 0
        for example in _examples(builder, split):
            # A label of -1 is one that the set withholds.
            if example[label] >= 0:
                x[count], y[count] = preparation(picture(example)), example[label]
                count += 1
        return x[:count], y[:count]

    held_out = (read_split(split) for split in ("test", "validation") if split in splits)
    test = next((part for part in held_out if len(part[0])), None)
    return ImageSet(read_split("train"), [test] if test else [], tuple(builder.info.features[label].names), preparation)
