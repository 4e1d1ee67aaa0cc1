"""Models of other libraries go through jswarm as plain functions."""

import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
from flax import nnx

import jswarm

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
Y = np.abs(X[:, :2])


def plain():
    def function(params, x):
        (first, bias), last = params
        return jnp.tanh(jnp.concatenate([x["left"], x["right"]], axis=1) @ first + bias) @ last

    first, last = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)
    return function, ((first, np.zeros(8, np.float32)), last[:2].T), {"left": X[:, :1], "right": X[:, 1:]}


def equinox():
    import equinox as eqx

    params, rest = eqx.partition(eqx.nn.MLP(3, 2, 8, 1, key=KEY), eqx.is_array)
    return lambda params, x: jax.vmap(eqx.combine(params, rest))(x), params, X


def haiku():
    import haiku as hk

    network = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([8, 2])(x)))
    return network.apply, network.init(KEY, X), X


def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(2)])
    return lambda params, x: model.stateless_call(params, [], x)[0], [v.value for v in model.trainable_variables], X


LIBRARIES = (plain, equinox, haiku, keras)


def predict_from_files(folder):
    for library in LIBRARIES:
        function, params, x = library()
        loaded = jswarm.load(f"{folder}/{library.__name__}", function, like=params if library is equinox else None)
        assert jax.tree.structure(loaded.variables) == jax.tree.structure(params)
        np.save(f"{folder}/{library.__name__}.npy", jax.jit(loaded.predict)(x))


def test_each_is_trained_pruned_saved_loaded_elsewhere_and_exported(tmp_path):
    expected = {}
    for library in LIBRARIES:
        (function, params, x), name = library(), library.__name__
        fit = jswarm.train(function, (x, Y), KEY, variables=params, optimizer=optax.adam(0.03), steps=100, loss="mse")
        small = jswarm.prune(fit, x, keep=0.75)
        assert small.report.parameters.after < small.report.parameters.before
        expected[name] = jax.jit(small.predict)(x)
        assert np.mean((expected[name] - Y) ** 2) < 0.5 * Y.var()
        jswarm.save(tmp_path / name, small)
        jswarm.export(small, tmp_path / f"{name}.onnx", example=x)
        (found,) = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx").run(
            None, x if library is plain else {"inputs": x}
        )
        np.testing.assert_allclose(found, expected[name], atol=1e-5)
    code = "import sys; from tests.models.test_libraries import predict_from_files; predict_from_files(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True)
    for name, outputs in expected.items():
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), outputs, atol=1e-6)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.List([nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs)])
        self.drop, self.out = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.hidden[1](self.hidden[0](x)))
        return self.out(self.drop(x)) / x.shape[-1] ** 0.5


def test_a_pruned_nnx_module_comes_back_for_nnx_optimizer(tmp_path):
    original = Net(nnx.Rngs(0))
    assert type(jswarm.to_nnx(original)) is Net
    jswarm.save(tmp_path / "m", small := jswarm.prune(original, X, keep=0.75))
    module = jswarm.to_nnx(jswarm.load(tmp_path / "m", original))
    call = nnx.jit(lambda module: module(X))
    np.testing.assert_allclose(call(module), jax.jit(small.predict)(X), atol=1e-6)
    assert (module.out.kernel.shape, module.hidden[0].kernel.shape) == ((6, 2), (3, 6))

    @nnx.jit
    def step(module, optimizer):
        loss, gradients = nnx.value_and_grad(lambda module: jnp.mean((module(X) - Y) ** 2))(module)
        optimizer.update(module, gradients)
        return loss

    module.train()
    optimizer, mean = nnx.Optimizer(module, optax.adam(0.05), wrt=nnx.Param), module.hidden[1].mean[...]
    losses = [step(module, optimizer) for _ in range(60)]
    assert losses[-1] < 0.3 * losses[0]
    assert not np.array_equal(module.hidden[1].mean[...], mean)
    module.eval()
    jswarm.save(tmp_path / "m", module)
    jswarm.export(module, tmp_path / "m.onnx", example=X)
    np.testing.assert_allclose(jax.jit(jswarm.load(tmp_path / "m", original).predict)(X), call(module), atol=1e-6)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2)(x)
        return x + nn.Dense(8)(nn.relu(nn.Dense(16)(x))), None


def stacked():
    model = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=2)()
    x = np.random.default_rng(0).normal(size=(40, 4, 8)).astype(np.float32)
    return (lambda params, x: model.apply(params, x, None)[0], jax.jit(model.init)(KEY, x, None)), x


def factored():
    module = nnx.Linear(3, 40, rngs=nnx.Rngs(0))
    module.kernel[...] = jnp.outer(jnp.arange(3.0), jnp.arange(40.0))
    return (module,), X


def factored_in_a_class():
    line = namedtuple("Line", "kernel")
    return (lambda params, x: x @ params.kernel, line(jnp.outer(jnp.arange(3.0), jnp.arange(40.0)))), X


@pytest.mark.parametrize("make", [stacked, factored, factored_in_a_class])
def test_stacked_and_factored_weights_are_saved_and_exported(tmp_path, make):
    (model, *params), x = make()
    sliced = {"keep": 0.5, "criterion": "magnitude", "compensate": False}
    small = jswarm.prune(model, *params, x, **sliced if make is stacked else {"multiply_adds": 0.5, "low_rank": True})
    assert small.report.parameters.after < 0.7 * small.report.parameters.before
    jswarm.save(tmp_path / "m", small)
    loaded = jswarm.load(tmp_path / "m", model, x, like=params[0] if make is factored_in_a_class else None)
    assert jax.tree.map(jnp.shape, loaded.variables) == jax.tree.map(jnp.shape, small.variables)
    jswarm.export(loaded, tmp_path / "m.onnx", example=x)
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"inputs": x})
    # A kernel of rank 1 loses nothing.
    expected = jax.jit(small.predict)(x) if make is stacked else x @ np.outer(range(3), range(40))
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    if make is factored:
        assert jswarm.to_nnx(loaded).kernel.first.shape == (3, 1)
