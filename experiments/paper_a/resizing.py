"""Other ways to find a hidden layer's size, which the paper names but does not run. Each is our reading.

All use the paper's loss, trainer and budget: train, and every so often let a rule change the hidden layer.
"""

from typing import Any

import jax
import jax.numpy as jnp

from experiments.paper_a.setting import PAPER
from jswarm.core.driver import Stopping
from jswarm.core.struct import Struct, static
from jswarm.models.network import unpack
from jswarm.pruning.cut import cut, cut_pair
from jswarm.pruning.structure import analyse
from jswarm.training.job import Training

INTERVAL = 50
# Training has levelled off when the error falls by less than this share in an interval.
LEVELLED = 0.01


class Layer(Struct):
    """A network, and which of its hidden units exist."""

    variables: Any
    alive: jax.Array


class Moment(Struct):
    """What a rule sees. `error` gives the paper's E of a layer on the training rows."""

    key: jax.Array
    layer: Layer
    x: jax.Array
    levelled: jax.Array
    structure: Any = static()
    error: Any = static()

    def edited(self, method, *arguments, **options):
        variables, (alive,) = method(
            self.structure, self.layer.variables, (self.layer.alive,), self.x, *arguments, **options
        )
        return Layer(variables=variables, alive=alive)

    @property
    def good_enough(self):
        return self.error(self.layer) < PAPER.cut_below

    @property
    def needs_a_unit(self):
        return self.levelled & ~self.good_enough & ~self.layer.alive.all()


def choose(condition, first, second):
    return jax.tree.map(lambda one, other: jnp.where(condition, one, other), first, second)


def with_new_unit(layer, kernel, bias, outgoing):
    unit, params = jnp.argmin(layer.alive), layer.variables["params"]
    first, second = params["Dense_0"], params["Dense_1"]
    first = {"kernel": first["kernel"].at[:, unit].set(kernel), "bias": first["bias"].at[unit].set(bias)}
    second = {**second, "kernel": second["kernel"].at[unit].set(outgoing)}
    return Layer(variables={"params": {"Dense_0": first, "Dense_1": second}}, alive=layer.alive.at[unit].set(True))


def by_sensitivity(moment):
    """Whenever E is below e1, drop the unit whose removal changes the outputs least to first order."""
    smaller = moment.edited(cut, [moment.layer.alive.sum() - 1], criterion="sensitivity", compensate=False)
    return choose(moment.good_enough, smaller, moment.layer)


def by_magnitude(moment):
    """Whenever E is below e1, drop the unit with the smallest weights. It goes with training under weight decay."""
    smaller = moment.edited(cut, [moment.layer.alive.sum() - 1], criterion="magnitude", compensate=False)
    return choose(moment.good_enough, smaller, moment.layer)


def by_growing(moment):
    """Add a random unit whenever training levels off above e1."""
    weights = jax.random.uniform(moment.key, (moment.x.shape[1] + 1,), minval=-1, maxval=1)
    return choose(moment.needs_a_unit, with_new_unit(moment.layer, weights[1:], weights[0], 0.0), moment.layer)


def by_merging_and_growing(moment):
    """Merge a correlated pair if that costs almost nothing; otherwise split a unit when training levels off."""
    merged = moment.edited(cut_pair, PAPER.merge_above, PAPER.fold_below)
    harmless = moment.error(merged) < jnp.maximum((1 + LEVELLED) * moment.error(moment.layer), PAPER.cut_below)
    merges = (merged.alive != moment.layer.alive).any() & harmless & (moment.levelled | moment.good_enough)

    params = moment.layer.variables["params"]
    parent = jax.random.choice(moment.key, len(merged.alive), p=moment.layer.alive.astype(float))
    half = params["Dense_1"]["kernel"][parent] / 2
    halved = {**params, "Dense_1": {**params["Dense_1"], "kernel": params["Dense_1"]["kernel"].at[parent].set(half)}}
    incoming = params["Dense_0"]["kernel"][:, parent], params["Dense_0"]["bias"][parent]
    split = with_new_unit(moment.layer.replace(variables={"params": halved}), *incoming, half)
    return choose(merges, merged, choose(moment.needs_a_unit, split, moment.layer))


def train_and_resize(problem, training, key, optimizer, rule, units, weight_decay=None):
    """Train from `units` hidden units under `rule`. Returns the layer and the evaluations made.

    The layer is the smallest that was below e1, or the last if none was.
    """
    unused = {"batch_size": None, "weight_decay": None, "frozen": False, "augment": None}
    job = Training.of(unpack(problem.model), training, key, optimizer, None, loss=PAPER.loss, **unused)
    structure = analyse(problem.model, job.shapes.value, training[0])
    key, start = job.replace(stopping=Stopping(steps=problem.steps)).start()
    state = start.trainer

    def task_of(alive):
        restrict = jax.tree_util.Partial(lambda alive, variables: structure.mask(variables, (alive,)), alive)
        return job.task.replace(restrict=restrict, weight_decay=weight_decay)

    def error(layer):
        return task_of(layer.alive).evaluate(layer.variables, job.task.data)

    def one_round(carry, number):
        state, alive, error_before, kept = carry
        train_key, rule_key, restart_key = jax.random.split(jax.random.fold_in(key, number), 3)
        task = task_of(alive)
        step_keys = jax.random.split(train_key, INTERVAL)
        state, record = jax.lax.scan(lambda state, key: job.trainer.step(key, task, state), state, step_keys)
        layer = Layer(variables=task.restricted(job.trainer.variables(key, task, state)), alive=alive)
        error_now = error(layer)
        improves = (error_now < PAPER.cut_below) & (alive.sum() <= kept.alive.sum())
        kept = choose(improves | ~(error(kept) < PAPER.cut_below), layer, kept)

        levelled = error_now > (1 - LEVELLED) * error_before
        new = rule(
            Moment(key=rule_key, layer=layer, x=training[0], structure=structure, error=error, levelled=levelled)
        )
        changed = (new.alive != alive).any()
        fresh = job.trainer.restart(restart_key, task_of(new.alive), state, new.variables, PAPER.radius)
        carry = choose(changed, fresh, state), new.alive, jnp.where(changed, jnp.inf, error_now), kept
        return carry, record["evaluations"][-1]

    alive = jnp.arange(structure.widths[0]) < units
    first = Layer(variables=job.trainer.variables(key, job.task, state), alive=alive)
    rounds = problem.steps // INTERVAL
    (*_, kept), evaluations = jax.lax.scan(one_round, (state, alive, jnp.inf, first), jnp.arange(rounds))
    return kept, evaluations[-1]
