"""`minimize` for a loss in plain Python: the optimiser asks and is told in float64, and workers do the scoring."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jswarm.core.driver import Callback, Stopping
from jswarm.core.keys import fast_key
from jswarm.core.trees import frozen_flags, is_traced
from jswarm.core.workers import open_pool
from jswarm.swarm.default import default_optimizer
from jswarm.swarm.ledger import Ledger, PlainLoss, as_arrays, in_float64, open_ledger
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.relay import Relay
from jswarm.swarm.result import Result
from jswarm.swarm.state import State
from jswarm.swarm.variables import coded, with_options

EVALUATIONS = 1000
_NO_LIMIT = 2**31 - 1


def minimize_plain(
    loss: PlainLoss,
    params: Any,
    key: jax.Array,
    *,
    workers: Any,
    timeout: float | None,
    progress: bool | None,
    optimizer: Optimizer | None,
    steps: int | None,
    evaluations: int | None,
    target: Any,
    patience: Any,
    bounds: Any,
    frozen: Any,
    noisy: bool,
    keep_positions: bool,
    callback: Callback | None,
    checkpoint: Any,
) -> Result:
    """See `minimize`. A point that is asked for again is answered from the table, and costs none of the budget."""
    if is_traced(params, key):
        raise ValueError("workers call the loss in Python, so they cannot be used under jit or vmap")
    evaluations = EVALUATIONS if steps is None and evaluations is None else evaluations
    stopping = Stopping.of(steps, evaluations, (1, 1), 1, target=target, patience=patience)
    stopping = stopping.replace(steps=steps or _NO_LIMIT)
    params = in_float64(params)
    with open_pool(workers, loss.for_workers(), timeout) as pool:
        pool.warm_up()
        limits = loss.count_limits(params)
        plan: dict[str, Any] = {"steps": steps, "evaluations": evaluations, "workers": pool.slots}
        search = {
            "optimizer": optimizer,
            "params": params,
            "key": key,
            "bounds": bounds,
            "frozen": frozen,
            "noisy": noisy,
        }
        store = checkpoint and checkpoint.evaluations({"loss": loss} | search, plan)
        plan = store.plan if store else plan
        with jax.enable_x64():
            if optimizer is None:
                optimizer = default_optimizer(params, **plan, constrained=limits, noisy=noisy, frozen=frozen)
            optimizer = (optimizer if bounds is None else optimizer.replace(bounds=bounds)).checked(params)
            length = plan["steps"] or max(1, -(-plan["evaluations"] // optimizer.cost_range(noisy)[0]))
            flags = frozen_flags(frozen, coded(params))
            state, seed = _start(optimizer, key, params, length, plan["evaluations"], flags, noisy, limits)
        with open_ledger(loss, pool, evaluations or math.inf, store, progress) as ledger:
            search_with = functools.partial(_search, optimizer, ledger, stopping, limits, keep_positions)
            state, records = search_with(state, int(seed), callback)
    with jax.enable_x64():
        history: dict[str, Any] = {name: np.stack([record[name] for record in records]) for name in records[0]}
        result = jax.device_get(Result.of(optimizer, state, history, np.int32(len(records))))
        result = result.replace(params=with_options(result.params))
    if not noisy:
        # A step that was cut short has scored points of which the optimiser knows nothing yet.
        violation, lowest = ledger.evaluations[best := ledger.best()].rank
        result = result.replace(params=ledger.point(best), loss=np.float64(lowest), violation=np.float64(violation))
    return result.replace(evaluations=np.int32(len(ledger.evaluations)), table=ledger.table())


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _start(
    optimizer: Optimizer,
    key: jax.Array,
    params: Any,
    steps: int,
    budget: int | None,
    frozen: tuple[bool, ...],
    noisy: bool,
    limits: int,
) -> tuple[State, jax.Array]:
    start_key, loop_key = jax.random.split(fast_key(key))
    flags = jax.tree.unflatten(jax.tree.structure(coded(params)), frozen)
    state = optimizer.init(start_key, params, steps, frozen=flags, noisy=noisy, constrained=limits, evaluations=budget)
    return state, jax.random.key_data(loop_key)[0]


def _search(
    optimizer: Optimizer,
    ledger: Ledger,
    stopping: Stopping,
    limits: int,
    keep_positions: bool,
    state: State,
    seed: int,
    callback: Callback | None,
) -> tuple[State, list[dict[str, Any]]]:
    """Rounds of ask and tell until a rule stops them: the last state, and a record for each step."""
    records: list[dict[str, Any]] = []
    lowest, lowest_at = (math.inf, math.inf), 0
    while True:
        # The same for all the rounds of a step: the optimiser's key, and a noisy loss's seed.
        words: Any = np.random.SeedSequence([seed, len(records)]).generate_state(3)
        with jax.enable_x64():
            points = optimizer.ask(state)
        found = ledger.score(points, *([int(words[2] >> 1)] if state.noisy else []))
        losses, values = as_arrays(found, 1, limits)
        with jax.enable_x64():
            key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
            asked, (state, info) = state, optimizer.tell(key, state, losses[:, 0], values if limits else None)
        reached = stopping.target is not None and min(one.rank for one in found) <= (0, stopping.target)
        if not (reached or ledger.spent or int(state.step) > len(records)):
            continue
        record = jax.device_get(info.record()) | {"evaluations": len(ledger.evaluations)}
        if keep_positions:
            record["positions"] = np.asarray((state if isinstance(optimizer, Relay) else asked).positions)
        records.append(record)
        if (now := (record.get("violation", 0), record["loss"])) < lowest or now[0]:
            lowest, lowest_at = now, len(records)
        stalled = stopping.patience is not None and len(records) - lowest_at >= np.asarray(stopping.patience)
        told_to = callback is not None and callback(len(records), record) is True
        if reached or stalled or told_to or ledger.spent or len(records) >= stopping.steps:
            return state, records
