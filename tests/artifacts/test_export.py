import ctypes
import json
import re
import shutil
import subprocess
from collections import namedtuple

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import jswarm
from jswarm.artifacts.table_model import TableModel
from jswarm.cli.main import run
from jswarm.data.images.image_set import Preparation
from jswarm.data.tables.encoding import Encoder, Target
from jswarm.fitting.estimators import SwarmClassifier
from jswarm.models.mlp import ACTIVATIONS

RANDOM = np.random.default_rng(0)
AWKWARD = ["=1+1", "*/", '"\\??/\n', "$x^$ ${name} 猫"]


def random_variables(model, x):
    """Nothing is left at 0 or 1, where a misplaced array would go unnoticed."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)

    def draw(leaf):
        if leaf.ndim == 1:
            return RANDOM.uniform(0.1, 0.9, leaf.shape).astype(np.float32)
        return RANDOM.normal(0, 2 / np.sqrt(leaf.size / leaf.shape[-1]), leaf.shape).astype(np.float32)

    return jax.tree.map(draw, shapes)


def table(labels, offset=0.0, unit=1.0, target=(100.0, 7.0)):
    """A model of a table with gaps and categories, and the table."""
    frame = pd.DataFrame({"*/": unit * RANDOM.normal(offset + 50, 9, 60), "=1+1": RANDOM.choice(["a", "/*"], 60)})
    frame.loc[::7, "*/"] = np.nan
    encoder = Encoder.learn({"*/": frame["*/"].to_numpy(), "=1+1": frame["=1+1"]})
    target = Target("y", labels) if labels else Target("y", None, *target)
    network = jswarm.MLP((5,), target.outputs)
    model = TableModel(network, random_variables(network, np.zeros((1, 3))), encoder, target, np.zeros(target.outputs))
    # These offsets make every class likely, and matter to the prediction.
    model.offsets[:] = -np.log(model.predict_proba(frame)).mean(axis=0) if labels else 0
    return model, frame


def run_onnx(path, x):
    return onnxruntime.InferenceSession(str(path)).run(None, {"inputs": x})


def compile_c(path):
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-nostdinc", "-fno-stack-protector"]
    bare = ["-shared", "-fPIC", "-nostdlib", "-Wl,--no-undefined"]
    subprocess.run(["cc", *strict, *bare, path, "-o", path.with_suffix(".so")], check=True)
    return ctypes.CDLL(path.with_suffix(".so"))


def run_c(function, x, outputs, dtype=np.float32):
    x, filled = np.ascontiguousarray(x), np.empty((len(x), outputs), dtype)
    return [function(row.ctypes, result.ctypes) for row, result in zip(x, filled, strict=True)], filled


def run_stablehlo(path, x):
    return jax.export.deserialize(bytearray(path.read_bytes())).call(x)


@pytest.mark.parametrize(("labels", "offset"), [(AWKWARD, 0), ([-1, 1], 1.7e9)], ids=["text", "timestamps"])
def test_every_format_agrees_with_predict(tmp_path, labels, offset):
    model, frame = table(labels, offset)
    model.save(tmp_path / "run")
    for name in ("m.onnx", "m.c", "m.stablehlo"):
        assert run(["export", str(tmp_path / "run"), str(tmp_path / name)]) == 0
    x = model.encoder.expand(frame).astype(np.float64 if offset else np.float32)
    expected, shares = model.predict(frame).tolist(), model.predict_proba(frame)
    assert len(set(expected)) > 1

    predicted, probabilities = run_onnx(tmp_path / "m.onnx", x)
    assert predicted.tolist() == expected
    np.testing.assert_allclose(probabilities, shares, atol=1e-5)
    described = onnxruntime.InferenceSession(str(tmp_path / "m.onnx")).get_modelmeta().custom_metadata_map
    assert json.loads(described["inputs"]) == ["*/", "=1+1=/*", "=1+1=a"]

    with jax.enable_x64(bool(offset)):
        answer = jax.device_get(run_stablehlo(tmp_path / "m.stablehlo", x))
    assert [labels[index] for index in answer["class"]] == expected
    np.testing.assert_allclose(answer["probabilities"], shares, atol=1e-5)

    library = compile_c(tmp_path / "m.c")
    indices, probabilities = run_c(library.m_predict, x, len(labels))
    names = (ctypes.c_char_p * len(labels)).in_dll(library, "m_labels")
    assert [names[index].decode() for index in indices] == list(map(str, expected))
    np.testing.assert_allclose(probabilities, shares, atol=1e-5)


@pytest.mark.parametrize(
    ("unit", "target", "types"),
    [
        (1, (100, 7), ("float32", "float32")),
        (1, (1.7e9, 10), ("float32", "float64")),
        (1e45, (1e-50, 1e-51), ("float64", "float64")),
        (1e-45, (0, 1e45), ("float64", "float64")),
    ],
)
def test_a_regression_comes_back_in_its_own_units(tmp_path, unit, target, types):
    model, frame = table(None, unit=unit, target=target)
    frame.loc[1:2, "*/"] = [1e20 * unit, -1e20 * unit]
    for name in ("m.onnx", "2 models*.c", "m.stablehlo"):
        assert jswarm.export(model, tmp_path / name).dtype == types[0]
    x, expected = model.encoder.expand(frame).astype(types[0]), model.predict(frame)[:, None]
    with jax.enable_x64("float64" in types):
        found = [jax.device_get(run_stablehlo(tmp_path / "m.stablehlo", x)), run_onnx(tmp_path / "m.onnx", x)[0]]
    found.append(run_c(compile_c(tmp_path / "2 models*.c").model_2_models_predict, x, 1, types[1])[1])
    for outputs in found:
        np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-4 * target[1])


def test_float64_weights_keep_their_digits_in_c(tmp_path):
    variables = {"params": {"Dense_0": {"kernel": np.ones((1, 1)), "bias": np.array([1.7e9])}}}
    with jax.enable_x64(True):
        assert jswarm.export(jswarm.MLP(()), tmp_path / "m.c", variables=variables).dtype == np.float64
    assert run_c(compile_c(tmp_path / "m.c").m_predict, np.array([[0.25]]), 1, np.float64)[1].item() == 1.7e9 + 0.25


def test_a_saved_table_model_keeps_its_encoding_and_labels(tmp_path):
    model, frame = table(AWKWARD)
    jswarm.save(tmp_path / "m", model, metadata=1)
    jswarm.save(tmp_path / "again", jswarm.load(tmp_path / "m"))
    loaded = jswarm.load(tmp_path / "again")
    assert (loaded.predict(frame).tolist(), loaded.metadata) == (model.predict(frame).tolist(), 1)
    assert jswarm.export(loaded, tmp_path / "m.c").labels == AWKWARD


@pytest.mark.parametrize(("activation", "hidden"), [*((name, (6, 4)) for name in ACTIVATIONS), ("relu", ())])
def test_a_bare_mlp_keeps_its_outputs_near_and_far(tmp_path, activation, hidden):
    model = jswarm.MLP(hidden, 2, activation)
    x = (RANDOM.normal(size=(40, 3)) * np.geomspace(0.01, 300, 40)[:, None]).astype(np.float32)
    variables = random_variables(model, x)
    for name in ("m.onnx", "m.c"):
        jswarm.export(model, tmp_path / name, variables=variables)
    expected = jax.jit(model.apply)(variables, x)
    for outputs in (run_onnx(tmp_path / "m.onnx", x)[0], run_c(compile_c(tmp_path / "m.c").m_predict, x, 2)[1]):
        np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (jswarm.PDCNN(3, (3, 4, 5), 6), (31, 26, 3)),
        (jswarm.PDCNN.paper(3, maps=(2, 3, 4), hidden=0, kernels=(5, 3, 1), dropout="adaptive"), (61, 9, 1)),
    ],
    ids=["default", "paper"],
)
def test_pd_cnn_in_onnx_agrees_with_predict(tmp_path, network, shape):
    x = RANDOM.integers(0, 256, (5, *shape), np.uint8)
    model = jswarm.ImageModel(network, random_variables(network, x), ("a", "猫", "-1"), Preparation(shape))
    jswarm.export(model, tmp_path / "m.onnx")
    predicted, probabilities = run_onnx(tmp_path / "m.onnx", x)
    assert predicted.tolist() == model.predict(x).tolist()
    np.testing.assert_allclose(np.log(probabilities), np.log(model.predict_proba(x)), atol=1e-3)


class Own(nn.Module):
    @nn.compact
    def __call__(self, x, train, gain=1.0):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(6, (3,))(x)))
        x = nn.max_pool(x, (3,), (2,), "SAME")
        return gain * nn.Dense(2)(x.reshape(len(x), -1))


def test_a_pruned_model_of_ones_own_takes_any_batch_and_keeps_its_arguments(tmp_path):
    x, gain = RANDOM.normal(size=(30, 5, 2)).astype(np.float32), np.float32([[2, -3]])
    variables = jax.jit(lambda: Own().init(jax.random.key(0), x, False))()
    options = {"criterion": "magnitude", "compensate": False, "eval_kwargs": {"gain": gain}}
    small, cumsum = jswarm.prune(Own(), variables, x, keep=0.5, **options), jax.numpy.cumsum
    jswarm.save(tmp_path / "m", small.model, small.variables)
    for name in ("m.stablehlo", "m.mlir", "m.onnx"):
        jswarm.export(jswarm.load(tmp_path / "m", Own), tmp_path / name, example=x)
    expected = gain * small.model.apply(small.variables, x[:7], False)
    np.testing.assert_allclose(run_stablehlo(tmp_path / "m.stablehlo", x[:7]), expected, atol=1e-5)
    np.testing.assert_allclose(run_onnx(tmp_path / "m.onnx", x[:7])[0], expected, atol=1e-5)
    assert jax.numpy.cumsum is cumsum
    assert [path.name for path in tmp_path.iterdir() if b"test_export.py" in path.read_bytes()] == []
    text = (tmp_path / "m.mlir").read_text()
    assert "tensor<3x2x3xf32>" in text
    assert re.findall(r"%arg\d+: (tensor<.*?>)", re.search("public @main.*", text)[0]) == ["tensor<?x5x2xf32>"]
    with pytest.raises(ValueError, match="C export is for MLPs"):
        jswarm.export(small, tmp_path / "m.c", example=x)
    with pytest.raises(ValueError, match="pass example="):
        jswarm.export(small, tmp_path / "n.mlir")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "m.mlir", "m.onnx", "m.stablehlo"]


def test_bfloat16_runs_in_onnx_as_float32(tmp_path):
    weights, x = jax.numpy.bfloat16([[1.5], [-2]]), np.float32([[1, 2], [4, 0.5]])
    jswarm.export(lambda w, x: x.astype(w.dtype) @ w + 1, tmp_path / "m.onnx", variables=weights, example=x)
    assert run_onnx(tmp_path / "m.onnx", x)[0].tolist() == [[-1.5], [6]]


PAIR = namedtuple("Pair", "b a")


@pytest.mark.parametrize(
    ("pack", "inputs", "outputs"),
    [
        (lambda a, b: (a, b), ["inputs_0", "inputs_1"], ["prediction_0", "prediction_1"]),
        (lambda a, b: {"a": a, "b": {"c": b}}, ["a", "b_c"], ["a_output", "b_c_output"]),
        (PAIR, ["b", "a"], ["b_output", "a_output"]),
    ],
    ids=["tuple", "dict", "class"],
)
def test_inputs_and_outputs_keep_their_structure(tmp_path, pack, inputs, outputs):
    def function(weight, x):
        floats, whole = jax.tree.leaves(x)
        return pack(weight * floats - floats.mean(axis=0, keepdims=True), whole + 1)

    a, b = np.float32([[1, 2], [3, 6], [5, 1]]), np.int32([4, 5, 6])
    for name in ("m.onnx", "m.stablehlo"):
        assert list(jswarm.export(function, tmp_path / name, variables=2.0, example=pack(a, b)).inputs) == inputs
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(outputs, dict(zip(inputs, (a, b), strict=True)))
    assert [each.tolist() for each in found] == [[[-1, 1], [3, 9], [7, -1]], [5, 6, 7]]
    found = run_stablehlo(tmp_path / "m.stablehlo", {"b": a, "a": b} if pack is PAIR else pack(a, b))
    assert jax.tree.leaves(found)[pack is PAIR].tolist() == [[-1, 1], [3, 9], [7, -1]]


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (lambda w, x: x - x.sum(axis=0) / len(x), "m.stablehlo", "'prediction' would differ"),
        (lambda w, x: x - x.sum(axis=0) / len(x), "m.onnx", "'prediction' would differ"),
        (lambda w, x: x @ x, "m.mlir", "cannot run the example"),
        (lambda w, x: jax.pure_callback(np.sin, x, x), "m.onnx", "calls back into Python"),
        (lambda w, x: jax.numpy.fft.fft(x, axis=0), "m.onnx", "cannot be written as .onnx"),
    ],
)
def test_a_file_that_would_be_wrong_is_not_kept(tmp_path, function, name, message):
    with pytest.raises(ValueError, match=message):
        jswarm.export(function, tmp_path / name, variables=1.0, example=[[1.0], [4.0]])
    assert list(tmp_path.iterdir()) == []


def test_mistakes_get_one_line_and_lose_nothing(tmp_path, capsys):
    table([0, 1])[0].save(folder := tmp_path / "run")
    (mine := tmp_path / "main.c").write_text("mine")
    for arguments, cause in [((folder, mine), "exists"), ((folder, "m.h5"), ".onnx"), ((tmp_path, "m.c"), "run.json")]:
        assert run(["export", *map(str, arguments)]) == 2
        assert cause in capsys.readouterr().err
    assert mine.read_text() == "mine"
    assert run(["export", str(folder), str(mine), "--replace"]) == 0
    assert "main_predict" in mine.read_text()
    with pytest.raises(ValueError, match="not a fitted"):
        jswarm.export(SwarmClassifier(), tmp_path / "m.onnx")
