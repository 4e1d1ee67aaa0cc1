"""How each JAX primitive ties the axes of its results to those of its operands.

An axis stays free only through operations that treat its entries independently. A primitive with no rule here
locks everything that it touches, so a gap in this file can leave a layer whole but cannot make a cut wrong.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from jax.extend import core

from jswarm.pruning.labels import Label, Labels, combine

type Axes = tuple[Label, ...]
type AxisRule = Callable[..., Sequence[Axes]]

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le lgamma log log1p logistic lt max min mul name ne neg nextafter not or pow reduce_precision rem round
    rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor complex conj imag real log2 one_minus_square reshard
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
SPATIAL = "its units are the positions of a convolution or a pooling"
GROUPED = "its units are the groups of a grouped convolution"


def shapes(equation: core.JaxprEqn) -> list[tuple[int, ...]]:
    return [getattr(variable.aval, "shape", ()) for variable in equation.outvars]


def crosses(equation: core.JaxprEqn, what: str) -> str:
    # The first name is the model's own, and one with brackets is a transformation such as vmap.
    scope = "/".join(name for name in str(equation.source_info.name_stack).split("/")[1:] if "(" not in name)
    return f"its units cross {what}" + (f" in {scope}" if scope else "")


def unknown(labels: Labels, equation: core.JaxprEqn, *operands: Axes) -> list[Axes]:
    reason = crosses(equation, f"the operation {equation.primitive.name!r}")
    labels.lock([label for axes in operands for label in axes], reason)
    return [tuple(labels.locked(size, reason) for size in shape) for shape in shapes(equation)]


def elementwise(labels: Labels, equation: core.JaxprEqn, *operands: Axes) -> list[Axes]:
    result = tuple(map(Label, shapes(equation)[0]))
    for axes in operands:
        for label, other in zip(result, axes, strict=False):
            if label.size == other.size:
                labels.tie(label, other)
    return [result]


def _unchanged(labels: Labels, equation: core.JaxprEqn, *operands: Axes) -> list[Axes]:
    return list(operands)


def _bitcast(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    return [axes] if len(axes) == len(shapes(equation)[0]) else unknown(labels, equation, axes)


def _fresh(labels: Labels, equation: core.JaxprEqn, *operands: Axes) -> list[Axes]:
    """Random bits and counting: any size will do, except along the count and the keys."""
    result = tuple(map(Label, shapes(equation)[0]))
    reason = crosses(equation, "values that depend on a unit's position")
    keys = [label for axes in operands for label in axes]
    counted = [result[equation.params["dimension"]]] if "dimension" in equation.params else []
    labels.lock([*keys, *result[: len(keys)], *counted], reason)
    return [result]


def _broadcast(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    result = list(map(Label, shapes(equation)[0]))
    for label, place in zip(axes, equation.params["broadcast_dimensions"], strict=True):
        if label.size == result[place].size:
            result[place] = label
    return [tuple(result)]


def _reshape(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        axes = tuple(axes[index] for index in equation.params["dimensions"])
    result = tuple(map(Label, shapes(equation)[0]))
    labels.align(axes, result)
    return [result]


def _transpose(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    return [tuple(axes[index] for index in equation.params["permutation"])]


def _reduce(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    reduced = equation.params["axes"]
    labels.lock([axes[index] for index in reduced], crosses(equation, "a reduction such as LayerNorm or softmax"))
    return [tuple(label for index, label in enumerate(axes) if index not in reduced)]


def _along(touches: Callable[[dict[str, Any], int, int], bool]) -> AxisRule:
    """The rule of a primitive that keeps the rank, and works only along axes where `touches(params, axis, size)`."""

    def rule(labels: Labels, equation: core.JaxprEqn, axes: Axes, *scalars: Axes) -> list[Axes]:
        reason, result = crosses(equation, f"the operation {equation.primitive.name!r}"), list(axes)
        for index, (label, size) in enumerate(zip(axes, shapes(equation)[0], strict=True)):
            if size != label.size or touches(equation.params, index, size):
                labels.lock([label], reason)
                result[index] = labels.locked(size, reason)
        return [tuple(result)]

    return rule


def _windowed(params: dict[str, Any], axis: int, size: int) -> bool:
    steps = (params[name][axis] for name in ("window_dimensions", "window_strides", "base_dilation"))
    return any(step != 1 for step in steps) or any(params["padding"][axis])


def _slice(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    params, reason, result = equation.params, crosses(equation, "a strided slice"), []
    for index, (label, size) in enumerate(zip(axes, shapes(equation)[0], strict=True)):
        if params["strides"] and params["strides"][index] != 1:
            labels.lock([label], reason)
            result.append(labels.locked(size, reason))
        else:
            result.append(labels.segment(label, params["start_indices"][index], params["limit_indices"][index]))
    return [tuple(result)]


def _split(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    axis, sizes = equation.params["axis"], equation.params["sizes"]
    parts = [labels.segment(axes[axis], end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return [(*axes[:axis], part, *axes[axis + 1 :]) for part in parts]


def _unstack(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    axis = equation.params["axis"]
    labels.lock([axes[axis]], crosses(equation, "the operation 'unstack'"))
    return [(*axes[:axis], *axes[axis + 1 :])] * len(equation.outvars)


def _tile(labels: Labels, equation: core.JaxprEqn, axes: Axes) -> list[Axes]:
    repeats = [Label(count) for count in equation.params["reps"]]
    return [tuple(combine("product", pair) for pair in zip(repeats, axes, strict=True))]


def _update(labels: Labels, equation: core.JaxprEqn, axes: Axes, update: Axes, *starts: Axes) -> list[Axes]:
    """A write into part of an array, such as a cache of keys."""
    for label, other in zip(axes, update, strict=True):
        if label.size == other.size:
            labels.tie(label, other)
        else:
            labels.lock([label, other], crosses(equation, "a write at an index"))
    return [axes]


def _scatter(labels: Labels, equation: core.JaxprEqn, axes: Axes, indices: Axes, update: Axes) -> list[Axes]:
    numbers = equation.params["dimension_numbers"]
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    windows = zip(
        [index for index in range(len(axes)) if index not in dropped], numbers.update_window_dims, strict=True
    )
    whole = {index: place for index, place in windows if index not in numbers.scatter_dims_to_operand_dims}
    rest = [label for index, label in enumerate(axes) if index not in whole]
    rest += [label for place, label in enumerate(update) if place not in whole.values()]
    labels.lock([*indices, *rest], crosses(equation, "a write at an index"))
    _update(labels, equation, tuple(axes[index] for index in whole), tuple(update[place] for place in whole.values()))
    return [axes]


def _join(labels: Labels, equation: core.JaxprEqn, *operands: Axes) -> list[Axes]:
    if equation.primitive.name == "stack":
        axis = equation.params["axis"]
        operands = tuple((*axes[:axis], Label(1), *axes[axis:]) for axes in operands)
    else:
        axis = equation.params["dimension"]
    for axes in operands[1:]:
        for index, (label, other) in enumerate(zip(operands[0], axes, strict=True)):
            if index != axis:
                labels.tie(label, other)
    return [(*operands[0][:axis], combine("sum", [axes[axis] for axes in operands]), *operands[0][axis + 1 :])]


def _gather(labels: Labels, equation: core.JaxprEqn, axes: Axes, indices: Axes) -> list[Axes]:
    numbers, reason = equation.params["dimension_numbers"], crosses(equation, "an index look-up")
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    sliced = [index for index in range(len(axes)) if index not in dropped]
    whole = {
        place: axes[index]
        for place, index in zip(numbers.offset_dims, sliced, strict=True)
        if equation.params["slice_sizes"][index] == axes[index].size and index not in numbers.start_index_map
    }
    passed = {index for place, index in zip(numbers.offset_dims, sliced, strict=True) if place in whole}
    labels.lock([*indices, *(label for index, label in enumerate(axes) if index not in passed)], reason)
    return [tuple(whole.get(place) or labels.locked(size, reason) for place, size in enumerate(shapes(equation)[0]))]


def _convolution(labels: Labels, equation: core.JaxprEqn, image: Axes, kernel: Axes) -> list[Axes]:
    numbers, groups = equation.params["dimension_numbers"], equation.params["feature_group_count"]
    if equation.params["batch_group_count"] != 1:
        return unknown(labels, equation, image, kernel)
    batch, channels, *positions = (image[index] for index in numbers.lhs_spec)
    maps, inputs, *taps = (kernel[index] for index in numbers.rhs_spec)
    labels.lock([*positions, *taps], SPATIAL)
    if groups == 1:
        labels.tie(channels, inputs)
    elif groups == channels.size:
        labels.tie(maps, combine("product", [channels, labels.locked(maps.size // groups, SPATIAL)]))
    else:
        parts = labels.locked(groups, GROUPED)
        labels.tie(channels, combine("product", [parts, inputs]))
        labels.tie(maps, combine("product", [parts, Label(maps.size // groups)]))
    passed = {numbers.out_spec[0]: batch, numbers.out_spec[1]: maps}
    return [tuple(passed.get(place) or labels.locked(size, SPATIAL) for place, size in enumerate(shapes(equation)[0]))]


def _product(labels: Labels, equation: core.JaxprEqn, left: Axes, right: Axes) -> list[Axes]:
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    for one, other in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        labels.tie(left[one], right[other])
    left_free = [label for index, label in enumerate(left) if index not in (*left_summed, *left_batch)]
    right_free = [label for index, label in enumerate(right) if index not in (*right_summed, *right_batch)]
    return [(*(left[index] for index in left_batch), *left_free, *right_free)]


# The two products leave their summed axes free: `structure` locks those where no cut can be made up for.
RULES: dict[str, AxisRule] = {
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(["psum", "psum_invariant", "pmax", "pmin", "pvary", "optimization_barrier"], _unchanged),
    **dict.fromkeys(["scatter", "scatter-add"], _scatter),
    **dict.fromkeys(["reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"], _reduce),
    **dict.fromkeys(["argmax", "argmin"], _reduce),
    **dict.fromkeys(["reduce_window_sum", "reduce_window_max", "reduce_window_min"], _along(_windowed)),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin"], _along(lambda params, axis, _: axis == params["axis"])),
    "rev": _along(lambda params, axis, _: axis in params["dimensions"]),
    "pad": _along(lambda params, axis, _: any(params["padding_config"][axis])),
    "tile": _tile,
    "dynamic_slice": _along(lambda *_: False),
    "dynamic_update_slice": _update,
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": _join,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "gather": _gather,
    "iota": _fresh,
    "random_bits": _fresh,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _join,
    "transpose": _transpose,
    "unstack": _unstack,
}
