"""Follows every axis through a traced model."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jswarm.core.jaxprs import interpret, trace
from jswarm.pruning.labels import Label, Labels, atoms_of
from jswarm.pruning.rules import RULES, Axes, crosses, unknown

PRODUCTS = {"dot_general", "conv_general_dilated"}
CASTS = {"convert_element_type", "copy", "name", "sharding_constraint", "reshard", "pvary", "stop_gradient"}
CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
CALLS = {"remat2", "checkpoint", "closed_call"}

type Leaves = dict[str, Any]


def path_name(path: jax.tree_util.KeyPath) -> str:
    # A box, such as `nn.Partitioned`, does not change the name of the array in it.
    boxed = bool(path) and path[-1] == jax.tree_util.GetAttrKey("value")
    return jax.tree_util.keystr(path[:-1] if boxed else path, simple=True, separator="/")


def by_path(variables: Any) -> Leaves:
    """The leaves, under names such as "params/Dense_0/kernel"."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(variables)}


def with_leaves(variables: Any, leaves: Leaves) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path_name(path), leaf), variables)


def body_of(equation: core.JaxprEqn) -> Any:
    """The program that a call, a custom rule or a scan holds."""
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def scan_parts(equation: core.JaxprEqn) -> tuple[int, int]:
    """Where a scan's carried operands start, and where its scanned ones do."""

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(one.aval.shape == other.shape for one, other in zip(outer, inner, strict=True))

    scanned = unscanned(equation.invars, body_of(equation).in_avals)
    return scanned - unscanned(equation.outvars, body_of(equation).out_avals), scanned


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program: the result of a `step`, a variable with a `path`, an input, or a `constant`."""

    axes: Axes
    aval: Any
    from_input: bool = False
    step: "Step | None" = None
    path: str | None = None
    constant: Any = None
    readers: list["Step | None"] = dataclasses.field(default_factory=list)  # None is the caller

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(label.size for label in self.axes)

    @property
    def is_float(self) -> bool:
        return hasattr(self.aval, "dtype") and jax.dtypes.issubdtype(self.aval.dtype, jnp.floating)

    @property
    def atoms(self) -> list[Label]:
        return atoms_of(self.axes)

    @property
    def sole_reader(self) -> "Step | None":
        return self.readers[0] if len(self.readers) == 1 else None

    def origin(self, views: set[str]) -> "Value":
        """The array of which this is only a view."""
        if self.step is not None and self.step.name in views and self.is_float:
            return self.step.operands[0].origin(views)
        return self

    def is_sole_view(self, origin: "Value") -> bool:
        """Whether `origin` is read through this view alone, and only once."""
        once = len(self.readers) == 1
        return once and (self is origin or (self.step is not None and self.step.operands[0].is_sole_view(origin)))


@dataclasses.dataclass(eq=False)
class Step:
    """An equation of the program, with the `locks` that it set and the steps `inside` it."""

    equation: Any
    operands: list[Value]
    results: list[Value] = dataclasses.field(default_factory=list)
    locks: list[tuple[Label, str]] = dataclasses.field(default_factory=list)
    inside: list["Step"] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def is_attention(self) -> bool:
        """Whether it is a matrix product of two activations."""
        return self.name == "dot_general" and all(operand.from_input for operand in self.operands)

    def summed(self, side: int) -> tuple[int, ...]:
        """The axes of one operand that a product sums over. A convolution kernel's come with the channels last."""
        numbers = self.equation.params["dimension_numbers"]
        if self.name == "dot_general":
            return tuple(numbers[0][side])
        return (*numbers.rhs_spec[2:], numbers.rhs_spec[1]) if side else (numbers.lhs_spec[1],)

    def batched(self, side: int) -> tuple[int, ...]:
        return tuple(self.equation.params["dimension_numbers"][1][side]) if self.name == "dot_general" else ()

    def free(self, side: int) -> tuple[int, ...]:
        taken = (*self.summed(side), *self.batched(side))
        return tuple(axis for axis in range(len(self.operands[side].axes)) if axis not in taken)

    def summed_labels(self) -> list[Label]:
        return [self.operands[1].axes[axis] for axis in self.summed(1)]


def at_any_depth(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from at_any_depth(step.inside)


class Flow:
    """`function(variables, *args)`, traced, with a label on every axis. `remat` is looked through if `flat`."""

    def __init__(self, function: Callable[..., Any], variables: Any, *args: Any, flat: bool = True) -> None:
        self.jaxpr, self.result = trace(function, variables, *args)
        self.labels, self._flat = Labels(), flat
        paths = [path_name(path) for path, _ in jax.tree.leaves_with_path(variables)]
        if len(set(paths)) < len(paths):
            raise ValueError("two variables have the same path once their names are joined by '/'")
        self.arguments = [
            Value(tuple(map(Label, aval.shape)), aval, place >= len(paths), path=[*paths[place : place + 1], None][0])
            for place, aval in enumerate(self.jaxpr.in_avals)
        ]
        self.variables, self.inputs = dict(zip(paths, self.arguments, strict=False)), self.arguments[len(paths) :]
        self.steps, self.outputs = self._follow(self.jaxpr, self.arguments)
        for value in self.outputs:
            value.readers.append(None)

    def evaluate(self, rule: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> list[Any]:
        """The leaves of the result on other `arguments`, with `rule(step, *inputs)` for each step."""
        steps = iter(self.steps)
        return self._run(self.jaxpr, arguments, lambda _, *inputs: rule(next(steps), *inputs))

    def _run(self, jaxpr: Any, args: Sequence[Any], rule: Callable[..., Sequence[Any]]) -> list[Any]:
        def look_inside(equation: core.JaxprEqn, *inputs: Any) -> Sequence[Any]:
            if self._flat and equation.primitive.name in CALLS:
                return interpret(body_of(equation), inputs, look_inside)
            return rule(equation, *inputs)

        return interpret(jaxpr, args, look_inside)

    def _value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        axes = tuple(self.labels.locked(size, "its units meet a constant array") for size in jnp.shape(operand))
        return Value(axes, jax.typeof(operand), constant=operand)

    def _follow(self, jaxpr: Any, arguments: Sequence[Value]) -> tuple[list[Step], list[Value]]:
        steps = []

        def follow(equation: core.JaxprEqn, *operands: Any) -> list[Value]:
            step, locks = Step(equation, list(map(self._value, operands))), len(self.labels.locks)
            for operand in step.operands:
                operand.readers.append(step)
            from_input = any(operand.from_input for operand in step.operands)
            pairs = zip(self._results(step), equation.outvars, strict=True)
            step.results = [Value(axes, variable.aval, from_input, step) for axes, variable in pairs]
            step.locks = self.labels.locks[locks:]
            steps.append(step)
            return step.results

        return steps, list(map(self._value, self._run(jaxpr, arguments, follow)))

    def _results(self, step: Step) -> Sequence[Axes]:
        operands = [operand.axes for operand in step.operands]
        if step.name in CASTS:
            return operands[:1]  # the very same labels, by which a view is matched to its kernel
        if step.name not in CUSTOM_RULES | CALLS | {"scan"}:
            return RULES.get(step.name, unknown)(self.labels, step.equation, *operands)
        body, reason = body_of(step.equation), crosses(step.equation, "the steps of a 'scan'")
        carried, scanned = scan_parts(step.equation) if step.name == "scan" else (len(operands),) * 2
        self.labels.lock([axes[0] for axes in operands[scanned:]], reason)
        arguments = [
            Value(operand.axes[place >= scanned :], aval, operand.from_input or carried <= place < scanned)
            for place, (operand, aval) in enumerate(zip(step.operands, body.in_avals, strict=True))
        ]
        step.inside, results = self._follow(body, arguments)
        if step.name != "scan":
            return [value.axes for value in results]
        for axes, result in zip(operands[carried:scanned], results, strict=False):
            for label, other in zip(axes, result.axes, strict=True):
                self.labels.tie(label, other)
        length = self.labels.locked(step.equation.params["length"], reason)
        return [*operands[carried:scanned], *((length, *value.axes) for value in results[scanned - carried :])]
