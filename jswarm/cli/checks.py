"""Checks of the results on whichever devices JAX finds."""

import functools
import importlib.util
import tempfile
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jswarm
from jswarm.backend.device import on_cpu

MODEL = jswarm.MLP(hidden=(8,), outputs=3)
PARTICLES, STEPS = 40, 500

type Verdict = tuple[bool, str]


@functools.cache
def iris() -> tuple[np.ndarray, np.ndarray]:
    """105 standardised rows. NumPy reads them, as a machine that is being tried may have no pandas."""
    cells = np.loadtxt(files("jswarm.data").joinpath("sets/iris.csv").read_text().splitlines()[1:], str, delimiter=",")
    cells = np.random.default_rng(0).permutation(cells)[:105]
    x, y = cells[:, :4].astype(np.float32), np.unique(cells[:, 4], return_inverse=True)[1]
    return (x - x.mean(axis=0)) / x.std(axis=0), y.astype(np.int32)


def train_iris(key: jax.Array, inertia: Any = 0.7298) -> dict[str, jax.Array]:
    """One run: PSO on a 4-8-3 network."""
    optimizer = jswarm.pso(PARTICLES, inertia=inertia, spread=(-1.0, 1.0))
    return {"loss": jswarm.train(MODEL, iris(), key, optimizer=optimizer, steps=STEPS, loss="sigmoid_mse").loss}


def sweep_iris(seeds: Any, inertia: Any = 0.7298, **options: Any) -> np.ndarray:
    """The loss for each seed."""
    rows = {"seed": np.asarray(seeds, np.uint32), "inertia": np.resize(np.float32(inertia), len(seeds))}
    return jswarm.map_runs(lambda row: train_iris(jax.random.key(row["seed"]), row["inertia"]), rows, **options)["loss"]


def _swarm_finds_a_minimum() -> Verdict:
    valley = jswarm.shifted("rosenbrock", jax.random.key(0), 4, within=1.0)
    loss = float(jswarm.minimize(valley, jnp.zeros(4), jax.random.key(1), evaluations=40_000).loss)
    return loss < 1e-4, f"loss {loss:.1e} on a shifted Rosenbrock function"


def _loss_equals_numpy(optimizer: Any) -> Verdict:
    x, y = iris()
    fit = jswarm.train(MODEL, (x, y), jax.random.key(1), optimizer=optimizer, steps=100, loss="sigmoid_mse")
    outputs = x.astype(np.float64)
    for layer in (fit.variables["params"][name] for name in ("Dense_0", "Dense_1")):
        outputs = 0.5 + 0.5 * np.tanh((outputs @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"])) / 2)
    expected = np.sum((outputs - np.eye(3)[y]) ** 2) / (2 * len(y))
    error = abs(float(fit.loss) / expected - 1)
    return error < 1e-3 and expected < 0.1, f"loss {expected:.4f}, relative error {error:.0e}"


def _regression_keeps_its_digits() -> Verdict:
    """Products rounded to TF32 or bfloat16 would leave a loss above 1e-8."""
    x = np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
    rows, linear = (x, x @ np.linspace(-1, 1, 8, dtype=np.float32)), jswarm.MLP(hidden=())
    loss = float(jswarm.train(linear, rows, jax.random.key(0), optimizer=optax.sgd(0.3), steps=200, loss="mse").loss)
    return loss < 1e-10, f"loss {loss:.0e} on an exact line"


def _cutting_a_copy_changes_nothing() -> Verdict:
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


def _same(first: Any, second: Any) -> Verdict:
    same = int(np.sum(np.asarray(first) == np.asarray(second)))
    advice = "" if same == len(first) or on_cpu() else "; a GPU needs XLA_FLAGS=--xla_gpu_deterministic_ops=true"
    return same == len(first), f"{same} of {len(first)} runs identical{advice}"


def _order_does_not_matter() -> Verdict:
    return _same(sweep_iris(range(11), width=_width()), sweep_iris(range(11)[::-1], width=_width())[::-1])


def _resuming_changes_nothing() -> Verdict:
    sweep = functools.partial(jswarm.sweep, train_iris, grid={"inertia": 0.7298}, width=_width())
    with tempfile.TemporaryDirectory() as folder:
        sweep(3, out=folder)
        return _same(sweep(11, out=folder)["loss"], sweep(11)["loss"])


def _sharding_changes_nothing() -> Verdict:
    alone = sweep_iris(range(11), width=_width(), devices=jax.local_devices()[:1])
    return _same(sweep_iris(range(11), width=_width()), alone)


def list_checks() -> dict[str, Callable[[], Verdict]]:
    """Those that this machine has the devices and the packages for."""
    checks: dict[str, Callable[[], Verdict]] = {
        "a swarm finds a known minimum": _swarm_finds_a_minimum,
        "a swarm trains, and its loss equals NumPy's": lambda: _loss_equals_numpy(jswarm.smpso()),
        "Adam trains, and its loss equals NumPy's": lambda: _loss_equals_numpy(optax.adam(0.1)),
        "a regression reaches float32's precision": _regression_keeps_its_digits,
        "cutting a copied unit changes no output": _cutting_a_copy_changes_nothing,
        "a run does not depend on its place in a sweep": _order_does_not_matter,
    }
    if all(map(importlib.util.find_spec, ("pandas", "pyarrow", "fsspec"))):
        checks["a resumed sweep equals an unbroken one"] = _resuming_changes_nothing
    if jax.local_device_count() > 1:
        checks["all devices give what one gives"] = _sharding_changes_nothing
    return checks
