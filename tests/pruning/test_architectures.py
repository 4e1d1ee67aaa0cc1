"""The structure that is found from the computation, checked by outputs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jswarm
from jswarm.pruning import structure as structure_module
from jswarm.pruning.shrink import shrink
from jswarm.pruning.structure import analyse
from tests.pruning.zoo import Model, assert_close, filled, outputs, random_network, residual, rows, transformer

IMAGES, TABLE, TOKENS = rows(6, 4, 4, 2), rows(6, 5), np.arange(30).reshape(6, 5) % 11


def between(middle, width=6):
    return lambda x, train: nn.Dense(3)(middle(nn.Dense(width)(x)))


def pooled(*layers):
    def build(x, train):
        for layer in layers:
            x = nn.relu(layer()(x))
        return nn.Dense(3)(x.reshape(len(x), -1))

    return build


class ChannelsFirst(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.normal(), (2, 2, 5, 5))
        return jax.lax.conv(nn.tanh(x).transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1), (1, 1), "SAME")


def shared(x, train):
    twice = nn.Dense(6)
    return nn.Dense(3)(twice(nn.tanh(twice(nn.Dense(6)(x)))))


def decoder(x, train):
    x = nn.relu(nn.Dense(2 * 2 * 5)(x)).reshape(-1, 2, 2, 5)
    return nn.ConvTranspose(3, (3, 3), (2, 2))(x)


def squeezed(x, train):
    x = nn.relu(nn.Conv(5, (2, 2))(x))
    gates = nn.sigmoid(nn.Dense(5)(nn.relu(nn.Dense(4)(x.mean((1, 2))))))
    return nn.Dense(3)((x * gates[:, None, None, :]).max((1, 2)))


CUTTABLE = {
    "strided flatten": (pooled(lambda: nn.Conv(5, (2, 2), padding="CIRCULAR")), IMAGES, [5]),
    "depthwise": (pooled(lambda: nn.Conv(4, (1, 1)), lambda: nn.Conv(8, (2, 2), feature_group_count=4)), IMAGES, [4]),
    "channels first": (pooled(lambda: nn.Conv(5, (1, 1)), ChannelsFirst), IMAGES, [5, 5]),
    "residual": (residual, IMAGES, [5, 6]),
    "squeeze and excitation": (squeezed, IMAGES, [5, 4]),
    "decoder": (decoder, TABLE, [5]),
    "transformer": (transformer, TOKENS, [12, 10]),
    "embedding": (lambda x, train: nn.Dense(3)(nn.Embed(11, 6)(x)[:, -1]), TOKENS, [6]),
    "reads its width": (between(lambda h: nn.relu(h) / h.shape[-1]), TABLE, [6]),
    "gate by slices": (between(lambda h: h[:, :4] * nn.sigmoid(h[:, 4:]), 8), TABLE, [4]),
    "joined to itself": (between(lambda h: jnp.concatenate([nn.relu(h), nn.relu(-h)], -1)), TABLE, [6]),
    "activations": (between(lambda h: jnp.log2(jax.nn.squareplus(jax.nn.soft_sign(h)))), TABLE, [6]),
    "unstack": (between(lambda h: jnp.multiply(*jnp.unstack(h.reshape(-1, 2, 4), axis=1)), 8), TABLE, [4]),
    "remat": (lambda x, train: nn.remat(nn.Dense)(3)(nn.relu(nn.remat(nn.Dense)(6)(x))), TABLE, [6]),
}


@pytest.mark.parametrize("name", CUTTABLE)
def test_the_masked_and_the_shrunk_model_agree(name):
    build, x, widths = CUTTABLE[name]
    model = Model(build)
    variables = filled(model, x)
    structure = analyse(model, variables, x)
    assert list(structure.widths) == widths
    masks = tuple(np.arange(width) % 3 != number % 2 for number, width in enumerate(widths))
    small = shrink(model, variables, masks, x)
    masked = outputs(model, jax.jit(structure.mask)(variables, masks), x)
    assert_close(outputs(small.model, small.variables, x), masked)
    assert small.report.error > 0.01
    sizes = [leaf.size for leaf in jax.tree.leaves(small.variables["params"])]
    assert small.report.parameters.after == sum(sizes) < small.report.parameters.before


LOCKED = {
    "LayerNorm": (between(lambda h: nn.LayerNorm()(h)), "LayerNorm_0"),
    "softmax": (between(nn.softmax), "softmax"),
    "sort": (between(jnp.sort), "'sort'"),
    "cumsum": (between(lambda h: jnp.cumsum(h, -1)), "'cumsum'"),
    "flip": (between(lambda h: h[:, ::-1]), "'rev'"),
    "constant": (between(lambda h: h * np.arange(6.0, dtype=np.float32)), "constant array"),
    "position": (between(lambda h: h * jnp.arange(6.0)), "position"),
    "outer product": (between(lambda h: (h[:, None] * h[:, :, None]).reshape(len(h), -1)), "in pairs"),
    "permutation": (between(lambda h: h[:, np.array([1, 0, 2, 3, 5, 4])]), "look-up"),
    "loop": (between(lambda h: jax.lax.fori_loop(0, 2, lambda _, h: nn.tanh(h), h)), "'scan'"),
    "input": (lambda x, train: nn.Dense(3)(x + nn.Dense(5)(x)), "input"),
    "shared kernel": (shared, "more than once"),
    "computed kernel": (lambda x, train: nn.Dense(6)(x) @ jnp.tanh(nn.Embed(6, 3).embedding), "computed"),
    "roll": (between(lambda h: h + jnp.roll(h, 2, -1)), "mixed"),
}


@pytest.mark.parametrize("name", LOCKED)
def test_what_mixes_units_leaves_the_layer_whole_and_says_why(name):
    build, reason = LOCKED[name]
    model = Model(build)
    structure = analyse(model, jax.eval_shape(model.init, jax.random.key(0), TABLE), TABLE)
    assert not structure.groups
    assert any(reason in layer.reason for layer in structure.layers), structure.layers


def test_the_stream_stays_whole_and_a_criterion_without_data_needs_one_row():
    model = Model(transformer)
    options = {"keep": 0.5, "criterion": "magnitude", "compensate": False}
    report = jswarm.prune(model, filled(model, TOKENS), TOKENS[:1], **options).report
    attention = {f"attention/{name}": 4 for name in ("query", "key", "value")}
    assert report.widths == {**attention, "gate": 6, "up": 6, "fused": 10}
    assert report.kept["gate"] == report.kept["up"]
    assert "LayerNorm" in report.whole["down"]
    assert "outputs" in report.whole["head"]
    assert report.reach["multiply_adds"] == pytest.approx(1 - 5 * 8 * 11 / report.multiply_adds.before)


def test_a_reader_past_the_limit_is_left_whole(monkeypatch):
    monkeypatch.setattr(structure_module, "MAX_INPUTS", 50)
    model = Model(CUTTABLE["strided flatten"][0])
    assert "more than 50 inputs" in analyse(model, filled(model, IMAGES), IMAGES).layers[0].reason


def test_multiply_adds_equal_a_count_by_hand():
    model = Model(residual)
    structure = analyse(model, filled(model, IMAGES), IMAGES)
    assert structure.multiply_adds((3, 4)) == 16 * (2 * 3 + 2 * 2 * 3 * 4 + 4 * 3) + 3 * 3


@pytest.mark.parametrize("seed", range(4))
def test_planted_copies_go_with_no_change_in_output(seed):
    model, x, fresh = random_network(seed), rows(400, 4, 4, 2), rows(400, 4, 4, 2, seed=1)
    variables = filled(model, x, seed)
    # Units lie along every array's last axis, in runs where a depthwise layer follows a concatenation.
    for path, leaf in jax.tree.leaves_with_path(variables):
        if path[1].key != "out":
            leaf[..., 2] = leaf[..., 0]
    whole = jswarm.prune(model, variables, x, keep=1)
    assert whole.model is model
    assert jax.tree.all(jax.tree.map(np.array_equal, whole.variables, variables))

    small = jswarm.prune(model, variables, x, widths={name: width - 1 for name, width in whole.report.widths.items()})
    assert set(small.report.whole) == {"out"}
    assert all(len({0, 2} & set(small.report.kept[name])) == 1 for name in small.report.widths)
    assert_close(outputs(small.model, small.variables, fresh), outputs(model, variables, fresh), 5e-3)
