"""Additions to an optimiser that work in any combination."""

from collections.abc import Callable
from typing import Any

import jax

from jswarm.core.struct import Struct
from jswarm.swarm.shapes import Points, Scalar
from jswarm.swarm.state import State

type Pull = Callable[[Points, Points], Points]


class Part(Struct):
    """Something to give an optimiser as `parts=`. Each hook does nothing until it is overridden.

    SMPSO's mutations, the restarts and the learned basis are parts. `steer` and `pull` need a `Swarm`.

    >>> class Kick(jswarm.Part):
    ...     size: float = 0.01
    ...
    ...     def after(self, key, state):
    ...         noise = jax.random.normal(key, state.positions.shape)
    ...         return state.replace(positions=state.positions + self.size * state.extent * noise)
    >>> optimizer = jswarm.smpso(parts=[Kick()], restart_after=50)
    """

    def own(self, state: State) -> Any:
        """This part's own state; None until it keeps one."""
        return state.parts.get(type(self).__name__)

    def keep(self, state: State, own: Any) -> State:
        """`state` with this part's own replaced. Its shapes must stay those that `start` gave it."""
        return state.replace(parts={**state.parts, type(self).__name__: own})

    def start(self, key: jax.Array, state: State) -> State:
        """Hook: prepares a newly scattered swarm."""
        return state

    def second_round(self, particles: int) -> int | None:
        """Hook: how many particles `retry` has scored again; None if it varies."""
        return 0

    def retries(self, state: State) -> Scalar:
        """Hook: whether this step has a second round."""
        raise NotImplementedError

    def retry(self, state: State) -> State:
        """Hook: marks the particles of the second round as `pending`, and may move them first."""
        raise NotImplementedError

    def steer(self, key: jax.Array, state: State, personal: Points, social: Points) -> tuple[State, Points, Points]:
        """Hook: changes the guides p and g."""
        return state, personal, social

    def pull(self, state: State, pull: Pull) -> tuple[State, Pull]:
        """Hook: wraps the function that turns p - x and g - x into a change of velocity."""
        return state, pull

    def after(self, key: jax.Array, state: State) -> State:
        """Hook: follows the move, before the walls."""
        return state

    def is_spent(self, state: State) -> Scalar | None:
        """Hook: whether to scatter the particles again; None for never."""
        return None
