"""Models in safetensors files. A file holds arrays and JSON, so loading one runs no code."""

import dataclasses
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jswarm.core.files import write_whole
from jswarm.models.mlp import MLP
from jswarm.models.network import Network, Variables
from jswarm.models.pdcnn import PDCNN
from jswarm.pruning.flow import by_path, path_name
from jswarm.pruning.narrowed import Narrowed

VERSION = 1
_HEADER = "jswarm"
_BUILT_IN: dict[str, Any] = {"MLP": MLP, "PDCNN": PDCNN}
_FUNCTIONS = {"jax.nn": jax.nn, "jax.numpy": jnp}


class Loaded(NamedTuple):
    """What `load` returns: `model.apply(variables, x)` runs it."""

    model: Any
    variables: Variables
    metadata: Any


def save(path: str | os.PathLike[str], model: Any, variables: Variables, metadata: Any = None) -> None:
    """Writes a model, pruned or not, to one safetensors file. A failure leaves an earlier file as it was.

    Args:
        path: Where to write, such as "model.safetensors".
        model: A linen or NNX module, or the `.model` that `prune` returned.
        variables: All its collections, as nested dicts of arrays.
        metadata: Anything that JSON can hold; `load` gives it back.
    """
    model, variables = Network.of(model).model, nn.unbox(variables)
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("variables must be a dict of all the model's collections, such as {'params': ...}")
    tree = _names(variables)
    tensors = {name: np.asarray(leaf, order="C") for name, leaf in by_path(variables).items()}
    if len(tensors) != len(jax.tree.leaves(variables)):
        raise ValueError("two variables have the same path once their names are joined by '/'")
    _check_shapes(model, variables, "the variables")
    original, cuts = _unwrapped(model)
    header = {
        "version": VERSION,
        "class": getattr(original, "module_class", type(original)).__name__,
        "built_in": type(original) in _BUILT_IN.values(),
        "fields": _fields(original),
        "narrowed": cuts,
        "tree": tree,
        "checksum": _checksum(tensors),
        "metadata": metadata,
    }
    try:
        text = json.dumps(header)
    except TypeError as error:
        raise ValueError(f"metadata must be plain JSON values: {error}") from None
    write_whole(Path(path), safetensors.numpy.save(tensors, {_HEADER: text}))


def load(path: str | os.PathLike[str], model: Any = None, example: Any = None) -> Loaded:
    """Reads what `save` wrote, as `(model, variables, metadata)`.

    Args:
        path: The file.
        model: Not needed for a built-in model. Otherwise the original, unpruned module; for linen, its class
            will do if its settings are plain values.
        example: A batch of inputs, with which every shape is checked against `model`. Without it a linen module
            is checked by its class name and its whole-number settings, and by Flax on the first call.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            if header["version"] != VERSION:
                raise ValueError(f"{path} has format version {header['version']}; this jswarm reads {VERSION}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != header["checksum"]:
            raise ValueError(f"{path} is damaged: its arrays do not match their checksum")
        variables = jax.tree.map(lambda name: jax.device_put(tensors[name]), header["tree"])
        shapes = tuple((name, tuple(full), tuple(small)) for name, full, small in header["narrowed"])
        saved, fields, metadata = header["class"], dict(header["fields"]), header["metadata"]
        model = _BUILT_IN[saved] if model is None and header["built_in"] else model
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a whole model file written by jswarm.save ({error})") from None
    if model is None:
        raise ValueError(f"{path} holds the weights of a {saved}, whose code is yours: pass it as model=")
    model, _ = _unwrapped(Network.of(_built(model, fields) if isinstance(model, type) else model).model)
    if example is None and isinstance(model, nn.Module):
        _check_settings(model, saved, fields)
    model = Narrowed(model, shapes) if shapes else model
    _check_shapes(model, variables, str(path), example)
    return Loaded(model, variables, metadata)


def _unwrapped(model: Any) -> tuple[Any, Any]:
    """The original model, and the shapes that pruning changed."""
    return (model.model, model.shapes) if isinstance(model, Narrowed) else (model, ())


def _names(tree: Any, path: tuple[Any, ...] = ()) -> Any:
    """`tree` with each array's name in its place."""
    if isinstance(tree, Mapping) and all(isinstance(key, str) for key in tree):
        return {key: _names(part, (*path, jax.tree_util.DictKey(key))) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        return [_names(part, (*path, jax.tree_util.SequenceKey(place))) for place, part in enumerate(tree)]
    if not isinstance(tree, jax.Array | np.ndarray | np.generic) or tree.dtype.kind in "OSU":
        raise ValueError(f"variables must be arrays in dicts with text keys, and {path_name(path)} is not")
    return path_name(path)


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.tobytes(), zlib.crc32(f"{name}{tensor.shape}{tensor.dtype}".encode(), checksum))
    return checksum


def _fields(model: Any) -> dict[str, Any]:
    """A linen module's settings. Those left at a default that JSON cannot hold are left out."""
    if not isinstance(model, nn.Module):
        return {}
    fields = [field for field in dataclasses.fields(model) if field.name not in ("parent", "name")]
    encoded = {field.name: (_encoded(getattr(model, field.name)), field.default) for field in fields}
    return {
        name: value
        for name, (value, default) in encoded.items()
        if not isinstance(value, dict) or getattr(model, name) is not default
    }


def _encoded(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple | list):
        return list(map(_encoded, value))
    name = getattr(value, "__name__", "")
    homes = [home for home, module in _FUNCTIONS.items() if getattr(module, name, None) is value]
    return {"function": name, "module": homes[0]} if homes else {"opaque": type(value).__name__}


def _built(model_class: type, fields: Mapping[str, Any]) -> Any:
    def decoded(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(decoded(name, item) for item in value)
        if not isinstance(value, dict):
            return value
        # An activation or a dtype; a file cannot name any other function.
        found = getattr(_FUNCTIONS.get(value.get("module", "")), value.get("function", ""), None)
        if not (value.get("module") == "jax.nn" or isinstance(found, jnp.ufunc | type(jnp.tanh) | type(jnp.float32))):
            found = None
        if found is None or value["function"].startswith("_"):
            raise ValueError(f"the setting {name!r} could not be stored: pass a {model_class.__name__}(...) as model=")
        return found

    if not issubclass(model_class, nn.Module):
        raise ValueError(f"pass an instance of {model_class.__name__} as model=, not the class")
    try:
        return model_class(**{name: decoded(name, value) for name, value in fields.items()})
    except TypeError as error:
        raise ValueError(f"the saved settings do not suit {model_class.__name__}: {error}") from None


def _check_settings(model: Any, saved: str, fields: Mapping[str, Any]) -> None:
    advice = "if it is the same network, pass example= to check it by its shapes"
    if type(model).__name__ != saved:
        raise ValueError(f"the file holds a {saved}, not a {type(model).__name__}; {advice}")
    for name, value in _fields(model).items():
        if isinstance(value, int | list) and not isinstance(value, bool) and fields.get(name, value) != value:
            raise ValueError(f"the file holds a {saved} with {name}={fields[name]}, not {value}; {advice}")


def _check_shapes(model: Any, variables: Variables, what: str, example: Any = None) -> None:
    """Compares the shapes with all that is known of the model's."""
    found = {name: np.shape(leaf) for name, leaf in by_path(variables).items()}
    original, cuts = _unwrapped(model)
    if example is None and type(original) is MLP:
        example = jax.ShapeDtypeStruct((1, *found.get("params/Dense_0/kernel", (1,))[:1]), jnp.float32)
    if example is not None or hasattr(original, "module_class"):
        fresh = jax.eval_shape(Network.of(original).init, jax.random.key(0), example)
        # Collections that a module only writes to need not have been kept.
        fresh = {name: part for name, part in fresh.items() if name in variables or name == "batch_stats"}
        expected = {name: leaf.shape for name, leaf in by_path(fresh).items()}
    elif type(original) is PDCNN:
        widths = dict(
            zip(("C1", "C3", "C5", "F6", "output"), (*original.maps, original.hidden, original.outputs), strict=True)
        )
        expected = found | {f"params/{name}/bias": (width,) for name, width in widths.items() if width}
    else:
        expected = found | {name: full for name, full, _ in cuts}
    for name, full, small in cuts:
        if expected.get(name) != full:
            raise ValueError(f"{name} was cut from shape {full}, but in this model it is {expected.get(name)}")
        expected[name] = small
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise ValueError(f"in {what}, {name} has shape {found.get(name)}, and the model needs {expected.get(name)}")
