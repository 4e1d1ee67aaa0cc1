"""ONNX graphs of `MLP` and `PDCNN`."""

import json
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jswarm.artifacts.shipment import Shipment
from jswarm.models.mlp import MLP
from jswarm.models.pdcnn import NORM_EPSILON, PDCNN

# Runtimes lag behind the onnx package, and reject its newest versions.
_IR_VERSION, _OPSET = 8, 17


class _Graph:
    """Nodes in order. An input is the name of an earlier result, or an array, which becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operation: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        name = name or f"{operation}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operation, names, [name], **attributes))
        return name

    def activate(self, activation: Any, x: str) -> str:
        if activation == "silu":
            return self.add("Mul", x, self.add("Sigmoid", x))
        if activation == "gelu":
            # Flax's tanh form, written with 0.5 (1 + tanh(u)) = sigmoid(2 u).
            cubic = self.add("Add", self.add("Mul", self.add("Mul", x, x), np.float32(0.044715)), np.float32(1))
            inner = self.add("Mul", self.add("Mul", x, cubic), np.float32(np.sqrt(8 / np.pi)))
            return self.add("Mul", x, self.add("Sigmoid", inner))
        return self.add(activation.capitalize(), x)

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def to_onnx(shipment: Shipment) -> bytes:
    """A graph from `inputs` to `prediction`, and for a classifier `probabilities`, for any number of rows."""
    if type(shipment.model) not in (MLP, PDCNN):
        raise ValueError("ONNX export is for MLP and PDCNN; export other models to .stablehlo")
    graph = _Graph()
    x = "inputs"
    if shipment.mean is not None:
        x = graph.add("Sub", x, shipment.mean.astype(shipment.dtype))
        x = graph.add("Div", x, shipment.scale.astype(shipment.dtype))
    x = graph.add("Cast", x, to=onnx.TensorProto.FLOAT)
    if shipment.mean is not None:
        x = graph.add("Where", graph.add("IsNaN", x), np.float32(0), x)
    x = _mlp(graph, x, shipment) if isinstance(shipment.model, MLP) else _pdcnn(graph, x, shipment)
    outputs = _decide(graph, x, shipment)
    inputs = [_port("inputs", shipment.dtype, *shipment.shape)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "jswarm", inputs, outputs, graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="jswarm",
        producer_version=version("jswarm"),
    )
    described = {"inputs": shipment.names, "labels": shipment.labels}
    helper.set_model_props(model, {name: json.dumps(value, default=str) for name, value in described.items() if value})
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _port(name: str, dtype: Any, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


def _decide(graph: _Graph, x: str, shipment: Shipment) -> list[onnx.ValueInfoProto]:
    count = shipment.model.outputs
    if shipment.labels is None:
        scaled = graph.add("Mul", x, np.float32(shipment.output_scale))
        return [_port(graph.add("Add", scaled, np.float32(shipment.output_mean), name="prediction"), np.float32, count)]
    labels = np.array(shipment.labels)
    if labels.dtype.kind not in "bif":
        labels = np.array([str(label) for label in shipment.labels], object)
    best = graph.add("ArgMax", graph.add("Add", x, np.float32(shipment.offsets)), axis=1, keepdims=0)
    return [
        _port(graph.add("Gather", labels, best, name="prediction"), labels.dtype),
        _port(graph.add("Softmax", x, name="probabilities"), np.float32, count),
    ]


def _mlp(graph: _Graph, x: str, shipment: Shipment) -> str:
    *hidden, last = shipment.dense_layers()
    x = graph.add("Flatten", x)
    for layer in hidden:
        x = graph.activate(shipment.model.activation, graph.add("Gemm", x, *layer))
    return graph.add("Gemm", x, *last)


def _pdcnn(graph: _Graph, x: str, shipment: Shipment) -> str:
    model, params = shipment.model, shipment.variables["params"]
    if np.issubdtype(shipment.dtype, np.integer):
        x = graph.add("Div", x, np.float32(255))
    height, width, channels = (*shipment.shape, 1)[:3]
    # ONNX puts channels first, and Flax last.
    x = graph.add("Transpose", graph.add("Reshape", x, [-1, height, width, channels]), perm=[0, 3, 1, 2])
    for layer, pool, stage in zip(("C1", "C3", "C5"), ("S2", "S4", None), model.stages(height, width), strict=True):
        window = {"kernel_shape": stage.window, "strides": stage.window}
        x = graph.add("Conv", x, np.transpose(params[layer]["kernel"], (3, 2, 0, 1)), params[layer]["bias"])
        if pool and model.pooling == "max":
            x = graph.add("MaxPool", x, **window)
        if model.normalize:
            norm = {**params[f"{layer}_norm"], **shipment.variables["batch_stats"][f"{layer}_norm"]}
            moments = (norm[name] for name in ("scale", "bias", "mean", "var"))
            x = graph.add("BatchNormalization", x, *moments, epsilon=NORM_EPSILON)
        if pool:
            x = graph.activate(model.activation, x)
            x = graph.add("AveragePool", x, **window) if model.pooling == "mean" else x
            scale, bias = (np.reshape(params[pool][name], (-1, 1, 1)) for name in ("scale", "bias"))
            x = graph.activate(model.activation, graph.add("Add", graph.add("Mul", x, scale), bias))
    drive = graph.add("Flatten", graph.add("Transpose", x, perm=[0, 2, 3, 1]))
    if model.hidden:
        drive = graph.add("Gemm", graph.activate(model.activation, drive), params["F6"]["kernel"], params["F6"]["bias"])
    x = graph.activate(model.activation, drive)
    if model.dropout == "adaptive":
        x = graph.add("Mul", x, graph.add("Sigmoid", drive))
    return graph.add("Gemm", x, params["output"]["kernel"], params["output"]["bias"])
