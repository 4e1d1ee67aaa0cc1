"""Runs a model whose code hard-codes its widths on narrower arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.jaxprs import bind, interpret, trace
from jswarm.models.network import Keywords, Network, Variables
from jswarm.pruning.axis import label_width, solve_widths
from jswarm.pruning.flow import Flow, Step, by_path, with_leaves
from jswarm.pruning.labels import Label
from jswarm.pruning.rules import CUSTOM_RULES, shapes

type Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Narrowed:
    """A pruned model, with the `init` and `apply` of the `model` that it came from.

    `apply` traces the original code at its own widths, and evaluates that trace on the small arrays. So code
    that reads `x.shape` computes what it did before, and under `jit` nothing of the original size is left.

    Attributes:
        model: The original, unedited model.
        shapes: For each variable that is smaller, its path, its original shape and its new shape.
    """

    model: Any
    shapes: tuple[tuple[str, Shape, Shape], ...]
    network_kwargs: tuple[Keywords, Keywords] = dataclasses.field(default=({}, {}), compare=False)

    @classmethod
    def of(cls, network: Network, before: Variables, after: Variables) -> "Narrowed":
        model, before, after = network.model, network.as_given(before), network.as_given(after)
        full = {path: jnp.shape(leaf) for path, leaf in by_path(before).items()}
        if isinstance(model, Narrowed):
            full |= {path: shape for path, shape, _ in model.shapes}
            model = model.model
        small = {path: jnp.shape(leaf) for path, leaf in by_path(after).items()}
        shapes = tuple((path, full[path], shape) for path, shape in small.items() if shape != full[path])
        return cls(model, shapes, (network.train_kwargs, network.eval_kwargs))

    def describe(self) -> list[Any]:
        """What was cut, as plain JSON values."""
        return [[path, list(full), list(small)] for path, full, small in self.shapes]

    @classmethod
    def described(cls, model: Any, description: Any, kwargs: tuple[Keywords, Keywords] = ({}, {})) -> "Narrowed":
        """The original `model`, cut as `describe` said."""
        return cls(model, tuple((path, tuple(full), tuple(small)) for path, full, small in description), kwargs)

    def init(self, *args: Any, **kwargs: Any) -> Variables:
        """New variables of the small shapes: a corner of the original model's."""
        return self.corner(self.model.init(*args, **kwargs))

    def corner(self, variables: Variables) -> Variables:
        """Variables of the pruned model's structure and shapes, from those of the original model."""
        leaves = by_path(variables)
        for path, full, _ in self.shapes:
            if (found := jnp.shape(leaves[path]) if path in leaves else None) != full:
                raise ValueError(f"{path} was cut from shape {full}, but in this model it is {found}")
        return with_leaves(variables, {path: leaves[path][*map(slice, small)] for path, _, small in self.shapes})

    def apply(self, variables: Variables, *args: Any, **kwargs: Any) -> Any:
        """As the original model's `apply`, in training or in evaluation."""
        leaves, full = by_path(variables), {}
        for path, original, small in self.shapes:
            if path in leaves:
                if leaves[path].shape != small:
                    raise ValueError(f"the pruned model needs {path} of shape {small}, not {leaves[path].shape}")
                full[path] = jax.ShapeDtypeStruct(original, leaves[path].dtype)
        given, tree = jax.tree.flatten((args, kwargs))
        arrays = {place: leaf for place, leaf in enumerate(given) if isinstance(leaf, jax.Array | np.ndarray)}

        def original_apply(variables: Variables, arrays: dict[int, Any]) -> Any:
            args, kwargs = jax.tree.unflatten(tree, [arrays.get(place, leaf) for place, leaf in enumerate(given)])
            return self.model.apply(variables, *args, **kwargs)

        flow = Flow(original_apply, with_leaves(variables, full), arrays)
        return flow.evaluate(functools.partial(_narrow_step, _widths(flow, leaves)), variables, arrays)

    def __call__(self, variables: Variables, *args: Any, **kwargs: Any) -> Any:
        return self.apply(variables, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        # By this, `Network` finds a switch such as `train`.
        return inspect.signature(self.model) if callable(self.model) else inspect.Signature()


def _widths(flow: Flow, leaves: dict[str, Any]) -> dict[Label, int]:
    """The new size of each atom. A call may use the units in a way that the pruned one did not; that is refused."""
    reasons = flow.labels.reasons()
    used = {path: value for path, value in flow.variables.items() if any(value.readers)}
    stored = [pair for path, value in used.items() for pair in zip(value.axes, jnp.shape(leaves[path]), strict=True)]
    whole = [atom for label, size in stored if size == label.size for atom in label.atoms()]
    widths = solve_widths(stored, {atom: atom.size for atom in [*reasons, *whole]})
    for path, value in used.items():
        if tuple(label_width(label, widths) for label in value.axes) != jnp.shape(leaves[path]):
            cut = [label for label, size in zip(value.axes, leaves[path].shape, strict=True) if size != label.size]
            why = [reasons[atom] for label in cut for atom in label.atoms() if atom in reasons]
            reason = why[0] if why else "its units reach a layer that evaluation does not use"
            raise ValueError(f"{path} was pruned, but in this call {reason}: prune again with that layer in skip=")
    return widths


def _narrow_step(widths: dict[Label, int], step: Step, *inputs: Any) -> Sequence[Any]:
    """One equation on the small arrays. Most primitives take any size; a few hold sizes among their parameters."""
    equation, params = step.equation, step.equation.params
    new = [tuple(label_width(label, widths) for label in result.axes) for result in step.results]
    old_inputs = [tuple(label.size for label in operand.axes) for operand in step.operands]
    if new == shapes(equation) and old_inputs == list(map(jnp.shape, inputs)):
        return bind(equation, *inputs)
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
            spans = zip(params["start_indices"], params["limit_indices"], shapes(equation)[0], new[0], strict=True)
            lengths = [stop - start - old + size for start, stop, old, size in spans]
            changes = {"start_indices": tuple(starts), "limit_indices": tuple(np.add(starts, lengths).tolist())}
        case "gather" | "dynamic_slice":
            sizes = zip(params["slice_sizes"], old_inputs[0], inputs[0].shape, strict=True)
            changes["slice_sizes"] = tuple(now if size == before else size for size, before, now in sizes)
        case "conv_general_dilated" if params["feature_group_count"] > 1:
            numbers = params["dimension_numbers"]
            changes["feature_group_count"] = (
                inputs[0].shape[numbers.lhs_spec[1]] // inputs[1].shape[numbers.rhs_spec[1]]
            )
        case name if name in CUSTOM_RULES:
            return _resized(shapes(equation)[0], new[0], equation, *inputs)
    return bind(equation, *inputs, **changes)


def _start(label: Label, position: int, widths: dict[Label, int]) -> int:
    """Where a position that falls between the parts of a sum has moved to."""
    root = label.root
    if root.kind != "sum":
        return label_width(root, widths) if position == root.size else position
    moved = 0
    for part in root.parts:
        moved += _start(part, min(max(position, 0), part.size), widths)
        position -= part.size
    return moved


def _resized(old: Shape, new: Shape, equation: Any, *inputs: Any) -> Sequence[Any]:
    """An equation of an elementwise function of arrays of shape `old`, on arrays of shape `new`."""
    name, rule = equation.primitive.name, functools.partial(_resized, old, new)
    if name not in CUSTOM_RULES or old not in shapes(equation):
        return bind(equation, *inputs, **({"shape": new} if equation.params.get("shape") == old else {}))

    def at_new_size(function: Callable[..., Any], *args: Any) -> Any:
        def enlarged(leaf: Any) -> Any:
            return jax.ShapeDtypeStruct(old, leaf.dtype) if jnp.shape(leaf) == new else leaf

        jaxpr, result = trace(function, *jax.tree.map(enlarged, args))
        return jax.tree.unflatten(jax.tree.structure(result), interpret(jaxpr, jax.tree.leaves(args), rule))

    def original(*args: Any) -> list[Any]:
        return bind(equation, *args)

    def value(*args: Any) -> list[Any]:
        return interpret(equation.params["call_jaxpr"], args, rule)

    # The function's own derivative was traced at the old size too, so it gets the same treatment.
    if name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(value)
        with_jvp.defjvp(lambda args, tangents: at_new_size(functools.partial(jax.jvp, original), args, tangents))
        return with_jvp(*inputs)
    with_vjp = jax.custom_vjp(value)
    with_vjp.defvjp(
        lambda *args: (value(*args), args),
        lambda args, cotangent: at_new_size(lambda args, ct: jax.vjp(original, *args)[1](ct), args, cotangent),
    )
    return with_vjp(*inputs)
