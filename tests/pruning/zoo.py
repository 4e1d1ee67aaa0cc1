"""Small models written as users write them, and ways to fill and compare them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jswarm.models.network import Network


class Model(nn.Module):
    """A linen module whose body is `build(x, train)`."""

    build: object

    @nn.compact
    def __call__(self, x, train=False):
        return self.build(x, train)


def rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def filled(model, x, seed=0):
    """NumPy variables in which nothing is zero or one, so that a wrong slice of any of them shows."""
    generator = np.random.default_rng(seed)

    def draw(path, leaf):
        if path[-1].key in ("var", "scale"):
            return generator.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        spread = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.3
        return generator.normal(0, spread, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(Network.of(model).init, jax.random.key(0), x))


_predict = jax.jit(Network.predict, static_argnums=0)


def outputs(model, variables, x):
    return np.asarray(_predict(Network.of(model), variables, x), np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the expected values' spread."""
    assert np.std(expected) > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.std(expected))


def relative_error(actual, expected):
    return np.sqrt(np.mean(np.mean((actual - expected) ** 2, 0) / np.var(expected, 0)))


def two_layers(x, train):
    return nn.Dense(3)(nn.tanh(nn.Dense(6)(nn.tanh(nn.Dense(8)(x)))))


def residual(x, train):
    def normed(x, width, size):
        return nn.BatchNorm(not train, momentum=0.5)(nn.Conv(width, (size, size), use_bias=False)(x))

    x = nn.relu(normed(x, 5, 1))
    x = nn.relu(x + normed(nn.Dropout(0.3, deterministic=not train)(nn.relu(normed(x, 6, 2))), 5, 1))
    return nn.Dense(3)(x.mean((1, 2)))


def transformer(tokens, train):
    x = nn.Embed(11, 8)(tokens)
    x += nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
    normed = nn.LayerNorm()(x)
    gated = nn.silu(nn.Dense(12, name="gate")(normed)) * nn.Dense(12, name="up")(normed)
    x += nn.Dense(8, use_bias=False, name="down")(gated)
    value, gate = jnp.split(nn.Dense(20, name="fused")(nn.LayerNorm()(x)), 2, -1)
    return nn.Dense(11, name="head")(x + nn.Dense(8, name="back")(value * nn.gelu(gate)))


def random_network(seed):
    """A convolutional part and a dense one, drawn from the usual pieces. Every hidden width is at least 4."""

    def build(x, train):
        draw = np.random.default_rng(seed)
        activations = [nn.relu, nn.tanh, nn.gelu, nn.softplus, nn.leaky_relu, nn.silu, nn.elu, nn.sigmoid]

        def layer(x, width):
            bias, size = bool(draw.integers(2)), int(draw.integers(1, 3))
            x = (nn.Conv(width, (size, 2), use_bias=bias) if x.ndim == 4 else nn.Dense(width, use_bias=bias))(x)
            x = nn.BatchNorm(not train)(x) if draw.integers(2) else x
            return nn.Dropout(0.2, deterministic=not train)(draw.choice(activations)(x))

        def block(x):
            match draw.choice(["plain", "residual", "joined", "gated", "depthwise"]):
                case "residual":
                    return x + layer(layer(x, int(draw.integers(4, 7))), x.shape[-1])
                case "joined":
                    return jnp.concatenate([x, layer(x, 4)], -1)
                case "gated":
                    return layer(x, 5) * layer(x, 5)
                case "depthwise" if x.ndim == 4:
                    return nn.tanh(nn.Conv(x.shape[-1], (2, 2), feature_group_count=x.shape[-1])(x))
            return layer(x, int(draw.integers(4, 7)))

        x = block(layer(x, 4))
        x = draw.choice([nn.max_pool, nn.avg_pool])(x, (2, 2), (2, 2))
        x = x.reshape(len(x), -1) if draw.integers(2) else x.mean((1, 2))
        return nn.Dense(3, name="out")(block(layer(x, 6)))

    return Model(build)
