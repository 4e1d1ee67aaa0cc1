"""What can be cut in a model: its groups of units, and the layers that read them."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jswarm.core.jaxprs import equations
from jswarm.models.network import Network, Variables
from jswarm.pruning.arrays import Array, namespace
from jswarm.pruning.axis import Axis, solve_widths
from jswarm.pruning.flow import PRODUCTS, Flow, Product, by_path, summed_axes, with_leaves
from jswarm.pruning.labels import Label, combine

type Masks = tuple[Array, ...]

# The covariance of a layer's inputs is square: at this size each copy takes 2 GB in float64.
MAX_INPUTS = 16_384


@dataclasses.dataclass(frozen=True)
class Group:
    """Units that stay or go together: those of one layer, or of several that a sum or a gate ties."""

    name: str
    width: int
    layers: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer that makes units. `reason` says why they stay whole, if they do."""

    name: str
    kernel: str
    units: Axis
    reason: str | None


@dataclasses.dataclass(frozen=True)
class Reader:
    """A dense or convolution layer that reads units which can be cut. Its kernel is refitted after the cut."""

    kernel: str
    order: tuple[int, ...]  # the kernel's axes, inputs first
    inputs: Axis
    offset: tuple[str, int] | None
    positions: int  # rows of inputs that one example gives

    def matrix(self, leaves: Mapping[str, Any], xp: Any) -> Array:
        """The kernel as inputs by outputs."""
        return xp.asarray(leaves[self.kernel]).transpose(self.order).reshape(self.inputs.size, -1)

    def stored(self, leaves: Mapping[str, Any], matrix: Array, shift: Array) -> dict[str, jax.Array]:
        """The leaves that hold a new kernel, and add `shift` to the layer's outputs."""
        kernel = leaves[self.kernel]
        shaped = matrix.reshape([kernel.shape[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())
        changed = {self.kernel: jnp.asarray(shaped.astype(kernel.dtype))}
        if self.offset is not None:
            path, sign = self.offset
            offset = namespace(shift).asarray(leaves[path])
            moved = offset.astype(shift.dtype) + sign * shift.reshape(offset.shape)
            changed[path] = jnp.asarray(moved.astype(offset.dtype))
        return changed


@dataclasses.dataclass(frozen=True)
class Structure:
    """The result of `analyse`. It holds no arrays, and can be a static argument."""

    network: Network
    groups: tuple[Group, ...]
    layers: tuple[Layer, ...]
    readers: tuple[Reader, ...]
    axes: tuple[tuple[str, tuple[Axis, ...]], ...]  # of every variable
    linear: frozenset[str]  # kernels and biases
    products: tuple[tuple[float, tuple[Axis, ...]], ...]  # multiply-adds for one example, as factor and axes
    largest: int  # elements in the largest array that one example gives
    differentiable: bool

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(group.width for group in self.groups)

    def all_kept(self, xp: Any = jnp) -> Masks:
        return tuple(xp.ones(width, bool) for width in self.widths)

    def readers_of(self, group: int) -> tuple[Reader, ...]:
        return tuple(reader for reader in self.readers if group in reader.inputs.groups)

    def mask(self, variables: Variables, masks: Masks) -> Variables:
        """Zeroes the kernel and bias entries of removed units, so that the outputs equal the shrunk model's.

        Other entries, such as a variance, no longer matter, and stay as they are since zero could divide.
        """
        leaves, axes = by_path(variables), dict(self.axes)
        for path in sorted(self.linear & leaves.keys()):
            for index, axis in enumerate(axes[path]):
                if axis.groups:
                    shape = [-1 if other == index else 1 for other in range(len(axes[path]))]
                    leaves[path] = jnp.where(axis.mask(masks).reshape(shape), leaves[path], 0)
        return with_leaves(variables, leaves)

    def parameters(self, widths: Any) -> Any:
        """The size of the "params" collection when group `i` has `widths[i]` units."""
        shapes = (axes for path, axes in self.axes if path.startswith("params/"))
        return sum(math.prod(axis.width(widths) for axis in axes) for axes in shapes)

    def multiply_adds(self, widths: Any) -> Any:
        """Those of the matrix products and convolutions, for one example."""
        return sum(factor * math.prod(axis.width(widths) for axis in axes) for factor, axes in self.products)


def analyse(model: Any, variables: Variables, x: Any) -> Structure:
    """Finds what can be cut, from the computation on a batch like `x`. Only shapes are read, so tracers will do."""
    network = Network.of(model)
    flow = Flow(network.predict, variables, x)
    rows = jnp.shape(jax.tree.leaves(x)[0])[0]
    makers = dict(_makers(flow))
    reasons = _lock(flow, makers)
    free = dict.fromkeys(atom for label in makers.values() for atom in label.atoms() if atom not in reasons)
    index = {atom: number for number, atom in enumerate(free)}

    layers = []
    for path, label in makers.items():
        units = Axis.of(label, index)
        reason = None if units.groups else reasons[max(label.atoms(), key=lambda atom: atom.size)]
        layers.append(Layer(_layer_name(path, makers), path, units, reason))
    groups, seen = [], Counter[str]()
    for atom, number in index.items():
        names = tuple(layer.name for layer in layers if number in layer.units.groups)
        groups.append(Group(names[0] + (f"[{seen[names[0]]}]" if seen[names[0]] else ""), atom.size, names))
        seen[names[0]] += 1

    readers = [_reader(path, product, index, rows) for path, product in flow.products.items()]
    offsets = {reader.offset[0] for reader in readers if reader.offset}
    arrays = [math.prod(a.size for a in v.axes) // rows for step in flow.steps for v in step.results if v.from_input]
    primitives = {equation.primitive.name for equation in equations(flow.jaxpr)}
    return Structure(
        network=network,
        groups=tuple(groups),
        layers=tuple(layers),
        readers=tuple(reader for reader in readers if reader.inputs.groups),
        axes=tuple((path, tuple(Axis.of(a, index) for a in value.axes)) for path, value in flow.variables.items()),
        linear=frozenset(flow.products.keys() | offsets),
        products=tuple((factor / rows, tuple(Axis.of(a, index) for a in axes)) for factor, axes in _products(flow)),
        largest=max([1, *arrays, *(reader.positions * reader.inputs.size for reader in readers)]),
        differentiable=not any(name == "while" or name.endswith("callback") for name in primitives),
    )


def _makers(flow: Flow) -> Iterator[tuple[str, Label]]:
    """Each matrix among the parameters, in order of use, with the axis of the units that it makes."""
    offsets = {offset[0] for product in flow.products.values() if (offset := product.offset())}
    for value in dict.fromkeys(operand for step in flow.steps for operand in step.operands):
        if value.path in flow.products:
            outputs = flow.products[value.path].kernel_axes()[1]
            yield value.path, combine("product", [value.axes[axis] for axis in outputs])
        elif value.path and value.path.startswith("params/") and len(value.axes) > 1 and value.path not in offsets:
            yield value.path, value.axes[-1]


def _inputs(product: Product) -> Label:
    return combine("product", [product.kernel.axes[axis] for axis in product.kernel_axes()[0]])


def _lock(flow: Flow, makers: Mapping[str, Label]) -> dict[Label, str]:
    """Every atom that stays whole, and why."""
    labels, inputs = flow.labels, {path: _inputs(product) for path, product in flow.products.items()}
    labels.locks[:0] = [(label, "its units are the model's outputs") for value in flow.outputs for label in value.axes]
    for path, label in inputs.items():
        if label.size > MAX_INPUTS:
            labels.lock([label], f"{_layer_name(path, makers)} reads more than {MAX_INPUTS:,} inputs")
        labels.lock(list(_squared(label)), "its units are multiplied in pairs")
    read = {atom for label in inputs.values() for atom in label.atoms()}
    made = {atom for label in makers.values() for atom in label.atoms()}
    stored = [(label, label.size) for value in flow.variables.values() for label in value.axes]
    atoms = {atom for label in [*makers.values(), *(label for label, _ in stored)] for atom in label.atoms()}
    labels.lock(list(atoms - (read & made)), "no dense or convolution layer reads its units")
    labels.lock([atom for atom in atoms if atom.size == 1], "it has a single unit")
    # A narrowed model tells its widths from the shapes of its variables alone.
    solved = solve_widths(stored, {atom: atom.size for atom in labels.reasons()})
    labels.lock(list(atoms - solved.keys()), "its units are only a part of every array that holds them")
    return labels.reasons()


def _squared(label: Label) -> Iterator[Label]:
    """Atoms that occur in two factors of a product, where one entry would belong to two units."""
    root = label.root
    if root.kind == "product":
        counts = Counter(atom for part in root.parts for atom in set(part.atoms()))
        yield from (atom for atom, count in counts.items() if count > 1)
    for part in root.parts:
        yield from _squared(part)


def _layer_name(path: str, makers: Mapping[str, Label]) -> str:
    """The module's path; the array's too, where a module holds several matrices."""
    own = path.removeprefix("params/")
    module = own.rpartition("/")[0]
    shared = sum(other.startswith(f"params/{module}/") for other in makers) > 1
    return module if module and not shared else own


def _reader(path: str, product: Product, index: Mapping[Label, int], rows: int) -> Reader:
    inputs, outputs = product.kernel_axes()
    units = product.unit_axes()
    positions = math.prod(a.size for axis, a in enumerate(product.step.results[0].axes) if axis not in units)
    return Reader(path, (*inputs, *outputs), Axis.of(_inputs(product), index), product.offset(), -(-positions // rows))


def _products(flow: Flow) -> Iterator[tuple[int, Sequence[Label]]]:
    for step in flow.steps:
        if step.name not in PRODUCTS:
            if count := _nested_multiply_adds(step.equation):
                yield count, ()
        elif step.results[0].from_input:
            yield 1, [*step.results[0].axes, *(step.operands[1].axes[axis] for axis in summed_axes(step.equation, 1))]


def _nested_multiply_adds(equation: Any) -> int:
    """The count inside a loop or a branch, where nothing is cut."""
    if equation.primitive.name in PRODUCTS:
        shape = equation.invars[1].aval.shape
        return equation.outvars[0].aval.size * math.prod(shape[axis] for axis in summed_axes(equation, 1))
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.params.get("length", 1) * sum(map(_nested_multiply_adds, inner))
