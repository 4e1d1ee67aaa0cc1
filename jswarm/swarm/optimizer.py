"""What all optimisers share: starting, scoring, keeping the bests, walls and restarts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.branching import when
from jswarm.core.keys import fast_key
from jswarm.core.struct import Struct, static
from jswarm.core.trees import require_count
from jswarm.swarm import asking, restarts
from jswarm.swarm.scoring import as_scores, score_all, score_chosen
from jswarm.swarm.space import Space, check_start
from jswarm.swarm.spread import scatter
from jswarm.swarm.state import Info, Scores, State
from jswarm.swarm.walls import WALLS, confine


class Optimizer(Struct):
    """The base of every population method. A subclass supplies `move`, and `start` if it needs a memory.

    Attributes:
        particles: The size of the population.
        bounds: (lower, upper), each a number, an array or a pytree. None leaves a side open.
        walls: "clip", "reflect", "wrap" or "redraw".
        spread: Where particles start: a (lower, upper) range, a radius around the given point (a number or a
            pytree), or a function from a key to a point. By default the box, or a radius of 1 where there is none.
            In `train`, "model" draws each particle from the model's own initialiser.
        restart_after: Scatter the particles again when they stall for this many steps, or collapse.
        chunk: How many particles to score at once. By default, as many as suit the loss's arrays.
        devices: Devices that share the particles, such as `jax.devices()`.
    """

    particles: int = static(40)
    bounds: Any = None
    walls: str = "clip"
    spread: Any = None
    restart_after: Any = None
    chunk: int | None = static(None)
    devices: Any = static(None)

    def __post_init__(self) -> None:
        require_count("particles", self.particles, least=2)
        require_count("chunk", 1 if self.chunk is None else self.chunk)
        if self.walls not in WALLS:
            raise ValueError(f"unknown walls {self.walls!r}; choose from {', '.join(WALLS)}")
        if isinstance(self.spread, str) and self.spread != "model":
            raise ValueError(f'unknown spread {self.spread!r}; give a range, a radius, a function or "model"')
        if self.bounds is not None:
            if not isinstance(self.bounds, tuple | list) or len(self.bounds) != 2:
                raise ValueError(f"bounds must be a pair (lower, upper), not {self.bounds!r}")
            self.__dict__["bounds"] = tuple(self.bounds)
        if self.devices is not None:
            self.__dict__["devices"] = tuple(self.devices)
            if self.particles % len(self.devices):
                raise ValueError(f"{self.particles} particles cannot be shared evenly by {len(self.devices)} devices")

    def start(self, key: jax.Array, state: State) -> State:
        """Hook: prepares a newly scattered swarm, at the start and at each restart."""
        return state

    def move(self, key: jax.Array, state: State) -> State:
        """Hook: the next positions and velocities, once the bests are up to date. Walls are applied afterwards."""
        raise NotImplementedError

    def retry(self, state: State) -> State:
        """Hook: marks as `pending` the particles to score in a step's second round, and may move them first."""
        return state.replace(pending=jnp.zeros_like(state.pending))

    def retries(self, state: State) -> jax.Array | None:
        """Hook: whether this step has a second round; None if no step has."""
        return None

    def round_sizes(self, noisy: bool) -> tuple[int, int | None]:
        """Hook: how many particles each round scores. The second is None if it varies."""
        return self.particles, 0

    def init(
        self,
        key: jax.Array,
        params: Any,
        steps: Any = 1000,
        *,
        frozen: Any = False,
        noisy: bool = False,
        constrained: bool = False,
    ) -> State:
        """A swarm with `params` as particle 0. Nothing is evaluated.

        Args:
            key: A random key.
            params: Any pytree. Integer and boolean leaves are searched as integers and bits.
            steps: The planned length of the run, which SMPSO's stages are a fraction of.
            frozen: Leaves to leave alone: a pytree of flags, or a function of a leaf's path.
            noisy: Whether a point's loss changes from step to step. Stored bests are then scored again.
            constrained: Whether violations come with the losses.
        """
        check_start(params, self.bounds)
        space = Space.of(params, self.bounds, frozen)
        zero, worst = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, jnp.result_type(float))
        score = Scores(loss=worst, violation=worst if constrained else None)
        counts = {} if self.restart_after is None else {"restarts": zero}
        lasting = {"space": space, "noisy": noisy, "best": space.start, "best_score": score, "counts": counts}
        lasting |= {"step": zero, "steps": jnp.asarray(steps, jnp.int32), "evaluations": zero}
        return self._scatter(fast_key(key), lasting, first=space.start)

    def step(self, key: jax.Array, state: State, loss: Callable[..., Any]) -> tuple[State, Info]:
        """Scores the particles with `loss(params)`, or `loss(params, key)` if it is noisy, and moves them."""
        key = fast_key(key)
        shared = (jax.random.fold_in(key, 0),) if state.noisy else ()

        def score(points: jax.Array) -> Scores:
            def one(point: jax.Array) -> Scores:
                return as_scores(loss(state.space.unflatten(point), *shared), state.loss.dtype)

            return score_all(one, points, self.chunk, self.devices)

        def second_round(state: State) -> State:
            state = self.retry(state)
            return self.absorb(state, score_chosen(score, state.positions, state.pending, second, state.scores))

        first, second = self.round_sizes(state.noisy)
        if state.noisy:
            both = score(jnp.concatenate([state.positions, state.bests]))
            state = self.absorb(state, both[: self.particles], both[self.particles :])
        else:
            state = self.absorb(state, score_chosen(score, state.positions, state.pending, first, state.scores))
        if (due := self.retries(state)) is not None:
            state = when(due, second_round, state)
        return self.conclude(key, state)

    def ask(self, state: State) -> Any:
        """The points to score next, stacked along a new first axis of each leaf. Their number can vary."""
        return asking.ask(self, state)

    def tell(self, key: jax.Array, state: State, losses: Any, violations: Any = None) -> tuple[State, Info]:
        """Takes the losses of the points from `ask`, in order. `state.step` counts the steps that are complete."""
        return asking.tell(self, key, state, losses, violations)

    def cost(self, state: State) -> Any:
        """The most evaluations that the next step can make."""
        least, most = self.cost_range(state.noisy)
        return least if (due := self.retries(state)) is None else jnp.where(due, most, least)

    def cost_range(self, noisy: bool) -> tuple[int, int]:
        """The fewest and the most evaluations that any step makes."""
        first, second = self.round_sizes(noisy)
        least = first + noisy * self.particles
        return least, least + (self.particles - 1 if second is None else second)

    def absorb(self, state: State, scores: Scores, best_scores: Scores | None = None) -> State:
        """Records the scores of the pending particles, and new scores for the stored bests."""
        made = state.pending.sum(dtype=jnp.int32) + (0 if best_scores is None else self.particles)
        return state.replace(
            scores=scores.where(state.pending, state.scores),
            best_scores=state.best_scores if best_scores is None else best_scores,
            evaluations=state.evaluations + made,
        )

    def conclude(self, key: jax.Array, state: State) -> tuple[State, Info]:
        """Ends a step whose scores are in: updates the bests, then moves."""
        state = _keep_bests(state)
        # Measured first, so that the move can overwrite the positions in place.
        info, positions = jax.lax.optimization_barrier((Info.of(state), state.positions))
        state = state.replace(positions=positions)
        state = state.replace(pending=jnp.ones_like(state.pending), retrying=jnp.array(False))
        state = self.move(jax.random.fold_in(key, 1), state)
        positions, velocities = confine(
            self.walls, jax.random.fold_in(key, 2), state.space, state.positions, state.velocities
        )
        if (binary := state.space.binary) is not None:
            positions = jnp.where(binary[None], jnp.round(positions), positions)
        state = state.replace(positions=positions, velocities=velocities, step=state.step + 1, age=state.age + 1)
        if self.restart_after is not None:
            state = state.replace(stall_watch=restarts.watch(state))
            spent = restarts.is_spent(state, self.restart_after)
            state = when(spent, lambda state: self._restart(jax.random.fold_in(key, 3), state), state)
        return state, info.replace(counts=info.counts | state.counts)

    def _restart(self, key: jax.Array, state: State) -> State:
        names = ("space", "noisy", "best", "best_score", "counts", "step", "steps", "evaluations")
        counted = state.counted("restarts", jnp.array(True))
        # A noisy best is only known by being scored again, so it has to stay in the swarm.
        return self._scatter(key, {name: getattr(counted, name) for name in names}, state.best if state.noisy else None)

    def _scatter(self, key: jax.Array, lasting: dict[str, Any], first: jax.Array | None) -> State:
        scatter_key, start_key = jax.random.split(key)
        positions, extent = scatter(scatter_key, lasting["space"], self.spread, self.particles)
        if first is not None:
            positions = positions.at[0].set(first)
        unscored = jax.tree.map(lambda value: jnp.full(self.particles, jnp.inf, value.dtype), lasting["best_score"])
        zero = jnp.zeros((), jnp.int32)
        state = State(
            **lasting,
            positions=positions,
            velocities=jnp.zeros_like(positions),
            scores=unscored,
            bests=positions,
            best_scores=unscored,
            pending=jnp.ones(self.particles, bool),
            retrying=jnp.array(False),
            stalls=jnp.zeros(self.particles, jnp.int32),
            swarm_stall=zero,
            age=zero,
            extent=extent,
        )
        if self.restart_after is not None:
            state = state.replace(stall_watch=restarts.watch(state))
        return self.start(start_key, state)


def _keep_bests(state: State) -> State:
    improved = state.scores.beats(state.best_scores)
    scores = state.scores.where(improved, state.best_scores)
    bests = jnp.where(improved[:, None], state.positions, state.bests)
    leader = jnp.argmin(scores.merit())
    # The earlier best of a noisy run was scored on other noise, so it cannot be compared.
    record = jnp.isfinite(scores.loss[leader]) if state.noisy else scores[leader].beats(state.best_score)
    swarm_improved = scores[leader].beats(state.best_scores).all()
    return state.replace(
        bests=bests,
        best_scores=scores,
        best=jnp.where(record, bests[leader], state.best),
        best_score=scores[leader].where(record, state.best_score),
        stalls=jnp.where(improved, 0, state.stalls + 1),
        swarm_stall=jnp.where(swarm_improved, 0, state.swarm_stall + 1),
    )
