"""`export`: a fitted model as a file that runs without jswarm."""

import importlib.util
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.artifacts.export_c import to_c
from jswarm.artifacts.image_model import ImageModel
from jswarm.artifacts.run_folder import kind_of
from jswarm.artifacts.shipment import Shipment
from jswarm.artifacts.storage import Loaded
from jswarm.artifacts.table_model import TableModel
from jswarm.core.files import write_whole
from jswarm.models.mlp import MLP
from jswarm.models.network import Network, Variables
from jswarm.pruning.shrink import Pruned

SUFFIXES = (".onnx", ".c", ".stablehlo", ".mlir")


def export(
    model: Any, path: str | Path, *, variables: Variables | None = None, example: Any = None, replace: bool = False
) -> Shipment:
    """Writes a model in the format that the suffix of `path` names, with its scaling included.

    `.onnx` is for `MLP` and `PDCNN`, and `.c` for `MLP`. `.stablehlo`, which `jax.export.deserialize` reads, and
    `.mlir`, the same program as text, are for any model. All take any number of rows.

    Args:
        model: A folder written by `jswarm fit --out`, a fitted estimator, the result of `prune`, or a Flax model.
        path: The file to write.
        variables: The variables of a bare Flax model.
        example: A batch of inputs, for their shape and type. Not needed for a folder, an estimator or an `MLP`.
        replace: Whether an existing file may be replaced.

    Returns:
        What was written: the `.shape`, `.dtype` and `.names` of the inputs, and the `.labels`.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"the name {path.name!r} must end in one of {', '.join(SUFFIXES)}, which sets the format")
    if path.exists() and not replace:
        raise FileExistsError(f"{path} exists; give a new name, or ask to replace it (--replace, replace=True)")
    shipment = _shipment(model, variables, example)
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(shipment.variables.get("params"))):
        raise ValueError("the model's weights hold NaN, so its training diverged")
    if suffix == ".onnx":
        if importlib.util.find_spec("onnx") is None:
            raise ValueError("ONNX export needs the package onnx: install jswarm's `onnx` extra")
        from jswarm.artifacts.export_onnx import to_onnx

        content = to_onnx(shipment)
    elif suffix == ".c":
        content = to_c(shipment, path.stem)
    else:
        program = _to_stablehlo(shipment)
        content = program.mlir_module().encode() if suffix == ".mlir" else bytes(program.serialize())
    write_whole(path, content)
    return shipment


def _shipment(model: Any, variables: Variables | None, example: Any) -> Shipment:
    if isinstance(model, str | Path):
        model = (ImageModel if kind_of(Path(model)) == "images" else TableModel).load(Path(model))
    if hasattr(model, "get_params"):
        if not hasattr(model, "model_"):
            raise ValueError(f"{type(model).__name__} is not a fitted jswarm estimator")
        model = model.model_
    if isinstance(model, ImageModel):
        shape, labels = model.preparation.shape, list(model.labels)
        return Shipment(model=model.network, variables=model.variables, shape=shape, dtype=np.uint8, labels=labels)
    if isinstance(model, TableModel):
        return Shipment.of_table(model)
    if isinstance(model, Pruned | Loaded):
        model, variables = model.model, model.variables if variables is None else variables
    model = Network.of(model).model
    if variables is None and hasattr(model, "graph"):
        variables = model.variables
    if variables is None:
        raise ValueError("a bare model has no weights: pass variables=")
    if example is None:
        if not isinstance(model, MLP):
            raise ValueError("pass example=, a batch of inputs, so that their shape is known")
        example = np.zeros((1, len(variables["params"]["Dense_0"]["kernel"])), np.float32)
    example = jnp.asarray(example[:1])
    # Inputs that the model cannot take fail here, and not later in another runtime.
    jax.eval_shape(Network.of(model).predict, variables, example)
    return Shipment(model=model, variables=variables, shape=example.shape[1:], dtype=example.dtype)


def _to_stablehlo(shipment: Shipment) -> jax.export.Exported:
    """A classifier gives {"class", "probabilities"}, as StableHLO has no text for labels."""
    network = Network.of(shipment.model)

    def one_row(x: jax.Array) -> Any:
        if shipment.mean is not None:
            x = (x - shipment.mean.astype(x.dtype)) / shipment.scale.astype(x.dtype)
            x = jnp.where(jnp.isnan(x), 0, x).astype(jnp.float32)
        outputs = jax.tree.map(lambda output: output[0], network.predict(shipment.variables, x[None]))
        if shipment.labels is not None:
            best = jnp.argmax(outputs + jnp.asarray(shipment.offsets, outputs.dtype)).astype(jnp.int32)
            return {"class": best, "probabilities": jax.nn.softmax(outputs)}
        return outputs if shipment.mean is None else outputs * shipment.output_scale + shipment.output_mean

    # A pruned model is traced at known sizes, so the open batch size comes from `vmap`.
    with jax.enable_x64(shipment.dtype == np.float64):
        inputs = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shipment.shape), shipment.dtype)
        return jax.export.export(jax.jit(jax.vmap(one_row)), platforms=("cpu", "cuda", "rocm", "tpu"))(inputs)
