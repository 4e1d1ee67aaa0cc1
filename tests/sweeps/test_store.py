import errno
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import jswarm
from jswarm.backend.device import apart, assume

FORMATS = Path(__file__).parents[1] / "formats"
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


def already_done(*arguments, **options):
    seen = []
    table = jswarm.sweep(*arguments, progress=lambda done, total: seen.append(done), **options)
    return seen[0], table


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_opens(version):
    table = jswarm.load_sweep(FORMATS / f"sweep-{version}")
    assert table[["seed", "size", "rate", "loss"]].values.tolist() == [[0, 2, 0.5, 1.0]]
    np.testing.assert_array_equal(table.curve[0], [0.5, 0.5])


def test_a_first_format_folder_grows_if_its_runs_repeat(tmp_path):
    def study(factor):
        return lambda key, size, rate: {"loss": factor * rate, "curve": jnp.full(size, rate)}

    folder, grid = shutil.copytree(FORMATS / "sweep-1", tmp_path / "old"), {"size": 2, "rate": 0.5}
    with pytest.raises(ValueError, match=r"different study.*jswarm 0\.1\.0"):
        jswarm.sweep(study(3), 2, grid, out=folder)
    done, table = already_done(study(2), 2, grid, out=folder)
    assert (done, saved_rows(folder), len(jswarm.load_sweep(folder))) == (1, 2, 2)
    assert table.ran_on.str.endswith("jswarm 0.1.0").tolist() == [True, False]


def test_a_changed_callback_is_refused(tmp_path):
    answer = {"now": 1}

    def run(key):
        return jax.pure_callback(lambda: np.float32(answer["now"]), jnp.zeros(()), vmap_method="sequential")

    jswarm.sweep(run, 2, out=tmp_path)
    assert already_done(run, 3, out=tmp_path)[0] == 2
    answer["now"] = 2
    with pytest.raises(ValueError, match="different study"):
        jswarm.sweep(run, 4, out=tmp_path)
    assert jswarm.sweep(run, 2).value.tolist() == [2, 2]


def test_a_folder_follows_its_owner_between_devices_and_widths(tmp_path):
    def run(key):
        return apart(jax.random.uniform(key))

    options = {"out": tmp_path, "devices": jax.local_devices()[:1]}
    jswarm.sweep(run, 2, **options)
    with assume("gpu"):
        assert [already_done(run, seeds, **options)[0] for seeds in (4, 24)] == [2, 4]
    done, table = already_done(run, 27, width=3, **options)
    assert (done, saved_rows(tmp_path)) == (24, 27)
    assert table.ran_on.str.extract(r"width (\d+)")[0].astype(int).tolist() == [1] * 2 + [2] * 2 + [20] * 20 + [3] * 3
    assert_frame_equal(table.drop(columns="ran_on"), jswarm.sweep(run, 27))
    assert_frame_equal(jswarm.load_sweep(tmp_path), table)


def test_a_setting_added_at_its_default_keeps_the_earlier_runs(tmp_path):
    def run(key, rate, **others):
        return rate * jax.random.uniform(key) ** others.get("power", 1) + others.get("shift", 0.25)

    jswarm.sweep(run, 3, {"rate": [1.0, 2.0]}, out=tmp_path)
    grid = {"rate": [1.0, 2.0], "power": [2, 1], "shift": {"high": 0.5, "usual": 0.25}}
    done, table = already_done(run, 3, grid, out=tmp_path)
    assert (done, saved_rows(tmp_path)) == (6, 24)
    assert_frame_equal(table, jswarm.sweep(run, 3, grid))
    assert jswarm.load_sweep(tmp_path).groupby(["power", "shift"]).size().tolist() == [6] * 4
    assert set(jswarm.load_sweep(tmp_path)["shift"]) == {"high", "usual"}
    assert already_done(run, 3, {"rate": [1.0, 2.0]}, out=tmp_path)[0] == 6


def test_editing_one_method_costs_only_its_runs(tmp_path):
    def sweep(mine):
        grid = {"method": {"theirs": jnp.sin, "mine": mine}}
        return already_done(lambda key, method: method(2.0), 2, grid, out=tmp_path)

    sweep(jnp.square)
    with pytest.warns(UserWarning, match="changed at method='mine'"):
        done, table = sweep(jnp.negative)
    assert (done, table.value.tolist()[2:], jswarm.load_sweep(tmp_path).value.tolist()[:2]) == (2, [-2, -2], [-2, -2])
    with pytest.warns(UserWarning, match="changed at method='mine'"):
        assert sweep(jnp.square)[0] == 4
    assert jswarm.load_sweep(tmp_path).value.tolist()[:2] == [4, 4]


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
    room = iter(range(3))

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


def test_a_lost_runtime_on_a_synced_drive_costs_only_the_files_that_it_spoilt(tmp_path):
    grid = {"scale": 1.0, "shape": [(size,) for size in range(1, 7)]}
    table = jswarm.sweep(draw, 1, grid, out=tmp_path)
    cut, empty, zeroed, unrenamed, doubled, _ = sorted(tmp_path.glob("chunks/*"))
    cut.write_bytes(cut.read_bytes()[:-20])
    empty.write_bytes(b"")
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    unrenamed.rename(unrenamed.with_name(f".{unrenamed.stem}.partial"))
    shutil.copy(doubled, doubled.with_stem(f"{doubled.stem} (1)"))
    (tmp_path / "chunks" / ".mine.partial").write_text("not ours")
    with pytest.warns(UserWarning, match="damaged"):
        done, resumed = already_done(draw, 1, grid, out=tmp_path)
    assert_frame_equal(resumed, table, check_exact=True)
    assert (done, saved_rows(tmp_path)) == (2, 7)
    assert [path.name for path in tmp_path.glob("chunks/.*")] == [".mine.partial"]


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot save"):
        jswarm.sweep(draw, 1, GRID, out=tmp_path / "file", progress=lambda done, total: pytest.fail("it began"))


def test_foreign_and_missing_folders_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no results"):
        jswarm.load_sweep(tmp_path)
    (tmp_path / "chunks").mkdir()
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "chunks" / "mine.parquet")
    with pytest.raises(ValueError, match="not a sweep's result"):
        jswarm.sweep(draw, 1, GRID, out=tmp_path)
