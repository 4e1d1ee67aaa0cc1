"""The data sets that come with the package. Their credits are in sets/CREDITS.md."""

from pathlib import Path

import numpy as np

BUILT_IN = {name: Path(__file__).parent / "sets" / f"{name}.csv" for name in ("iris", "wisconsin")}


def load_dataset(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and labels of a built-in data set, `"iris"` or `"wisconsin"`.

    The inputs are float32 in their own units, and the labels count from 0 in alphabetical order. Iris has
    150 rows, 4 inputs and 3 classes. Wisconsin breast cancer has 699 rows, 9 inputs and 2 classes; its
    16 missing values are NaN, which `split` fills in from the training part.

    >>> x, y = jswarm.load_dataset("wisconsin")
    >>> x.shape, np.bincount(y).tolist()
    ((699, 9), [458, 241])
    """
    if name not in BUILT_IN:
        raise ValueError(f"unknown data set {name!r}; the built-in ones are {' and '.join(BUILT_IN)}")
    cells = np.loadtxt(BUILT_IN[name], object, delimiter=",", skiprows=1)
    labels = np.unique(cells[:, -1], return_inverse=True)[1]
    return np.where(cells == "", np.nan, cells)[:, :-1].astype(np.float32), labels.astype(np.int32)
