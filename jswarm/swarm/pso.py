"""The particle swarm update, and its usual settings."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.keys import uniform_pair
from jswarm.core.tracing import Traced
from jswarm.swarm.basis import MOST_DIMENSIONS, Basis
from jswarm.swarm.mutations import Mutations
from jswarm.swarm.neighbourhoods import NEIGHBOURHOODS, social_guides
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.state import State
from jswarm.swarm.walls import clamp


class Swarm(Optimizer):
    """Particle swarm optimisation: `v <- w v + c1 r1 (p - x) + c2 r2 (g - x)`, then `x <- x + v`.

    `r1` and `r2` are drawn for each coordinate. A variant overrides `guides`, which chooses p and g.
    Each coefficient is a number or an optax schedule. The settings of `Optimizer` apply too.

    Attributes:
        inertia: w.
        cognitive: c1, the pull to the particle's own best.
        social: c2, the pull to its neighbours' best.
        max_velocity: A speed limit for each coordinate: a number, a pytree, a schedule, or "auto" for a quarter of
            the starting range.
        neighbourhood: "global", "ring", "von_neumann", "random", "elite" (one of the best twentieth), "centre" (the
            mean of the positions, weighted by rank; it suits `hybrid` on minibatches), an array with a
            row of neighbours' indices for each particle, or a function of (key, state) that returns one.
        learn_basis: Draw r1 and r2 along learned axes. "auto" does so in up to 128 dimensions.
        basis_rate: The share of their covariance that a step replaces, times the dimensions.
        mutations: SMPSO's `Mutations`.
    """

    inertia: Any = 0.7298
    cognitive: Any = 1.49618
    social: Any = 1.49618
    max_velocity: Any = None
    neighbourhood: Any = "global"
    learn_basis: bool | str = False
    basis_rate: Any = 0.8
    mutations: Mutations | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.neighbourhood, str) and self.neighbourhood not in NEIGHBOURHOODS:
            raise ValueError(f"unknown neighbourhood {self.neighbourhood!r}; choose from {', '.join(NEIGHBOURHOODS)}")
        for name in ("inertia", "cognitive", "social", "max_velocity"):
            if callable(value := getattr(self, name)) and not isinstance(value, Traced):
                self.__dict__[name] = Traced.of(value, jax.ShapeDtypeStruct((), jnp.int32))

    def guides(self, key: jax.Array, state: State) -> tuple[jax.Array, jax.Array]:
        """Hook: p and g. Each has a row for every particle, or is one vector for all."""
        return state.bests, social_guides(self.neighbourhood, key, state)

    def start(self, key: jax.Array, state: State) -> State:
        if self.mutations is not None:
            zero = jnp.zeros((), jnp.int32)
            names = ("halvings", "personal_mutations", "global_mutations")
            state = state.replace(counts={**dict.fromkeys(names, zero), **state.counts})
        affordable = 1 < state.space.dimensions <= MOST_DIMENSIONS and state.space.binary is None
        learns = affordable if self.learn_basis == "auto" else self.learn_basis
        return state.replace(basis=Basis.identity(state)) if learns else state

    def round_sizes(self, noisy: bool) -> tuple[int, int | None]:
        return self.particles, 0 if self.mutations is None else self.mutations.weak_count(self.particles)

    def retries(self, state: State) -> jax.Array | None:
        return self.mutations.is_early(state) if self.mutations is not None and self.mutations.halve else None

    def retry(self, state: State) -> State:
        assert self.mutations is not None
        return self.mutations.halved(state)

    def move(self, key: jax.Array, state: State) -> State:
        pull_key, guide_key, mutation_key, bit_key = jax.random.split(key, 4)
        personal, social = map(jnp.atleast_2d, self.guides(guide_key, state))
        if self.mutations is not None:
            state, personal, social = self.mutations.shrunk(mutation_key, state, personal, social)
        inertia, c1, c2 = (_now(value, state) for value in (self.inertia, self.cognitive, self.social))
        r1, r2 = uniform_pair(pull_key, state.positions.shape, state.space.dtype)
        to_personal, to_social = personal - state.positions, social - state.positions
        if state.basis is None:
            pull = c1 * r1 * to_personal + c2 * r2 * to_social
        else:
            basis = state.basis.updated(state, _now(self.basis_rate, state))
            pull = basis.back(c1 * r1 * basis.into(to_personal) + c2 * r2 * basis.into(to_social))
            state = state.replace(basis=basis)
        limit = jnp.minimum(self._speed_limit(state), state.space.far).reshape(1, -1)
        velocities = clamp(inertia * state.velocities + pull, -limit, limit)
        moved = state.replace(positions=state.positions + velocities, velocities=velocities)
        return moved if state.space.binary is None else _redraw_bits(bit_key, moved, state.velocities + pull)

    def _speed_limit(self, state: State) -> jax.Array:
        if isinstance(self.max_velocity, str):
            return state.extent / 2
        if isinstance(self.max_velocity, Traced):
            return _now(self.max_velocity, state)
        return state.space.per_coordinate(self.max_velocity, "max_velocity")


def _now(coefficient: Any, state: State) -> jax.Array:
    return jnp.asarray(coefficient(state.step) if callable(coefficient) else coefficient, state.space.dtype)


def _redraw_bits(key: jax.Array, state: State, odds: jax.Array) -> State:
    """Binary PSO: a velocity is the log-odds of a 1. It has no inertia, as that would fade toward coin flips."""
    binary = state.space.binary
    assert binary is not None
    limit = max(4.0, math.log(binary.sum()))
    odds = jnp.clip(odds, -limit, limit)
    bits = jax.random.uniform(key, odds.shape, odds.dtype) < jax.nn.sigmoid(odds)
    return state.replace(
        positions=jnp.where(binary[None], bits, state.positions),
        velocities=jnp.where(binary[None], odds, state.velocities),
    )


def pso(particles: int = 40, **settings: Any) -> Swarm:
    """Plain PSO with constriction coefficients. It takes every setting of `Swarm` and `Optimizer`."""
    return Swarm(particles=particles, **settings)


def smpso(particles: int = 40, **settings: Any) -> Swarm:
    """Staged-mutation PSO (Tu, Zhan and Han 2010), not the multi-objective SMPSO of Nebro and others.

    It takes the settings of `Mutations`, `Swarm` and `Optimizer`. The coefficients are the paper's, w = 0.9 and
    c1 = c2 = 2, which are unstable without the speed limit.
    """
    staged = {field.name: settings.pop(field.name) for field in dataclasses.fields(Mutations) if field.name in settings}  # type: ignore[arg-type]
    paper = {"inertia": 0.9, "cognitive": 2.0, "social": 2.0, "max_velocity": "auto", "mutations": Mutations(**staged)}
    return pso(particles, **(paper | settings))


def default_swarm(particles: int = 40, **settings: Any) -> Swarm:
    """What `minimize` uses unless told: PSO in a learned basis, led by the best twentieth, with restarts."""
    parts = {"inertia": 0.6, "neighbourhood": "elite", "learn_basis": "auto", "restart_after": 50}
    return pso(particles, **(parts | settings))


def constriction(cognitive: float = 2.05, social: float = 2.05) -> dict[str, Any]:
    """Clerc and Kennedy's stable coefficients for pulls that sum to more than 4: `pso(**constriction(2.8, 1.3))`."""
    total = cognitive + social
    if isinstance(total, int | float) and total <= 4:
        raise ValueError(f"constriction needs cognitive + social above 4, not {total}")
    factor = 2 / (total - 2 + (total**2 - 4 * total) ** 0.5)
    return {"inertia": factor, "cognitive": factor * cognitive, "social": factor * social}
