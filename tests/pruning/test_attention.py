"""Attention of every usual kind, stacked weights, experts and grouped convolutions, checked by planted redundancy."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jswarm
from jswarm.pruning.flow import by_path
from jswarm.pruning.narrowed import Narrowed
from tests.pruning.zoo import Model, assert_close, filled, outputs, rows

X, FRESH = rows(60, 5, 12), rows(12, 5, 12, seed=1)
HEADS, SIZE = 3, 4


def rotate(x, start=0):
    angles = (start + jnp.arange(x.shape[1]))[:, None, None] * 0.5 ** jnp.arange(x.shape[-1] // 2)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def by_hand(query, key, value):
    return jnp.einsum("bhts,bshd->bthd", nn.softmax(jnp.einsum("bthd,bshd->bhts", query, key) / 2), value)


def projected(x, name, heads=HEADS):
    return nn.Dense(heads * SIZE, name=name)(x).reshape(*x.shape[:2], heads, SIZE)


def joined(x, attended):
    return x + nn.Dense(12, name="out")(attended.reshape(*x.shape[:2], -1))


def stock(x, train):
    return x + nn.MultiHeadDotProductAttention(HEADS, name="attention")(x)


def cross(x, train):
    return x + nn.MultiHeadDotProductAttention(HEADS, name="attention")(x, jnp.tanh(x[:, :3]))


def fused(x, train):
    return joined(
        x, by_hand(*nn.Dense(36, name="fused")(x).reshape(*x.shape[:2], 3, HEADS, SIZE).transpose(2, 0, 1, 3, 4))
    )


def split(x, train):
    parts = (part.reshape(*x.shape[:2], HEADS, SIZE) for part in jnp.split(nn.Dense(36, name="fused")(x), 3, -1))
    return joined(x, jax.nn.dot_product_attention(*parts, is_causal=True))


def grouped(x, train):
    query, key, value = projected(x, "query", 2 * HEADS), projected(x, "key"), projected(x, "value")
    return joined(x, jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True))


def repeated(x, train):
    key, value = (jnp.repeat(projected(x, name), 2, axis=2) for name in ("key", "value"))
    return joined(x, by_hand(projected(x, "query", 2 * HEADS), key, value))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = grouped(nn.LayerNorm()(x), False)
        return x + nn.Dense(12, name="down")(nn.gelu(nn.Dense(6, name="up")(x))), None


def scanned(x, train):
    return nn.scan(nn.remat(Block), {"params": 0}, split_rngs={"params": True}, length=2)(name="blocks")(x, None)[0]


def plant_heads(variables, gone=2, source=0, layer=...):
    """Makes one head of each projection a copy of another."""
    for path, leaf in by_path(variables).items():
        *modules, name, _ = path.split("/")
        if name in ("query", "key", "value", "fused"):
            lead = leaf[layer].shape[: -2 if "attention" in modules else -1]
            heads = leaf[layer].reshape(*lead, 3 if name == "fused" else 1, HEADS, -1)
            heads[..., gone, :] = heads[..., source, :]


KINDS = {
    stock: {"attention/value": 8},
    cross: {"attention/query": 8},
    fused: {"fused": 24},
    split: {"fused": 24},
    grouped: {"key": 8},
    repeated: {"value": 8},
}


@pytest.mark.parametrize("build", KINDS, ids=lambda build: build.__name__)
def test_a_copied_head_goes_with_no_change_in_output(build):
    model = Model(build)
    plant_heads(variables := filled(model, X))
    small = jswarm.prune(model, variables, X, widths=KINDS[build])
    assert small.report.parameters.after < 0.7 * small.report.parameters.before
    assert_close(outputs(small.model, small.variables, FRESH), outputs(model, variables, FRESH), 2e-3)


def test_each_key_keeps_its_own_query_head():
    model = Model(repeated)
    variables = filled(model, X)
    variables["params"]["out"]["kernel"].reshape(HEADS, 2, SIZE, 12)[[0, 1, 2], [0, 1, 0]] = 0
    small = jswarm.prune(model, variables, X, widths={"query": 12, "key": 12})
    assert small.report.kept["query"] == (*range(4, 12), *range(20, 24))
    assert_close(outputs(small.model, small.variables, FRESH), outputs(model, variables, FRESH), 2e-3)


def test_a_copied_head_goes_from_nnx_attention_which_then_decodes():
    module = nnx.MultiHeadAttention(HEADS, 12, decode=False, rngs=nnx.Rngs(0, params=jax.random.key(0, impl="rbg")))
    for layer in (module.query, module.key, module.value):
        layer.kernel[...] = np.asarray(layer.kernel[...])[:, [0, 1, 0]]
    module.init_cache(FRESH.shape)
    small = jswarm.prune(module, None, X, widths={"value": 8})
    assert small.variables["params"]["out"]["kernel"].shape == (2, 4, 12)
    step = jax.jit(functools.partial(small.model.apply, decode=True, mutable=["state"]))
    first, state = step(small.variables, FRESH[:, :1])
    second, _ = step(small.variables | state, FRESH[:, 1:2])
    expected = jax.jit(lambda x: module(x, mask=np.tri(2, dtype=bool)[None, None]))(FRESH[:, :2])
    assert_close(np.concatenate([first, second], 1), expected, 2e-3)


@pytest.mark.parametrize("build", [stock, fused, repeated], ids=lambda build: build.__name__)
def test_heads_of_low_rank_are_narrowed_with_no_change_in_output(build):
    model = Model(build)
    variables, generator = filled(model, X), np.random.default_rng(0)
    layers = variables["params"].get("attention", variables["params"])
    # Each head's keys and values span two directions of its own, so no choice of features would do.
    for name in layers.keys() & {"key", "value", "fused"}:
        count = 3 * HEADS if name == "fused" else HEADS
        mixing = generator.normal(size=(count, SIZE, 2)) @ generator.normal(size=(count, 2, SIZE)) / 2
        mixing[:HEADS] = np.eye(SIZE) if name == "fused" else mixing[:HEADS]
        for leaf in layers[name].values():
            leaf[...] = np.einsum("ihd,hde->ihe", leaf.reshape(-1, count, SIZE), mixing).reshape(leaf.shape)
    small = jswarm.prune(model, variables, X, tolerance=5e-3)
    assert all(layer.heads.endswith("heads, 2 features") for layer in small.report.layers[:-1])
    assert small.report.multiply_adds.after == small.report.multiply_adds.before // 2
    assert_close(outputs(small.model, small.variables, FRESH), outputs(model, variables, FRESH), 1e-2)


@functools.cache
def pruned_stack():
    model = Model(scanned)
    variables = filled(model, X)
    for layer, (gone, source) in enumerate([(2, 0), (1, 2)]):
        plant_heads(variables, gone, source, layer)
        for leaf in variables["params"]["blocks"]["up"].values():
            leaf[layer, ..., gone] = leaf[layer, ..., source]
    return model, variables, jswarm.prune(model, variables, X, widths={"blocks/key": 8, "blocks/up": 5})


def test_each_layer_under_a_scan_loses_its_own_copies():
    model, variables, small = pruned_stack()
    assert small.variables["params"]["blocks"]["query"]["kernel"].shape == (2, 12, 16)
    assert set(range(4, 8)) <= set(small.report.kept["blocks/key[0]"])
    assert set(range(4)) <= set(small.report.kept["blocks/key[1]"])
    assert_close(outputs(small.model, small.variables, FRESH), outputs(model, variables, FRESH), 5e-3)


def test_a_pruned_stack_is_still_a_scan_with_any_batch_and_true_gradients():
    model, variables, small = pruned_stack()
    assert all(word in str(jax.make_jaxpr(small.predict)(FRESH)) for word in ("scan", "remat"))
    again = Narrowed.described(model, small.model.describe())
    shape = jax.export.symbolic_shape("rows, length, 12")
    assert jax.eval_shape(again.apply, small.variables, jax.ShapeDtypeStruct(shape, np.float32)).shape == shape

    def slope(model, variables):
        return jax.jit(jax.grad(lambda x: jnp.sum(model.apply(variables, x) ** 2)))(FRESH)

    assert_close(slope(again, small.variables), slope(model, variables), 2e-2)


def test_linen_decodes_with_a_small_cache():
    class Decoder(nn.Module):
        decode: bool = False

        @nn.compact
        def __call__(self, x):
            mask = None if self.decode else nn.make_causal_mask(x[..., 0])
            return x + nn.MultiHeadDotProductAttention(HEADS, decode=self.decode)(x, mask=mask)

    small = jswarm.prune(Decoder(), filled(Decoder(), X), X, keep=0.5)
    decoder, steps = small.model.clone(decode=True), []
    shapes = jax.eval_shape(decoder.init, jax.random.key(0), FRESH)["cache"]
    state = {"cache": jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)}
    step = jax.jit(functools.partial(decoder.apply, mutable=["cache"]))
    for place in range(5):
        output, state = step(small.variables | state, FRESH[:, place : place + 1])
        steps.append(output)
    assert {leaf.shape for leaf in jax.tree.leaves(state)} == {(), (12, 5, 2, 3)}
    assert_close(np.concatenate(steps, 1), outputs(small.model, small.variables, FRESH))


def test_a_function_decodes_under_scan_with_a_cache_for_an_argument():
    def model(params, x, cache=None, start=0):
        def block(x, layer):
            own, cache = layer
            query, key, value = ((x @ own[name]).reshape(*x.shape[:2], -1, SIZE) for name in "qkv")
            query, key, mask = rotate(query, start), rotate(key, start), None
            if cache is not None:
                key = jax.lax.dynamic_update_slice_in_dim(cache[0], key, start, 1)
                value, mask = cache[1].at[:, start].set(value[:, 0]), (jnp.arange(5) <= start)[None, None, None]
            attended = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=cache is None)
            return x + attended.reshape(*x.shape[:2], -1) @ own["o"], None if cache is None else (key, value)

        x, new = jax.lax.scan(block, x, (params, cache))
        return x if cache is None else (x, new)

    shapes = {"q": (12, 16), "k": (12, 8), "v": (12, 8), "o": (16, 12)}
    params = {name: rows(2, *shape, seed=ord(name)) / 4 for name, shape in shapes.items()}
    small = jswarm.prune(model, params, X, keep=0.2)
    cache, steps, step = (np.zeros((2, 12, 5, 2, SIZE), np.float32),) * 2, [], jax.jit(small.model.apply)
    for place in range(3):
        output, cache = step(small.variables, FRESH[:, place : place + 1], cache, jnp.int32(place))
        steps.append(output)
    assert [leaf.shape[-2:] for leaf in jax.tree.leaves(cache)] == [(1, 4), (1, 3)]
    assert_close(np.concatenate(steps, 1), jax.jit(small.predict)(FRESH)[:, :3])


def batched(params, x):
    hidden = jnp.tanh(jnp.einsum("bi,eih->beh", x, params["up"]))
    return jnp.einsum(
        "be,beo->bo", nn.softmax(x @ params["router"]), jnp.einsum("beh,eho->beo", hidden, params["down"])
    )


def summed(params, x):
    hidden = jnp.tanh(jnp.einsum("bi,eih->beh", x, params["up"])) * nn.softmax(x @ params["router"])[..., None]
    return jnp.einsum("beh,eho->bo", hidden, params["down"])


def looped(params, x):
    gates = nn.softmax(x @ params["router"])
    return sum(gates[:, e, None] * (jnp.tanh(x @ params["up"][e]) @ params["down"][e]) for e in range(3))


@pytest.mark.parametrize("model", [batched, summed, looped])
def test_each_expert_keeps_its_own_best_units(model):
    x, params = X.reshape(-1, 12), {"router": rows(12, 3) / 4, "up": rows(3, 12, 4) / 4, "down": rows(3, 4, 2)}
    for expert in range(3):
        params["up"][expert, :, expert + 1] = -params["up"][expert, :, expert]
    small = jswarm.prune(model, params, x, keep=0.75)
    assert small.variables["down"].shape == (3, 3, 2)
    assert_close(jax.jit(small.predict)(FRESH[0]), jax.jit(model)(params, FRESH[0]), 2e-3)
    if model is batched:
        kept = small.variables["up"].swapaxes(0, 1).reshape(12, -1)
        np.testing.assert_array_equal(kept, params["up"].swapaxes(0, 1).reshape(12, -1)[:, small.report.kept["up"]])


def test_experts_that_are_mixed_keep_the_same_units():
    def model(params, x):
        hidden = jnp.tanh(jnp.einsum("bi,eih->beh", x, params["up"]))
        return jnp.einsum("beh,eho->beo", hidden + jnp.cumsum(hidden, 1), params["down"])

    params = {"up": rows(3, 12, 4) / 4, "down": rows(3, 4, 2)}
    kept = np.reshape(jswarm.prune(model, params, X.reshape(-1, 12), keep=0.5).report.kept["up"], (3, 2)) % 4
    assert (kept == kept[0]).all()


def test_each_group_of_a_convolution_loses_its_own_copy():
    def build(x, train):
        x = nn.relu(nn.Conv(6, (1,), name="first")(x))
        return nn.Conv(2, (1,), name="last")(nn.tanh(nn.Conv(8, (2,), feature_group_count=2, name="grouped")(x)))

    model = Model(build)
    variables = filled(model, X)
    for name, copies, sources in [("first", [0, 5], [1, 3]), ("grouped", [1, 6], [3, 4])]:
        for leaf in variables["params"][name].values():
            leaf[..., copies] = leaf[..., sources]
    small = jswarm.prune(model, variables, X, widths=(4, 6))
    assert small.variables["params"]["grouped"]["kernel"].shape == (2, 2, 6)
    assert_close(outputs(small.model, small.variables, FRESH), outputs(model, variables, FRESH), 5e-3)


def test_uniform_widths_load_in_the_original_code():
    class Encoder(nn.Module):
        heads: int = HEADS
        hidden: int = 16

        @nn.compact
        def __call__(self, x):
            for index in range(2):
                x += nn.MultiHeadDotProductAttention(self.heads, qkv_features=self.heads * SIZE)(nn.LayerNorm()(x))
                x += nn.Dense(12, name=f"down{index}")(nn.gelu(nn.Dense(self.hidden, name=f"up{index}")(x)))
            return x

    small = jswarm.prune(Encoder(), filled(Encoder(), X), X, parameters=0.5, uniform=True)
    widths = small.report.widths
    plain = Encoder(widths["MultiHeadDotProductAttention_1/key"] // SIZE, widths["up1"])
    assert plain.heads < HEADS
    assert_close(outputs(plain, small.variables, FRESH), outputs(small.model, small.variables, FRESH))
