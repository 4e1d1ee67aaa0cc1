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
