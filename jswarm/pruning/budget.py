"""Shares a size out among the groups: units go where they cost the least error for the size that they save."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jswarm.pruning.layers import Term
from jswarm.pruning.low_rank import RankTerm

_PRICE_STEP = 1.15
_TRIALS = 10


@dataclasses.dataclass(frozen=True)
class Family:
    """Groups that have one width, out of `options`, which ends with the whole. `errors` has the cost of each."""

    members: tuple[int, ...]
    options: np.ndarray
    errors: np.ndarray
    within: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Plan:
    widths: tuple[int, ...]
    size: float
    error: float  # squared, as expected


class Allocation:
    """Groups in no family stay whole."""

    def __init__(self, full: Sequence[int], families: Sequence[Family], terms: Sequence[Term | RankTerm]) -> None:
        self.full, self.families = tuple(full), families
        self.whole = Plan(self.full, float(sum(term.size(full) for term in terms)), 0.0)
        self._terms = [[term for term in terms if not term.groups.isdisjoint(each.members)] for each in families]
        self._inner = [[other for other in families if set(other.within) & set(each.members)] for each in families]

    @functools.cached_property
    def path(self) -> list[Plan]:
        """Plans from the whole model down to the smallest, as the price of size rises."""
        path, plan, price = [self.whole], self.whole, 0.0
        while True:
            least = math.inf
            for number, family in enumerate(self.families):
                sizes, errors = self._changes(number, plan)
                best, now = int(np.argmin((errors + price * sizes)[::-1])), plan.widths[family.members[0]]
                best = len(sizes) - 1 - best
                # Steps of about 3% on the way let a search stop anywhere.
                for place in [*_steps(family.options, now, best), best]:
                    step = self._moved(plan, family, place, sizes, errors)
                    path += [step] if step.size < path[-1].size - 0.5 else []
                plan, smaller = step, sizes < sizes[best] - 0.5
                ratios = (errors[smaller] - errors[best]) / (sizes[best] - sizes[smaller])
                least = min(least, ratios.min(initial=math.inf))
            if least == math.inf:
                return path
            price = max(price, least, 1e-60) * _PRICE_STEP

    def within(self, limit: float, unit: str) -> tuple[int, ...]:
        """The widths of least error whose size is at most `limit`."""
        plan = next((plan for plan in self.path if plan.size <= limit + 1e-3), None)
        if plan is None:
            least = round(self.path[-1].size)
            raise ValueError(f"a budget of {int(limit):,} {unit} is too small: this model cannot go under {least:,}")
        # The last step may have overshot, so what is left of the budget buys units back.
        while moves := list(self._affordable(plan, limit)):
            plan = min(moves, key=lambda move: move[0])[1]
        return plan.widths

    def furthest[T](self, tolerance: float, attempt: Callable[[tuple[int, ...]], tuple[T, float]]) -> T:
        """The result of the smallest plan found whose measured error is within `tolerance`.

        Each attempt corrects the expected errors, so few are needed.
        """
        expected = np.maximum.accumulate([plan.error for plan in self.path]) + 1e-30
        passed, failed, best, scale = 0, len(self.path), None, 1.0
        for trial in range(_TRIALS):
            if failed - passed < 2 or self.path[failed - 1].size > 0.98 * self.path[passed].size:
                break
            guess = int(np.searchsorted(scale * expected, tolerance**2, "right")) - 1
            # Where the guesses creep, bisection takes over.
            place = min(max(guess, passed + 1), failed - 1) if trial < 4 else (passed + failed) // 2
            result, error = attempt(self.path[place].widths)
            scale = error**2 / expected[place] if np.isfinite(error) else 4 * scale
            passed, failed, best = (place, failed, result) if error <= tolerance else (passed, place, best)
            if 0.95 * tolerance < error <= tolerance:
                break
        return attempt(self.full)[0] if best is None else best

    def _changes(self, number: int, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """The change in size and in error for each option of one family."""
        family, widths = self.families[number], list[Any](plan.widths)
        now = np.searchsorted(family.options, widths[family.members[0]])
        for member in family.members:
            widths[member] = family.options
        sizes = sum((term.size(widths) for term in self._terms[number]), np.zeros(len(family.options)))
        errors = sum((self._error(each, widths) for each in self._inner[number]), self._error(family, widths))
        return sizes - sizes[now], errors - errors[now]

    def _error(self, family: Family, widths: Sequence[Any]) -> Any:
        # What narrowing a head costs is paid only for the heads that stay.
        share = math.prod(widths[outer] / self.full[outer] for outer in family.within)
        return share * family.errors[np.searchsorted(family.options, widths[family.members[0]])]

    def _moved(self, plan: Plan, family: Family, place: int, sizes: np.ndarray, errors: np.ndarray) -> Plan:
        widths = list(plan.widths)
        for member in family.members:
            widths[member] = int(family.options[place])
        return Plan(tuple(widths), plan.size + sizes[place], plan.error + errors[place])

    def _affordable(self, plan: Plan, limit: float) -> Iterator[tuple[float, Plan]]:
        for number, family in enumerate(self.families):
            sizes, errors = self._changes(number, plan)
            wider = family.options > plan.widths[family.members[0]]
            if len(places := np.flatnonzero(wider & (errors <= 0) & (plan.size + sizes <= limit + 1e-3))):
                ratios = errors[places] / np.maximum(sizes[places], 1e-9)
                yield ratios.min(), self._moved(plan, family, places[ratios.argmin()], sizes, errors)


def _steps(options: np.ndarray, width: int, stop: int) -> Iterator[int]:
    place = int(np.searchsorted(options, width))
    while (place := place - 1 - place // 32) > stop:
        yield place
