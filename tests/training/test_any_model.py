"""Models, inputs and optimisers just off the usual path."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jswarm
from jswarm.core.mixing import mixes_rows

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
Y = X @ np.float32([2, -1])
SCALE = 1.0


def line(w, x):
    return x @ w


def fit_line(optimizer, data=(X, Y), **more):
    return jswarm.train(line, data, KEY, variables=np.zeros(2, np.float32), optimizer=optimizer, **more)


def test_a_changed_global_is_traced_again(monkeypatch):
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, x):
            return SCALE * nn.Dense(1)(x)

    for scale in (1.0, -2.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        fit = jswarm.train(Scaled(), (X, Y), KEY, optimizer=optax.sgd(0.05), steps=200)
        assert np.mean((Scaled().apply(fit.variables, X)[:, 0] - Y) ** 2) < 1e-6


@pytest.mark.parametrize("optimizer", [jswarm.pso(20), optax.adam(0.1)], ids=["swarm", "optax"])
def test_a_function_of_pytrees_with_arrays_as_keywords_trains_and_goes_on(optimizer):
    def function(params, x, *, offset, train):
        return params[0] * x["a"] + params[1] * x["b"][0] + offset + (0 if train else 1)

    x, given = {"a": X[:, 0].tolist(), "b": (X[:, 1],)}, {"offset": np.full(1, 3, np.float32)}
    settings = {"optimizer": optimizer, "steps": 200}
    fit = jswarm.train(
        function, (x, Y + 3), KEY, variables=(1.0, 0.0), train_kwargs=given, eval_kwargs=given, **settings
    )
    np.testing.assert_allclose(fit.variables, (2, -1), atol=1e-2)
    np.testing.assert_allclose(fit.predict({"a": X[:, 0], "b": (X[:, 1],)}), Y + 4, atol=5e-2)
    again = jswarm.train(fit, (x, Y + 3), KEY, **settings)
    assert again.history["loss"][0] < 1e-3


def test_a_model_that_mixes_rows_sees_them_all():
    x = np.sort(np.random.default_rng(0).normal(size=(5000, 256)).astype(np.float32), axis=0)

    def centred(w, x):
        return (x - x.mean(axis=0))[:, 0] * w

    fit = jswarm.train(centred, (x, centred(2, x)), KEY, variables=1.0, optimizer=optax.sgd(0.25), steps=30)
    assert fit.variables == pytest.approx(2, abs=1e-4)
    assert fit.loss < 1e-8


@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (lambda x: x[::-1], True),
        (lambda x: x.cumsum(axis=0), True),
        (lambda x: jnp.sort(x, axis=0), True),
        (lambda x: jnp.roll(x, 1, axis=0), True),
        (lambda x: jax.nn.softmax(x @ x.T) @ x, True),
        (lambda x: x / len(x), True),
        (lambda x: x + jnp.arange(len(x))[:, None], True),
        (lambda x: x[x[:, 0].astype(int)], True),
        (lambda x: jnp.convolve(x[:, 0], jnp.ones(3), "same"), True),
        (lambda x: jax.lax.scan(lambda total, row: (total + row, total), jnp.zeros(4), x)[1], True),
        (lambda x: jax.nn.softmax(jnp.sort(x[:, ::-1]).cumsum(axis=1)), False),
        (lambda x: jnp.ones((9, 3))[x.astype(int)].reshape(-1, 3).reshape(len(x), -1), False),
        (lambda x: jnp.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1), False),
        (lambda x: jax.lax.scan(lambda h, step: (jnp.tanh(h + step), h), x[:, 0], x.T)[0], False),
        (lambda x: jswarm.PDCNN(3).init_with_output(KEY, jnp.tile(x[:, None], (1, 28, 7)))[0], False),
    ],
)
def test_mixing_is_found(function, mixes):
    assert mixes_rows(function, np.zeros((2, 4), np.float32)) == mixes


def test_a_line_search_is_counted_and_kept_within_the_budget():
    calls = []

    def counted(outputs, y):
        jax.debug.callback(lambda _: calls.append(1), outputs)
        return jnp.mean(jnp.abs(outputs - y))

    fit = jax.block_until_ready(fit_line(optax.lbfgs(), loss=counted, evaluations=100))
    jax.effects_barrier()
    # One more call gives `fit.loss`.
    assert fit.steps < fit.evaluations == len(calls) - 1 <= 100


def test_accumulated_and_schedule_free_updates_equal_a_plain_loop():
    slope = jax.jit(jax.grad(lambda w: jnp.mean((line(w, X) - Y) ** 2)))
    accumulated, free = optax.MultiSteps(optax.sgd(0.1), 3), optax.contrib.schedule_free_sgd(0.1)
    for optimizer in (accumulated, optax.chain(optax.identity(), free)):
        w = jnp.zeros(2)
        state, update = optimizer.init(w), jax.jit(optimizer.update)
        for _ in range(7):
            change, state = update(slope(w), state, w)
            w += change
        expected = w if optimizer is accumulated else optax.contrib.schedule_free_eval_params(state[1], w)
        np.testing.assert_allclose(fit_line(optimizer, steps=7).variables, expected, rtol=1e-4)


def test_a_column_of_weights_is_a_weight_for_each_row():
    weights = np.linspace(0, 1, len(X))
    fit = fit_line(optax.sgd(0.0), (X, Y, weights[:, None]), steps=1)
    assert fit.loss == pytest.approx(np.average(Y**2, weights=weights), rel=1e-5)
    for data, message in [
        ((X, Y, -weights), "at least 0"),
        ((X, Y, X), "one weight for each row"),
        ((X.astype(float) * 1e45, Y), "too large for float32"),
        ((np.full((40, 2), 1_700_000_000_000), Y), "too large for int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_line(optax.sgd(0.0), data)


def test_traced_labels_that_name_no_class_give_nan():
    def loss(y):
        return jswarm.train(jswarm.MLP((), 2), (X, y), KEY, optimizer=optax.sgd(0.1), steps=2).loss

    labels = (Y > 0).astype(int)
    assert np.isnan(jax.vmap(loss)(np.stack([labels, labels + 1, labels - 1]))).tolist() == [False, True, True]


def test_a_named_trainer_honours_or_refuses_each_setting():
    assert jswarm.named_trainer("hybrid", particles=16, updates=3).swarm.particles == 16
    assert jswarm.named_trainer("smpso", "paper", inertia=0.5).inertia == 0.5
    for name, settings in [("gradient", {"particles": 16}), ("pso", {"weakest": 0.5}), ("pso", {"preset": "papr"})]:
        with pytest.raises(ValueError, match=next(iter(settings))):
            jswarm.named_trainer(name, **settings)


def test_a_variant_that_reads_a_changed_global_is_traced_again(monkeypatch):
    class Placed(jswarm.Optimizer):
        def move(self, key, state):
            return state.replace(positions=jnp.full_like(state.positions, SCALE))

    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert jswarm.minimize(jnp.negative, 0.0, KEY, optimizer=Placed(particles=2), steps=2).params == scale
