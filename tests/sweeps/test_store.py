import errno
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import jswarm

GRID = {"scale": [0.1, 2.0], "shape": [(2,), (2, 3)]}


def draw(key, scale, shape):
    values = scale * jax.random.uniform(key, shape)
    return {"total": values.sum(), "values": values, "count": values.size, "large": values.max() > 1}


def saved_rows(folder):
    return sum(pq.read_metadata(path).num_rows for path in folder.glob("chunks/*.parquet"))


def test_only_new_seeds_and_settings_run(tmp_path):
    jswarm.sweep(draw, 2, {"scale": [2.0], "shape": [(2,)]}, out=tmp_path)
    seen = []
    grown = jswarm.sweep(draw, 3, GRID, out=tmp_path, progress=lambda done, total: seen.append(done))
    assert_frame_equal(grown, jswarm.sweep(draw, 3, GRID), check_exact=True)
    assert (seen[0], saved_rows(tmp_path)) == (2, 12)
    assert_frame_equal(jswarm.sweep(draw, 3, GRID, out=tmp_path), grown, check_exact=True)
    assert len(jswarm.sweep(draw, 1, GRID, out=tmp_path)) == 4
    assert saved_rows(tmp_path) == 12


def test_a_folder_opens_without_its_function_and_records_what_made_it():
    folder = "memory://sweeps/opens"
    table = jswarm.sweep(draw, 2, GRID, out=folder)
    loaded = jswarm.load_sweep(folder)
    assert_frame_equal(loaded.sort_values(["scale", "shape", "seed"], ignore_index=True), table, check_like=True)
    (environment,) = loaded.attrs["environments"]
    assert (environment["jax"], environment["platform"]) == (jax.__version__, jax.default_backend())


def test_the_first_format_still_opens():
    table = jswarm.load_sweep(Path(__file__).parents[1] / "formats" / "sweep-1")
    assert table[["seed", "size", "rate", "loss"]].values.tolist() == [[0, 2, 0.5, 1.0]]
    np.testing.assert_array_equal(table.curve[0], [0.5, 0.5])


def test_another_function_or_other_data_is_refused(tmp_path):
    def study(data, reduce=jnp.sum, name="loss"):
        return lambda key, rate=1.0, size=0: {name: reduce(rate * data)}

    ones, grid = jnp.ones(3), {"rate": [1.0]}
    jswarm.sweep(study(ones), 1, grid, out=tmp_path)
    jswarm.sweep(study(jnp.ones(3)), 1, grid, out=tmp_path)
    for other in (study(2 * ones), study(ones, jnp.max), study(ones, name="gain")):
        with pytest.raises(ValueError, match="different study"):
            jswarm.sweep(other, 2, grid, out=tmp_path)
    with pytest.raises(ValueError, match="different study"):
        jswarm.sweep(study(ones), 2, {"size": [1]}, out=tmp_path)
    assert saved_rows(tmp_path) == 1


def test_a_value_without_a_lasting_name_is_refused(tmp_path):
    with pytest.raises(ValueError, match="name the values"):
        jswarm.sweep(lambda key, f: f(1.0), grid={"f": [lambda x: x]}, out=tmp_path)


def test_a_full_disk_loses_nothing_that_was_saved(tmp_path, monkeypatch):
    room = iter(range(2))

    def sync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*resume"):
        patch.setattr(os, "fsync", sync)
        jswarm.sweep(draw, 6, GRID, out=tmp_path)
    assert len(list((tmp_path / "chunks").iterdir())) == 2
    assert_frame_equal(jswarm.sweep(draw, 6, GRID, out=tmp_path), jswarm.sweep(draw, 6, GRID), check_exact=True)
    assert saved_rows(tmp_path) == 24


def test_a_cut_off_chunk_is_run_again(tmp_path):
    table = jswarm.sweep(draw, 2, GRID, out=tmp_path)
    victim = min(tmp_path.glob("chunks/*"))
    victim.write_bytes(victim.read_bytes()[:-20])
    with pytest.warns(UserWarning, match="damaged"):
        assert_frame_equal(jswarm.sweep(draw, 2, GRID, out=tmp_path), table, check_exact=True)


def test_foreign_and_missing_folders_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no results"):
        jswarm.load_sweep(tmp_path)
    (tmp_path / "chunks").mkdir()
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "chunks" / "mine.parquet")
    with pytest.raises(ValueError, match="not a sweep's result"):
        jswarm.sweep(draw, 1, GRID, out=tmp_path)
