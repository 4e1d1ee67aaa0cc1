"""What pruning did."""

import dataclasses
from typing import NamedTuple


class Change(NamedTuple):
    before: int
    after: int


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer: the `kept` units by their original index, and the `reason` if it had to stay whole."""

    name: str
    width: int
    kept: tuple[int, ...]
    reason: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table.

    Attributes:
        layers: Every layer, in the order of the computation.
        parameters: The size of the "params" collection, before and after.
        multiply_adds: Those of matrix products and convolutions, for one example.
        bytes: The size of all variables.
        error: The root mean square change of the outputs on `x`, relative to their standard deviation.
        rows: How many rows of `x` were used.
    """

    layers: tuple[LayerReport, ...]
    parameters: Change
    multiply_adds: Change
    bytes: Change
    error: float
    rows: int

    @property
    def kept(self) -> dict[str, tuple[int, ...]]:
        """The original indices of the units that each layer has left."""
        return {layer.name: layer.kept for layer in self.layers}

    @property
    def widths(self) -> dict[str, int]:
        """The units left in each layer that could be cut."""
        return {layer.name: len(layer.kept) for layer in self.layers if layer.reason is None}

    @property
    def whole(self) -> dict[str, str]:
        """Why each of the other layers was left whole."""
        return {layer.name: layer.reason for layer in self.layers if layer.reason is not None}

    def __repr__(self) -> str:
        rows = [("layer", "before", "after", "kept units")]
        rows += [(layer.name, f"{layer.width:,}", f"{len(layer.kept):,}", _kept(layer)) for layer in self.layers]
        rows.append(("", "", "", ""))
        sizes = {"parameters": self.parameters, "multiply-adds": self.multiply_adds, "bytes": self.bytes}
        for name, (before, after) in sizes.items():
            rows.append((name, f"{before:,}", f"{after:,}", f"{after / before:.1%}" if before else ""))
        rows.append(("output error", "", f"{self.error:.2%}", f"of the outputs' spread, on {self.rows:,} rows"))
        first, second, third = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{a:<{first}}  {b:>{second}}  {c:>{third}}  {d}".rstrip() for a, b, c, d in rows)


def _kept(layer: LayerReport) -> str:
    if layer.reason is not None:
        return f"whole: {layer.reason}"
    if len(layer.kept) == layer.width:
        return "all"
    return ", ".join(map(str, layer.kept[:10])) + (", ..." if len(layer.kept) > 10 else "")
