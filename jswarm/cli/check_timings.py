"""Timings on whichever devices JAX finds. Each function yields rows of figures, and stops growing at `seconds`."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jswarm
from jswarm.backend.device import on_cpu
from jswarm.cli import checks

SEEDS = (32, 256, 1024, 4096)

type Figures = dict[str, Any]


def _timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and the seconds of the first call, which compiles, and of the second."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - started)
    return result, times[0], times[1]


def _evosax_run(key: jax.Array) -> jax.Array:
    """The same network, rows, particles and evaluations under evosax's PSO, as its manual would have them."""
    from evosax.algorithms import PSO

    x, y = checks.iris()
    start = checks.MODEL.init(key, x[:1])
    algorithm, (flat, unravel) = PSO(population_size=checks.PARTICLES, solution=start), ravel_pytree(start)
    settings = algorithm.default_params

    @jax.vmap
    def losses(variables: Any) -> jax.Array:
        logits: Any = checks.MODEL.apply(variables, x)
        return jnp.square(jax.nn.sigmoid(logits) - np.eye(3)[y]).sum() / (2 * len(y))

    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        swarm, state = algorithm.ask(key, state, settings)
        return algorithm.tell(key, swarm, losses(swarm), state, settings)[0], None

    swarm = jax.vmap(unravel)(jax.random.uniform(key, (checks.PARTICLES, len(flat)), minval=-1))
    state = algorithm.init(key, swarm, losses(swarm), settings)
    return jax.lax.scan(step, state, jax.random.split(key, checks.STEPS - 1))[0].fitness_best.min()


def scaling(seconds: float) -> Iterator[Figures]:
    """PSO on Iris as the runs, the settings and the devices grow. On one device, evosax under `vmap` runs beside it."""
    devices, rival = jax.local_devices(), jax.jit(jax.vmap(lambda seed: _evosax_run(jax.random.key(seed))))

    def row(runs: int, settings: int = 1, count: int = 1) -> Figures:
        inertias = np.linspace(0.7298, 0.6, settings)
        losses, first, again = _timed(lambda: checks.sweep_iris(range(runs), inertias, devices=devices[:count]))
        times = {"first_seconds": first, "seconds": again, "runs_per_second": runs / again}
        return {"devices": count, "settings": settings, "runs": runs, **times, "loss": float(np.median(losses))}

    for runs, following in zip(SEEDS, (*SEEDS[1:], np.inf), strict=True):
        figures = row(runs)
        if importlib.util.find_spec("evosax"):
            losses, first, again = _timed(lambda runs=runs: rival(np.arange(runs)))  # type: ignore[misc]
            figures |= {"evosax_first_seconds": first, "evosax_seconds": again, "evosax_loss": float(np.median(losses))}
            figures["times_evosax"] = again / figures["seconds"]
        yield figures
        # An accelerator that is not yet full runs more seeds in the same time.
        if max(figures["seconds"], figures.get("evosax_seconds", 0)) * (following / runs if on_cpu() else 2) > seconds:
            break
    yield row(runs, settings=16)
    for count in sorted({min(2**power, len(devices)) for power in range(1, len(devices).bit_length() + 1)} - {1}):
        yield row(runs * count, count=count)


def images(seconds: float) -> Iterator[Figures]:
    """Trains PD-CNN on noisy copies of ten made-up pictures, for many seeds on an accelerator, and prunes one."""
    random = np.random.default_rng(0)
    seeds, steps = 1 if on_cpu() else 30, int(np.clip(2 * seconds, 1, 20))
    y = random.integers(0, 10, 200 * steps + 200)
    pictures = random.integers(0, 128, (10, 7, 7, 1)).repeat(4, axis=1).repeat(4, axis=2)
    x = (pictures[y] + random.integers(0, 128, (len(y), 28, 28, 1))).astype(np.uint8)
    recipe = jswarm.image_recipe(len(y) - 200, 10, steps=steps)

    def train(seed: jax.Array) -> Any:
        return recipe.train((x[200:], y[200:]), jax.random.key(seed)).variables

    def accuracy(model: Any, variables: Any) -> float:
        return float(np.mean(jax.jit(model.apply)(variables, x[:200]).argmax(axis=1) == y[:200]))

    trained, first, again = _timed(lambda: jswarm.map_runs(train, np.arange(seeds)))
    variables = jax.tree.map(lambda rows: rows[0], trained)
    times = {"first_seconds": first, "seconds": again}
    yield {
        "job": "train PD-CNN",
        "seeds": seeds,
        "steps": steps,
        **times,
        "accuracy": accuracy(recipe.model, variables),
    }
    small, first, again = _timed(lambda: jswarm.prune(recipe.model, variables, x[200:2200], multiply_adds=0.5))
    times = {"first_seconds": first, "seconds": again}
    yield {"job": "prune it to half", **times, "accuracy": accuracy(small.model, small.variables)}
