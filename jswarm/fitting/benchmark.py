"""`benchmark`: optimisers over functions, dimensions and seeds, at equal evaluations."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jswarm.core.keys import fast_key
from jswarm.core.trees import is_traced
from jswarm.fitting.bbob import LABELS, bbob
from jswarm.swarm.minimize import minimize
from jswarm.swarm.optimizer import Optimizer
from jswarm.sweeps.results import TARGETS
from jswarm.sweeps.sweep import sweep

SOLVED = 1e-8
_CURVE_POINTS = 100
_python_losses: dict[int, Callable[[Any], Any]] = {}

type Suite = Callable[[Any, int, Any], tuple[Callable[[Any], Any], tuple[Any, Any]]]


def benchmark(
    methods: Mapping[str, Any],
    functions: Iterable[Any] | None = None,
    dimensions: int | Iterable[int] = 10,
    evaluations: int | Mapping[int, int] = 10_000,
    seeds: int | Iterable[int] = 15,
    *,
    suite: Suite = bbob,
    float64: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Runs each optimiser on each function, with a new instance and a new start for each seed.

    All methods meet the same instances and starts, and get no gradients. A run ends at an error of 1e-8.

    Args:
        methods: Optimisers by name. None is `minimize`'s default.
        functions: The suite's functions, as a list or by name. The default is BBOB's 1 to 24.
        dimensions: One number or several.
        evaluations: The budget of each run, or a dict of one for each number of dimensions.
        seeds: As in `sweep`.
        suite: `suite(function, dimensions, key)` returns a traceable loss whose least value is 0, and its bounds.
            With `workers=`, it gets the seed in place of a key and the loss is plain Python. A method may then also
            be any `search(loss, start, bounds, evaluations, seed)`, which is stopped when its budget is spent.
        float64: Whether a traced suite computes in float64, which small errors need. A TPU needs False.
        **options: Those of `sweep`, such as `out=`.

    Returns:
        A sweep's table, with the settings `dimensions`, `evaluations`, `method` and `function`, and the values
        `error`, `targets` (the share of COCO's 51 reached), `evaluations_used`, `error_curve` and `evaluation_curve`.

    Example:
        >>> def bowls(function, dimensions, key):
        ...     return jswarm.shifted(function, key, dimensions), (-5, 5)
        >>> runs = jswarm.benchmark({"PSO": jswarm.pso()}, ["sphere"], dimensions=2, seeds=2, suite=bowls)
        >>> runs["targets"].tolist()
        [1.0, 1.0]
    """
    in_python = options.get("workers") is not None
    if not isinstance(methods, Mapping):
        raise ValueError('methods must be a dict of optimisers by name, such as {"PSO": jswarm.pso()}')
    for name, method in methods.items():
        if not isinstance(method, Optimizer | None) and (
            isinstance(method, type) or not (in_python and callable(method))
        ):
            raise ValueError(f"the method {name!r} must be an optimiser such as jswarm.pso(), not {method!r}")
    if suite is bbob and in_python:
        raise ValueError("workers= is for a suite in plain Python; the traced BBOB uses every core without it")
    if suite is bbob:
        functions, options = name_bbob(functions), {"traced": ["function"], **options}
    elif functions is None:
        raise ValueError("name the suite's functions, as in functions=range(1, 25)")
    sizes = list(dimensions) if isinstance(dimensions, Iterable) else [dimensions]
    budgets = evaluations if isinstance(evaluations, Mapping) else dict.fromkeys(sizes, evaluations)
    if missing := set(sizes) - budgets.keys():
        raise ValueError(f"evaluations has no budget for {min(missing)} dimensions")
    compared = {"method": methods, "function": functions if isinstance(functions, Mapping) else list(functions)}
    grid = [{"dimensions": size, "evaluations": budgets[size], **compared} for size in sizes]
    with jax.enable_x64(float64):
        return sweep(functools.partial(solve_in_python if in_python else solve, suite), seeds, grid, **options)


def name_bbob(functions: Iterable[Any] | None) -> dict[str, int]:
    numbers = list(LABELS if functions is None else functions)
    if wrong := [number for number in numbers if number not in LABELS]:
        raise ValueError(f"BBOB's functions are numbered from 1 to 24, not {wrong[0]!r}")
    return {LABELS[number]: int(number) for number in numbers}


def solve(
    suite: Suite, key: jax.Array, dimensions: int, evaluations: int, method: Any, function: Any
) -> dict[str, Any]:
    """One traced run."""
    # Else each seed would put the optima of all the functions in one place.
    key = jax.random.fold_in(fast_key(key), function) if suite is bbob else key
    instance_key, start_key, search_key = jax.random.split(key, 3)
    loss, bounds = suite(function, dimensions, instance_key)
    start = jax.random.uniform(start_key, (dimensions,), minval=jnp.asarray(bounds[0]), maxval=jnp.asarray(bounds[1]))
    return _search(lambda x: loss(_black_box(x)), start, search_key, method, evaluations, bounds)


@jax.custom_jvp
def _black_box(x: jax.Array) -> jax.Array:
    """The identity, with no derivative: a gradient would tell a method more than an evaluation tells its rivals."""
    return x


@_black_box.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError("a benchmark's loss is a black box, and has no gradient")


def _search(
    loss: Callable[[Any], Any], start: Any, key: jax.Array, method: Any, budget: int, bounds: Any
) -> dict[str, Any]:
    history = minimize(loss, start, key, optimizer=method, evaluations=budget, bounds=bounds, target=SOLVED).history
    xp = jnp if is_traced(history) else np
    return _record(xp, xp.asarray(jax.lax.cummin(history["loss"])), xp.asarray(history["evaluations"]), budget)


class _Stop(BaseException):
    """Ends a search from inside its loss. No `except Exception` of the search's own may catch it."""


def solve_in_python(
    suite: Suite, seed: int, dimensions: int, evaluations: int, method: Any, function: Any
) -> dict[str, Any]:
    """One run on a Python loss. The calls that an outside method makes are counted here, and not by the method."""
    (loss, bounds), errors = suite(function, dimensions, seed), []
    start = np.random.default_rng(seed).uniform(*bounds, dimensions)
    if isinstance(method, Optimizer | None):
        _python_losses[thread := threading.get_ident()] = loss
        with jax.enable_x64(True):
            calling = functools.partial(_call_back, np.array([thread]).view(np.uint32))
            return _search(calling, start, jax.random.key(seed), method, evaluations, bounds)

    def counted(x: np.ndarray) -> float:
        errors.append(float(loss(np.asarray(x, float))))
        if len(errors) == evaluations or errors[-1] <= SOLVED:
            raise _Stop
        return errors[-1]

    with contextlib.suppress(_Stop):
        method(counted, start, bounds, evaluations, seed)
    if not errors:
        raise ValueError("the method never called the loss")
    return _record(np, np.fmin.accumulate(errors), np.arange(1, len(errors) + 1), evaluations)


def _call_back(thread: np.ndarray, x: jax.Array) -> jax.Array:
    """The thread's Python loss. One callback serves every loss, so a process compiles once for each method."""
    # As pairs of words, since JAX may call back on a thread that has no float64.
    words, result = jax.lax.bitcast_convert_type(x, jnp.uint32), jax.ShapeDtypeStruct((2,), jnp.uint32)
    answer = jax.pure_callback(_score_words, result, thread, words, vmap_method="expand_dims")
    return jax.lax.bitcast_convert_type(answer, jnp.float64)


def _score_words(thread: Any, words: Any) -> np.ndarray:
    loss, points = _python_losses[np.array(thread).view(int).item()], np.array(words).view(float)[..., 0]
    return np.apply_along_axis(lambda x: [float(loss(x))], -1, points).view(np.uint32)


def _record(xp: Any, best: Any, spent: Any, budget: int) -> dict[str, Any]:
    """The curve at evenly spaced evaluations, and at the very steps that reach each target."""
    best, targets = xp.maximum(best, SOLVED), xp.asarray(TARGETS, best.dtype)
    evenly = xp.searchsorted(spent, np.linspace(0, budget, _CURVE_POINTS).round().astype(int))
    hits = xp.searchsorted(xp.where(xp.isnan(best), -np.inf, -best), -targets)
    steps = xp.minimum(xp.sort(xp.concatenate([evenly, hits])), len(best) - 1)
    totals = {"error": best[-1], "targets": xp.mean(best[-1] <= targets), "evaluations_used": spent[-1]}
    return totals | {"error_curve": best[steps], "evaluation_curve": spent[steps]}
