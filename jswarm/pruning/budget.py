"""Shares a size out among the groups: units go where they cost the least error for the size that they save."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

type Size = Callable[[Any], Any]


class Allocation:
    """`curves[i][w]` is the error added when group `i` is cut to `w` units. Groups with no curve stay whole."""

    def __init__(self, widths: tuple[int, ...], curves: Mapping[int, np.ndarray], size: Size, multiple: int) -> None:
        self.full, self.curves, self.size, self.multiple = np.array(widths), curves, size, multiple

    def path(self) -> list[np.ndarray]:
        """Widths from the whole model down to the smallest, each a step under the one before."""
        path = [self.full]
        while moves := self._moves(path[-1], self._narrower):
            path.append(min(moves, key=lambda move: move[0])[1])
        return path

    def within(self, limit: float, unit: str) -> np.ndarray:
        """The widths of least error whose size is at most `limit`."""
        path = self.path()
        widths = next((widths for widths in path if self.size(widths) <= limit), None)
        if widths is None:
            least = round(self.size(path[-1]))
            raise ValueError(f"a budget of {int(limit):,} {unit} is too small: this model cannot go under {least:,}")
        # The last step may have overshot, so what is left of the budget buys units back.
        while moves := [move for move in self._moves(widths, self._wider) if self.size(move[1]) <= limit]:
            widths = max(moves, key=lambda move: move[0])[1]
        return widths

    def _narrower(self, group: int, width: int) -> int:
        # Steps of about 3% keep the path short for wide layers.
        return max((width - 1 - width // 32) // self.multiple * self.multiple, min(self.multiple, width))

    def _wider(self, group: int, width: int) -> int:
        return min(width + self.multiple, self.full[group])

    def _moves(self, widths: np.ndarray, step: Callable[[int, int], int]) -> list[tuple[float, np.ndarray]]:
        """Each way to change one group by `step`, with its ratio of error to size."""
        changes = [(group, new) for group in self.curves if (new := step(group, widths[group])) != widths[group]]
        if not changes:
            return []
        options = np.tile(widths, (len(changes), 1))
        for option, (group, new) in zip(options, changes, strict=True):
            option[group] = new
        saved = np.maximum(abs(self.size(options.T) - self.size(widths)), 1e-9) * np.ones(len(changes))
        errors = [abs(self.curves[group][new] - self.curves[group][widths[group]]) for group, new in changes]
        return list(zip(errors / saved, options, strict=True))
