"""Takes stacked weights apart, so that each layer under a `scan` is pruned as a layer of its own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jswarm.core.jaxprs import bind, interpret, trace
from jswarm.pruning.flow import CALLS, CASTS, Flow, Leaves, Step, Value, body_of, scan_parts
from jswarm.pruning.labels import Label, atoms_of


@dataclasses.dataclass(frozen=True)
class Stacks:
    """The variables that `flow` reads only one slice at a time, with their lengths. Slice 3 of "w" is named "w[3]"."""

    flow: Flow
    lengths: dict[str, int]

    @classmethod
    def of(cls, flow: Flow) -> "Stacks":
        found = {path: value for path, value in flow.variables.items() if len(value.axes) > 1 and _is_stack(value)}
        holds_kernels = any(len(value.axes) > 2 for value in found.values())
        return cls(flow, {path: value.shape[0] for path, value in found.items() if holds_kernels})

    def names(self, path: str) -> list[str]:
        return [f"{path}[{index}]" for index in range(self.lengths[path])] if path in self.lengths else [path]

    def apart(self, leaves: Leaves) -> Leaves:
        slices = {path: np.asarray(leaf) if path in self.lengths else [leaf] for path, leaf in leaves.items()}
        return {name: part for path in leaves for name, part in zip(self.names(path), slices[path], strict=True)}

    def together(self, leaves: Leaves) -> Leaves:
        joined = {path: leaves[path] for path in self.flow.variables if path not in self.lengths}
        for path in self.lengths:
            joined[path] = jax.tree.map(lambda *parts: np.stack(parts), *(leaves[name] for name in self.names(path)))
        return joined

    def unrolled(self, function: Callable[[Leaves, Any], Any]) -> Callable[[Leaves, Any], Any]:
        """`function` of the leaves, as a function of the leaves taken `apart`."""

        def run(leaves: Leaves, x: Any) -> Any:
            whole = {path: value.aval for path, value in sorted(self.flow.variables.items())}
            jaxpr, result = trace(function, whole, x)
            given = [[leaves[n] for n in self.names(path)] if path in self.lengths else leaves[path] for path in whole]
            outputs = interpret(jaxpr, [*given, *jax.tree.leaves(x)], _on_slices)
            return jax.tree.unflatten(jax.tree.structure(result), list(map(_joined, outputs)))

        return run if self.lengths else function

    def families(self, unrolled: Flow) -> dict[Label, Label]:
        """For each atom of the unrolled model, the one that it is in the stacked model. Locks what must stay whole."""
        families, reasons = {}, self.flow.labels.reasons()
        for path, value in self.flow.variables.items() if self.lengths else ():
            stacked = atoms_of(value.axes[path in self.lengths :])
            for name in self.names(path):
                atoms = unrolled.variables[name].atoms
                if [atom.size for atom in atoms] != [atom.size for atom in stacked]:
                    unrolled.labels.lock(atoms, "the layers of its stack use their units in different ways")
                    continue
                for atom, family in zip(atoms, stacked, strict=True):
                    families[atom] = family
                    unrolled.labels.lock([atom] if family in reasons else [], reasons.get(family, ""))
        return families


def takes_one_slice(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "unstack":
        return equation.params["axis"] == 0
    shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    return equation.primitive.name == "slice" and equation.outvars[0].aval.shape == (1, *shape[1:])  # type: ignore[attr-defined]


def _is_stack(value: Value) -> bool:
    def slices(step: Step | None) -> bool:
        if step is not None and step.name == "scan":
            return value not in step.operands[: scan_parts(step.equation)[1]]
        return step is not None and (
            _is_stack(step.results[0]) if step.name in CASTS else takes_one_slice(step.equation)
        )

    return value.is_float and bool(value.readers) and all(map(slices, value.readers))


def _joined(array: Any) -> Any:
    return jnp.stack(array) if isinstance(array, list) else array


def _on_slices(equation: core.JaxprEqn, *inputs: Any) -> Sequence[Any]:
    """One equation, some of whose inputs are lists of slices."""
    name, params = equation.primitive.name, equation.params
    if not any(isinstance(each, list) for each in inputs):
        return bind(equation, *inputs)
    if name in CALLS:
        return interpret(body_of(equation), inputs, _on_slices)
    if name == "scan":
        return _unroll(equation, inputs)
    if name in CASTS:
        return [[part.astype(equation.outvars[0].aval.dtype) for part in inputs[0]]]  # type: ignore[attr-defined]
    if takes_one_slice(equation):
        return inputs[0] if name == "unstack" else [[inputs[0][params["start_indices"][0]]]]
    if name == "squeeze" and tuple(params["dimensions"]) == (0,):
        return inputs[0]
    return bind(equation, *map(_joined, inputs))


def _unroll(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    carried, scanned = scan_parts(equation)
    carry, steps, results = inputs[carried:scanned], range(equation.params["length"]), {}
    for index in reversed(steps) if equation.params["reverse"] else steps:
        arguments = [*inputs[:carried], *carry, *(stack[index] for stack in inputs[scanned:])]
        outputs = interpret(body_of(equation), arguments, _on_slices)
        carry, results[index] = outputs[: len(carry)], outputs[len(carry) :]
    return [*carry, *map(jnp.stack, zip(*(results[index] for index in steps), strict=True))]
