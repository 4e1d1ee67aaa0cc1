"""Turns masks into arrays that are really smaller, with a model that runs them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jswarm.core.struct import static
from jswarm.models.network import Network, Trained, Variables
from jswarm.pruning.axis import Axis
from jswarm.pruning.batches import Bucket, count_bytes, length, read, take
from jswarm.pruning.flow import Leaves, by_path, with_leaves
from jswarm.pruning.layers import Layer, Term
from jswarm.pruning.low_rank import Halves, RankTerm, full_rank
from jswarm.pruning.narrowed import Narrowed, Narrowing
from jswarm.pruning.outputs import Errors, Spread
from jswarm.pruning.report import Change, LayerReport, Report
from jswarm.pruning.stacks import Stacks
from jswarm.pruning.structure import Masks, Structure, analyse

_BATCH_ROWS = 512


class Pruned(Trained):
    """A smaller model: `predict(x)` or `model.apply(variables, x)` runs it, and `report` says what was cut."""

    report: Report = static()


def shrink(model: Any, variables: Variables, masks: Masks, x: Any, original: Variables | None = None) -> Pruned:
    """Drops the units that `masks` remove. The report's error is on `x`, against `original` or else `variables`.

    >>> model, x = jswarm.MLP(hidden=(4,), outputs=1), jnp.eye(3)
    >>> shrink(model, model.init(key, x), (np.array([True, False, True, False]),), x).model.hidden
    (2,)
    """
    rows = [Bucket(batch, min(length(batch), _BATCH_ROWS), 0) for batch in read(x)]
    structure = analyse(model, variables, take(rows[0].rows, slice(2)))
    if tuple(np.shape(mask) for mask in masks) != tuple((width,) for width in structure.widths):
        raise ValueError(f"masks must be one array for each group, of lengths {structure.widths}")
    if not all(np.any(mask) for mask in masks):
        raise ValueError("each mask must keep at least one unit")
    outcome = Outcome(structure, variables, by_path(variables), [np.asarray(mask, bool) for mask in masks])
    before, after = (structure.network, variables if original is None else original), outcome.model()
    errors = Spread.of(*before, rows).errors(before, after, rows)
    return outcome.pruned(after, errors, len(errors.squares), 0, range(len(masks)))


def sliced(structure: Structure, variables: Variables, masks: Sequence[Any]) -> Variables:
    """The arrays without the units that `masks` remove."""
    return with_leaves(variables, _sliced(structure, by_path(variables), masks))


def _sliced(structure: Structure, leaves: Leaves, masks: Sequence[Any]) -> Leaves:
    leaves = dict(leaves)
    for path, axes in structure.axes:
        for index, axis in enumerate(axes):
            if axis.groups:
                # NumPy cuts them, as JAX would compile for every width.
                leaves[path] = np.compress(axis.mask(masks, np), np.asarray(leaves[path]), index)
    return leaves


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A cut of `variables`: new `leaves` at their full size, with `stacks` taken apart, and what is to stay of them.

    `numbers` gives the original index of a layer's units, where they were put in another order.
    """

    structure: Structure
    variables: Variables
    leaves: Leaves
    masks: Sequence[np.ndarray]
    halves: Mapping[str, Halves] = dataclasses.field(default_factory=dict)
    stacks: Stacks | None = None
    numbers: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(int(mask.sum()) for mask in self.masks)

    def model(self) -> tuple[Network, Variables]:
        structure, network, widths = self.structure, self.structure.network, self.widths
        leaves = _sliced(structure, self.leaves, self.masks)
        for reader in (reader for reader in structure.readers if reader.kernel in self.halves):
            leaves[reader.kernel] = self.halves[reader.kernel].stored(reader, self.masks, leaves[reader.kernel].dtype)
        leaves = leaves if self.stacks is None else self.stacks.together(leaves)
        small = jax.device_put(with_leaves(self.variables, leaves))
        cut = [group for group, width in zip(structure.groups, widths, strict=True) if width < group.width]
        if not cut and not self.halves:
            return network, small
        special = self.halves or (self.stacks and self.stacks.lengths) or any(group.role != "units" for group in cut)
        # A subclass may compute something else, so a model resizes itself only if its own class says how.
        if "resized" in vars(type(network.model)) and not (special or network.train_kwargs or network.eval_kwargs):
            units = {layer.name: layer.units.width(widths) for layer in structure.layers if layer.reason is None}
            return network.running(network.model.resized(units)), small
        return network.running(Narrowed.of(network, self._narrowing(leaves))), small

    def _narrowing(self, small: Leaves) -> Narrowing:
        axes, widths, layouts, halves = dict(self.structure.axes), self.widths, [], []
        for path, leaf in by_path(self.variables).items():
            own = axes[path] if path in axes else (Axis(len(leaf)), *axes[f"{path}[0]"])
            name = path.removeprefix("params").removeprefix("/") if self.structure.network.is_function else path
            if factored := isinstance(small[path], dict):
                halves.append((name, small[path]["first"].shape, small[path]["second"].shape))
            if factored or small[path].shape != np.shape(leaf):
                layouts.append((name, tuple(axis.layout(widths) for axis in own)))
        return Narrowing(tuple(layouts), tuple(halves))

    def pruned(
        self,
        model: tuple[Network, Variables],
        errors: Errors,
        rows: int,
        held_out: int,
        free: Collection[int],
        factorable: Collection[str] = (),
    ) -> Pruned:
        structure, (network, small) = self.structure, model
        terms = {"parameters": structure.weights, "multiply_adds": structure.products}
        sizes, reach = {}, {}
        for name, each in terms.items():
            before = [term.size(structure.widths) for term in each]
            sizes[name] = Change(
                round(sum(before)), round(sum(self._size(term, name == "multiply_adds") for term in each))
            )
            reached = [not term.groups.isdisjoint(free) or term.kernel in factorable for term in each]
            reach[name] = float(np.dot(before, reached) / max(sum(before), 1))
        report = Report(
            layers=tuple(self._layer(layer, free) for layer in structure.layers),
            parameters=sizes["parameters"],
            multiply_adds=sizes["multiply_adds"],
            bytes=Change(count_bytes(self.variables), count_bytes(small)),
            reach=reach,
            output_errors=errors.each(),
            rows=rows,
            held_out=held_out,
        )
        return Pruned(network=network, variables=network.as_given(small), report=report)

    def _size(self, term: Term, multiply_adds: bool) -> float:
        if term.kernel not in self.halves:
            return term.size(self.widths)
        reader = next(reader for reader in self.structure.readers if reader.kernel == term.kernel)
        rank = min(self.halves[reader.kernel].first.shape[-1], full_rank(reader))
        return float(RankTerm.of(term, len(self.masks), reader, multiply_adds).size((*self.widths, rank)))

    def _layer(self, layer: Layer, free: Collection[int]) -> LayerReport:
        groups, numbers = layer.units.groups, self.numbers.get(layer.kernel, np.arange(layer.units.size))
        reason = layer.reason or ("skipped" if all(group not in free for group in groups) else None)
        roles = [(self.structure.groups[group].role, self.widths[group]) for group in groups]
        sizes = {role: " x ".join(str(width) for own, width in roles if own == role) for role in ("heads", "features")}
        heads = ", ".join(f"{size} {role}" for role, size in sizes.items() if size) or None
        rank = self.halves[layer.kernel].first.shape[-1] if layer.kernel in self.halves else None
        kept = tuple(numbers[layer.units.mask(self.masks, np)].tolist())
        return LayerReport(layer.name, layer.units.size, kept, reason, heads, rank)


def shards(leaf: Any) -> list[int]:
    """Into how many pieces each axis is split over devices."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return [1] * np.ndim(leaf)
    return [size // max(own, 1) for size, own in zip(leaf.shape, sharding.shard_shape(leaf.shape), strict=True)]


def placed(original: Any, small: Any) -> Any:
    """`small` on the devices of `original`. An axis that no longer divides among them is held whole by each."""
    if not isinstance(original, jax.Array) or not original.committed:
        return small
    sharding = original.sharding
    if isinstance(sharding, NamedSharding):
        # The halves of a factored kernel are held whole.
        fits = [False] * original.ndim if isinstance(small, dict) else np.mod(small.shape, shards(original)) == 0
        spec = [names if fit else None for names, fit in zip(sharding.spec, fits, strict=False)]
        sharding = sharding.update(spec=jax.P() if isinstance(small, dict) else jax.P(*spec))
    return jax.device_put(small, sharding)
