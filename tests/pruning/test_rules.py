"""The choice of units and the refit, against plain NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jswarm
from jswarm.pruning import greedy
from jswarm.pruning.criteria import CRITERIA
from jswarm.pruning.cut import cut, cut_pair
from jswarm.pruning.moments import Activations, Moments, Sample, gram
from jswarm.pruning.regression import Regression
from jswarm.pruning.shrink import shrink
from jswarm.pruning.structure import analyse
from jswarm.pruning.subject import Subject
from tests.pruning.zoo import Model, assert_close, filled, outputs, relative_error, rows, two_layers

X = rows(200, 5)
MODEL = jswarm.MLP(hidden=(8,), outputs=3, activation="tanh")
STRUCTURE = analyse(MODEL, filled(MODEL, X), X)


def hidden(variables, x=X):
    layer = variables["params"]["Dense_0"]
    return np.tanh(x.astype(float) @ layer["kernel"] + layer["bias"])


def fitted_rows(model, variables):
    """The rows of X that are not held out."""
    return np.concatenate(Subject.of(model, variables, X).fitted.batches)


def residual_error(inputs, targets):
    design = np.column_stack([inputs, np.ones(len(inputs))])
    return np.sum((design @ np.linalg.lstsq(design, targets)[0] - targets) ** 2) / len(inputs)


def regression_of(inputs, kernel):
    moments = Moments(
        count=len(inputs), squares=len(inputs), mean=inputs.mean(0), covariance=np.cov(inputs.T, bias=True)
    )
    return Regression(moments=moments, kernel=kernel, alive=np.ones(len(kernel), bool), dtype=np.dtype("float64"))


@pytest.mark.parametrize("block", [1, 3])
def test_greedy_removal_equals_refitting_without_each_unit(block):
    generator = np.random.default_rng(block)
    entries = generator.permutation(7 * block + 2)[2:].reshape(7, block)
    readers = [generator.normal(size=(300, 7 * block + 2)) @ rows(7 * block + 2, 7 * block + 2, seed=s) for s in (1, 2)]
    kernels = [generator.normal(size=(7 * block + 2, 4)) for _ in readers]

    def error(gone):
        pairs = zip(readers, kernels, strict=True)
        return sum(residual_error(np.delete(a, entries[gone].ravel(), 1), a @ kernel) for a, kernel in pairs)

    gone = []
    for _ in range(4):
        gone.append(min(set(range(7)) - set(gone), key=lambda unit: error([*gone, unit])))
    alive, costs, order = greedy.remove_greedily(
        list(map(regression_of, readers, kernels)), [entries] * 2, np.ones(7, bool), 3
    )
    assert set(np.flatnonzero(~alive)) == set(gone)
    assert order[:4].tolist() == gone
    assert costs.sum() == pytest.approx(error(gone), rel=2e-2)


def test_a_refit_on_as_many_rows_as_inputs_does_not_overfit():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(1062, 20)) @ generator.normal(size=(20, 90)) + 2 * generator.normal(size=(1062, 90))
    regression = regression_of(inputs[:62], generator.normal(size=(90, 4))).replace(alive=np.arange(90) < 60)
    regression = regression.replace(
        folds=[regression_of(part, regression.kernel).moments for part in (inputs[:46], inputs[46:62])]
    )

    def error(kernel):
        return np.std(inputs[62:] @ (kernel - regression.kernel))

    assert error(regression.solve(regression.best_ridge())[0]) < 0.5 * error(regression.solve(1e-6)[0])


def test_a_wide_layer_is_ranked_as_if_one_by_one():
    sizes = np.random.default_rng(0).permutation(np.geomspace(1, 100, 600))
    regression = regression_of(rows(5, 600).astype(float), np.diag(sizes))
    regression = regression.replace(moments=regression.moments.replace(covariance=np.eye(600), count=1e6, squares=1e6))
    alive, costs, order = greedy.remove_greedily([regression], [np.arange(600)[:, None]], np.ones(600, bool), 1)
    assert order.tolist() == sizes.argsort().tolist()
    np.testing.assert_allclose(costs, np.where(alive, 0, sizes**2), rtol=1e-4)


def test_a_large_covariance_is_made_from_blocks():
    inputs = rows(7, 1025)
    assert_close(jax.jit(gram)(inputs), inputs.T @ inputs)


def test_a_wide_layer_loses_its_copies_and_keeps_one_of_each():
    base = np.random.default_rng(0).normal(size=(1500, 300))
    inputs = np.tile(base, 3)
    regression = regression_of(inputs, rows(900, 5).astype(float))
    alive, *_ = greedy.remove_greedily([regression], [np.arange(900)[:, None]], np.ones(900, bool), 300)
    assert (alive.reshape(3, 300).sum(0) == 1).all()


@pytest.mark.parametrize("criterion", [name for name in CRITERIA if name != "pairs"])
def test_compensation_is_the_least_squares_fit(criterion):
    variables = filled(MODEL, X)
    small, plain = (
        jswarm.prune(MODEL, variables, X, widths=4, criterion=criterion, compensate=c) for c in (True, False)
    )
    kept, expected = list(small.report.kept["Dense_0"]), outputs(MODEL, variables, X)
    fitted = np.isin(X[:, 0], fitted_rows(MODEL, variables)[:, 0])
    squares = (outputs(small.model, small.variables, X) - expected) ** 2
    least = residual_error(hidden(variables)[fitted][:, kept], expected[fitted])
    assert squares[fitted].sum(1).mean() == pytest.approx(least, rel=5e-2)
    assert small.report.error == pytest.approx(np.sqrt(np.mean(squares[~fitted] / expected.var(0))), rel=1e-3)
    last = variables["params"]["Dense_1"]
    np.testing.assert_array_equal(plain.variables["params"]["Dense_1"]["kernel"], last["kernel"][kept])
    np.testing.assert_array_equal(plain.variables["params"]["Dense_1"]["bias"], last["bias"])


def test_the_plain_criteria_rank_as_their_formulas_do():
    variables = filled(MODEL, X)
    into, out = (variables["params"][name]["kernel"] for name in ("Dense_0", "Dense_1"))
    out *= np.geomspace(0.2, 5, 8, dtype=np.float32)[np.random.default_rng(0).permutation(8), None]
    units = hidden(variables, fitted_rows(MODEL, variables))
    covariance = np.cov(units.T, bias=True)
    decayed = np.linalg.solve(covariance + 0.1 * covariance.diagonal().mean() * np.eye(8), covariance @ out)
    scores = {
        "magnitude": (into**2).sum(0) + (out**2).sum(1),
        "sensitivity": (units**2).mean(0) * (out**2 / outputs(MODEL, variables, X).var(0)).sum(1),
        "weight_decay": (decayed**2).sum(1),
    }
    for criterion, score in scores.items():
        kept = jswarm.prune(MODEL, variables, X, widths=4, criterion=criterion).report.kept["Dense_0"]
        assert set(kept) == set(np.argsort(score)[4:])


def test_a_later_layer_is_fitted_to_the_original_outputs():
    model = Model(two_layers)
    variables = filled(model, X)
    small = jswarm.prune(model, variables, X, widths=(3, 4))
    second = small.variables["params"]["Dense_2"]  # the layers are numbered from the outside in
    middle = small.variables["params"]["Dense_1"]
    x = fitted_rows(model, variables)
    units = np.tanh(np.tanh(x @ second["kernel"] + second["bias"]) @ middle["kernel"] + middle["bias"])
    expected = outputs(model, variables, x)
    error = np.sum((outputs(small.model, small.variables, x) - expected) ** 2) / len(x)
    assert error == pytest.approx(residual_error(units, expected), rel=2e-2)


def test_a_block_mends_what_an_earlier_one_left_in_the_stream():
    def model(params, x):
        stream = x + jnp.tanh(x @ params["first"]) @ params["lost"]
        return stream + params["gain"] * (jnp.tanh(x @ params["second"]) @ params["mends"])

    first = rows(5, 4)
    params = {"first": first, "lost": rows(4, 5, seed=1), "second": first[:, ::-1], "mends": rows(4, 5, seed=2)}
    small = jswarm.prune(model, params | {"gain": np.linspace(1, 3, 5, dtype=np.float32)}, X, widths={"first": 1})
    assert small.report.error < 1e-3


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv(3, (3, 2), (2, 1), kernel_dilation=(1, 2)),
        lambda: nn.ConvTranspose(3, (3, 2), (2, 2)),
    ],
)
def test_patches_times_the_kernel_give_the_convolution(layer):
    model, x = Model(lambda x, train: layer()(nn.Conv(4, (1, 1))(x))), rows(7, 5, 4, 2)
    variables = filled(model, x)
    subject = Subject.of(model, variables, x)
    reader = subject.structure.readers[1]
    (moments,) = Activations(Sample(subject.computation, [x], np), subject.leaves).measure(reader)
    kernel = variables["params"][reader.kernel.split("/")[1]]["kernel"].reshape(-1, 3)
    expected = np.cov(outputs(model, variables, x).reshape(-1, 3).T, bias=True)
    assert_close(kernel.T @ moments.covariance[0] @ kernel, expected)


def test_a_constant_channel_is_not_free_under_zero_padding():
    model, x = (
        Model(lambda x, train: nn.Conv(2, (3, 3), name="out")(nn.Conv(4, (1, 1), name="in")(x))),
        rows(60, 3, 3, 4),
    )
    variables = filled(model, x)
    first = variables["params"]["in"]
    first["kernel"][..., 0], first["bias"][0] = 0, 20
    assert 0 in jswarm.prune(model, variables, x, widths=3).report.kept["in"]


def planted(kind):
    variables = filled(MODEL, X)
    layer = variables["params"]["Dense_0"]
    sign = {"copy": 1, "negated": -1, "constant": 0}[kind]
    layer["kernel"][:, 5], layer["bias"][5] = sign * layer["kernel"][:, 2], sign * layer["bias"][2] or 0.7
    return variables


_cut = jax.jit(lambda variables, masks, width: cut(STRUCTURE, variables, masks, X, [width]))
_cut_pair = jax.jit(lambda variables, masks, *limits: cut_pair(STRUCTURE, variables, masks, X, *limits))


@pytest.mark.parametrize("kind", ["copy", "negated", "constant"])
def test_every_form_cuts_a_redundant_unit_exactly(kind):
    variables = planted(kind)
    expected = outputs(MODEL, variables, X)
    cuts = [_cut(variables, STRUCTURE.all_kept(), 7), _cut_pair(variables, STRUCTURE.all_kept(), 0.9999, 1e-3, True)]
    results = [shrink(MODEL, *each, X) for each in cuts]
    amounts = [{"widths": 7}, {"widths": 7, "criterion": "pairs"}, {"merge_above": 0.9999}, {"tolerance": 1e-3}]
    results += [jswarm.prune(MODEL, variables, X, **amount) for amount in amounts]
    for small in results:
        assert small.model == MODEL.clone(hidden=(7,))
        assert_close(outputs(small.model, small.variables, X), expected, 1e-3)
    for masked, _ in cuts:
        assert_close(outputs(MODEL, masked, X), expected, 1e-3)


def test_a_scaled_copy_is_cut_exactly():
    model = MODEL.clone(activation="relu")
    variables = planted("copy")
    for leaf in variables["params"]["Dense_0"].values():
        leaf[..., 5] *= 1000
    for criterion in ("default", "pairs"):
        assert jswarm.prune(model, variables, X, widths=7, criterion=criterion).report.error < 1e-4


def test_the_papers_merge_follows_its_equations():
    variables = filled(MODEL, X)
    units, last = hidden(variables), variables["params"]["Dense_1"]
    correlation = np.tril(np.corrcoef(units.T), -1)
    j, i = np.unravel_index(correlation.argmax(), correlation.shape)
    a, b = np.polyfit(units[:, i], units[:, j], 1)
    kernel = last["kernel"].copy()
    kernel[i], kernel[j] = kernel[i] + a * kernel[j], 0

    merged, (mask,) = _cut_pair(variables, STRUCTURE.all_kept(), correlation.max() - 0.01, 1e-3, False)
    assert np.flatnonzero(~mask).tolist() == [j]
    assert_close(merged["params"]["Dense_1"]["kernel"], kernel)
    assert_close(merged["params"]["Dense_1"]["bias"], last["bias"] + b * last["kernel"][j])

    same, (mask,) = _cut_pair(variables, STRUCTURE.all_kept(), correlation.max() + 0.01, 1e-3, False)
    assert mask.all()
    assert jax.tree.all(jax.tree.map(np.array_equal, same, variables))


def test_a_fold_comes_before_a_merge_and_a_negated_copy_needs_the_switch():
    variables = planted("copy")
    variables["params"]["Dense_0"]["kernel"][:, 0] *= 1e-4
    assert np.flatnonzero(~_cut_pair(variables, STRUCTURE.all_kept(), 0.9, 1e-3, False)[1][0]).tolist() == [0]
    assert _cut_pair(planted("negated"), STRUCTURE.all_kept(), 0.9999, 1e-3, False)[1][0].all()


def test_cuts_go_on_from_earlier_masks_down_to_one_unit():
    state = original = filled(MODEL, X), STRUCTURE.all_kept()
    assert jax.tree.all(jax.tree.map(np.array_equal, _cut(*state, 8), original))
    for width in (5, 2, 0):
        before, state = state[1][0], _cut(*state, width)
        assert state[1][0].sum() == max(width, 1)
        assert not (state[1][0] & ~before).any()
    assert _cut_pair(*state, -1.0, 1e9, False)[1][0].sum() == 1


@pytest.mark.parametrize("criterion", ["default", "pairs"])
def test_the_compiled_cut_of_a_deep_model_agrees_with_prune(criterion):
    model = Model(two_layers)
    variables, widths = filled(model, X), np.array([[5, 4], [3, 2]])
    structure = analyse(model, variables, X)
    x = fitted_rows(model, variables)
    cuts = jax.jit(jax.vmap(lambda width: cut(structure, variables, structure.all_kept(), x, width, criterion)))(widths)
    for lane, width in enumerate(widths):
        masked, masks = jax.tree.map(lambda leaf, lane=lane: np.asarray(leaf)[lane], cuts)
        small = jswarm.prune(model, variables, X, widths=width, criterion=criterion)
        assert [mask.sum() for mask in masks] == width.tolist()
        # By default `prune` also weighs its rows, so the two agree in their error and not in every weight.
        pair = outputs(model, masked, X), outputs(small.model, small.variables, X)
        errors = [relative_error(each, outputs(model, variables, X)) for each in pair]
        assert errors[0] == pytest.approx(errors[1], rel=0.2 if criterion == "default" else 1e-3)
