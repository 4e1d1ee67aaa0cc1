"""Seeded splits into a training and a test part. All of it can be traced, so a split can be part of a sweep."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

TEST_SHARE = 0.3

type Part = tuple[jax.Array, jax.Array]


@partial(jax.jit, static_argnames="test_share")
def split_rows(key: jax.Array, strata: jax.Array, test_share: float = TEST_SHARE) -> tuple[jax.Array, jax.Array]:
    """Shuffled row numbers of a training and a test part, in which each stratum has its share to within a row."""
    rows = len(strata)
    test_rows = round(rows * test_share)
    if not 0 < test_rows < rows:
        raise ValueError(f"a test share of {test_share} of {rows} rows leaves one of the parts empty")
    shuffle_key, start_key = jax.random.split(key)
    shuffled = jax.random.permutation(shuffle_key, rows)
    # Evenly spaced picks from the rows in order of stratum give sizes that do not depend on the labels.
    by_stratum = jnp.argsort(strata[shuffled], stable=True)
    start = jax.random.randint(start_key, (), 0, rows)
    picks = (jnp.floor(jnp.arange(test_rows) * (rows / test_rows)).astype(int) + start) % rows
    in_test = jnp.zeros(rows, bool).at[by_stratum[picks]].set(True)
    ordered = shuffled[jnp.argsort(in_test, stable=True)]
    return ordered[:-test_rows], ordered[-test_rows:]


def split(key: jax.Array, x: ArrayLike, y: ArrayLike, *, test_share: float = TEST_SHARE) -> tuple[Part, Part]:
    """Split rows into `(x_train, y_train), (x_test, y_test)`, with the inputs standardised on the training part.

    Integer labels are stratified. Missing inputs (NaN) become the training part's mean. Works under `jit`
    and `vmap`, so each seed of a `sweep` can draw its own split.
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows but y has {len(y)}")
    labelled = y.ndim == 1 and not jnp.issubdtype(y.dtype, jnp.floating)
    train, test = split_rows(key, y if labelled else jnp.zeros(len(y), int), test_share)
    known = x[train]
    mean = jnp.nanmean(known, axis=0, keepdims=True)
    varies = jnp.nanmax(known, axis=0, keepdims=True) > jnp.nanmin(known, axis=0, keepdims=True)
    scale = jnp.where(varies, jnp.nanstd(known, axis=0, keepdims=True), 1)
    scaled = jnp.nan_to_num((x - mean) / scale)
    return (scaled[train], y[train]), (scaled[test], y[test])
