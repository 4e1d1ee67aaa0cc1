"""Every evaluation of a plain Python loss: made once, on workers, and kept."""

import collections
import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, as_completed
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import numpy as np

from jswarm.core.identity import digest
from jswarm.core.workers import Pool
from jswarm.swarm.problem import Constraints, constraint_values
from jswarm.swarm.variables import decoded, with_options

if TYPE_CHECKING:
    import pandas as pd

# A loss that fails this often before it ever works is broken, and not just undefined in places.
_FAILURES_AT_FIRST = 20


class Evaluation(NamedTuple):
    """One call. `losses` is empty if it failed, and a point is feasible if none of its `constraints` is above 0."""

    losses: list[float]
    constraints: list[float]
    seconds: float
    error: str = ""

    @property
    def violation(self) -> float:
        return float(np.nan_to_num(np.maximum(self.constraints, 0).sum(), nan=math.inf, posinf=math.inf))

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better: a feasible point first, and one without a finite loss last."""
        works = self.losses and np.isfinite(self.losses).all()
        return (self.violation, self.losses[0]) if works else (math.inf, math.inf)


class EvaluationStore(Protocol):
    """Evaluations that outlast the process, by the name of their point. `plan` is that of the first run."""

    stored: Mapping[str, Evaluation]
    plan: dict[str, Any]

    def add(self, name: str, point: Mapping[str, Any], evaluation: Evaluation) -> None: ...

    def refuse(self, why: str) -> ValueError: ...


@dataclasses.dataclass(frozen=True)
class PlainLoss:
    """A loss and its constraints, to be called in plain Python. With `several`, the loss gives a vector."""

    loss: Callable[..., Any]
    constraints: Constraints
    equalities: Constraints
    tolerance: float | None
    several: bool = False

    def for_workers(self) -> Callable[..., Any]:
        """A function for a point's losses, its raw constraints and the seconds taken."""
        loss, limits, several = self.loss, (self.constraints, self.equalities), self.several

        # It travels as code, so that a worker imports neither this file nor JAX.
        def evaluate(point: Any, *seed: int) -> tuple[list[float], list[Any], float]:
            started = time.perf_counter()
            raw = [limit and limit(point) for limit in limits]
            value = loss(point, *seed)
            if value is None or not np.size(value) or (np.size(value) > 1) != several:
                raise TypeError(
                    f"the loss must return {'several numbers' if several else 'one number'}, not {value!r:.60}"
                )
            return np.asarray(value, float).ravel().tolist(), raw, time.perf_counter() - started

        return evaluate

    def limits(self, below: Any, level: Any) -> list[float]:
        """The values that must be at most 0, from what the constraints and the equalities returned."""
        given = self.constraints and (lambda _: below), self.equalities and (lambda _: level)
        with jax.enable_x64():
            values = constraint_values(*given, self.tolerance, None)
        return [] if values is None else values.tolist()

    def count_limits(self, params: Any) -> int:
        """How many values the constraints give. They are called here, at the start."""
        if not (self.constraints or self.equalities):
            return 0
        with jax.enable_x64():
            start = with_options(jax.tree.map(lambda leaf: np.array(leaf)[()], decoded(params)))
        return len(self.limits(*(limit and limit(start) for limit in (self.constraints, self.equalities))))


class Ledger:
    """Scores points, up to a budget of different ones.

    Attributes:
        evaluations: The finished ones, by the name of their point.
    """

    def __init__(
        self,
        loss: PlainLoss,
        pool: Pool,
        budget: float,
        store: EvaluationStore | None,
        progress: Callable[[int], object],
    ) -> None:
        self._loss, self._pool, self._budget, self._store, self._progress = loss, pool, budget, store, progress
        self.evaluations: dict[str, Evaluation] = {}
        # The leaves of each point and its seed, if any, in the order asked.
        self._asked: dict[str, tuple[list[Any], tuple[int, ...]]] = {}
        self._structure: Any = None
        self._stored = dict(store.stored) if store else {}
        self._unchecked, self._worked, self._idle_rounds = bool(self._stored), False, 0
        self._first_error: Exception | None = None

    @property
    def spent(self) -> bool:
        """Whether the budget is used up, or the search has long asked for known points only, as in a small space."""
        return len(self._asked) >= self._budget or self._idle_rounds > 300 + len(self._asked)

    def score(self, points: Any, *seed: int) -> list[Evaluation]:
        """An evaluation for each row of the leaves of `points`. Those past the budget count as failed."""
        leaves, self._structure = jax.tree.flatten(points)
        # Adding 0 makes one point of 0.0 and -0.0.
        arrays = [leaf + 0.0 if leaf.dtype.kind == "f" else leaf for leaf in map(np.asarray, leaves)]
        names, new, before = [], [], len(self._asked)
        for row in zip(*(array.tolist() if array.ndim == 1 else array for array in arrays), strict=True):
            names.append(name := digest(row, seed)[:32])
            if name not in self._asked and len(self._asked) < self._budget:
                self._asked[name] = list(row), seed
                if name in self._stored:
                    self._record(name, self._stored.pop(name))
                else:
                    new.append(name)
        self._idle_rounds += len(self._asked) == before
        if new:
            self._check_store()
            self._evaluate(new)
        return [self.evaluations.get(name, Evaluation([], [], 0.0)) for name in names]

    def point(self, name: str) -> Any:
        """As the loss sees it: Python numbers, NumPy arrays of its own, and choices as they were given."""
        return self._structure.unflatten(
            leaf.copy() if type(leaf) is np.ndarray else leaf for leaf in self._asked[name][0]
        )

    def _submit(self, name: str) -> Future[Any]:
        return self._pool.submit(self.point(name), *self._asked[name][1])

    def _evaluate(self, names: list[str]) -> None:
        running, broken = {self._submit(name): name for name in names}, None
        for future in as_completed(running):
            if isinstance(error := future.exception(), BrokenExecutor) or not isinstance(error, Exception | None):
                broken = error
                continue
            self._record(name := running[future], evaluation := self._outcome(future))
            if self._store:
                self._store.add(name, self._cells(name), evaluation)
            if len(self.evaluations) >= _FAILURES_AT_FIRST:
                self._require_success()
        if broken:
            raise broken

    def _cells(self, name: str) -> dict[str, Any]:
        """A column name and a value for each number or choice in a point, and for its seed."""
        leaves, seed = self._asked[name]
        cells: dict[str, Any] = {}
        for path, place in jax.tree.leaves_with_path(self._structure.unflatten(range(len(leaves)))):
            column, leaf = jax.tree_util.keystr(path, simple=True, separator=".") or "x", leaves[place]
            column = f"params.{column}" if column in ("loss", "violation", "seconds", "error", "seed") else column
            if type(leaf) is np.ndarray:
                cells |= {f"{column}{list(at)}": leaf[at].item() for at in np.ndindex(leaf.shape)}
            else:
                cells[column] = leaf
        return cells | ({"seed": seed[0]} if seed else {})

    def finished(self) -> list[str]:
        """The names of the points that have an evaluation, in the order asked."""
        return [name for name in self._asked if name in self.evaluations]

    def best(self) -> str:
        """The name of the first of the best points."""
        return min(self.finished(), key=lambda name: self.evaluations[name].rank)

    def table(self) -> "pd.DataFrame":
        """A row for each finished evaluation, in the order asked."""
        import pandas as pd

        done = self.finished()
        found = [self.evaluations[name] for name in done]
        count = max((len(one.losses) for one in found), default=1)
        names = ["loss"] if count < 2 else [f"loss[{place}]" for place in range(count)]
        results = pd.DataFrame([one.losses or [math.nan] * len(names) for one in found], columns=names)
        if any(one.constraints for one in found):
            results["violation"] = [one.violation if one.losses else math.nan for one in found]
        results = results.assign(seconds=[one.seconds for one in found], error=[one.error for one in found])
        return pd.concat([pd.DataFrame(map(self._cells, done)), results], axis=1)

    def conclude(self) -> None:
        """Raises if the results cannot be used, and warns of what a user would not see in them."""
        self._check_store()
        self._require_success()
        if errors := collections.Counter(one.error for one in self.evaluations.values() if one.error):
            counts = f"{errors.total():,} of {len(self.evaluations):,}"
            warnings.warn(
                f"{counts} evaluations failed, and count as worst: {errors.most_common(1)[0][0]}", stacklevel=2
            )

    def _record(self, name: str, evaluation: Evaluation) -> None:
        self.evaluations[name] = evaluation
        self._worked |= not evaluation.error
        self._progress(len(self.evaluations))

    def _outcome(self, future: Any) -> Evaluation:
        try:
            losses, limits, seconds = future.result()
            return Evaluation(losses, self._loss.limits(*limits), seconds)
        except Exception as error:  # The user's code ran here.
            self._first_error = self._first_error or error
            return Evaluation([], [], math.nan, f"{type(error).__name__}: {error}")

    def _require_success(self) -> None:
        if not self._worked:
            first = next(iter(self.evaluations.values())).error
            raise ValueError(
                f"the loss failed at all {len(self.evaluations)} points tried: {first}"
            ) from self._first_error

    def _check_store(self) -> None:
        """Scores the stored best once more, as the loss may read a file or a program that has changed."""
        if not (self._unchecked and self._store and self._worked):
            return
        self._unchecked, name = False, self.best()
        before, now = self.evaluations[name].losses, self._outcome(self._submit(name)).losses
        same = len(now) == len(before) and np.allclose(now, before, rtol=1e-6, atol=0, equal_nan=True)
        # A loss that never gives the same number twice cannot be checked in this way.
        if now and not same and now == self._outcome(self._submit(name)).losses:
            raise self._store.refuse(f"its loss differs: what it scored as {before} now scores {now}")


@contextlib.contextmanager
def open_ledger(
    loss: PlainLoss, pool: Pool, budget: float, store: EvaluationStore | None, progress: bool | None
) -> Iterator[Ledger]:
    """A ledger with a progress bar. Whatever ends the run early carries the finished evaluations as `.table`."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter if progress is None else progress
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, redirect_stdout=False)
    task = bar.add_task("Evaluations", total=budget if budget < math.inf else None)
    ledger = Ledger(loss, pool, budget, store, lambda done: bar.update(task, completed=done))
    try:
        with bar if shown else contextlib.nullcontext():
            yield ledger
        ledger.conclude()
    except BaseException as error:
        if ledger.evaluations:
            error.table = ledger.table()  # type: ignore[attr-defined]
            error.add_note(f"The {len(ledger.evaluations):,} finished evaluations are this error's `.table`.")
        raise


def in_float64(params: Any) -> Any:
    """The start with its arrays of floats widened."""

    def widened(leaf: Any) -> Any:
        is_float = isinstance(leaf, jax.Array | np.ndarray | np.generic) and jax.numpy.issubdtype(
            leaf.dtype, np.floating
        )
        return np.asarray(leaf, np.float64) if is_float else leaf

    return jax.tree.map(widened, params)


def as_arrays(found: list[Evaluation], losses: int, limits: int) -> tuple[np.ndarray, np.ndarray]:
    """(points, losses) and (points, limits), infinite where an evaluation failed."""
    if odd := [one for one in found if one.losses and (len(one.losses), len(one.constraints)) != (losses, limits)]:
        counts = (
            f"{len(odd[0].losses)} and {len(odd[0].constraints)} at one point, and {losses} and {limits} at another"
        )
        raise ValueError(f"the numbers of losses and of constraints must not change, but are {counts}")
    values = np.array([one.losses + one.constraints or [math.inf] * (losses + limits) for one in found])
    return values[:, :losses], values[:, losses:]
