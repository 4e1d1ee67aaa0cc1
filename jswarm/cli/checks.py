"""Correctness checks and a scaling benchmark, for whichever devices JAX finds."""

import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jswarm
from jswarm.backend.chunks import on_cpu
from jswarm.swarm.functions import shifted

MODEL = jswarm.MLP(hidden=(8,), outputs=3)
STEPS = 500

type Outcome = tuple[bool, str]


def train_iris(key: jax.Array, inertia: Any = 0.7298) -> dict[str, jax.Array]:
    """The benchmark's run: 500 steps of 40 particles on a 4-8-3 network."""
    split_key, train_key = jax.random.split(key)
    training, _ = jswarm.split(split_key, *jswarm.load_dataset("iris"))
    optimizer = jswarm.pso(inertia=inertia)
    return {"loss": jswarm.train(MODEL, training, train_key, optimizer=optimizer, steps=STEPS, loss="sigmoid_mse").loss}


def _sweep_iris(seeds: Any, inertia: Any = 0.7298, **options: Any) -> pd.DataFrame:
    return jswarm.sweep(train_iris, seeds, {"inertia": inertia}, **options)


def _fit_iris(optimizer: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    (x, y), _ = jswarm.split(jax.random.key(0), *jswarm.load_dataset("iris"))
    fit = jswarm.train(MODEL, (x, y), jax.random.key(1), optimizer=optimizer, steps=100, loss="sigmoid_mse")
    return fit, np.asarray(x), np.asarray(y)


def _swarm_finds_a_minimum() -> Outcome:
    valley = shifted("rosenbrock", jax.random.key(0), 4, within=1.0)
    loss = float(jswarm.minimize(valley, jnp.zeros(4), jax.random.key(1), evaluations=40_000).loss)
    return loss < 1e-4, f"loss {loss:.1e} on a shifted Rosenbrock function"


def _loss_equals_numpy(optimizer: Any) -> Outcome:
    fit, x, y = _fit_iris(optimizer)
    outputs = x.astype(np.float64)
    for layer in (fit.variables["params"][name] for name in ("Dense_0", "Dense_1")):
        outputs = 0.5 + 0.5 * np.tanh((outputs @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"])) / 2)
    expected = np.sum((outputs - np.eye(3)[y]) ** 2) / (2 * len(y))
    error = abs(float(fit.loss) / expected - 1)
    # Accelerators round matrix products to as few as 8 bits.
    allowed = 1e-3 if on_cpu() else 5e-2
    return error < allowed and expected < 0.1, f"loss {expected:.4f}, relative error {error:.0e}"


def _cutting_a_copy_changes_nothing() -> Outcome:
    x = jax.random.normal(jax.random.key(0), (256, 4))
    variables = MODEL.init(jax.random.key(1), x)
    first = variables["params"]["Dense_0"]
    first["kernel"] = first["kernel"].at[:, 7].set(first["kernel"][:, 0])
    small = jswarm.prune(MODEL, variables, x, widths=7)
    with jax.default_matmul_precision("highest"):
        change = float(jnp.abs(small.model.apply(small.variables, x) - MODEL.apply(variables, x)).max())
    return change < 1e-2 and small.model.hidden == (7,), f"outputs moved by {change:.0e}"


def _width() -> int:
    return 1 if on_cpu() else 8


def _same_losses(first: pd.DataFrame, second: pd.DataFrame) -> Outcome:
    same = int(np.sum(first.sort_values("seed")["loss"].to_numpy() == second.sort_values("seed")["loss"].to_numpy()))
    return same == len(first), f"{same} of {len(first)} runs identical"


def _order_does_not_matter() -> Outcome:
    return _same_losses(_sweep_iris(11, width=_width()), _sweep_iris(range(10, -1, -1), width=_width()))


def _resuming_changes_nothing() -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        _sweep_iris(3, width=_width(), out=folder)
        return _same_losses(_sweep_iris(11, out=folder), _sweep_iris(11, width=_width()))


def _sharding_changes_nothing() -> Outcome:
    alone = _sweep_iris(11, width=_width(), devices=jax.local_devices()[:1])
    return _same_losses(_sweep_iris(11, width=_width()), alone)


def list_checks() -> dict[str, Callable[[], Outcome]]:
    checks: dict[str, Callable[[], Outcome]] = {
        "a swarm finds a known minimum": _swarm_finds_a_minimum,
        "a swarm trains, and its loss equals NumPy's": lambda: _loss_equals_numpy(jswarm.smpso()),
        "Adam trains, and its loss equals NumPy's": lambda: _loss_equals_numpy(optax.adam(0.1)),
        "cutting a copied unit changes no output": _cutting_a_copy_changes_nothing,
        "a run does not depend on its place in a sweep": _order_does_not_matter,
        "a resumed sweep equals an unbroken one": _resuming_changes_nothing,
    }
    if jax.local_device_count() > 1:
        checks["all devices give what one gives"] = _sharding_changes_nothing
    return checks


def measure_scaling(seconds: float) -> Iterator[dict[str, Any]]:
    """Runs per second as the runs, the settings and the devices grow, until one sweep would pass `seconds`."""
    devices = jax.local_devices()

    def timed(seeds: int, settings: int, device_count: int) -> dict[str, Any]:
        inertias, chosen = np.linspace(0.7298, 0.6, settings), devices[:device_count]
        # Compile first. On a CPU any run does that; elsewhere the program depends on the number of runs.
        _sweep_iris(*((1,) if on_cpu() else (seeds, inertias)), devices=chosen)
        started = time.perf_counter()
        _sweep_iris(seeds, inertias, devices=chosen)
        elapsed = time.perf_counter() - started
        counts = {"devices": device_count, "settings": settings, "runs": seeds * settings}
        return {**counts, "seconds": elapsed, "runs_per_second": seeds * settings / elapsed}

    runs = 32
    yield (row := timed(runs, 1, len(devices)))
    while 4 * row["seconds"] < seconds and runs < 2**17:
        runs *= 4
        yield (row := timed(runs, 1, len(devices)))
    yield timed(runs // 16, 16, len(devices))
    for device_count in (2**power for power in range((len(devices) - 1).bit_length())):
        yield timed(max(1, runs * device_count // len(devices)), 1, device_count)
