"""An `MLP` as one C99 file that needs no header, no maths library and no heap."""

import re
import textwrap
from collections.abc import Iterable
from string import Template
from typing import Any

import numpy as np

from jswarm.artifacts.shipment import Shipment
from jswarm.models.mlp import MLP

_CLASSIFIER = """\
/* Returns an index into ${name}_labels. Fills probabilities, unless that is a null pointer. */
int ${name}_predict(const $real inputs[${NAME}_INPUTS], float *probabilities) {
    float logits[${NAME}_OUTPUTS], top, total = 0;
    int best = 0, i;
    ${name}_forward(inputs, logits);
    top = logits[0];
    for (i = 1; i < ${NAME}_OUTPUTS; i++) {
        if (logits[i] + ${name}_offsets[i] > logits[best] + ${name}_offsets[best]) best = i;
        if (logits[i] > top) top = logits[i];
    }
    if (probabilities) {
        for (i = 0; i < ${NAME}_OUTPUTS; i++) total += probabilities[i] = ${name}_decay(top - logits[i]);
        for (i = 0; i < ${NAME}_OUTPUTS; i++) probabilities[i] /= total;
    }
    return best;
}"""
_REGRESSOR = """\
/* Fills outputs, in the target's own units. */
void ${name}_predict(const $real inputs[${NAME}_INPUTS], float outputs[${NAME}_OUTPUTS]) {
    int i;
    ${name}_forward(inputs, outputs);
    for (i = 0; i < ${NAME}_OUTPUTS; i++) outputs[i] = outputs[i] * $output_scale + $output_mean;
}"""
_DENSE = """\
static void ${name}_dense(const float *x, int width, const float *weights, const float *biases, float *y, int units) {
    int i, j;
    for (j = 0; j < units; j++) {
        float sum = biases[j];
        for (i = 0; i < width; i++) sum += *weights++ * x[i];
        y[j] = sum;
    }
}"""
_DECAY = """\
/* exp(-x) for x >= 0: a power of two, times a series for the rest. */
static float ${name}_decay(float x) {
    float result, half = 0.5f;
    int n;
    if (!(x < 87)) return 0;
    n = (int)(x * 1.442695f + 0.5f);
    x = (n * 0.693359375f - x) - n * 2.1219444e-4f;
    result = 1 + x * (1 + x * (0.5f + x * (0.16666667f + x * (0.041666667f + x * (0.008333333f + x * 0.001388889f)))));
    for (; n; n >>= 1, half *= half)
        if (n & 1) result *= half;
    return result;
}"""
_SIGMOID = """\
static float ${name}_sigmoid(float x) {
    float tail = ${name}_decay(x < 0 ? -x : x);
    return (x < 0 ? tail : 1) / (1 + tail);
}"""
_ACTIVATIONS = {
    "relu": "x > 0 ? x : 0",
    "sigmoid": "${name}_sigmoid(x)",
    "tanh": "2 * ${name}_sigmoid(2 * x) - 1",
    "silu": "x * ${name}_sigmoid(x)",
    "gelu": "x * ${name}_sigmoid(1.5957691f * x * (1 + 0.044715f * x * x))",
}


def to_c(shipment: Shipment, stem: str) -> bytes:
    """The source. Every name in it starts with `stem`, so that one program can hold several models."""
    model = shipment.model
    if type(model) is not MLP:
        raise ValueError("C export is for MLPs; export PD-CNN to .onnx, and other models to .stablehlo")
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    real = "double" if shipment.dtype == np.float64 else "float"
    layers = shipment.dense_layers()
    classifies, squashes = shipment.labels is not None, bool(model.hidden) and model.activation != "relu"
    words = {"name": name, "NAME": name.upper(), "real": real}
    words |= {key: _number(getattr(shipment, key), "float") for key in ("output_mean", "output_scale")}
    functions = [_DENSE, *[_DECAY] * (classifies or squashes), *[_SIGMOID] * squashes]
    if model.hidden:
        functions.append(
            f"static float ${{name}}_activation(float x) {{ return {_ACTIVATIONS[str(model.activation)]}; }}"
        )
    functions += [_forward([kernel.shape for kernel, _ in layers], shipment.mean is not None)]
    functions += [_CLASSIFIER if classifies else _REGRESSOR]

    tables = []
    if shipment.names is not None:
        tables.append(_table(f"const char *const {name}_input_names", map(_string, shipment.names)))
        for part in ("mean", "scale"):
            tables.append(_numbers(f"{name}_{part}", getattr(shipment, part), real))
    if shipment.labels is not None:
        tables.append(_table(f"const char *const {name}_labels", map(_string, shipment.labels)))
        tables.append(_numbers(f"{name}_offsets", np.broadcast_to(shipment.offsets, model.outputs)))
    for index, (kernel, bias) in enumerate(layers):
        tables += [_numbers(f"{name}_weights{index}", kernel.T), _numbers(f"{name}_biases{index}", bias)]

    head = f"/* A network exported by jswarm. Call {name}_predict, at the end of this file."
    if shipment.names is not None:
        head += f"\n * Its inputs are in their own units, in the order of {name}_input_names; NaN is a missing value."
        head += '\n * An input named "column=category" is 1 for that category and 0 for any other.'
    sizes = f"#define {name.upper()}_INPUTS {len(layers[0][0])}\n#define {name.upper()}_OUTPUTS {model.outputs}"
    code = [Template(function).substitute(words) for function in functions]
    return "\n\n".join([f"{head} */", sizes, *tables, *code]).encode("ascii") + b"\n"


def _forward(shapes: list[tuple[int, ...]], scales: bool) -> str:
    buffers = ", ".join(f"x{index}[{width}]" for index, (width, _) in enumerate(shapes))
    lines = [f"float {buffers};", "int i;", "for (i = 0; i < ${NAME}_INPUTS; i++)"]
    # Only NaN differs from itself.
    scaled = "inputs[i] != inputs[i] ? 0 : (float)((inputs[i] - ${name}_mean[i]) / ${name}_scale[i])"
    lines.append(f"    x0[i] = {scaled if scales else '(float)inputs[i]'};")
    for index, (width, units) in enumerate(shapes):
        result = "outputs" if index == len(shapes) - 1 else f"x{index + 1}"
        arrays = f"${{name}}_weights{index}, ${{name}}_biases{index}"
        lines.append(f"${{name}}_dense(x{index}, {width}, {arrays}, {result}, {units});")
        if result != "outputs":
            lines.append(f"for (i = 0; i < {units}; i++) {result}[i] = ${{name}}_activation({result}[i]);")
    body = textwrap.indent("\n".join(lines), "    ")
    return f"static void ${{name}}_forward(const $real *inputs, float *outputs) {{\n{body}\n}}"


def _numbers(name: str, values: Any, real: str = "float") -> str:
    numbers = [_number(value, real) for value in np.ravel(values)]
    rows = (", ".join(numbers[start : start + 6]) for start in range(0, len(numbers), 6))
    return _table(f"static const {real} {name}", rows)


def _table(declaration: str, rows: Iterable[str]) -> str:
    return f"{declaration}[] = {{\n" + "".join(f"    {row},\n" for row in rows) + "};"


def _number(value: Any, real: str) -> str:
    if real == "double":
        return np.format_float_scientific(np.float64(value), trim="0")
    return np.format_float_scientific(np.float32(value), trim="0") + "f"


def _string(text: Any) -> str:
    """A literal of the text's UTF-8 bytes. Anything that could end it, or form a trigraph, is spelled in octal."""
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in str(text).encode()
    )
    return f'"{"".join(spelled)}"'
