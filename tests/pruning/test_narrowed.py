"""The pruned model as a model: training mode, derivatives, and pruning again."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jswarm
from jswarm.models.network import Network
from jswarm.pruning.shrink import shrink
from tests.pruning.zoo import Model, assert_close, filled, outputs, rows

X = rows(40, 5)


class Sized(nn.Module):
    """With `width` set by hand, the independent answer for a pruned one."""

    width: int
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x, train=False):
        x = self.activation(nn.BatchNorm(not train, momentum=0.5)(nn.Dense(self.width)(x)))
        return nn.Dense(3)(nn.Dropout(0.3, deterministic=not train)(x))


@jax.custom_jvp
def forward_step(x):
    return jnp.sign(x)


@jax.custom_vjp
def backward_step(x):
    return jnp.sign(x)


forward_step.defjvp(lambda x, t: (forward_step(x[0]), jnp.where(abs(x[0]) < 1, t[0], jnp.zeros_like(t[0]))))
backward_step.defvjp(lambda x: (backward_step(x), x), lambda x, g: (jnp.where(abs(x) < 1, g, 0.0),))


def narrowed(model):
    return shrink(model, filled(model, X), (np.arange(8) % 3 > 0,), X)


@pytest.mark.parametrize("activation", [nn.relu, forward_step, backward_step])
def test_it_trains_exactly_like_a_model_built_at_that_width(activation):
    small, key = narrowed(Sized(8, activation)), jax.random.key(1, impl="rbg")

    def step(model):
        def loss(variables, x):
            predictions, updated = Network.of(model).forward(variables, x, key)
            return jnp.sum(predictions**2), updated

        return jax.jit(jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, 0)))(
            small.variables, X.reshape(4, 10, 5)
        )

    actual, expected = step(small.model), step(Sized(5, activation))
    assert abs(expected[1]["params"]["Dense_0"]["kernel"]).max() > 0.1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


def test_it_takes_any_batch_and_initialises_at_its_own_size():
    small = narrowed(Sized(8))
    for x in (X[:1], X[0]):
        assert_close(jax.jit(small.model.apply)(small.variables, x), outputs(Sized(5), small.variables, x))
    shapes = jax.eval_shape(small.model.init, jax.random.key(0), X)
    assert jax.tree.map(lambda leaf: leaf.shape, shapes) == jax.tree.map(jnp.shape, small.variables)
    with pytest.raises(ValueError, match="needs"):
        small.model.apply(filled(Sized(8), X), X)


def test_it_is_fine_tuned_and_pruned_again():
    small, y = narrowed(Sized(8)), np.argmax(X[:, :3], 1)
    options = {"optimizer": optax.adam(0.05), "steps": 60, "loss": "cross_entropy", "variables": small.variables}
    fit = jswarm.train(small.model, (X, y), jax.random.key(0), **options)
    assert np.mean(outputs(small.model, fit.variables, X).argmax(1) == y) > 0.8
    smaller = jswarm.prune(small.model, fit.variables, X, widths=3)
    assert_close(outputs(smaller.model, smaller.variables, X), outputs(Sized(3), smaller.variables, X))


def test_a_training_call_that_mixes_the_units_is_refused():
    def build(x, train):
        hidden = nn.Dense(8)(x)
        return nn.Dense(3)(nn.softmax(hidden) if train else hidden)

    small = narrowed(Model(build))
    with pytest.raises(ValueError, match=r"in this call its units cross .*softmax"):
        small.model.apply(small.variables, X, train=True)


def test_it_runs_under_pmap_with_synchronised_statistics():
    def build(x, train, width=8):
        return nn.Dense(3, name="out")(nn.BatchNorm(not train, axis_name="devices")(nn.Dense(width)(x)))

    small = narrowed(Model(build))

    def step(model):
        def loss(variables, x):
            predictions, updated = model.apply(variables, x, train=True, mutable=["batch_stats"])
            return jnp.sum(predictions**3), updated

        return jax.pmap(jax.grad(loss, has_aux=True), "devices", in_axes=(None, 0))(
            small.variables, X.reshape(2, 20, 5)
        )

    expected = step(Model(lambda x, train: build(x, train, 5)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), step(small.model), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_come_back_sharded(kind):
    def model(params, x):
        return jnp.matmul(jnp.tanh(x @ params["up"]), params["down"], **({"out_sharding": jax.P()} if explicit else {}))

    mesh, explicit = jax.make_mesh((2,), ("model",), (kind,)), kind is AxisType.Explicit
    shardings = {"up": NamedSharding(mesh, jax.P(None, "model")), "down": NamedSharding(mesh, jax.P("model"))}
    with jax.set_mesh(mesh):
        params = jax.device_put({"up": rows(5, 3)[:, [0, 1, 2] * 4], "down": rows(12, 2)}, shardings)
        small = jswarm.prune(model, params, X, keep=0.42)
        assert small.variables["up"].shape == (5, 6)  # five would not divide
        assert all(small.variables[name].sharding.is_equivalent_to(shardings[name], 2) for name in params)
        assert_close(np.asarray(jax.jit(small.predict)(X)), np.asarray(model(params, X)), 1e-3)


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.layers = nnx.List([nnx.Linear(5, width, rngs=rngs), nnx.Linear(width, 3, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.tanh(self.norm(self.layers[0](x)))))


def test_an_nnx_module_is_pruned_saved_and_left_as_it_was(tmp_path):
    module = Block(6, nnx.Rngs(0, params=jax.random.key(0, impl="rbg")))
    module.layers[0].kernel[...] = rows(5, 5)[:, [0, 1, 2, 1, 3, 4]]
    small = jswarm.prune(module, None, X, widths=5)
    assert not module.dropout.deterministic
    assert module.norm.mean.shape == (6,)
    module.eval()
    assert_close(outputs(small.model, small.variables, X), module(X), 1e-3)
    assert jswarm.prune(module, nnx.state(module), X, widths=5).report.kept == small.report.kept

    forward = jax.jit(Network.of(small.model).forward)
    (first, updated), (second, _) = (forward(small.variables, X, jax.random.key(seed)) for seed in range(2))
    assert not np.allclose(first, second)
    assert abs(updated["batch_stats"]["norm"]["mean"]).min() > 0

    jswarm.save(tmp_path / "model", small.model, small.variables)
    loaded = jswarm.load(tmp_path / "model", module)
    assert_close(outputs(loaded.model, loaded.variables, X), module(X), 1e-3)
    with pytest.raises(ValueError, match="in this model it is"):
        jswarm.load(tmp_path / "model", nnx.eval_shape(lambda: Block(7, nnx.Rngs(0))))
