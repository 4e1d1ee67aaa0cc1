import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jswarm


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as executor:
        yield executor


def test_processes_run_plain_python_and_a_crash_loses_no_finished_run(tmp_path):
    def simulate(seed, drift):
        if (seed, drift) == (3, 0.5) and not (tmp_path / "mended").exists():
            os._exit(1)
        walk = np.random.default_rng(seed).normal(drift, size=seed + 1).tolist()
        return {"end": walk[-1], "walk": walk, "side": "up" if walk[-1] > 0 else "down"}

    options = {"seeds": 4, "grid": {"drift": [0.1, 0.5]}, "workers": 1, "out": tmp_path / "runs"}
    with pytest.raises(RuntimeError, match="ended its process"):
        jswarm.sweep(simulate, **options)
    assert len(jswarm.load_sweep(tmp_path / "runs")) == 7
    (tmp_path / "mended").touch()
    table = jswarm.sweep(simulate, **options)
    for row in table.itertuples():
        assert {"end": row.end, "walk": row.walk.tolist(), "side": row.side} == simulate(row.seed, row.drift)
    assert_frame_equal(jswarm.load_sweep(tmp_path / "runs"), table)


def test_a_function_gets_the_key_that_a_traced_one_would(threads):
    plain = jswarm.sweep(lambda key: float(jax.random.uniform(key)), 3, workers=threads)
    assert plain.value.tolist() == jswarm.sweep(jax.random.uniform, 3).value.tolist()


def test_changed_code_is_refused_and_a_default_is_not_a_change(tmp_path, threads):
    def study(power):
        return lambda seed, base=2.0, name="plain": base**power + seed

    jswarm.sweep(study(2), 2, out=tmp_path, workers=threads)
    with pytest.raises(ValueError, match="different study"):
        jswarm.sweep(study(3), 2, out=tmp_path, workers=threads)
    seen, grid = [], {"base": [3.0, 2.0], "name": "plain"}
    table = jswarm.sweep(study(2), 2, grid, out=tmp_path, workers=threads, progress=lambda done, _: seen.append(done))
    assert (seen[0], table.value.tolist()) == (2, [9, 10, 4, 5])


def test_errors_name_their_run_and_point_to_workers(threads):
    with pytest.raises(ZeroDivisionError, match="seed 1"):
        jswarm.sweep(lambda seed: 1 / (seed - 1), 3, workers=threads)
    with pytest.raises(ValueError, match="give workers="):
        jswarm.sweep(lambda key: float(jax.random.uniform(key)))
    with pytest.raises(TypeError, match="give workers="):
        jswarm.sweep(lambda seed: np.random.default_rng(seed).normal())
    with pytest.raises(ValueError, match="workers for a plain"):
        jswarm.sweep(print, workers=2, width=2)
