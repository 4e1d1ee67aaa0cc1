"""`minimize` with `workers`. Most tests use threads, which start at once, and one small swarm."""

import json
import math
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jswarm
from jswarm.artifacts.evaluation_log import EvaluationLog

KEY = jax.random.key(0)


class Simulator:
    """What a loss reads from outside its code, as it might from a file."""

    def __init__(self):
        self.calls, self.shift, self.stop_at = [], 0.0, None

    def digested(self):
        return None

    def __call__(self, x):
        if len(self.calls) == self.stop_at:
            raise KeyboardInterrupt
        self.calls.append(tuple(x))
        return math.dist(x, [0.3, -0.2]) + self.shift


def search(loss, **settings):
    with ThreadPoolExecutor(1) as threads:
        usual = {"optimizer": jswarm.pso(8), "bounds": (-1, 1), "evaluations": 60, "workers": threads}
        return jswarm.minimize(loss, np.zeros(2, np.float32), KEY, **usual | settings)


def test_the_default_searches_variables_in_float64_on_processes():
    space = {
        "rate": jswarm.real(1e-5, 1e-1, log=True),
        "layers": jswarm.integer(1, 8),
        "shape": jswarm.choice([(4, 4), "none"]),
    }

    def simulate(point):
        assert (type(point["rate"]), type(point["layers"])) == (float, int)
        return 1e6 + math.log(point["rate"] / 3e-4) ** 2 + abs(point["layers"] - 6) + (point["shape"] == (4, 4))

    result = jswarm.minimize(simulate, space, KEY, evaluations=300, workers=2)
    assert result.params == {"rate": pytest.approx(3e-4, rel=1e-3), "layers": 6, "shape": "none"}
    assert list(result.table) == ["layers", "rate", "shape", "loss", "seconds", "error"]
    assert result.evaluations == len(result.table) == 300 and not result.table.duplicated(list(space)).any()
    assert result.loss == result.table.loss.min() < 1e6 + 1e-6 and not jax.enable_x64.value


def test_the_table_is_the_calls_and_the_budget_is_met_exactly():
    result = search(loss := Simulator())
    assert len(loss.calls) == len(set(loss.calls)) == result.evaluations == 60
    np.testing.assert_array_equal(result.table[["x[0]", "x[1]"]], loss.calls)
    assert result.params.dtype == np.float64 and result.loss == loss(result.params) == result.history["loss"][-1]
    assert result.history["evaluations"][-1] == 60 and len(result.history["loss"]) == result.steps


def test_a_small_space_ends_when_it_has_nothing_new():
    with ThreadPoolExecutor(1) as threads:
        result = jswarm.minimize(abs, jswarm.integer(-2, 3, start=3), KEY, optimizer=jswarm.pso(8), workers=threads)
    assert result.params == 0 and result.evaluations <= 6


def test_stopping_rules():
    assert search(Simulator(), steps=3, evaluations=None).steps == 3
    assert search(Simulator(), callback=lambda step, record: step == 2).evaluations <= 16
    assert search(lambda x: 1.0, patience=2).steps == 3
    reached = search(Simulator(), target=0.2, evaluations=500)
    assert reached.loss <= 0.2 < reached.table.loss[:-8].to_numpy().min(initial=1)


def test_constraints_run_beside_the_loss():
    result = search(Simulator(), constraints=lambda x: [x[0], -1.0], evaluations=400)
    assert result.violation == 0 and result.loss == pytest.approx(0.3, abs=0.01)
    np.testing.assert_array_equal(result.table.violation, result.table["x[0]"].clip(lower=0))


def test_a_noisy_loss_gets_one_seed_a_step():
    table = search(lambda x, seed: x @ x + np.random.default_rng(seed).normal(), noisy=True, steps=3).table
    assert table.seed.nunique() == 3 and table.seed[:8].nunique() == 1


def test_a_loss_that_raises_hangs_or_dies_costs_only_that_point():
    def treacherous(n):
        return [lambda: os._exit(1), lambda: time.sleep(600), lambda: 1 / 0, lambda: 7, lambda: 5][n]()

    with pytest.warns(UserWarning, match="3 of 5 evaluations failed"):
        settings = {"optimizer": jswarm.pso(40), "evaluations": 5, "workers": 2, "timeout": 1}
        result = jswarm.minimize(treacherous, jswarm.integer(0, 4), KEY, **settings)
    errors = result.table.sort_values("x").error.str.partition(":")[0]
    assert errors.tolist() == ["WorkerDied", "TimeoutError", "ZeroDivisionError", "", ""]
    assert (result.params, result.loss) == (4, 5)


@pytest.mark.parametrize(("loss", "cause"), [(lambda x: x.typo, "AttributeError"), (lambda x: None, "one number")])
def test_a_loss_that_never_works_is_refused_early_and_leaves_its_checkpoint_free(tmp_path, loss, cause):
    with pytest.raises(ValueError, match=f"failed at all 20 points.*{cause}"):
        search(loss, checkpoint=jswarm.Checkpoint(tmp_path / "run"))
    assert search(Simulator(), checkpoint=jswarm.Checkpoint(tmp_path / "run")).evaluations == 60


def test_an_interrupted_run_loses_nothing_and_resumes_to_the_same_result(tmp_path):
    checkpoint, loss = jswarm.Checkpoint(path := tmp_path / "run"), Simulator()
    loss.stop_at = 21
    with pytest.raises(KeyboardInterrupt) as stopped:
        search(loss, checkpoint=checkpoint, evaluations=40)
    assert len(stopped.value.table) == 21 == len(path.read_text().splitlines()) - 1
    path.write_text(path.read_text() + '{"name": "cut o')
    resumed, whole = search(loss := Simulator(), checkpoint=checkpoint), search(Simulator())
    # One call checks the stored best. The budget has grown, too.
    assert len(loss.calls) == 60 - 21 + 1
    assert resumed.table.drop(columns="seconds").equals(whole.table.drop(columns="seconds"))
    assert json.loads(path.read_text().splitlines()[-1])["params"].keys() == {"x[0]", "x[1]"}

    before, loss.shift = path.read_bytes(), 1.0
    for changed in (loss, lambda x: x @ x):
        with pytest.raises(ValueError, match="its loss differs"):
            search(changed, checkpoint=checkpoint)
    assert path.read_bytes() == before


def test_a_checkpoint_of_the_first_version_opens(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "formats" / "evaluations-1.jsonl", tmp_path))
    log = EvaluationLog(path, {}, {})
    assert log.plan["evaluations"] == 3 and next(iter(log.stored.values())).losses == [math.hypot(0.3, 0.2)]


def test_mistakes():
    with pytest.raises(ValueError, match="workers="):
        jswarm.minimize(lambda x: math.sin(x), 0.0, KEY)
    with pytest.raises(ValueError, match="pass workers"):
        jswarm.minimize(abs, 0.0, KEY, timeout=5)
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda key: jswarm.minimize(abs, 0.0, key, workers=1))(KEY)
