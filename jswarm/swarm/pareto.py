"""Several losses at once: the speed-constrained multi-objective PSO of Nebro and others (2009), with breeding."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.backend.chunks import map_in_chunks
from jswarm.backend.compiling import tuning_for
from jswarm.backend.device import apart
from jswarm.backend.draws import uniform_pair
from jswarm.core.driver import Callback, Job, Run, Stopping, drive
from jswarm.core.history import Record
from jswarm.core.jaxprs import largest_array
from jswarm.core.keys import fast_key
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Traced
from jswarm.core.trees import frozen_flags, is_traced, require_count
from jswarm.core.workers import open_pool
from jswarm.swarm.archive import Tradeoffs, hypervolume, select
from jswarm.swarm.bounds import as_bounds, check_start, held_inside
from jswarm.swarm.ledger import PlainLoss, as_arrays, in_float64, open_ledger
from jswarm.swarm.problem import Constraints, constraint_values, traced_at
from jswarm.swarm.settings import require_number
from jswarm.swarm.shapes import Points
from jswarm.swarm.space import Space
from jswarm.swarm.spread import scatter
from jswarm.swarm.variables import coded, with_options
from jswarm.swarm.walls import confine

MOST_POINTS = 5000
_INERTIA, _MUTATION_INDEX = 0.1, 20
# Of a bred point's coordinates: the share that comes from its second parent, and how many mutate.
_SECOND_PARENT, _MUTATIONS = 0.35, 0.5


class Front(Struct):
    """The best trade-offs that `pareto` found, in order of the first loss. None is worse than another in all losses.

    Under `jit` or `vmap` shapes are fixed, so the last point repeats after the first `size` rows.

    Attributes:
        params: The pytree of the start, with a row in each leaf for each point.
        losses: (points, objectives).
        violation: By how much the points break the constraints: 0 unless no feasible one was found.
        size: The number of points.
        evaluations: The calls of the losses.
        table: With `workers`, a data frame of every evaluation.
    """

    params: Any
    losses: jax.Array
    violation: jax.Array
    size: jax.Array
    evaluations: jax.Array
    table: Any = static(None)

    def hypervolume(self, reference: Any) -> Any:
        """The volume that the front dominates, up to `reference`: 0 if it is not feasible."""
        return hypervolume(self.losses, reference) * (self.violation == 0)


class _Foragers(Struct):
    """The particles, the best that each has seen, and the archive with its number of points."""

    positions: Points
    velocities: Points
    bests: Tradeoffs
    archive: Tradeoffs
    filled: jax.Array
    evaluations: jax.Array


class _ParetoSwarm(Struct):
    """The algorithm, from losses that are told to it."""

    params: Any
    bounds: Any
    breeding: float = static()
    frozen: tuple[bool, ...] = static()
    particles: int = static()
    size: int = static()

    @property
    def space(self) -> Space:
        return Space.of(
            self.params, self.bounds, jax.tree.unflatten(jax.tree.structure(coded(self.params)), self.frozen)
        )

    def scattered(self, key: jax.Array) -> Points:
        return scatter(key, space := self.space, None, self.particles)[0].at[0].set(space.start)

    def start(self, positions: Points, objectives: int) -> _Foragers:
        def empty(rows: int) -> Tradeoffs:
            points = jnp.zeros((rows, positions.shape[1]), positions.dtype)
            return Tradeoffs(
                points=points, losses=jnp.zeros((rows, objectives), float), violation=jnp.full(rows, jnp.inf, float)
            )

        zero = jnp.zeros((), jnp.int32)
        bests, archive = empty(self.particles), empty(self.size)
        return _Foragers(
            positions=positions, velocities=bests.points, bests=bests, archive=archive, filled=zero, evaluations=zero
        )

    def told(self, key: jax.Array, state: _Foragers, losses: jax.Array, violation: jax.Array) -> _Foragers:
        new = Tradeoffs.of(state.positions, losses, violation)
        kept = state.bests.dominates(new)
        bests = jax.tree.map(lambda old, new: jnp.where(kept, old.T, new.T).T, state.bests, new)
        archive, filled = select(jax.tree.map(lambda *parts: jnp.concatenate(parts), state.archive, new), self.size)
        state = state.replace(
            bests=bests, archive=archive, filled=filled, evaluations=state.evaluations + self.particles
        )
        return self._moved(key, state)

    def _moved(self, key: jax.Array, state: _Foragers) -> _Foragers:
        space, (x, velocities), keys = self.space, (state.positions, state.velocities), apart(jax.random.split(key, 5))
        fresh, extent = scatter(keys[0], space, None, self.particles)
        first, second, mate, c1, c2, order = apart(jax.random.uniform(keys[1], (6, self.particles, 1), x.dtype))
        # Earlier rows of the archive lie further from the rest, so this is the tournament by crowding.
        leaders, mates = (
            state.archive.points[(share[:, 0] * state.filled).astype(int)]
            for share in (jnp.minimum(first, second), mate)
        )
        r1, r2 = uniform_pair(keys[2], x.shape, x.dtype)
        phi = 3 + c1 + c2
        constriction = jnp.where(phi > 4, 2 / (phi - 2 + jnp.sqrt(jnp.maximum(phi**2 - 4 * phi, 0))), 1)
        pulls = (1.5 + c1) * r1 * (state.bests.points - x) + (1.5 + c2) * r2 * (leaders - x)
        velocities = jnp.clip(constriction * (_INERTIA * velocities + pulls), -extent[None], extent[None])

        inherited, mutating = uniform_pair(keys[3], x.shape, x.dtype)
        children = jnp.where(inherited < _SECOND_PARENT, mates, leaders)
        # Polynomial mutation. Its small steps would never change a bit or a choice, so whole numbers may be drawn anew.
        draw, anew = uniform_pair(keys[4], x.shape, x.dtype)
        step = jnp.sign(draw - 0.5) * (1 - (1 - jnp.abs(2 * draw - 1)) ** (1 / (_MUTATION_INDEX + 1)))
        mutants = children + 2 * extent[None] * step
        if space.whole is not None:
            mutants = jnp.where(space.whole[None] & (anew < 0.5), fresh, mutants)
        children = jnp.where(mutating < _MUTATIONS / x.shape[1], mutants, children)

        x = jnp.where(state.filled == 0, fresh, jnp.where(order < self.breeding, children, x + velocities))
        x, velocities = confine("clip", key, space, x, velocities)
        return state.replace(positions=x, velocities=velocities)

    def front(self, state: _Foragers) -> Front:
        archive = state.archive
        order = jnp.argsort(jnp.where(jnp.isfinite(archive.violation), archive.losses[:, 0], jnp.inf))
        archive = archive[order[jnp.minimum(jnp.arange(self.size), jnp.maximum(state.filled - 1, 0))]]
        return Front(
            params=jax.vmap(self.space.unflatten)(archive.points),
            losses=jnp.where(state.filled > 0, archive.losses, jnp.nan),
            violation=archive.violation[0],
            size=state.filled,
            evaluations=state.evaluations,
        )


class _ParetoSearch(Job[Front]):
    swarm: _ParetoSwarm
    losses: Traced
    key: jax.Array

    def start(self) -> tuple[jax.Array, _Foragers]:
        start_key, loop_key = jax.random.split(fast_key(self.key))
        return loop_key, self.swarm.start(self.swarm.scattered(start_key), self.losses.shapes[0].size)

    def step(self, key: jax.Array, state: _Foragers) -> tuple[_Foragers, Record]:
        space = self.swarm.space
        scores = map_in_chunks(lambda point: self.losses(space.unflatten(point)), state.positions, None)
        state = self.swarm.told(key, state, *scores)
        return state, _record(state)

    def finish(self, run: Run) -> Front:
        return self.swarm.front(run.state)

    def identity(self) -> dict[str, Any]:
        return {"losses": self.losses, "key": self.key, "front": vars(self.swarm)}

    @property
    def calls_back(self) -> bool:
        return self.losses.calls_back


def _record(state: _Foragers) -> Record:
    # The archive's first row is the best in the first loss.
    best = jnp.where(state.filled > 0, state.archive.losses[0, 0], jnp.inf)
    return {"loss": best, "size": state.filled, "evaluations": state.evaluations}


def pareto(
    losses: Callable[[Any], Any],
    params: Any,
    key: jax.Array,
    *,
    evaluations: int = 10_000,
    bounds: Any = None,
    constraints: Constraints = None,
    equalities: Constraints = None,
    tolerance: float | None = None,
    frozen: Any = False,
    size: int = 100,
    particles: int | None = None,
    breeding: float = 0.5,
    workers: Any = None,
    timeout: float | None = None,
    progress: bool | None = None,
    callback: Callback | None = None,
    checkpoint: Any = None,
) -> Front:
    """Searches for the points where no loss can fall unless another rises. It works under `jit` and `vmap`.

    The arguments that are not named here are those of `minimize`.

    Args:
        losses: A function from a pytree like `params` to two or more numbers, all to be low.
        size: The most points of the front.
        particles: By default a 25th of `evaluations`, from 10 to 100.
        breeding: The chance that a particle jumps to a cross of two points of the front, in place of flying.

    >>> front = jswarm.pareto(lambda x: (x**2, (x - 2) ** 2), 0.0, key, bounds=(-5, 5), evaluations=500, size=3)
    >>> print(abs(front.params.round()))
    [0. 1. 2.]
    """
    require_count("evaluations", evaluations, least=2)
    particles = min(max(evaluations // 25, 10), 100, evaluations) if particles is None else particles
    for name, count in (("size", size), ("particles", particles)):
        require_count(name, count, least=2)
        require_number(name, count, most=MOST_POINTS)
    require_number("breeding", breeding, least=0, most=1)
    require_number("tolerance", tolerance, least=0, optional=True)

    def swarm_from(params: Any, particles: int) -> _ParetoSwarm:
        walls = None if bounds is None else held_inside(as_bounds(bounds), params)
        check_start(coded(params), walls, None)
        flags = frozen_flags(frozen, coded(params))
        return _ParetoSwarm(
            params=params, bounds=walls, breeding=breeding, frozen=flags, particles=particles, size=size
        )

    if workers is not None:
        plain = PlainLoss(losses, constraints, equalities, tolerance, several=True)
        running = {"workers": workers, "timeout": timeout, "progress": progress, "callback": callback}
        with jax.enable_x64():
            swarm = swarm_from(in_float64(params), particles)
        front = _with_workers(plain, swarm, key, evaluations, checkpoint, **running)
    elif timeout is not None or progress:
        raise ValueError("timeout and progress are for a loss in plain Python: pass workers too")
    else:
        traced = _traced(losses, functools.partial(constraint_values, constraints, equalities, tolerance), params)
        search = _ParetoSearch(
            stopping=Stopping.of(None, evaluations, (particles, particles), 1),
            tuning=tuning_for(particles * largest_array(traced.program.value), calls_back=traced.calls_back),
            swarm=swarm_from(params, particles),
            losses=traced,
            key=key,
        )
        front = drive(search, callback, checkpoint)
    if is_traced(front.size):
        return front
    if not front.size:
        raise ValueError(f"none of the {front.evaluations} points tried has finite losses")
    rows = jax.tree.map(lambda leaf: np.asarray(leaf)[: int(front.size)], (front.params, front.losses))
    return front.replace(params=with_options(rows[0]), losses=rows[1])


def _traced(losses: Callable[[Any], Any], limits: Callable[[Any], Any], params: Any) -> Traced:
    def at(params: Any) -> tuple[jax.Array, jax.Array]:
        found, values = losses(params), limits(params)
        if isinstance(found, dict) or (vector := jnp.asarray(found, float)).ndim != 1 or len(vector) < 2:
            raise ValueError("losses must return a tuple or a vector of two or more numbers; for one, use minimize")
        return vector, jnp.asarray(0 if values is None else jnp.maximum(values, 0).sum(), float)

    return traced_at(at, params)


def _with_workers(
    loss: PlainLoss,
    swarm: _ParetoSwarm,
    key: jax.Array,
    evaluations: int,
    checkpoint: Any,
    *,
    workers: Any,
    timeout: float | None,
    progress: bool | None,
    callback: Callback | None,
) -> Front:
    if is_traced(swarm, key):
        raise ValueError("workers call the losses in Python, so they cannot be used under jit or vmap")
    settings = {name: value for name, value in vars(swarm).items() if name != "particles"}
    store = checkpoint and checkpoint.evaluations(
        {"loss": loss, "key": key, **settings}, {"particles": swarm.particles}
    )
    swarm, state = swarm.replace(**store.plan) if store else swarm, None
    with (
        open_pool(workers, loss.for_workers(), timeout) as pool,
        open_ledger(loss, pool, evaluations, store, progress) as ledger,
    ):
        pool.warm_up()
        for step in itertools.count():
            with jax.enable_x64():
                positions = _scattered(swarm, key, step) if state is None else state.positions
                points = with_options(_stacked(swarm, positions))
            found = ledger.score(points)
            # Until one evaluation works, not even the number of losses is known.
            if first := next((one for one in ledger.evaluations.values() if one.losses), None):
                values, limits = as_arrays(found, len(first.losses), len(first.constraints))
                with jax.enable_x64():
                    state = swarm.start(positions, len(first.losses)) if state is None else state
                    state, record = _told(swarm, key, step, state, values, np.maximum(limits, 0).sum(axis=1))
                record = jax.device_get(record) | {"evaluations": len(ledger.evaluations)}
                if callback is not None and callback(step + 1, record) is True:
                    break
            if ledger.spent:
                break
    with jax.enable_x64():
        front = jax.device_get(_front(swarm, state))
    return front.replace(evaluations=len(ledger.evaluations), table=ledger.table())


@jax.jit
def _told(swarm: _ParetoSwarm, key: jax.Array, step: int, state: _Foragers, *scores: Any) -> tuple[_Foragers, Record]:
    state = swarm.told(jax.random.fold_in(fast_key(key), 2 * step + 1), state, *scores)
    return state, _record(state)


_scattered = jax.jit(lambda swarm, key, step: swarm.scattered(jax.random.fold_in(fast_key(key), 2 * step)))
_stacked = jax.jit(lambda swarm, positions: jax.vmap(swarm.space.unflatten)(positions))
_front = jax.jit(_ParetoSwarm.front)
