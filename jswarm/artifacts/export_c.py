"""An `MLP` as one C99 file that needs no header, no maths library and no heap."""

import re
import textwrap
from collections.abc import Iterable
from string import Template
from typing import Any

import jax.numpy as jnp
import numpy as np

from jswarm.artifacts.interface import table_scaling, table_types
from jswarm.artifacts.table_model import TableModel
from jswarm.data.tables.encoding import FARTHEST
from jswarm.models.mlp import MLP
from jswarm.models.network import Trained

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
void ${name}_predict(const $real inputs[${NAME}_INPUTS], $result outputs[${NAME}_OUTPUTS]) {
    float found[${NAME}_OUTPUTS];
    int i;
    ${name}_forward(inputs, found);
    for (i = 0; i < ${NAME}_OUTPUTS; i++) outputs[i] = found[i] * $output_scale + $output_mean;
}"""
_SCALED = """\
/* Input i as the network sees it. Only NaN differs from itself. */
static float ${name}_scaled($real x, int i) {
    if (x != x) return 0;
    x = x < ${name}_low[i] ? ${name}_low[i] : x > ${name}_high[i] ? ${name}_high[i] : x;
    x = (x - ${name}_mean[i]) / ${name}_scale[i];
    return (float)(x < -$farthest ? -$farthest : x > $farthest ? $farthest : x);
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
_TYPES = {np.float32: "float", np.float64: "double"}
_ACTIVATIONS = {
    "relu": "x > 0 ? x : 0",
    "sigmoid": "${name}_sigmoid(x)",
    "tanh": "2 * ${name}_sigmoid(2 * x) - 1",
    "silu": "x * ${name}_sigmoid(x)",
    "gelu": "x * ${name}_sigmoid(1.5957691f * x * (1 + 0.044715f * x * x))",
}


def to_c(trained: Trained, table: TableModel | None, stem: str) -> bytes:
    """The source. Every name in it starts with `stem`, so that one program can hold several models."""
    model = trained.model
    if type(model) is not MLP or callable(model.activation):
        raise ValueError("C export is for MLPs whose activation is given by name; export others to .onnx or .stablehlo")
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    dense = (trained.variables["params"][f"Dense_{index}"] for index in range(len(model.hidden) + 1))
    layers = [(np.asarray(layer["kernel"]), np.asarray(layer["bias"])) for layer in dense]
    # A bare network of float64 weights may need all their digits.
    inner = "double" if table is None and jnp.result_type(layers[0][0]) == np.float64 else "float"
    real, result = (inner, inner) if table is None else (_TYPES[kind] for kind in table_types(table))
    labels = None if table is None else table.target.labels
    squashes = bool(model.hidden) and model.activation != "relu"
    words = {"name": name, "NAME": name.upper(), "real": real, "result": result, "farthest": _number(FARTHEST, real)}
    mean, scale = (0, 1) if table is None else (table.target.mean, table.target.scale)
    words |= {"output_mean": _number(mean, result), "output_scale": _number(scale, result)}
    functions = [*[_SCALED] * (table is not None), _DENSE, *[_DECAY] * bool(labels or squashes), *[_SIGMOID] * squashes]
    if model.hidden:
        functions.append(f"static float ${{name}}_activation(float x) {{ return {_ACTIVATIONS[model.activation]}; }}")
    functions += [_forward([kernel.shape for kernel, _ in layers], table is not None)]
    functions += [_CLASSIFIER if labels else _REGRESSOR]

    tables = []
    if table is not None:
        tables.append(_table(f"const char *const {name}_input_names", map(_string, table.encoder.names)))
        tables += [_numbers(f"{name}_{part}", values, real) for part, values in table_scaling(table).items()]
        if labels:
            tables.append(_table(f"const char *const {name}_labels", map(_string, labels)))
            tables.append(_numbers(f"{name}_offsets", np.broadcast_to(table.offsets, model.outputs), "float"))
    for index, (kernel, bias) in enumerate(layers):
        tables += [_numbers(f"{name}_weights{index}", kernel.T, inner), _numbers(f"{name}_biases{index}", bias, inner)]

    head = f"/* A network exported by jswarm. Call {name}_predict, at the end of this file."
    if table is not None:
        head += f"\n * Its inputs are in their own units, in the order of {name}_input_names; NaN is a missing value."
        head += '\n * An input named "column=category" is 1 for that category and 0 for any other.'
    sizes = f"#define {name.upper()}_INPUTS {len(layers[0][0])}\n#define {name.upper()}_OUTPUTS {model.outputs}"
    code = [Template(re.sub(r"\bfloat\b", inner, function)).substitute(words) for function in functions]
    return "\n\n".join([f"{head} */", sizes, *tables, *code]).encode("ascii") + b"\n"


def _forward(shapes: list[tuple[int, ...]], scales: bool) -> str:
    buffers = ", ".join(f"x{index}[{width}]" for index, (width, _) in enumerate(shapes))
    lines = [f"float {buffers};", "int i;", "for (i = 0; i < ${NAME}_INPUTS; i++)"]
    lines.append("    x0[i] = ${name}_scaled(inputs[i], i);" if scales else "    x0[i] = inputs[i];")
    for index, (width, units) in enumerate(shapes):
        result = "outputs" if index == len(shapes) - 1 else f"x{index + 1}"
        arrays = f"${{name}}_weights{index}, ${{name}}_biases{index}"
        lines.append(f"${{name}}_dense(x{index}, {width}, {arrays}, {result}, {units});")
        if result != "outputs":
            lines.append(f"for (i = 0; i < {units}; i++) {result}[i] = ${{name}}_activation({result}[i]);")
    body = textwrap.indent("\n".join(lines), "    ")
    return f"static void ${{name}}_forward(const $real *inputs, float *outputs) {{\n{body}\n}}"


def _numbers(name: str, values: Any, real: str) -> str:
    numbers = [_number(value, real) for value in np.ravel(values)]
    rows = (", ".join(numbers[start : start + 6]) for start in range(0, len(numbers), 6))
    return _table(f"static const {real} {name}", rows)


def _table(declaration: str, rows: Iterable[str]) -> str:
    return f"{declaration}[] = {{\n" + "".join(f"    {row},\n" for row in rows) + "};"


def _number(value: Any, real: str) -> str:
    if not np.isfinite(value):
        raise ValueError(f"the model holds the number {value}, which C cannot write without a header")
    if real == "double":
        return np.format_float_scientific(np.float64(value), trim="0")
    return np.format_float_scientific(np.float32(value), trim="0") + "f"


def _string(text: Any) -> str:
    """A literal of the text's UTF-8 bytes. Anything that could end it, or form a trigraph, is spelled in octal."""
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in str(text).encode()
    )
    return f'"{"".join(spelled)}"'
