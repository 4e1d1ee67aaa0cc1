"""The optimiser that `minimize` uses unless told."""

import math
from typing import Any

import jax

from jswarm.core.trees import require_count
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.problem import STEPS
from jswarm.swarm.pso import default_swarm
from jswarm.swarm.relay import Relay, Turn
from jswarm.swarm.space import Space
from jswarm.swarm.stages.axes import AxisSearch
from jswarm.swarm.stages.cma import CMA
from jswarm.swarm.stages.descent import Descent
from jswarm.swarm.stages.population import Population
from jswarm.swarm.staging import SHARED

POPULATION, AXES, DESCENT = range(3)


def default_optimizer(
    params: Any,
    steps: int | None = None,
    evaluations: int | None = None,
    *,
    constrained: int = 0,
    noisy: bool = False,
    frozen: Any = False,
    workers: int = 1,
    gradients: bool = True,
    population: Optimizer | None = None,
) -> Optimizer:
    """The relay that `minimize` builds for a job: its stages and their shares follow the budget and the variables.

    Call it yourself for ask and tell, or to change a part of it. A noisy loss gets `default_swarm()` alone.

    Args:
        params: The starting point.
        steps: As for `minimize`, and `evaluations`, `noisy` and `frozen` too.
        constrained: The number of constraints' values.
        workers: How many points are scored side by side. Batches are sized to keep them busy.
        gradients: Whether the descent may use true gradients.
        population: An optimiser in place of CMA-ES, such as `default_swarm()`.

    >>> jswarm.default_optimizer(np.zeros(5), evaluations=2000).stage_names
    ('cma', 'axes', 'descent')
    """
    if noisy:
        return population or default_swarm()
    for name, count in (("steps", steps), ("evaluations", evaluations), ("workers", workers)):
        require_count(name, 1 if count is None else count)
    if population is not None and (isinstance(population, Relay) or not isinstance(population, Optimizer)):
        raise ValueError(f"population must be a swarm such as jswarm.default_swarm(), not {type(population).__name__}")
    shared: dict[str, Any] = {name: getattr(population, name, None) for name in SHARED}
    space = jax.eval_shape(lambda: Space.of(params, None, frozen))
    particles = -(-40 // workers) * workers
    budget = min(particles * (steps or evaluations or STEPS), evaluations or math.inf)
    # A search along the axes suits integers and a lone variable. On other losses it must first find a sum.
    by_axes = space.whole is not None or space.dimensions == 1
    stages = [
        CMA(multiple=workers, afresh=True) if population is None else Population(optimizer=population, afresh=True),
        AxisSearch(only_sums=not by_axes),
        Descent(gradients=gradients, trials=workers),
    ]
    opening, cycle = (_axes_first if by_axes else _descent_first)(budget, budget / space.dimensions)
    if constrained and space.whole is not None:
        # Along a constraint, a step in the integers only pays once the reals have followed it.
        cycle = [
            Turn(POPULATION, 0.4),
            *cycle[1:],
            Turn(DESCENT, min(0.7, 250 * space.dimensions / budget), "beside"),
            _FINISH,
        ]
    # Each step of a descent solves for all the constraints at once.
    if not len(space.reals) or constrained > 500:
        stages.pop(DESCENT)
        opening, cycle = ([turn for turn in turns if turn.stage != DESCENT] for turns in (opening, cycle))
    return Relay(stages=tuple(stages), plan=(*opening, *cycle), again=len(opening), particles=particles, **shared)


_POLISH, _FINISH = Turn(DESCENT, 0.5), Turn(DESCENT, 0.5, "best")


def _descent_first(budget: float, each: float) -> tuple[list[Turn], list[Turn]]:
    """The turns that are taken once, and those that repeat. `each` is the budget for each variable."""
    opening = [
        # Nothing else gets far on under 200 evaluations a variable.
        Turn(DESCENT, min(1, max(0.2, 200 / each))),
        Turn(AXES, min(0.8, 0.01 + 140 / each), "best"),
        _FINISH,
        Turn(DESCENT, min(0.3, max(0.05, 500 / budget)), "random"),
        _FINISH,
    ]
    # If a population cannot beat descents from random points, the loss has no funnel, and more of those pay best.
    return opening, [Turn(POPULATION, 0.97), _POLISH, Turn(DESCENT, 0.3, "random", earned=True), _FINISH]


def _axes_first(budget: float, each: float) -> tuple[list[Turn], list[Turn]]:
    opening = [Turn(AXES, min(0.5, 0.01 + 30 / each)), Turn(DESCENT, 0.2, "best")]
    return opening, [Turn(POPULATION, 0.7), _POLISH, Turn(AXES, min(0.5, 0.01 + 20 / each), "best"), _FINISH]
