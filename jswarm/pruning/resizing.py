"""Evaluates a trace on arrays that are narrower than those it was traced with."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.jaxprs import bind, interpret
from jswarm.pruning.axis import Layout, imposed, layout_of, solve_widths
from jswarm.pruning.factored import Factored, through
from jswarm.pruning.flow import CALLS, CUSTOM_RULES, Flow, Step, Value, body_of, scan_parts
from jswarm.pruning.labels import Label

type Layouts = tuple[Layout, ...]
# The type that an array was traced with, and how each of its axes was cut.
type Form = tuple[Any, Layouts]


def cut_parts(flow: Flow, value: Value, layouts: Layouts) -> list[tuple[Label, int]]:
    return [
        pair for label, layout in zip(value.axes, layouts, strict=True) for pair in imposed(flow.labels, label, layout)
    ]


def narrow_step(widths: Mapping[Label, int], step: Step, *inputs: Any) -> Sequence[Any]:
    """One equation on the small arrays. Most primitives take any size; a few hold sizes among their parameters."""
    equation, params = step.equation, step.equation.params
    new = [tuple(label.width(widths) for label in result.axes) for result in step.results]
    old, factored = [result.shape for result in step.results], any(isinstance(each, Factored) for each in inputs)
    if not factored and new == old and [operand.shape for operand in step.operands] == list(map(jnp.shape, inputs)):
        return bind(equation, *inputs)
    if step.name in CALLS | CUSTOM_RULES | {"scan"}:
        return _nested(widths, step, inputs)
    if factored:
        return through(step, inputs, new[0])
    changes: dict[str, Any] = {}
    match step.name:
        case "broadcast_in_dim" | "iota" | "random_bits":
            changes["shape"] = new[0]
        case "reshape":
            changes["new_sizes"] = new[0]
        case "split":
            changes["sizes"] = tuple(shape[params["axis"]] for shape in new)
        case "slice":
            starts = [
                _start(*each, widths) for each in zip(step.operands[0].axes, params["start_indices"], strict=True)
            ]
            spans = zip(starts, params["start_indices"], params["limit_indices"], old[0], new[0], strict=True)
            limits = [moved + stop - start - before + now for moved, start, stop, before, now in spans]
            changes = {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
        case "gather" | "dynamic_slice":
            sizes = zip(params["slice_sizes"], step.operands[0].shape, inputs[0].shape, strict=True)
            changes["slice_sizes"] = tuple(now if size == before else size for size, before, now in sizes)
        case "conv_general_dilated" if params["feature_group_count"] > 1:
            image, kernel, _ = params["dimension_numbers"]
            changes["feature_group_count"] = inputs[0].shape[image[1]] // inputs[1].shape[kernel[1]]
    return bind(equation, *inputs, **changes)


def _start(label: Label, position: int, widths: Mapping[Label, int]) -> int:
    """Where a position that falls between the parts of a sum has moved to."""
    root = label.root
    if root.kind != "sum" or root.width(widths) == root.size:
        return root.width(widths) if position == root.size else position
    moved = 0
    for part in root.parts:
        moved += _start(part, min(max(position, 0), part.size), widths)
        position -= part.size
    return moved


def _resized(function: Callable[..., Any], forms: Sequence[Form], *args: Any) -> Any:
    """`function`, which works at the original sizes, on small arguments."""
    flow = Flow(lambda _, *args: function(*args), (), *(aval for aval, _ in forms), flat=False)
    parts = [pair for value, form in zip(flow.inputs, forms, strict=True) for pair in cut_parts(flow, value, form[1])]
    outputs = flow.evaluate(functools.partial(narrow_step, solve_widths(parts, {})), args)
    return jax.tree.unflatten(jax.tree.structure(flow.result), outputs)


def _nested(widths: Mapping[Label, int], step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
    """A step that holds a program."""
    params, body = step.equation.params, body_of(step.equation)
    forms, results = (
        [(value.aval, tuple(layout_of(label, widths) for label in value.axes)) for value in values]
        for values in (step.operands, step.results)
    )
    carried, scanned = scan_parts(step.equation) if step.name == "scan" else (len(inputs),) * 2
    inner = [
        (aval, form[1][place >= scanned :]) for place, (aval, form) in enumerate(zip(body.in_avals, forms, strict=True))
    ]

    def value(*args: Any) -> list[Any]:
        return _resized(lambda *args: interpret(body, args), inner, *args)

    def turn(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = value(*inputs[:carried], *carry, *slices)
        return outputs[: len(carry)], outputs[len(carry) :]

    if step.name == "scan":
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = jax.lax.scan(turn, list(inputs[carried:scanned]), list(inputs[scanned:]), **options)
        return [*carry, *stacked]
    if step.name in CALLS:
        return (jax.checkpoint(value, policy=params["policy"]) if "policy" in params else value)(*inputs)
    return _with_own_derivative(step, value, forms, results)(*inputs)


def _with_own_derivative(
    step: Step, value: Callable[..., list[Any]], forms: Sequence[Form], results: Sequence[Form]
) -> Callable[..., list[Any]]:
    """A function's own derivative was written for the original sizes too, so it gets the same treatment."""
    original, count = functools.partial(bind, step.equation), len(forms)

    def with_tangents(of: Sequence[Form]) -> list[Form]:
        return [*forms, *((aval.to_tangent_aval(), layouts) for aval, layouts in of)]

    def forward(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return _resized(
            lambda *each: jax.jvp(original, each[:count], each[count:]), with_tangents(forms), *args, *tangents
        )

    def backward(args: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        def pull(*each: Any) -> Any:
            return jax.vjp(original, *each[:count])[1](list(each[count:]))

        return _resized(pull, with_tangents(results), *args, *cotangents)

    if step.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(value)
        with_jvp.defjvp(forward)
        return with_jvp
    with_vjp = jax.custom_vjp(value)
    with_vjp.defvjp(lambda *args: (value(*args), args), backward)
    return with_vjp
