"""What the engine hands out, and what it asks of the threads, processes or cluster that take it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from jswarm.core.tracing import Traced
from jswarm.core.trees import require_count
from jswarm.sweeps.program import Finished, count_rows, describe_environment, take_rows

type Submit = Callable[[Any], Future[Finished]]


@dataclass(frozen=True, eq=False)
class Workload:
    """Runs that share one compilation: `function` of each row of `inputs`, which are NumPy arrays.

    Without `traced`, the function is plain Python, and is called on one row after another.
    """

    function: Callable[[Any], Any]
    traced: Traced | None
    inputs: Any
    width: int | None

    def __post_init__(self) -> None:
        require_count("width", 1 if self.width is None else self.width)


class Dispatcher(Protocol):
    """Where chunks run."""

    def slots(self) -> int:
        """How many chunks can run at once, now."""

    def open(self, workload: Workload) -> tuple[Submit, int]:
        """A function that starts a chunk of the workload's rows, and the number of rows in one compiled call."""

    def close(self) -> None:
        """Drop the chunks that have not started."""


def run_in_python(function: Callable[[Any], Any], rows: Any) -> Finished:
    """A list of the outputs for each row."""
    started = time.perf_counter()
    outputs = [function(take_rows(rows, row)) for row in range(count_rows(rows))]
    return Finished(outputs, time.perf_counter() - started, 1, describe_environment(None) | {"width": 1})
