"""The three staged mutations of SMPSO (Tu, Zhan and Han 2010)."""

from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.struct import static
from jswarm.swarm.parts import Part
from jswarm.swarm.settings import require_flag, require_number
from jswarm.swarm.shapes import Points, Scalar
from jswarm.swarm.state import State


class Mutations(Part):
    """Settings of the mutations, which any PSO variant accepts as `mutations=`.

    Attributes:
        halve: Early on, weak particles move halfway to the fittest and are scored again.
        weakest: The share of the swarm that counts as weak.
        weak_above: If given, the weak are instead those whose loss is above it.
        early: The share of the run that is early. None has no stages: every mutation can happen at any step.
        personal_limit: Later, a particle stalled for more steps than this is drawn to r3 p. None turns it off.
        global_limit: When the swarm has stalled for more steps than this, all are drawn to r4 g. None turns it off.
        reset_counters: Whether a stall counter starts again when it fires.
        toward: What r3 and r4 shrink a guide toward: the "start" point, or the "origin" as in the paper.

    >>> jswarm.clpso(mutations=jswarm.Mutations(weakest=0.1)).cost_range(noisy=False)
    (40, 44)
    """

    stored_as = "mutations"

    halve: bool = True
    weakest: float = static(0.25)
    weak_above: Any = None
    early: Any = 0.3
    personal_limit: Any = 10
    global_limit: Any = 20
    reset_counters: bool = True
    toward: str = "start"

    def __post_init__(self) -> None:
        if self.toward not in ("start", "origin"):
            raise ValueError(f'toward must be "start" or "origin", not {self.toward!r}')
        if not 0 < self.weakest < 1:
            raise ValueError(f"weakest must be between 0 and 1, not {self.weakest}")
        require_flag("halve", self.halve)
        require_flag("reset_counters", self.reset_counters)
        require_number("early", self.early, least=0, most=1, optional=True)
        require_number("weak_above", self.weak_above, optional=True)
        require_number("personal_limit", self.personal_limit, least=0, optional=True)
        require_number("global_limit", self.global_limit, least=0, optional=True)

    def start(self, key: jax.Array, state: State) -> State:
        return state.counted("halvings", False).counted("personal_mutations", False).counted("global_mutations", False)

    def second_round(self, particles: int) -> int | None:
        if not self.halve:
            return 0
        return min(max(1, round(self.weakest * particles)), particles - 1) if self.weak_above is None else None

    def retries(self, state: State) -> Scalar:
        return jnp.array(True) if self.early is None else state.step < self.early * state.steps

    def retry(self, state: State) -> State:
        """The weak particles at (x + x_m) / 2, waiting for new scores."""
        ranks, count = state.scores.ranks(), self.second_round(len(state.positions))
        weak = (state.scores.loss > self.weak_above) & (ranks > 0) if count is None else ranks >= len(ranks) - count
        halfway = (state.positions + state.positions[jnp.argmin(ranks)][None]) / 2
        positions = jnp.where(weak[:, None], halfway, state.positions)
        return state.replace(positions=positions, pending=weak).counted("halvings", weak)

    def steer(self, key: jax.Array, state: State, personal: Points, social: Points) -> tuple[State, Points, Points]:
        """The guides after equations 3 and 4. The stored bests do not change."""
        late = jnp.array(True) if self.early is None else ~self.retries(state)
        r3, r4 = jax.random.uniform(key, (2, len(state.positions), 1), state.space.dtype)
        anchor = state.space.start[None] if self.toward == "start" else 0
        if self.personal_limit is not None:
            fired = late & (state.stalls > self.personal_limit)
            personal = jnp.where(fired[:, None], anchor + r3 * (personal - anchor), personal)
            state = state.replace(stalls=jnp.where(fired & self.reset_counters, 0, state.stalls))
            state = state.counted("personal_mutations", fired)
        if self.global_limit is not None:
            fired = late & (state.swarm_stall > self.global_limit)
            social = jnp.where(fired, anchor + r4 * (social - anchor), social)
            state = state.replace(swarm_stall=jnp.where(fired & self.reset_counters, 0, state.swarm_stall))
            state = state.counted("global_mutations", fired)
        return state, personal, social
