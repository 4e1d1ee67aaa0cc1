"""The branches for GPUs and TPUs, taken on a CPU. conftest.py rounds their products as those devices do."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from evosax.algorithms import CMA_ES

import jswarm
from jswarm.backend.device import assume, platform

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 3)).astype(np.float32)
Y = (X @ [3.3, -7.1, 1.7] + 1e-3 * RNG.normal(size=64)).astype(np.float32)
LEAST = np.linalg.lstsq(np.float64(X), np.float64(Y))[1][0] / len(X)
LABELS = (Y > 0).astype(int)
MODEL = jswarm.MLP((3,), 2)


def searching(optimizer, **settings):
    def loss(w):
        return jnp.mean((X @ w - Y) ** 2)

    return lambda key: jswarm.minimize(loss, jnp.zeros(3), key, optimizer=optimizer, bounds=(-9, 9), **settings).loss


def training(optimizer, model=MODEL, x=X, **settings):
    return lambda key: jswarm.train(model, (x, LABELS), key, optimizer=optimizer, steps=3, **settings).loss


def pruning(**settings):
    return lambda key: jswarm.prune_path(jswarm.MLP((2,), 2), (X, LABELS), key, steps=4, **settings).stages.loss


PROGRAMS = {
    "default": searching(None, evaluations=2000),
    "default swarm": searching(jswarm.default_swarm(), target=0.0),
    "smpso": searching(jswarm.smpso(weak_above=1.0, neighbourhood="centre")),
    "clpso": searching(jswarm.clpso(walls="redraw")),
    "cso": searching(jswarm.cso()),
    "evosax": searching(jswarm.from_evosax(CMA_ES, 8)),
    "swarm": training(jswarm.pso(4), batch_size=8),
    "optax": training(optax.adam(0.1), validation=(X, LABELS), patience=2),
    "hybrid": training(jswarm.hybrid(), jswarm.PDCNN(2, maps=(2, 2, 2), hidden=4), np.zeros((64, 28, 28), np.uint8)),
    "readout": training(jswarm.readout()),
    "path": pruning(optimizer="pso"),
    "paper's path": pruning(optimizer="gradient", preset="paper"),
}


@pytest.mark.parametrize("run", PROGRAMS.values(), ids=PROGRAMS)
def test_it_lowers_for_cuda_and_tpu_with_no_callback_and_no_cpu_tuning(run):
    with assume("gpu"):
        text = jax.export.export(jax.jit(jax.vmap(run)), platforms=["cuda", "tpu"])(jax.random.split(KEY)).mlir_module()
    assert "stablehlo.while" in text
    assert not [word for word in ("callback", "lapack", "optimization_barrier") if word in text]


@pytest.mark.parametrize("device", ["gpu", "tpu"])
def test_a_regression_reaches_the_least_squares_loss_unless_speed_is_asked_for(device):
    def true_loss():
        fit = jswarm.train(nn.Dense(1, use_bias=False), (X, Y), KEY, optimizer=optax.sgd(0.2), steps=200)
        return np.mean((X @ np.float64(fit.variables["params"]["kernel"][:, 0]) - Y) ** 2), fit.loss

    with assume(device):
        assert max(true_loss()) < 2 * LEAST
        assert searching(jswarm.pso(), steps=400, patience=100)(KEY) < 2 * LEAST
        with jax.default_matmul_precision("default"):
            assert true_loss()[1] > 2 * LEAST


def test_the_switch_turns_all_tuning_off_and_changes_no_answer():
    run = training(optax.sgd(0.5))
    with jswarm.portable():
        plain, program = run(KEY), jax.make_jaxpr(lambda key: training(jswarm.pso(4))(key))(KEY)
        with assume("tpu"):
            assert platform() == "tpu"
    assert "optimization_barrier" not in str(program)
    assert "philox2x32" not in str(program)
    assert run(KEY) == pytest.approx(float(plain), rel=1e-5)
