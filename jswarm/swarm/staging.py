"""Building relays, and the stages that are not swarms."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

from jswarm.core.identity import digest
from jswarm.swarm.keywords import RelayKeywords
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.relay import Relay, Turn
from jswarm.swarm.stages.axes import AxisSearch
from jswarm.swarm.stages.cma import CMA
from jswarm.swarm.stages.descent import Descent
from jswarm.swarm.stages.population import Population
from jswarm.swarm.stages.stage import RelayStage

# A relay has one value of each, whichever stage it was given to.
SHARED = ("bounds", "spread", "chunk", "devices")


def relay(*stages: Optimizer, shares: Sequence[float] | None = None, **settings: Unpack[RelayKeywords]) -> Relay:
    """Optimisers that take turns, each handing its best point to the next. It is an optimiser like any other.

    A turn ends when its stage has converged or restarts, or has spent its share. After the last stage comes the first
    again, until the budget is spent; when none has anything to add, they go on from a random point.

    Args:
        *stages: Any optimisers, such as `default_swarm()`, `descent()`, `axis_search()` and `cma()`.
        shares: For each, the most of the remaining budget that one turn may spend. By default 0.8 for a population,
            and 0.5 for the others.
        **settings: `bounds`, `spread`, `chunk` and `devices`; and `particles`, the evaluations that make a step.

    >>> memetic = jswarm.relay(jswarm.default_swarm(), jswarm.descent())
    >>> memetic.stage_names
    ('pso', 'descent')
    """
    if not stages or not all(isinstance(stage, Optimizer) for stage in stages):
        raise ValueError("relay takes one or more optimisers, such as relay(jswarm.pso(), jswarm.descent())")
    if shares is not None and (len(shares) != len(stages) or not all(0 < share <= 1 for share in shares)):
        raise ValueError(f"shares needs a number above 0 and at most 1 for each of {len(stages)} stages, not {shares}")
    shared: dict[str, Any] = dict(settings)
    for name in SHARED:
        given = [
            value for value in (shared.get(name), *(getattr(stage, name) for stage in stages)) if value is not None
        ]
        if any(value is not given[0] and digest(value) != digest(given[0]) for value in given):
            raise ValueError(f"the stages of a relay share their {name}: give it once")
        shared[name] = given[0] if given else None
    parts: list[RelayStage] = []
    plan: list[Turn] = []
    for number, stage in enumerate(stages):
        if not isinstance(stage, Relay):
            stage = _alone(Population(optimizer=stage.replace(**dict.fromkeys(SHARED))))
        for turn in stage.plan:
            share = turn.share if shares is None else float(shares[number])
            plan.append(dataclasses.replace(turn, stage=len(parts) + turn.stage, share=share))
        parts += stage.stages
    return Relay(stages=tuple(parts), plan=tuple(plan), **shared)


def descent(*, gradients: bool = True, trials: int = 1, **settings: Unpack[RelayKeywords]) -> Relay:
    """A quasi-Newton descent on the real variables: BFGS, L-BFGS past 200 dimensions, and SQP under constraints.

    It takes the true gradient if JAX has one, and differences from when that leads nowhere. Alone, it starts again at
    random each time that it has converged.

    Args:
        gradients: Whether to try true gradients. They get at most a quarter of the budget, or three quarters if the
            budget is under 50 evaluations a variable.
        trials: The lengths that a line search tries at once. More than 1 keeps several workers busy.
        **settings: Those of `relay`.

    >>> jswarm.descent(gradients=False, bounds=(0, 1)).stage_names
    ('descent',)
    """
    return _alone(Descent(gradients=gradients, trials=trials), **settings)


def axis_search(*, points: int = 128, **settings: Unpack[RelayKeywords]) -> Relay:
    """A search along each variable in turn, over its whole range. It solves a sum over coordinates in one pass.

    Args:
        points: The most values to try for one variable. A short budget allows fewer.
        **settings: Those of `relay`.

    >>> jswarm.relay(jswarm.axis_search(), jswarm.descent()).stage_names
    ('axes', 'descent')
    """
    return _alone(AxisSearch(most_points=points), **settings)


def cma(population: int | None = None, **settings: Unpack[RelayKeywords]) -> Relay:
    """Active CMA-ES, with restarts that double the population. Past 200 dimensions it adapts only the variances.

    Args:
        population: The first one's size; by default it follows the dimensions and the budget.
        **settings: Those of `relay`.

    >>> jswarm.relay(jswarm.cma(), jswarm.descent(), shares=[0.9, 1.0]).stage_names
    ('cma', 'descent')
    """
    return _alone(CMA(size=population), **settings)


def _alone(stage: RelayStage, **settings: Unpack[RelayKeywords]) -> Relay:
    return Relay(stages=(stage,), plan=(Turn(0, 0.8 if stage.explores else 0.5),), **settings)
