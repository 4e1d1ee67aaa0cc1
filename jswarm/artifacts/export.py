"""`export`: a model as a file that runs without jswarm."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError

from jswarm.artifacts.export_c import to_c
from jswarm.artifacts.export_onnx import require_onnx, to_onnx
from jswarm.artifacts.export_stablehlo import to_stablehlo
from jswarm.artifacts.image_model import ImageModel
from jswarm.artifacts.interface import Interface, named
from jswarm.artifacts.run_folder import kind_of
from jswarm.artifacts.saving import fitted_model
from jswarm.artifacts.storage import with_weights
from jswarm.artifacts.table_model import TableModel
from jswarm.backend.device import portable
from jswarm.core.files import write_whole
from jswarm.core.jaxprs import equations
from jswarm.core.tracing import Traced
from jswarm.models.network import Keywords

SUFFIXES = (".onnx", ".c", ".stablehlo", ".mlir")


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    variables: Any = None,
    example: Any = None,
    eval_kwargs: Keywords | None = None,
    replace: bool = False,
) -> Interface:
    """Writes a model in the format that the suffix of `path` names, with its scaling included.

    `.onnx`, `.stablehlo` (which `jax.export.deserialize` reads) and `.mlir` (the same program as text) are for any
    model, and are run and compared with it before they are kept. `.c` is for `MLP`. All take any number of rows.

    Args:
        model: What `train`, `prune`, `train_and_prune` or `load` returned; a fitted estimator, or a folder written by
            `jswarm fit --out`; an NNX module; or a linen module or a function.
        path: The file to write.
        variables: For a model that holds no weights.
        example: A few typical rows, as any pytree; a dict's keys name the file's inputs. Not needed for a folder,
            an estimator or an `MLP`.
        eval_kwargs: Arguments for the model, beside those that it was trained or pruned with.
        replace: Whether an existing file may be replaced.

    Returns:
        What was written: its `.inputs` by name; for one input its `.shape`, `.dtype` and `.names`; and the `.labels`.

    >>> rows = {"x": np.ones((2, 3), np.float32)}
    >>> list(jswarm.export(lambda w, row: row["x"] @ w, "sum.mlir", variables=jnp.ones(3), example=rows).inputs)
    ['x']
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"the name {path.name!r} must end in one of {', '.join(SUFFIXES)}, which sets the format")
    if path.exists() and not replace:
        raise FileExistsError(f"{path} exists; give a new name, or ask to replace it (--replace, replace=True)")
    if isinstance(model, str | os.PathLike):
        model = (ImageModel if kind_of(Path(model)) == "images" else TableModel).load(Path(model))
    trained, fitted = with_weights(model, variables, eval_kwargs), fitted_model(model)
    weights = jax.tree.leaves(trained.network.collections(trained.variables)["params"])
    if suffix == ".onnx":
        require_onnx(trained.variables)
    if any(np.isnan(leaf).any() for leaf in weights):
        raise ValueError("the model's weights hold NaN, so its training diverged")
    table = fitted if isinstance(fitted, TableModel) else None
    if table is not None:
        interface = Interface.of_table(trained, table)
    elif isinstance(fitted, ImageModel):
        interface = Interface.of_images(trained, fitted)
    else:
        interface = Interface.of_network(trained, example)
    if suffix == ".c":
        content = to_c(trained, table, path.stem)
    else:
        with portable(), jax.enable_x64(interface.wide or jax.enable_x64.value):
            content = _checked(interface, suffix, [jnp.result_type(leaf) for leaf in weights])
    write_whole(path, content)
    return interface


def _checked(interface: Interface, suffix: str, types: list[Any]) -> bytes:
    """The first form of the file that runs on one row, and gives the model's outputs on the example."""
    example = interface.example
    try:
        program = Traced.of(interface.function, example)
    except (TypeError, KeyError, FlaxError) as error:
        raise ValueError(f"the model cannot run the example: {error}") from error
    if any(step.primitive.name.endswith("_callback") for step in equations(program.program.value)):
        raise ValueError("the model calls back into Python, which no file can do")
    expected = named(jax.device_get(jax.jit(Traced.__call__)(program, example)), "prediction")
    types = [*types, *(array.dtype for array in expected.values())]
    tolerance = max([1e-3, *(16 * float(jnp.finfo(kind).eps) for kind in types if jnp.issubdtype(kind, jnp.floating))])
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct((batch, *array.shape[1:]), array.dtype), example)
    causes = []
    for function in _forms(interface.function):
        try:
            if suffix == ".onnx":
                content, run = to_onnx(function, shapes, interface)
            else:
                content, run = to_stablehlo(function, shapes, text=suffix == ".mlir")
            run(jax.tree.map(lambda array: array[:1], example))
            wrong = [name for name, found in run(example).items() if not _agree(found, expected[name], tolerance)]
        except Exception as error:  # JAX, the converter and the runtime have no class of error in common.
            causes.append(f"{type(error).__name__}: {error}".splitlines()[0][:300])
        else:
            if not wrong:
                return content
            causes.append(f"the file's {wrong[0]!r} would differ from the model's on the example")
    raise ValueError(f"this model cannot be written as {suffix}: {'; row by row, '.join(dict.fromkeys(causes))}")


def _forms(function: Callable[[Any], Any]) -> list[Callable[[Any], Any]]:
    """Ways to take any number of rows, quickest first. The last two let the model see one row, as `len(x)` needs."""

    def one_row(row: Any) -> Any:
        outputs = function(jax.tree.map(lambda array: array[None], row))
        return jax.tree.map(lambda array: array[0] if array.shape[:1] == (1,) else array, outputs)

    return [function, jax.vmap(one_row), functools.partial(jax.lax.map, one_row)]


def _agree(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if found.shape != wanted.shape or not jnp.issubdtype(wanted.dtype, jnp.floating):
        return np.array_equal(found, wanted)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    # Masked scores, such as -1e9, say nothing about the size of the others.
    size = np.abs(wanted[np.abs(wanted) < 1e8]).max(initial=0)
    return np.allclose(found, wanted, rtol=tolerance, atol=tolerance * size, equal_nan=True)
