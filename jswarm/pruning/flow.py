"""Follows every axis through a traced model, and finds its layers: the products with a kernel of their own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jswarm.core.jaxprs import interpret, trace
from jswarm.pruning.labels import Label, Labels
from jswarm.pruning.rules import RULES, Axes, crosses, unknown

PRODUCTS = {"dot_general", "conv_general_dilated"}
_CASTS = {"convert_element_type", "copy", "name", "sharding_constraint"}
_KERNEL_VIEWS = _CASTS | {"transpose", "stop_gradient"}
_OFFSET_VIEWS = _CASTS | {"reshape", "broadcast_in_dim", "stop_gradient"}
_CALLS = {"remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}


def path_name(path: Any) -> str:
    # A box, such as `nn.Partitioned`, does not change the name of the array in it.
    unboxed = tuple(key for key in path if key != jax.tree_util.GetAttrKey("value"))
    return jax.tree_util.keystr(unboxed, simple=True, separator="/")


def by_path(variables: Any) -> dict[str, Any]:
    """The leaves, under names such as "params/Dense_0/kernel"."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(variables)}


def with_leaves(variables: Any, leaves: dict[str, Any]) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path_name(path), leaf), variables)


def summed_axes(equation: core.JaxprEqn, side: int) -> tuple[int, ...]:
    """The axes of one operand that a product sums over. A convolution kernel's come with the channels last."""
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return tuple(numbers[0][side])
    return (*numbers.rhs_spec[2:], numbers.rhs_spec[1]) if side else (numbers.lhs_spec[1],)


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program."""

    axes: Axes
    step: "Step | None" = None
    path: str | None = None
    from_input: bool = False
    is_float: bool = False
    readers: list["Step | None"] = dataclasses.field(default_factory=list)  # None is the caller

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
    """An equation of the program."""

    equation: Any
    operands: list[Value]
    results: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name


@dataclasses.dataclass(frozen=True)
class Product:
    """A dense or convolution layer. Operand `side` of the step is a view of `kernel`."""

    step: Step
    side: int
    kernel: Value

    def kernel_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The stored kernel's input axes and output axes."""
        view, summed = self.step.operands[self.side].axes, summed_axes(self.step.equation, self.side)
        stored = [self.kernel.axes.index(label) for label in view]
        return tuple(stored[i] for i in summed), tuple(axis for i, axis in enumerate(stored) if i not in summed)

    def unit_axes(self) -> list[int]:
        """The axes of the result that come from the kernel."""
        if self.step.name != "dot_general":
            return [self.step.equation.params["dimension_numbers"].out_spec[1]]
        rank, count = len(self.step.results[0].axes), len(self.kernel_axes()[1])
        return list(range(rank - count, rank) if self.side else range(count))

    def offset(self) -> tuple[str, int] | None:
        """The variable that is added to the result, and its sign: a bias, or else a BatchNorm's mean."""
        value = self.step.results[0]
        while len(value.readers) == 1 and (step := value.readers[0]) is not None:
            if step.name in _CASTS and step.results[0].is_float:
                value = step.results[0]
                continue
            if step.name != "add" and (step.name != "sub" or step.operands[0] is not value):
                break
            view = step.operands[step.operands[0] is value]
            leaf, units = view.origin(_OFFSET_VIEWS), self.unit_axes()
            shape = [label.size if axis in units else 1 for axis, label in enumerate(value.axes)]
            fits = [label.size for label in view.axes] == shape
            own = [label.size for label in leaf.axes if label.size > 1] == [size for size in shape if size > 1]
            if leaf.path is not None and leaf.is_float and fits and own and view.is_sole_view(leaf):
                return leaf.path, -1 if step.name == "sub" else 1
            break
        return None


class Flow:
    """`function(variables, *args)`, traced, with a label on every axis."""

    def __init__(self, function: Callable[..., Any], variables: Any, *args: Any) -> None:
        self.jaxpr, self.result = trace(function, variables, *args)
        self.labels = Labels()
        self.steps: list[Step] = []
        self.variables = {
            path: Value(tuple(map(Label, jnp.shape(leaf))), path=path, is_float=_is_float(aval))
            for (path, leaf), aval in zip(by_path(variables).items(), self.jaxpr.in_avals, strict=False)
        }
        inputs = [self._fixed(leaf, "its units are tied to the model's input", True) for leaf in jax.tree.leaves(args)]
        self.outputs = [self._value(value) for value in self._run([*self.variables.values(), *inputs], self._follow)]
        for value in self.outputs:
            value.readers.append(None)
        products = [self._product(step) for step in self.steps if step.name in PRODUCTS]
        self.products = {str(product.kernel.path): product for product in products if product is not None}

    def evaluate(self, rule: Callable[..., Sequence[Any]], *args: Any) -> Any:
        """Runs the program on `args`, with `rule(step, *inputs)` for each step."""
        steps = iter(self.steps)
        outputs = self._run(jax.tree.leaves(args), lambda _, *inputs: rule(next(steps), *inputs))
        return jax.tree.unflatten(jax.tree.structure(self.result), outputs)

    def _run(self, args: list[Any], rule: Callable[..., Sequence[Any]]) -> list[Any]:
        def look_inside(equation: core.JaxprEqn, *inputs: Any) -> Sequence[Any]:
            if equation.primitive.name in _CALLS:
                return interpret(equation.params[_CALLS[equation.primitive.name]], inputs, look_inside)
            return rule(equation, *inputs)

        return interpret(self.jaxpr, args, look_inside)

    def _fixed(self, array: Any, reason: str, from_input: bool = False) -> Value:
        return Value(tuple(self.labels.locked(size, reason) for size in jnp.shape(array)), from_input=from_input)

    def _value(self, operand: Any) -> Value:
        return operand if isinstance(operand, Value) else self._fixed(operand, "its units meet a constant array")

    def _follow(self, equation: core.JaxprEqn, *operands: Any) -> list[Value]:
        step = Step(equation, list(map(self._value, operands)))
        for operand in step.operands:
            operand.readers.append(step)
        results = RULES.get(step.name, unknown)(self.labels, equation, *(operand.axes for operand in step.operands))
        if step.name in _CASTS | {"stop_gradient"}:
            results = [step.operands[0].axes]  # the very same labels, by which a view is matched to its kernel
        from_input = any(operand.from_input for operand in step.operands)
        for axes, variable in zip(results, equation.outvars, strict=True):
            step.results.append(Value(axes, step, from_input=from_input, is_float=_is_float(variable.aval)))
        self.steps.append(step)
        return step.results

    def _product(self, step: Step) -> Product | None:
        """The layer that a product is. If it is none, no cut can be made up for, so its summed axes are locked."""
        left, right = step.operands
        if left.from_input and right.from_input:
            reason = crosses(step.equation, "attention, or another product of two activations")
            self.labels.lock([*left.axes, *right.axes], reason)
            return None
        side, params = int(left.from_input), step.equation.params
        if params.get("feature_group_count", 1) > 1:
            return None  # depthwise: nothing is summed over channels
        view = step.operands[side]
        kernel = view.origin(_KERNEL_VIEWS)
        plain = not any(params["dimension_numbers"][1]) if step.name == "dot_general" else side == 1
        if kernel.path is None or not kernel.is_float or not plain or not step.results[0].from_input:
            what = "a product whose kernel is computed, batched or constant"
        elif not view.is_sole_view(kernel):
            what = "a kernel that is used more than once"
        else:
            return Product(step, side, kernel)
        self.labels.lock([left.axes[axis] for axis in summed_axes(step.equation, 0)], crosses(step.equation, what))
        return None


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.floating)
