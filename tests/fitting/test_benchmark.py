import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import bbobax
import jax
import numpy as np
import pytest

import jswarm
from jswarm.core.keys import fast_key


@pytest.mark.parametrize("function", [5, 22])
def test_an_instance_is_bbobaxs_own(function):
    problem, key = list(bbobax.bbob_suite(num_dims=3).values())[function - 1], jax.random.key(1)

    def both(x):
        instance = problem.sample(fast_key(key))
        error, _ = jswarm.bbob(function, 3, key)
        return error(x), problem.evaluate(key, x, instance).fitness, error(instance.x_opt)

    ours, theirs, least = map(float, jax.jit(both)(np.array([1.0, -2, 3])))
    assert (ours, least) == pytest.approx((theirs, 0), rel=1e-5, abs=1e-5)


def test_from_methods_to_a_compiled_paper(tmp_path):
    runs = jswarm.benchmark({"PSO_1": jswarm.pso(10)}, [1, 24], 2, evaluations=3005, seeds=3, out=tmp_path)
    sphere, lunacek = runs[runs.function == "f1 Sphere"], runs[runs.function == "f24 Lunacek"]
    assert (set(sphere.error), set(sphere.targets), set(lunacek.evaluations_used)) == ({1e-8}, {1}, {3000})
    assert lunacek.error.nunique() == 3 and lunacek.error.min() > 1e-3
    assert jswarm.running_time(sphere).ert[0] == sphere.evaluations_used.mean() < 3000

    document = jswarm.write_results(jswarm.load_sweep(tmp_path), tmp_path)
    assert "f24 Lunacek" in (tmp_path / "errors.md").read_text()
    assert (tmp_path / "convergence.svg").exists()
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", document], cwd=tmp_path, check=True, capture_output=True)


def test_no_method_is_given_a_gradient(monkeypatch):
    def differentiate(loss, start, *arguments, **options):
        raise AssertionError(jax.grad(loss)(start))

    monkeypatch.setattr("jswarm.fitting.benchmark.minimize", differentiate)
    with pytest.raises(TypeError, match="no gradient"):
        jswarm.benchmark({"descent": jswarm.descent()}, ["bowl"], suite=lambda *_: (jax.numpy.sum, (-5, 5)))


def test_a_python_suite_gives_our_optimisers_and_outside_ones_the_same_budget():
    calls = {}

    def suite(function, dimensions, seed):
        seen = calls.setdefault((function, seed, len(calls)), [])
        return lambda x: seen.append(float(np.sum((x - seed / 3) ** 2)) + function) or seen[-1], (-5, 5)

    def forever(loss, start, bounds, evaluations, seed):
        while True:
            loss(start := start / 2)

    with ThreadPoolExecutor(1) as executor:
        methods = {"ours": jswarm.pso(10), "theirs": forever}
        runs = jswarm.benchmark(methods, [1], 2, evaluations=200, seeds=2, suite=suite, workers=executor)
    assert runs.evaluations_used.tolist() == [len(seen) for seen in calls.values()] == [200] * 4
    assert sorted(runs.error) == sorted(min(seen) for seen in calls.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": [None]}, "dict of optimisers"),
        ({"methods": {"a": jswarm.Swarm}}, "must be an optimiser"),
        ({"functions": [0]}, "1 to 24"),
        ({"dimensions": [2, 3], "evaluations": {2: 100}}, "no budget for 3"),
        ({"suite": print}, "name the suite's functions"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jswarm.benchmark(**{"methods": {"a": None}} | options)
