"""What pruning did."""

import dataclasses
from typing import NamedTuple


class Change(NamedTuple):
    before: int
    after: int


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer: the `kept` units by their original index, and the `reason` if they had to stay whole.

    `heads` says how an attention projection's units are arranged, and `rank` is that of a factored layer.
    """

    name: str
    width: int
    kept: tuple[int, ...]
    reason: str | None
    heads: str | None = None
    rank: int | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table.

    Attributes:
        layers: Every layer, in the order of the computation.
        parameters: The size of the "params" collection, before and after.
        multiply_adds: Those of matrix products and convolutions, for one example.
        bytes: The size of all variables.
        reach: The share of the "parameters" and of the "multiply_adds" that lie in layers which could be made smaller.
        output_errors: Each output's name, and its root mean square change over its standard deviation.
        rows: How many distinct rows of `x` were used.
        held_out: How many of them no refit has seen. The errors are measured on those, or on all if there are none.
    """

    layers: tuple[LayerReport, ...]
    parameters: Change
    multiply_adds: Change
    bytes: Change
    reach: dict[str, float] = dataclasses.field(hash=False)
    output_errors: dict[str, float] = dataclasses.field(hash=False)
    rows: int
    held_out: int

    @property
    def error(self) -> float:
        """That of the output which changed most."""
        return max(self.output_errors.values(), key=lambda error: (error != error, error))

    @property
    def kept(self) -> dict[str, tuple[int, ...]]:
        """The original indices of the units that each layer has left."""
        return {layer.name: layer.kept for layer in self.layers}

    @property
    def widths(self) -> dict[str, int]:
        """The units left in each layer that could be cut."""
        return {layer.name: len(layer.kept) for layer in self.layers if layer.reason is None}

    @property
    def ranks(self) -> dict[str, int]:
        """The rank of each layer that was factored."""
        return {layer.name: layer.rank for layer in self.layers if layer.rank is not None}

    @property
    def whole(self) -> dict[str, str]:
        """Why each of the other layers kept all its units."""
        return {layer.name: layer.reason for layer in self.layers if layer.reason is not None}

    def __repr__(self) -> str:
        rows = [("layer", "before", "after", "kept units")]
        rows += [(layer.name, f"{layer.width:,}", f"{len(layer.kept):,}", _kept(layer)) for layer in self.layers]
        rows.append(("", "", "", ""))
        for name in ("parameters", "multiply_adds", "bytes"):
            before, after = getattr(self, name)
            reach = f"; {self.reach[name]:.0%} could be reached" if name in self.reach else ""
            share = f"{after / before:.1%}{reach}" if before else ""
            rows.append((name.replace("_", "-"), f"{before:,}", f"{after:,}", share))
        measured = f"{self.held_out:,} held-out rows of {self.rows:,}" if self.held_out else f"{self.rows:,} rows"
        for name, error in self.output_errors.items():
            rows.append(
                (f"error in {name}" if name else "output error", "", f"{error:.2%}", f"of its spread, on {measured}")
            )
        first, second, third = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{a:<{first}}  {b:>{second}}  {c:>{third}}  {d}".rstrip() for a, b, c, d in rows)


def _kept(layer: LayerReport) -> str:
    rank = "" if layer.rank is None else f"rank {layer.rank}; "
    if layer.reason is not None:
        return f"{rank}whole: {layer.reason}"
    if len(layer.kept) == layer.width:
        return f"{rank}all"
    return rank + (layer.heads or ", ".join(map(str, layer.kept[:10])) + (", ..." if len(layer.kept) > 10 else ""))
