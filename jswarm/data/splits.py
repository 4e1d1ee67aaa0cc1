"""Seeded splits into a training and a test part. All of it can be traced, so a split can be part of a sweep."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

TEST_SHARE = 0.3


@partial(jax.jit, static_argnames="test_share")
def split_rows(key: jax.Array, strata: ArrayLike, test_share: float = TEST_SHARE) -> tuple[jax.Array, jax.Array]:
    """Shuffled row numbers of a training and a test part, in which each stratum has its share to within a row."""
    strata = jnp.asarray(strata)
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


def split_groups(
    key: jax.Array, strata: np.ndarray, groups: np.ndarray, test_share: float = TEST_SHARE
) -> tuple[jax.Array, jax.Array]:
    """`split_rows` that keeps each group whole: the row numbers, training rows first, and how many those are."""
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    return _order_by_group(key, strata[firsts], groups, test_share)


@partial(jax.jit, static_argnums=3)
def _order_by_group(key: jax.Array, strata: jax.Array, groups: jax.Array, share: float) -> tuple[jax.Array, jax.Array]:
    train, test = split_rows(key, strata, share)
    ranks = jnp.zeros(len(strata), int).at[jnp.concatenate([train, test])].set(jnp.arange(len(strata)))[groups]
    return jnp.argsort(ranks, stable=True), jnp.sum(ranks < len(train))


def standardise(x: jax.Array, known: jax.Array) -> jax.Array:
    """`x` in the mean and spread of the rows `known`. Gaps, and inputs that do not vary there, become 0."""
    low, high = jnp.nanmin(known, axis=0, keepdims=True), jnp.nanmax(known, axis=0, keepdims=True)
    # Within [0, 1], sums neither overflow nor lose the spread to a large mean.
    x, known = (x - low) / (high - low), (known - low) / (high - low)
    scaled = (x - jnp.nanmean(known, axis=0, keepdims=True)) / jnp.nanstd(known, axis=0, keepdims=True)
    return jnp.where((high > low) & ~jnp.isnan(x), scaled, 0)


def split(
    key: jax.Array, x: ArrayLike, y: ArrayLike, *, test_share: float = TEST_SHARE
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """Split rows into `(x_train, y_train), (x_test, y_test)`, with the inputs standardised on the training part.

    Integer labels are stratified. Missing inputs (NaN) become the training part's mean. An infinite input is
    refused; where `x` is traced, its column becomes NaN. Works under `jit` and `vmap`, so each seed of a `sweep`
    can draw its own split.

    >>> (x_train, y_train), (x_test, y_test) = jswarm.split(key, *jswarm.load_dataset("iris"))
    >>> x_train.shape, np.bincount(y_test).tolist()
    ((105, 4), [15, 15, 15])
    """
    x, y = _as_floats(x), _as_targets(y)
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows but y has {len(y)}")
    labelled = y.ndim == 1 and not jnp.issubdtype(y.dtype, jnp.floating)
    train, test = split_rows(key, y if labelled else jnp.zeros(len(y), int), test_share)
    scaled = jnp.where(jnp.isinf(x).any(axis=0, keepdims=True), jnp.nan, standardise(x, x[train]))
    return (scaled[train], y[train]), (scaled[test], y[test])


def _as_floats(x: ArrayLike) -> jax.Array:
    """Inputs in JAX's floats, moved near 0 first where rounding would lose what tells timestamps apart."""
    if not isinstance(x, jax.core.Tracer):
        x = np.asarray(x)
        x = x.astype(np.float64) if x.dtype.itemsize == 8 else x
        if np.isinf(x).any():
            place = ", ".join(map(str, np.argwhere(np.isinf(x))[0]))
            raise ValueError(f"x[{place}] is infinite; correct it, or make it NaN to have it filled in")
        if x.dtype == np.float64 and len(x):
            x = x - np.fmin.reduce(x)
            x = x / np.fmax(np.fmax.reduce(x), np.finfo(np.float64).tiny)
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.integer):
        x = (x - x.min(axis=0, keepdims=True)).astype(f"uint{8 * x.dtype.itemsize}")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def _as_targets(y: ArrayLike) -> jax.Array:
    if not isinstance(y, jax.Array) and (exact := np.asarray(y)).size and exact.dtype.kind in "fiu":
        held = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype)).astype(np.float64)
        if (np.abs(held - exact) > exact.std() / 100).any() and np.ptp(exact):
            raise ValueError("y varies too little for its size to be held in 32 bits; subtract its mean first")
    return jnp.asarray(y if isinstance(y, jax.Array) else exact)
