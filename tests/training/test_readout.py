import flax.linen as nn
import jax
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import jswarm
from jswarm.core.jaxprs import equations, trace
from jswarm.training.trainers.ridge import Sums, left_out_error

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)


def ridge(features, targets, weights, dropout, rows=slice(None)):
    """scikit-learn's ridge with the penalty that dropout implies, as a function of features."""
    scale = np.sqrt(weights @ features**2)
    fitted = Ridge(dropout / (1 - dropout)).fit((features / scale)[rows], targets[rows], weights[rows])
    return lambda x: fitted.predict(x / scale)


@pytest.mark.parametrize("width", [5, 40])
def test_the_left_out_error_is_that_of_really_leaving_each_row_out(width):
    x, y, weights = RANDOM.random((12, width)) + 1, RANDOM.random((12, 2)), RANDOM.dirichlet(np.full(12, 5))
    errors = [y[row] - ridge(x, y, weights, 0.1, np.arange(12) != row)(x[[row]])[0] for row in range(12)]
    assert jax.jit(left_out_error)(x, y, weights, 0.1) == pytest.approx(weights @ np.square(errors).sum(1), rel=2e-3)


def test_a_wide_gram_matrix_is_put_together_from_its_halves():
    x = RANDOM.normal(size=(3, 2049)).astype("f")
    shares = np.array([0.2, 0.3, 0.5], "f")
    np.testing.assert_allclose(jax.jit(Sums.of)(x, x[:, :1], shares).gram, x.T * shares @ x, atol=1e-5)


def test_the_output_layer_is_the_ridge_solution_over_all_blocks():
    x, weights = RANDOM.normal(size=(4501, 3)).astype("f"), RANDOM.dirichlet(np.ones(4501))
    y = np.sin(x[:, :2]) + 5
    model, control = jswarm.MLP((12,), 2, "tanh"), jswarm.readout(dropout=0.2, search=False)
    start = model.init(KEY, x[:1])
    fit = jswarm.train(model, (x, y, weights), KEY, optimizer=control, steps=1, batch_size=64, variables=start)
    features = np.tanh(x @ np.asarray(start["params"]["Dense_0"]["kernel"]))
    np.testing.assert_allclose(model.apply(fit.variables, x), ridge(features, y, weights, 0.2)(features), atol=1e-3)


class Own(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Dense(3, name="z")(x))
        # No gradient gets through this, and none is needed.
        x = jax.pure_callback(np.abs, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")
        return nn.Dense(2, name="a")(nn.Dropout(0.02, deterministic=not train)(x))


def test_the_search_finds_features_for_a_users_model_with_batchnorm_and_dropout():
    x = RANDOM.normal(3, 1, size=(600, 6)).astype("f")
    y = (abs(x[:, 0] - x[:, 1]) > 1).astype(int)
    fit = jswarm.train(Own(), (x, y), KEY, optimizer=jswarm.readout(jswarm.pso(16)), steps=60, batch_size=200)
    assert np.mean(Own().apply(fit.variables, x, False).argmax(1) == y) > 0.9
    assert fit.history["loss"][-1] < 0.7 * fit.history["loss"][0]
    # Outputs of 0 and 1, left unscaled, could not get under log(1 + 1/e).
    assert fit.loss < 0.25


def test_memory_does_not_grow_with_the_rows_or_the_swarm():
    def largest(rows, particles):
        def fit(x, y):
            trainer = jswarm.readout(jswarm.pso(particles))
            return jswarm.train(jswarm.MLP((300,), 2), (x, y), KEY, optimizer=trainer, steps=2, batch_size=500)

        jaxpr, _ = trace(fit, jax.ShapeDtypeStruct((rows, 1), "f"), jax.ShapeDtypeStruct((rows,), "i"))
        return max(result.aval.size for equation in equations(jaxpr) for result in equation.outvars)

    assert largest(200_000, 100) <= 2048 * 300


class Squashed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(2)(x))


def test_what_cannot_be_solved_is_refused():
    data = np.zeros((4, 2), "f"), np.array([0, 1, 0, 1])
    for model, frozen, message in [
        (Squashed(), False, "ends in a dense layer"),
        (jswarm.MLP((2,), 2), lambda path: "Dense_1" in path, "cannot be frozen"),
        (jswarm.MLP((20_000,), 2), False, "at most 16,384"),
    ]:
        with pytest.raises(ValueError, match=message):
            jswarm.train(model, data, KEY, optimizer=jswarm.readout(), frozen=frozen)
    with pytest.raises(ValueError, match="dropout must be"):
        jswarm.readout(dropout=0)
