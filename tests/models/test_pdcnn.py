import jax
import numpy as np
import pytest
from scipy import ndimage, signal, special

import jswarm
from jswarm.backend.layout import laid_out

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)


def drawn_variables(model, x):
    return jax.tree.map(lambda leaf: RANDOM.normal(0, 0.5, leaf.shape).astype("f"), jax.eval_shape(model.init, KEY, x))


def test_the_papers_network_is_its_equations():
    model, image = jswarm.PDCNN.paper(3, maps=(2, 3, 4), hidden=5), RANDOM.integers(0, 256, (32, 32), np.uint8)
    variables = drawn_variables(model, image[None])
    params, x = variables["params"], image[..., None] / 255
    for convolution, pooling in (("C1", "S2"), ("C3", "S4"), ("C5", None)):
        filters = np.moveaxis(params[convolution]["kernel"], -1, 0)
        x = special.expit(np.dstack([signal.correlate(x, f, "valid") for f in filters]) + params[convolution]["bias"])
        if pooling:
            means = (x[::2, ::2] + x[1::2, ::2] + x[::2, 1::2] + x[1::2, 1::2]) / 4
            x = special.expit(means * params[pooling]["scale"] + params[pooling]["bias"])
    x = special.expit(x.ravel() @ params["F6"]["kernel"] + params["F6"]["bias"])
    expected = x @ params["output"]["kernel"] + params["output"]["bias"]
    np.testing.assert_allclose(jax.jit(model.apply)(variables, image[None])[0], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 8), (5, 90, 3), (28, 28, 1), (512, 512, 3)])
def test_any_image_size_gives_logits_from_a_small_network(shape):
    x = jax.ShapeDtypeStruct((2, *shape), np.uint8)
    logits, variables = jax.eval_shape(jswarm.PDCNN(7, filters="smooth").init_with_output, KEY, x)
    assert logits.shape == (2, 7)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) < 600_000


@pytest.mark.parametrize("dropout", ["fixed", "adaptive"])
def test_evaluation_is_the_expectation_of_dropout(dropout):
    model = jswarm.PDCNN(2, (2, 2, 2), 6, activation="tanh", normalize=False, dropout=dropout, rate=0.4)
    x = RANDOM.random((1, 6, 6), np.float32)
    variables = drawn_variables(model, x)
    draws = jax.jit(lambda: model.apply(variables, np.repeat(x, 4000, 0), True, rngs={"dropout": KEY}))()
    assert draws.std(axis=0).min() > 0.05
    np.testing.assert_allclose(
        draws.mean(axis=0), jax.jit(model.apply)(variables, x)[0], atol=4 * draws.std(0).max() / 63
    )


def test_bad_settings_are_refused():
    for settings in ({"dropout": "some"}, {"maps": (4, 4)}, {"rate": 1.0}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            jswarm.PDCNN(**settings)
    with pytest.raises(ValueError, match="takes images"):
        jswarm.PDCNN().init(KEY, np.zeros((3, 784)))


@pytest.mark.parametrize(("padding", "strides"), [([(2, 0), (-1, 3)], (1, 1)), ("SAME", (2, 1))])
def test_the_quick_form_of_a_grey_convolution_is_the_same(padding, strides):
    x, kernel = RANDOM.normal(size=(2, 1, 7, 6)).astype("f"), RANDOM.normal(size=(3, 1, 3, 2)).astype("f")
    both = jax.value_and_grad(lambda *args: jax.lax.conv_general_dilated(*args, strides, padding).var(), (0, 1))
    for quick, plain in zip(*(jax.tree.leaves(jax.jit(f)(x, kernel)) for f in (laid_out(both, 2), both)), strict=True):
        np.testing.assert_allclose(quick, plain, rtol=1e-4, atol=1e-4)


def test_jitter_shifts_each_image_as_scipy_does():
    rows, columns = np.mgrid[:12, :20]
    image = np.dstack([rows, columns, RANDOM.random((12, 20))]).astype("f")
    moved = np.asarray(jax.jit(jswarm.Jitter(shift=0.2, degrees=0, zoom=0))(KEY, np.stack([image] * 8)))
    shifts = image[6, 10, :2] - moved[:, 6, 10, :2]
    assert (abs(shifts) <= [2.4, 4]).all()
    assert shifts.std(axis=0).min() > 0.5
    for result, shift in zip(moved, shifts, strict=True):
        np.testing.assert_allclose(result, ndimage.shift(image, (*shift, 0), order=1, mode="nearest"), atol=1e-4)
