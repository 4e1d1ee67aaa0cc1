import jax
import numpy as np
import pytest

import jswarm
from jswarm.data.splits import split_rows


def test_built_in_sets_have_their_published_contents():
    x, y = jswarm.load_dataset("iris")
    np.testing.assert_allclose(x.mean(axis=0), [5.8433, 3.0573, 3.758, 1.1993], atol=1e-4)
    assert np.bincount(y).tolist() == [50, 50, 50]
    x, y = jswarm.load_dataset("wisconsin")
    assert (x.shape, np.isnan(x).sum(), np.bincount(y).tolist()) == ((699, 9), 16, [458, 241])
    with pytest.raises(ValueError, match="iris and wisconsin"):
        jswarm.load_dataset("irs")


def test_every_row_is_in_one_part_and_every_class_has_its_share():
    y = np.repeat([0, 1, 2, 3], [60, 27, 11, 3])
    trains, tests = jax.vmap(lambda key: split_rows(key, y))(jax.random.split(jax.random.key(0), 50))
    for train, test in zip(np.asarray(trains), np.asarray(tests), strict=True):
        assert sorted([*train, *test]) == list(range(101))
        assert np.abs(np.bincount(y[test], minlength=4) - np.bincount(y) * 30 / 101).max() < 1
    assert len(np.unique(np.sort(tests), axis=0)) == 50


def test_scaling_is_learned_on_the_training_part_alone():
    x, y = jswarm.load_dataset("wisconsin")
    key = jax.random.key(1)
    train, test = map(np.asarray, split_rows(key, y))
    (_, y_train), (x_test, _) = jax.jit(jswarm.split)(key, x, y)
    expected = np.nan_to_num((x[test] - np.nanmean(x[train], axis=0)) / np.nanstd(x[train], axis=0))
    np.testing.assert_allclose(x_test, expected, atol=1e-4)
    np.testing.assert_array_equal(y_train, y[train])


@pytest.mark.parametrize(
    "times", [1.7e9 + np.arange(20.0), 1_700_000_000_000 + np.arange(20), np.arange(20.0) * 1e45], ids=range(3)
)
def test_large_inputs_keep_what_tells_rows_apart(times):
    (x, y), _ = jswarm.split(jax.random.key(0), times[:, None], np.arange(20.0))
    np.testing.assert_allclose(x[:, 0], (y - y.mean()) / y.std(), atol=1e-5)


def test_traced_timestamps_and_infinities():
    split, key, y = jax.jit(jswarm.split), jax.random.key(0), np.arange(20.0)
    (x, kept), _ = split(key, 1_700_000_000 + np.arange(20)[:, None], y)
    np.testing.assert_allclose(x[:, 0], (kept - kept.mean()) / kept.std(), atol=1e-5)
    broken = np.where(y == 3, np.inf, y)[:, None]
    assert np.isnan(split(key, broken, y)[0][0]).all()
    with pytest.raises(ValueError, match=r"x\[3, 0\] is infinite"):
        jswarm.split(key, broken, y)
    with pytest.raises(ValueError, match="subtract its mean"):
        jswarm.split(key, y[:, None], 1.7e9 + y)
