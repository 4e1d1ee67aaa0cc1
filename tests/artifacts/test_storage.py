from collections import namedtuple
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jswarm
from jswarm.models.network import unpack
from jswarm.pruning.shrink import shrink
from tests.pruning.zoo import filled, rows

ROOT = Path(__file__).parents[2]
X = rows(4, 3)
MODEL = jswarm.MLP(hidden=(5,), outputs=2, activation=jnp.tanh)
VARIABLES = filled(MODEL, X)


class Mine(nn.Module):
    width: int = 4
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="out")(self.activation(nn.Dense(self.width, name="hidden")(x)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "model.safetensors"


def test_a_built_in_model_comes_back_whole(path):
    variables = jax.tree.map(lambda leaf: np.asfortranarray(leaf.astype(jnp.bfloat16)), VARIABLES)
    jswarm.save(path, MODEL, variables, {"labels": ["é", "b"]})
    model, loaded, metadata = jswarm.load(path)
    assert (model, metadata) == (MODEL, {"labels": ["é", "b"]})
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and np.array_equal(a, b), variables, loaded))


def test_a_pruned_model_comes_back_given_its_class(path):
    small = shrink(Mine(6, nn.tanh), filled(Mine(6), X), (np.arange(6) % 2 == 0,), X)
    jswarm.save(path, small)
    expected = Mine(3, nn.tanh).apply(small.variables, X)
    np.testing.assert_allclose(jax.jit(jswarm.load(path, Mine).predict)(X), expected, atol=1e-6)


def scaled(params, x, *, by, shift, after=lambda y: y):
    (weight, bias), (extra,) = params[0], params[1]
    return after(by * (x @ weight + bias) + shift["all"][0] + extra)


def test_a_function_keeps_its_tree_and_its_arguments(path):
    params = {0: (np.ones((3, 1), np.float32), np.float32(2)), 1: [0.5], 2: None}
    arguments = {"by": np.float32([3]), "shift": {"all": (1, jax.random.key(7))}}
    jswarm.save(path, unpack(scaled, params, {"by": 0.0}, arguments))
    loaded = jswarm.load(path, scaled)
    assert jax.tree.structure(loaded[1]) == jax.tree.structure(params)
    np.testing.assert_allclose(loaded.predict(X), 3 * (X.sum(axis=1, keepdims=True) + 2) + 1.5, rtol=1e-6)
    assert (loaded.network.train_kwargs, loaded.network.eval_kwargs["shift"]["all"][1]) == (
        {"by": 0},
        jax.random.key(7),
    )
    with pytest.raises(ValueError, match="holds a function, not a Mine"):
        jswarm.load(path, Mine())
    with pytest.raises(ValueError, match="cannot run the example"):
        jswarm.load(path, scaled, example=X[:, :2])

    jswarm.save(path, unpack(loaded, eval_kwargs={"after": lambda y: -y}))
    with pytest.raises(ValueError, match="'after' could not be stored: pass it in eval_kwargs="):
        jswarm.load(path, scaled)
    np.testing.assert_allclose(
        jswarm.load(path, scaled, eval_kwargs={"after": jnp.negative}).predict(X), -loaded.predict(X)
    )


def test_parameters_in_classes_of_the_users_own_need_a_likeness(path):
    line = namedtuple("Line", "slope offset")
    jswarm.save(path, function := lambda own, x: own.slope * x + own.offset, line(2.0, 1.0))
    assert jswarm.load(path, function, like=line(0, 0)).predict(3.0) == 7
    for like, message in [
        (None, "in a Line: pass like="),
        (line(0, None), "params/offset"),
        (line(0, (0, 0)), "offset"),
    ]:
        with pytest.raises(ValueError, match=message):
            jswarm.load(path, function, like=like)
    with pytest.raises(ValueError, match="slope holds <class 'function'>"):
        jswarm.save(path, function, line(function, 1.0))


def test_version_1_opens():
    model, variables, metadata = jswarm.load(ROOT / "tests/formats/model-1.safetensors", Mine)
    assert metadata == {"note": "relu(x0) + 2 relu(x2) + 0.5"}
    assert jax.jit(model.apply)(variables, np.array([[1.0, 9.0, 3.0]])).item() == 7.5


def test_version_2_opens():
    loaded = jswarm.load(ROOT / "tests/formats/model-2.safetensors", lambda w, x, by: by * nn.relu(x @ w[0]) @ w[1])
    assert loaded.metadata == {"note": "3 (relu(x0) + 2 relu(x2))"}
    assert jax.jit(loaded.predict)(np.array([[1.0, 9.0, 3.0]])).item() == 21


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass it as model="),
        ({"model": Mine(5)}, "width=4, not 5"),
        ({"model": MODEL}, "holds a Mine, not a MLP"),
        ({"model": Mine(5), "example": X}, "was cut from shape"),
    ],
)
def test_the_wrong_model_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jswarm.load(ROOT / "tests/formats/model-1.safetensors", **options)


def test_an_activation_of_the_users_own_must_be_given_again(path):
    model = MODEL.clone(activation=lambda x: x * x)
    jswarm.save(path, model, VARIABLES)
    with pytest.raises(ValueError, match="'activation' could not be stored"):
        jswarm.load(path)
    assert jswarm.load(path, model).model is model


def test_a_failed_save_keeps_the_earlier_file(path):
    jswarm.save(path, MODEL, VARIABLES, 1)
    with pytest.raises(ValueError, match="the model needs"):
        jswarm.save(path, MODEL.clone(hidden=(4,)), VARIABLES)
    with pytest.raises(ValueError, match="JSON"):
        jswarm.save(path, MODEL, VARIABLES, object())
    assert jswarm.load(path).metadata == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "not a model file"),
        (lambda data: b"", "not a model file"),
        (lambda data: safetensors.numpy.save({"a": X}), "not a model file"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'version\\": 2', b'version\\": 3'), "format version 3"),
        (lambda data: data.replace(b"[5]", b"[6]").replace(b'"shape":[6]', b'"shape":[5]'), "the model needs"),
        (lambda data: data.replace(b"tanh", b"load"), "could not be stored"),
    ],
)
def test_a_damaged_file_is_refused(path, damage, message):
    jswarm.save(path, MODEL, VARIABLES)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jswarm.load(path)


def test_a_missing_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        jswarm.load(path)
