import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jswarm.backend.kernels import fast_sigmoid
from jswarm.backend.layout import laid_out
from jswarm.models.losses import row_losses

KEY = jax.random.key(0)


class Tangle(nn.Module):
    """Square activations, where a missed transpose would keep its shape."""

    width: int

    @nn.compact
    def __call__(self, x):
        first = nn.sigmoid(nn.Dense(self.width)(x))
        second = nn.LayerNorm()(nn.relu(nn.Dense(self.width)(first)) + first)
        mixed = nn.softmax(second @ first.T) @ jnp.concatenate([second - second.mean(axis=0), x], axis=1)
        return nn.Dense(3)(jnp.where(mixed > mixed.max(axis=1, keepdims=True) / 2, nn.gelu(mixed), -mixed))


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(4, (3, 2), strides=(2, 1))(x))
        x = nn.Conv(4, (2, 2), feature_group_count=2, kernel_dilation=2, padding="VALID")(x)
        return nn.Dense(3)(x.reshape(len(x), -1))


class Pooling(nn.Module):
    """Eight rows, and at first eight of everything else, so that a mistaken axis would keep its shape."""

    @nn.compact
    def __call__(self, x):
        x = nn.GroupNorm(2)(nn.sigmoid(nn.Conv(8, (3, 2))(x)))
        x = nn.max_pool(x - x.mean(axis=(0, 1, 2), keepdims=True), (2, 3), (1, 2), "SAME")[:, 1:]
        x = nn.avg_pool(nn.Conv(3, (2, 2), strides=(2, 1), padding=((0, 1), (2, 0)))(x), (1, 2))
        return nn.Dense(3)(x.reshape(8, 2, 2, 2, 2, 3).max(axis=(2, 4)).reshape(8, -1))


class Signals(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.Conv(10, (3,), strides=2, padding="CAUSAL")(x), (3,), (2,), "SAME")
        return nn.Dense(3)(x.mean(axis=1))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Signals(), (4, 11, 3)),
        (Tangle(6), (6, 6)),
        (Tangle(14), (14, 2)),
        (Convolutions(), (5, 7, 6, 1)),
        (Convolutions(), (9, 7, 6, 2)),
        (Pooling(), (8, 8, 8, 8)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else str(value),
)
def test_the_pass_keeps_values_and_gradients(model, shape):
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(size=shape)), rng.integers(0, 3, shape[0])
    variables = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), jax.eval_shape(model.init, KEY, x))
    function = jax.value_and_grad(lambda variables, x: row_losses("cross_entropy", model.apply(variables, x), y).mean())
    ours, theirs = jax.jit(laid_out(function, shape[0]))(variables, x), jax.jit(function)(variables, x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), ours, theirs)


@pytest.mark.parametrize("seed", range(16))
def test_any_convolution_and_pooling_equal_xlas_own(seed):
    rng = np.random.default_rng(seed)
    rows, channels, maps = (int(rng.choice(choices)) for choices in ((3, 8), (1, 3, 5), (2, 9)))
    window, strides, pool = (tuple(pair) for pair in rng.integers(1, 4, (3, 2)).tolist())
    x, kernel = (np.float32(rng.normal(size=shape)) for shape in ((rows, 12, 13, channels), (*window, channels, maps)))
    padding, reduce = rng.integers(-1, 3, (2, 2)).tolist(), (nn.max_pool, nn.avg_pool)[seed % 2]

    def layer(x, kernel):
        y = jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return reduce(y, pool, strides[::-1], ("SAME", "VALID")[seed // 2 % 2])

    np.testing.assert_allclose(jax.jit(laid_out(layer, rows))(x, kernel), jax.jit(layer)(x, kernel), atol=1e-4)


@pytest.mark.parametrize("model", [nn.Dense(2, dtype="bfloat16"), nn.Conv(2, (1, 1), dtype="bfloat16")])
def test_16_bit_layers_still_sum_in_32_bits(model):
    x = np.ones((8, 1, 1, 9) if isinstance(model, nn.Conv) else (8, 9), np.float32)
    x[..., 0] = 256  # In bfloat16, 256 + 1 is 256.
    variables = jax.tree.map(np.ones_like, model.clone(use_bias=False).init(KEY, x))
    assert (laid_out(model.clone(use_bias=False).apply, 8)(variables, x) == 264).all()


@pytest.mark.parametrize(("dtype", "reach", "error"), [(np.float32, 80, 1e-5), (np.float64, 680, 2e-13)])
def test_the_sigmoid_is_exact_to_rounding_everywhere(dtype, reach, error):
    x = dtype([*np.linspace(-reach, reach, 9999), np.inf, -np.inf, 1e30, -1e30, np.nan])
    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(fast_sigmoid)(x), expit(np.float64(x)), rtol=error)


@pytest.mark.parametrize(
    ("name", "outputs", "y", "expected"),
    [
        ("cross_entropy", [0, np.log(3)], 1, np.log(4 / 3)),
        ("cross_entropy", [1000, 0], 1, 1000),
        ("cross_entropy", [np.log(3)], 0, np.log(4)),
        ("sigmoid_mse", [0, np.log(3)], 1, (1 / 4 + 1 / 16) / 2),
        ("softmax_mse", [0, np.log(3)], 1, 1 / 8),
        ("error_rate", [2, 1], 1, 1),
        ("mse", [1, 3], [0, 0], 5),
        ("mse", [3], 1.0, 4),
    ],
)
def test_losses_on_hand_worked_rows(name, outputs, y, expected):
    assert row_losses(name, jnp.float32([outputs]), jnp.array([y])).tolist() == pytest.approx([expected], rel=1e-5)
