"""A model in a safetensors file. It holds arrays and JSON, so reading one runs no code."""

import dataclasses
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax.errors import FlaxError

from jswarm.artifacts.values import NotStored, Tensors, decoded, encoded
from jswarm.core.files import write_whole
from jswarm.core.formats import Format
from jswarm.core.struct import static
from jswarm.models.mlp import MLP
from jswarm.models.network import Function, Keywords, Network, Trained, Variables, unpack
from jswarm.models.pdcnn import PDCNN
from jswarm.pruning.flow import by_path, path_name, with_leaves
from jswarm.pruning.narrowed import Narrowed

FORMAT = Format("jswarm-model", 2, "a model file", unnamed="version")
_BUILT_IN: dict[str, type] = {"MLP": MLP, "PDCNN": PDCNN}
_MODES = ("train_kwargs", "eval_kwargs")


class Loaded(Trained):
    """What `load` returns: a `Trained` that also unpacks as `model, variables, metadata`.

    Attributes:
        metadata: What `save` was given.
        fitted: If an estimator, a `TableModel` or an `ImageModel` was saved, that model with its encoding and labels.
    """

    metadata: Any = static(None)
    fitted: Any = static(None)

    def predict(self, x: Any) -> Any:
        """What the saved model's own `predict` gave."""
        return super().predict(x) if self.fitted is None else self.fitted.predict(x)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.variables, self.metadata))

    def __getitem__(self, place: int | slice) -> Any:
        return tuple(self)[place]


def save(
    path: str | os.PathLike[str], model: Any, variables: Any = None, metadata: Any = None, fitted: Any = None
) -> None:
    """Writes the file. `metadata` and `fitted` are JSON values that `load` gives back."""
    trained = with_weights(model, variables)
    network = trained.network
    collections = network.collections(nn.unbox(trained.variables))
    tensors = _tensors(collections)
    _check_shapes(network, collections, "the variables")
    original = _original(network.model)
    header = FORMAT.header(
        built_in=type(original) in _BUILT_IN.values(),
        fields=_fields(original),
        narrowed=network.model.describe() if isinstance(network.model, Narrowed) else None,
        tree=encoded(jax.tree.map_with_path(lambda place, _: path_name(place), collections)),
        metadata=metadata,
        fitted=fitted,
    )
    for mode in _MODES:
        header[mode] = {name: encoded(value, tensors) for name, value in getattr(network, mode).items()}
    try:
        text = json.dumps(header | {"class": _class_name(original), "checksum": _checksum(tensors)})
    except TypeError as error:
        raise ValueError(f"metadata must be plain JSON values: {error}") from None
    write_whole(Path(path), safetensors.numpy.save(tensors, {"jswarm": text}))


def load(
    path: str | os.PathLike[str], model: Any = None, example: Any = None, like: Any = None, **given: Keywords | None
) -> Loaded:
    """Reads the file. `given` may hold `train_kwargs` and `eval_kwargs`, which add to the stored ones."""
    with FORMAT.reading(path, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        header = FORMAT.read((file.metadata() or {}).get("jswarm"), path)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != header["checksum"]:
            raise ValueError(f"{path} is damaged: its arrays do not match their checksum")
        if header["version"] == 1:
            header |= {"tree": encoded(header["tree"]), "train_kwargs": {}, "eval_kwargs": {}, "fitted": None}
        saved, fields, metadata, fitted = header["class"], dict(header["fields"]), header["metadata"], header["fitted"]
        model = _BUILT_IN[saved] if model is None and header["built_in"] else model
        collections = _collections(header["tree"], tensors, like, path)
        training, evaluation = (_values(header[mode], tensors, given.get(mode), f"{mode}=") for mode in _MODES)
    if model is None:
        raise ValueError(f"{path} holds the weights of a {saved}, whose code is yours: pass it as model=")
    model = _original(unpack(_built(model, fields) if isinstance(model, type) else model).model)
    if (saved == "function") != isinstance(model, Function):
        raise ValueError(f"the file holds a {saved}, not a {_class_name(model)}")
    if example is None and isinstance(model, nn.Module):
        _check_settings(model, saved, fields)
    with FORMAT.reading(path):
        model = Narrowed.described(model, header["narrowed"], (training, evaluation)) if header["narrowed"] else model
    network = Network.of(model, training, evaluation)
    _check_shapes(network, collections, str(path), example)
    return Loaded(network=network, variables=network.as_given(collections), metadata=metadata, fitted=fitted)


def with_weights(model: Any, variables: Any, eval_kwargs: Keywords | None = None) -> Trained:
    """`unpack`, for a caller that cannot make weights."""
    trained = unpack(model, variables, eval_kwargs=eval_kwargs)
    if trained.variables is None:
        raise ValueError("a bare model has no weights: pass variables=")
    require_numbers("variables", trained.network.collections(trained.variables)["params"])
    return trained


def require_numbers(what: str, tree: Any) -> None:
    for name, leaf in by_path(tree).items():
        kind = getattr(leaf, "dtype", type(leaf))
        if not any(jnp.issubdtype(kind, numbers) for numbers in (jnp.number, jnp.bool_)):
            raise ValueError(f"{what} must be arrays of numbers, and {name or 'it'} holds {kind}")


def _original(model: Any) -> Any:
    return model.model if isinstance(model, Narrowed) else model


def _class_name(model: Any) -> str:
    return "function" if isinstance(model, Function) else getattr(model, "module_class", type(model)).__name__


def _tensors(collections: Variables) -> Tensors:
    leaves = by_path(collections)
    if len(leaves) != len(jax.tree.leaves(collections)):
        raise ValueError("two variables have the same path once their names are joined by '/'")
    require_numbers("variables", collections)
    return {name: np.asarray(leaf, order="C") for name, leaf in leaves.items()}


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.tobytes(), zlib.crc32(f"{name}{tensor.shape}{tensor.dtype}".encode(), checksum))
    return checksum


def _collections(tree: Any, tensors: Tensors, like: Any, path: str | os.PathLike[str]) -> Variables:
    if like is None:
        try:
            return jax.tree.map(lambda name: jax.device_put(tensors[name]), decoded(tree, tensors))
        except NotStored as kind:
            raise ValueError(f"{path} holds parameters in a {kind}: pass like=, parameters of that structure") from None
    stored = {name: tensor for name, tensor in tensors.items() if not name.startswith(":")}
    like = like if isinstance(like, dict) and by_path(like).keys() & stored.keys() else {"params": like}
    # Pruning may have put a dict of factors in the place of an array.
    factors: dict[str, Tensors] = {}
    for name, tensor in stored.items():
        whole, _, part = name.rpartition("/")
        factors.setdefault(whole, {})[part] = tensor
    collections = with_leaves(like, {name: stored.get(name, factors.get(name)) for name in by_path(like)})
    if odd := (stored.keys() - by_path(collections).keys()) | (by_path(like).keys() - stored.keys() - factors.keys()):
        raise ValueError(f"like= has another structure than the parameters in {path}: only one of them has {min(odd)}")
    return jax.device_put(collections)


def _values(stored: Mapping[str, Any], tensors: Tensors, given: Keywords | None, remedy: str) -> dict[str, Any]:
    values = dict(given or {})
    for name in [name for name in stored if name not in values]:
        try:
            values[name] = decoded(stored[name], tensors)
        except NotStored:
            raise ValueError(f"the setting {name!r} could not be stored: pass it in {remedy}") from None
    return values


def _fields(model: Any) -> dict[str, Any]:
    """A linen module's settings. Those left at a default that JSON cannot hold are left out."""
    fields = dataclasses.fields(model) if isinstance(model, nn.Module) else ()
    settings = {}
    for field in (field for field in fields if field.name not in ("parent", "name")):
        value = getattr(model, field.name)
        stored = encoded(tuple(value) if isinstance(value, list) else value)
        if not isinstance(stored, dict) or value is not field.default:
            settings[field.name] = stored
    return settings


def _built(model_class: type, fields: Mapping[str, Any]) -> nn.Module:
    name = model_class.__name__
    if not issubclass(model_class, nn.Module):
        raise ValueError(f"pass an instance of {name} as model=, not the class")
    try:
        return model_class(**_values(fields, {}, None, f"model={name}(...)"))
    except (TypeError, KeyError) as error:
        raise ValueError(f"the saved settings do not suit {name}: {error}") from None


def _check_settings(model: nn.Module, saved: str, fields: Mapping[str, Any]) -> None:
    advice = "if it is the same network, pass example= to check it by its shapes"
    if type(model).__name__ != saved:
        raise ValueError(f"the file holds a {saved}, not a {type(model).__name__}; {advice}")
    for name, value in _fields(model).items():
        if isinstance(value, int | list) and not isinstance(value, bool) and fields.get(name, value) != value:
            raise ValueError(f"the file holds a {saved} with {name}={fields[name]}, not {value}; {advice}")


def _check_shapes(network: Network, collections: Variables, what: str, example: Any = None) -> None:
    """Compares the shapes with all that is known of the model's."""
    model, expected = network.model, {}
    found = {name: np.shape(leaf) for name, leaf in by_path(collections).items()}
    if example is None and type(model) is MLP:
        example = jax.ShapeDtypeStruct((1, *found.get("params/Dense_0/kernel", (1,))[:1]), jnp.float32)
    if not network.is_function and (example is not None or hasattr(_original(model), "module_class")):
        fresh = jax.eval_shape(network.init, jax.random.key(0), example)
        # Collections that a module only writes to need not have been kept.
        fresh = {name: part for name, part in fresh.items() if name in collections or name == "batch_stats"}
        expected = dict.fromkeys(found) | {name: leaf.shape for name, leaf in by_path(fresh).items()}
    elif type(model) is PDCNN:
        widths = zip(("C1", "C3", "C5", "F6", "output"), (*model.maps, model.hidden, model.outputs), strict=True)
        expected = {f"params/{name}/bias": (width,) for name, width in widths if width}
    for name, shape in sorted(expected.items()):
        if found.get(name) != shape:
            raise ValueError(f"in {what}, {name} has shape {found.get(name)}, and the model needs {shape}")
    if example is not None:
        try:
            jax.eval_shape(network.predict, collections, example)
        except (TypeError, KeyError, FlaxError) as error:
            raise ValueError(f"the model cannot run the example with {what}: {error}") from error
