"""Runs a model whose code hard-codes its widths on narrower arrays."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import Struct, static
from jswarm.models.network import Keywords, Network
from jswarm.pruning.axis import layout_of, layout_size, solve_widths
from jswarm.pruning.factored import Factored
from jswarm.pruning.flow import Flow, Value, at_any_depth, path_name
from jswarm.pruning.labels import Label
from jswarm.pruning.resizing import Layouts, cut_parts, narrow_step

type Shape = tuple[int, ...]


def _shape(layouts: Layouts, narrow: bool) -> Shape:
    return tuple(layout_size(layout, narrow) for layout in layouts)


class NarrowCache(Struct):
    """Keys or values that a pruned model has cached. Pass it back as it is: it knows the shape that the code needs."""

    value: jax.Array
    layouts: Layouts = static()
    pruning: int = static()  # how many came before the one that made it


@dataclasses.dataclass(frozen=True)
class Narrowing:
    """One pruning: how each axis of each changed variable was cut, and the shapes of each factored kernel's halves."""

    layouts: tuple[tuple[str, Layouts], ...]
    halves: tuple[tuple[str, Shape, Shape], ...] = ()

    def corner(self, variables: Any) -> Any:
        layouts, halves = dict(self.layouts), {path: shapes for path, *shapes in self.halves}
        found = {path_name(path): jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(variables)}
        for path, own in layouts.items():
            if found.get(path) != (full := _shape(own, False)):
                raise ValueError(f"{path} was cut from shape {full}, but in this model it is {found.get(path)}")

        def cut(key: jax.tree_util.KeyPath, leaf: jax.Array) -> Any:
            if (path := path_name(key)) not in halves:
                return leaf[*map(slice, _shape(layouts[path], True))] if path in layouts else leaf
            first, second = (jnp.resize(leaf, halves[path][0]), jnp.resize(leaf.ravel()[::-1], halves[path][1]))
            # The second half is scaled to leave the variance of the first one's outputs as it is.
            inputs = math.prod(second.shape[-4 if second.ndim > 3 else -2 : -1])
            return {"first": first, "second": second / (math.sqrt(inputs) * leaf.std() + 1e-6)}

        return jax.tree.map_with_path(cut, variables)

    def apply(self, function: Callable[..., Any], pruning: int, variables: Any, args: Any, kwargs: Any) -> Any:
        """`function(variables, *args, **kwargs)`, which expects the sizes from before this pruning."""
        cuts, halves = dict[str | None, Layouts](self.layouts), {path for path, *_ in self.halves}

        def name(key: jax.tree_util.KeyPath) -> str | None:
            return path_name(key[1:]) if key[:1] == (jax.tree_util.SequenceKey(0),) else None

        def is_leaf(key: jax.tree_util.KeyPath, node: Any) -> bool:
            is_cache = isinstance(node, NarrowCache) and node.pruning == pruning
            return is_cache or (name(key) in halves and isinstance(node, dict))

        given, tree = jax.tree.flatten_with_path((variables, args, kwargs), is_leaf, is_leaf_takes_path=True)
        arguments = {
            place: _Argument.of(name(key), leaf, cuts.get(name(key)))
            for place, (key, leaf) in enumerate(given)
            if isinstance(leaf, jax.Array | np.ndarray | NarrowCache | dict)
        }

        def original(weights: list[Any], *inputs: Any) -> Any:
            arrays = dict(zip(arguments, [*weights, *inputs], strict=True))
            leaves = [arrays.get(place, leaf) for place, (_, leaf) in enumerate(given)]
            variables, args, kwargs = jax.tree.unflatten(tree, leaves)
            return function(variables, *args, **kwargs)

        weights = [each.aval for each in arguments.values() if each.path is not None]
        flow = Flow(original, weights, *(each.aval for each in arguments.values() if each.path is None), flat=False)
        call = _Call(flow, list(arguments.values()))
        outputs = flow.evaluate(functools.partial(narrow_step, call.widths), call.arrays())
        keys, result = jax.tree.flatten_with_path(flow.result)
        stored = {value for value, each in zip(flow.arguments, call.arguments, strict=True) if each.path in cuts}
        leaves = [
            NarrowCache(value=output, layouts=tuple(layout_of(a, call.widths) for a in value.axes), pruning=pruning)
            if call.is_cache(value) and value not in stored and "intermediates" not in path_name(key)
            else output
            for (key, _), value, output in zip(keys, flow.outputs, outputs, strict=True)
        ]
        return jax.tree.unflatten(result, leaves)


@dataclasses.dataclass(frozen=True)
class _Argument:
    """An array of a call, the type that the original code expects there, and how it was cut if it was."""

    path: str | None
    array: Any
    aval: Any
    layouts: Layouts | None

    @classmethod
    def of(cls, path: str | None, leaf: Any, layouts: Layouts | None) -> "_Argument":
        leaf, layouts = (leaf.value, leaf.layouts) if isinstance(leaf, NarrowCache) else (leaf, layouts)
        if layouts is None:
            return cls(path, leaf, jax.typeof(leaf), None)
        if isinstance(leaf, dict):
            return cls(
                path, Factored(**leaf), jax.ShapeDtypeStruct(_shape(layouts, False), leaf["first"].dtype), layouts
            )
        if leaf.shape != _shape(layouts, True):
            raise ValueError(f"the pruned model needs {path} of shape {_shape(layouts, True)}, not {leaf.shape}")
        return cls(path, leaf, jax.typeof(leaf).update(shape=_shape(layouts, False)), layouts)


class _Call:
    """The new size of each atom in one call. A call may use the units in a way that the pruned one did not."""

    def __init__(self, flow: Flow, arguments: Sequence[_Argument]) -> None:
        self.flow, self.arguments = flow, arguments
        used = [(value, each) for value, each in zip(flow.arguments, arguments, strict=True) if any(value.readers)]
        parts = [pair for value, each in used if each.layouts for pair in cut_parts(flow, value, each.layouts)]
        self.reasons = flow.labels.reasons()
        known = solve_widths(parts, {atom: atom.size for atom in self.reasons})
        # What is still unknown is whole in some variable.
        whole = [label for value, each in used if each.path is not None for label in value.axes]
        cut = {label.root for label, _ in parts}
        whole = [label for label in whole if label.root not in cut and not label.root.parts]
        self.widths: dict[Label, int] = solve_widths(parts, {label.root: label.size for label in whole} | known)
        attention = [step for step in at_any_depth(flow.steps) if step.is_attention]
        self._attended = {atom for step in attention for operand in step.operands for atom in operand.atoms}

    def is_cache(self, value: Value) -> bool:
        narrowed = self._narrowed(value)
        return bool(narrowed) and len(value.axes) > 2 and narrowed <= self._attended

    def arrays(self) -> list[Any]:
        return list(map(self._array, self.flow.arguments, self.arguments))

    def _narrowed(self, value: Value) -> set[Label]:
        return {atom for atom in value.atoms if atom.width(self.widths) != atom.size}

    def _array(self, value: Value, argument: _Argument) -> Any:
        needed = tuple(label.width(self.widths) for label in value.axes)
        if not any(value.readers) or needed == (_shape(argument.layouts, True) if argument.layouts else value.shape):
            return argument.array
        returned = any(self._narrowed(each) == self._narrowed(value) for each in self.flow.outputs)
        if argument.layouts is None and self.is_cache(value) and returned:
            return argument.array[*map(slice, needed)]  # an empty cache, made for the whole model
        cut = zip(value.axes, _shape(argument.layouts, True) if argument.layouts else needed, strict=True)
        why = [self.reasons[a] for label, size in cut if size != label.size for a in label.atoms() if a in self.reasons]
        if argument.layouts and why:
            raise ValueError(
                f"{argument.path} was pruned, but in this call {why[0]}: prune again with that layer in skip="
            )
        raise ValueError(
            f"in this call {argument.path or 'an input'} meets pruned units in a way that evaluation did not: "
            "prune again with their layer in skip=, or with uniform=True if blocks share it"
        )


@dataclasses.dataclass(frozen=True)
class Narrowed:
    """A pruned model, with the `init` and `apply` of the `model` that it came from.

    `apply` traces the original code at its own widths, and evaluates that trace on the small arrays. So code
    that reads `x.shape` computes what it did before, and under `jit` nothing of the original size is left.

    Attributes:
        model: The original, unedited model.
        prunings: What each pruning changed.
        network_kwargs: The keyword arguments that were given for training and for evaluation.
    """

    model: Any
    prunings: tuple[Narrowing, ...]
    network_kwargs: tuple[Keywords, Keywords] = dataclasses.field(default=({}, {}), compare=False)

    @classmethod
    def of(cls, network: Network, pruning: Narrowing) -> "Narrowed":
        model = network.model
        model, earlier = (model.model, model.prunings) if isinstance(model, Narrowed) else (model, ())
        return cls(model, (*earlier, pruning), (network.train_kwargs, network.eval_kwargs))

    def describe(self) -> dict[str, Any]:
        """What was cut, as values that JSON can hold."""
        return {"prunings": [{"axes": dict(each.layouts), "halves": each.halves} for each in self.prunings]}

    @classmethod
    def described(cls, model: Any, description: Any, kwargs: tuple[Keywords, Keywords] = ({}, {})) -> "Narrowed":
        """The original `model`, cut as `describe` said. Version 1 of the file has a list of paths and two shapes."""

        def frozen(node: Any) -> Any:
            return tuple(map(frozen, node)) if isinstance(node, list | tuple) else node

        if not isinstance(description, dict):
            axes = {path: list(zip(full, small, strict=True)) for path, full, small in description}
            description = {"prunings": [{"axes": axes, "halves": []}]}
        prunings = (Narrowing(frozen(list(e["axes"].items())), frozen(e["halves"])) for e in description["prunings"])
        return cls(model, tuple(prunings), kwargs)

    def clone(self, **changes: Any) -> "Narrowed":
        """The same cut of a linen module with other settings, such as `decode=True`."""
        return dataclasses.replace(self, model=self.model.clone(**changes))

    def corner(self, variables: Any) -> Any:
        """Variables of the pruned model's structure and shapes, from those of the original model."""
        return functools.reduce(lambda variables, pruning: pruning.corner(variables), self.prunings, variables)

    def init(self, *args: Any, **kwargs: Any) -> Any:
        """New variables of the small shapes: a corner of the original model's."""
        return self.corner(self.model.init(*args, **kwargs))

    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """As the original model's `apply`, in training or in evaluation."""
        *earlier, last = self.prunings
        inner = dataclasses.replace(self, prunings=tuple(earlier)) if earlier else self.model
        return last.apply(inner.apply, len(earlier), variables, args, kwargs)

    def __call__(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        return self.apply(variables, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        # By this, `Network` finds a switch such as `train`.
        return inspect.signature(self.model) if callable(self.model) else inspect.Signature()
