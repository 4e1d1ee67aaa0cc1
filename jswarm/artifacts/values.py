"""Python values as JSON: a module's settings, keyword arguments, and the structure of a tree of parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict

from jswarm.core.keys import is_key

type Tensors = dict[str, np.ndarray]

_HOMES = {"jax.nn": jax.nn, "jax.numpy": jnp}


class NotStored(Exception):
    """The file could not hold a value, such as a function or a class of the user's own."""


def encoded(value: Any, tensors: Tensors | None = None) -> Any:
    """`value` as JSON. Its arrays are added to `tensors`, if that is given. Anything else is named, not stored."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) in (tuple, list):
        items = [encoded(item, tensors) for item in value]
        return items if type(value) is tuple else {"list": items}
    if type(value) in (dict, FrozenDict):
        return {"dict": encoded(tuple(value.items()), tensors)}
    if isinstance(value, jax.Array | np.ndarray) and tensors is not None and value.dtype != object:
        name = f":{len(tensors)}"
        tensors[name] = np.asarray(jax.random.key_data(value) if is_key(value) else value, order="C")  # type: ignore[arg-type]
        return {"array": name, "key": str(jax.random.key_impl(value)) if is_key(value) else None}  # type: ignore[arg-type]
    name = getattr(value, "__name__", "")
    homes = [home for home, module in _HOMES.items() if getattr(module, name, None) is value]
    return {"function": name, "module": homes[0]} if homes else {"opaque": type(value).__name__}


def decoded(stored: Any, tensors: Tensors) -> Any:
    """The value that `encoded` was given. Of functions, a file can name only JAX's activations and types."""
    match stored:
        case list():
            return tuple(decoded(item, tensors) for item in stored)
        case {"list": items}:
            return list(decoded(items, tensors))
        case {"dict": pairs}:
            return dict(decoded(pairs, tensors))
        case {"array": name, "key": kind}:
            return jax.random.wrap_key_data(jnp.asarray(tensors[name]), impl=kind) if kind else tensors[name]
        case {"function": str(name), "module": home} if not name.startswith("_"):
            found = getattr(_HOMES.get(home), name, None)
            harmless = home == "jax.nn" or isinstance(found, jnp.ufunc | type(jnp.tanh) | type(jnp.float32))
            if found is None or not harmless:
                raise NotStored(name)
            return found
        case dict():
            raise NotStored(stored.get("opaque"))
    return stored
