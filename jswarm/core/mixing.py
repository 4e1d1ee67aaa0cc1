"""Whether a function treats each row by itself, so that rows may go through it in blocks. In doubt, it does not."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jswarm.core.jaxprs import equations, trace

# No layer has this prime for a width, so an axis whose length is a multiple of it runs over the rows.
_ROWS = 10_007
# These keep the length of the axes that they work along, which the parameter names.
_ALONG = {"rev": "dimensions", "sort": "dimension", "top_k": "axis", "iota": "dimension"}
_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")


def mixes_rows(function: Callable[..., Any], x: Any, *others: Any) -> bool:
    """Whether a row's outputs of `function(x, *others)` may depend on other rows, or on their number."""
    rows = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((_ROWS, *leaf.shape[1:]), leaf.dtype), x)
    try:
        jaxpr, _ = trace(function, rows, *others)
    except Exception:
        # It is written for one number of rows.
        return True
    return any(map(_mixes, equations(jaxpr)))


def _mixes(equation: core.JaxprEqn) -> bool:
    name, params = equation.primitive.name, equation.params
    given, made = ([_row_axes(each) for each in side] for side in (equation.invars, equation.outvars))
    if any(isinstance(each, core.Literal) and np.array_equal(each.val, _ROWS) for each in equation.invars):
        return True
    if name == "scan":
        return params["length"] % _ROWS == 0
    if any(True for _ in core.jaxprs_in_params(params)) and not name.startswith(("scatter", "reduce")):
        return False
    if any(given) and any(len(axes) != 1 for axes in made):
        return True
    if not (made and made[0]):
        return False
    (axis, *_), last = made[0], equation.outvars[0].aval.ndim - 1  # type: ignore[attr-defined]
    if name in _ALONG:
        along = params.get(_ALONG[name], last)
        return axis in (along if isinstance(along, tuple) else (along,))
    if name == "conv_general_dilated":
        return axis != params["dimension_numbers"].out_spec[0]
    if name == "gather":
        return any(params["slice_sizes"][row] % _ROWS for row in given[0] if row not in params["dimension_numbers"][3])
    if name == "fft":
        return axis > last - len(params["fft_lengths"])
    if "window_dimensions" in params:
        return params["window_dimensions"][axis] > 1
    if name == "pad":
        return any(params["padding_config"][axis])
    return (name == "concatenate" and axis == params["dimension"]) or name.endswith("callback")


def _row_axes(variable: Any) -> list[int]:
    return [axis for axis, length in enumerate(getattr(variable.aval, "shape", ())) if length and length % _ROWS == 0]
