"""Any model as ONNX. jax2onnx converts its trace, so the model's own code and library do not matter."""

import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jswarm.artifacts.interface import Interface, Runner, named
from jswarm.core.jaxprs import bind, interpret, trace

# Runtimes lag behind the onnx package, and reject its newest versions.
_OPSET = 17
_LARGEST = 2**31 - 2**24
_TYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type")


def require_onnx(variables: Any) -> None:
    """Refuses, before any work, what no conversion could mend."""
    if importlib.util.find_spec("jax2onnx") is None:
        raise ValueError("ONNX export needs the package jax2onnx: install jswarm's `onnx` extra")
    if (size := sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(variables))) > _LARGEST:
        raise ValueError(f"an ONNX file holds 2 GiB at most, and the weights take {size:,} bytes: export to .stablehlo")


def to_onnx(function: Callable[[Any], Any], shapes: Any, interface: Interface) -> tuple[bytes, Runner]:
    """The file, and a way to run it in ONNX Runtime."""
    import onnxruntime

    program, result = trace(function, shapes)
    inputs, outputs = named(shapes, "inputs"), list(named(result, "prediction"))
    # ONNX has one set of names for inputs and outputs.
    model = _converted(_simplified(program), inputs, [f"{name}_output" if name in inputs else name for name in outputs])
    _describe(model, interface)
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(x: Any) -> dict[str, np.ndarray]:
        found = dict(zip(outputs, session.run(None, named(x, "inputs")), strict=True))
        if interface.labels is not None:
            found["class"] = (found["class"][:, None] == _labels(interface)).argmax(axis=1)
        return found

    return content, run


def _converted(program: core.ClosedJaxpr, inputs: dict[str, Any], outputs: list[str]) -> Any:
    # jax2onnx puts back all that it patches in JAX, except this.
    with mock.patch.object(jnp, "cumsum", jnp.cumsum):
        import jax2onnx
        import onnx_ir

        model = jax2onnx.to_onnx(
            lambda *arrays: interpret(program, arrays),
            list(inputs.values()),
            model_name="jswarm",
            opset=_OPSET,
            input_names=list(inputs),
            output_names=outputs,
            return_mode="ir",
        )
    # ONNX Runtime would warn of each constant that is left over in a loop's body.
    for graph in model.graphs():
        for name, constant in list(graph.initializers.items()):
            if not (constant.uses() or constant.is_graph_output()):
                del graph.initializers[name]
    return onnx_ir.to_proto(model)


def _simplified(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same program, without what it never uses, such as random keys, and without steps that convert badly."""
    flat, _ = trace(lambda *arrays: interpret(program, arrays, _simple_step), *program.in_avals)
    live, _ = dce_jaxpr(flat.jaxpr, [True] * len(flat.out_avals), instantiate=True)
    return core.ClosedJaxpr(live, flat.consts)


def _simple_step(equation: core.JaxprEqn, *inputs: Any) -> Sequence[Any]:
    params, changes = equation.params, {}
    if list(core.jaxprs_in_params(params)):
        inputs = tuple(map(_as_traced, inputs, equation.invars))
    else:
        # ONNX Runtime has no arithmetic in bfloat16.
        inputs = tuple(jnp.float32(array) if jax.typeof(array).dtype == jnp.bfloat16 else array for array in inputs)
        changes = {name: np.dtype("float32") for name in _TYPE_PARAMETERS if params.get(name) == jnp.bfloat16}
    match equation.primitive.name:
        case "custom_jvp_call" | "custom_vjp_call":
            return interpret(params["call_jaxpr"], inputs, _simple_step)
        case "pad" if all(low >= 0 and high >= 0 and not inner for low, high, inner in params["padding_config"]):
            return [_padded(inputs[0], inputs[1], params["padding_config"])]
        case "reduce_window_max" if {*params["base_dilation"], *params["window_dilation"]} == {1}:
            return [_pooled(inputs[0], params["window_dimensions"], params["window_strides"], params["padding"])]
    return bind(equation, *inputs, **changes)


def _as_traced(array: Any, variable: Any) -> Any:
    return jnp.asarray(array, jnp.bfloat16) if variable.aval.dtype == jnp.bfloat16 else array


def _padded(x: jax.Array, value: Any, padding: Sequence[Sequence[int]]) -> jax.Array:
    """The converter's own padding needs to know the number of rows."""
    for axis, (low, high, *_) in enumerate(padding):
        before, after = (
            jnp.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value, x.dtype) for size in (low, high)
        )
        x = jnp.concatenate([part for part in (before, x, after) if part.shape[axis] != 0], axis)
    return x


def _pooled(x: jax.Array, windows: Sequence[int], strides: Sequence[int], padding: Any) -> jax.Array:
    """The converter pools over the rows and the channels too, which ONNX Runtime refuses."""
    x = _padded(x, -np.inf, padding)
    for axis, (window, stride) in enumerate(zip(windows, strides, strict=True)):
        if window * stride > 1:
            span = x.shape[axis] - window + 1
            taps = (jax.lax.slice_in_dim(x, start, start + span, stride, axis) for start in range(window))
            x = functools.reduce(jax.lax.max, taps)
    return x


def _labels(interface: Interface) -> np.ndarray:
    labels = np.array(interface.labels)
    return labels if labels.dtype.kind in "bif" else np.array([str(label) for label in interface.labels or ()], object)


def _describe(model: Any, interface: Interface) -> None:
    """Adds the names of the columns and the labels. A classifier then gives a label in place of its number."""
    from onnx import helper, numpy_helper

    model.producer_name, model.producer_version = "jswarm", version("jswarm")
    described = {"inputs": interface.names, "labels": interface.labels}
    helper.set_model_props(model, {name: json.dumps(value, default=str) for name, value in described.items() if value})
    if interface.labels is not None:
        labels = numpy_helper.from_array(_labels(interface), "labels")
        model.graph.initializer.append(labels)
        model.graph.node.append(helper.make_node("Gather", ["labels", "class"], ["prediction"]))
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("prediction", labels.data_type, ["batch"]))
