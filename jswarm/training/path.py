"""The train-and-prune loop. Inside it a cut is a mask, so one compiled program serves every seed."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.backend.compiling import call_compiled, for_steps
from jswarm.core.branching import repeat_while, when
from jswarm.core.loop import Record, Run, Stopping, advance
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Keyed
from jswarm.models.network import Network, Variables
from jswarm.pruning.cut import cut, cut_pair
from jswarm.pruning.structure import Structure, analyse
from jswarm.training.job import Job, make_job
from jswarm.training.outcome import Path, PrunedFit, Stage
from jswarm.training.recipe import Recipe, named_trainer, recipe_for
from jswarm.training.task import Task

# Statistics from this many rows choose units as well as those from more.
_SAMPLE_ROWS = 4096


class _Round(Struct):
    """The loop's state between two chances to cut."""

    run: Run
    masks: tuple[jax.Array, ...]
    cuts: jax.Array
    stages: Stage
    done: jax.Array


class _Loop(Struct):
    job: Job
    recipe: Recipe
    structure: Structure = static()
    sample: jax.Array

    @property
    def stage_count(self) -> int:
        if self.recipe.criterion == "thresholds":
            return 1 + sum(width - 1 for width in self.structure.widths)
        return len(self.recipe.schedule(self.structure.widths))

    def task(self, masks: tuple[jax.Array, ...]) -> Task:
        restrict = jax.tree_util.Partial(_masked, _Masks(structure=self.structure, masks=masks))
        return self.job.task.replace(restrict=restrict)

    def next_chance(self, state: _Round) -> jax.Array:
        """The step at which this round ends."""
        recipe, taken = self.recipe, state.run.taken
        if recipe.interval is not None:
            return jnp.minimum(taken + recipe.interval, recipe.steps)
        shared = (recipe.steps - taken) // (self.stage_count - state.cuts)
        opening = jnp.where(taken == 0, int(recipe.first_share * recipe.steps), 0)
        return taken + jnp.maximum(jnp.maximum(shared, opening), 1)

    def round(self, state: _Round) -> _Round:
        recipe, trainer, task = self.recipe, self.job.trainer, self.task(state.masks)
        stopping = Stopping(target=recipe.stop_below, patience=recipe.patience)
        run = state.run.resumed(state.run.state)
        run = advance(
            run, lambda key, old: _step(self.job, task, key, old), stopping, self.next_chance(state), trainer.cost
        )
        key = jax.random.fold_in(run.key, recipe.steps + run.taken)
        variables = task.restricted(trainer.variables(key, task, run.state))
        stage = self.stage(task, variables, state.masks, run.taken)
        stages = jax.tree.map(lambda all, one: all.at[state.cuts].set(one), state.stages, stage)

        loss = run.history["loss"][run.taken - 1]
        reached = jnp.array(False) if recipe.stop_below is None else loss <= recipe.stop_below
        spent = run.taken >= recipe.steps
        due = ~spent & (state.cuts + 1 < self.stage_count) & (~reached | recipe.cut_before_stop)
        if recipe.cut_below is not None:
            due &= loss < recipe.cut_below
        after = state.replace(run=run, stages=stages)
        if self.stage_count > 1:
            after = when(due, lambda after: self.after_cut(key, after, variables), after)
        return after.replace(done=spent | (reached & (after.cuts == state.cuts)))

    def after_cut(self, key: jax.Array, state: _Round, variables: Variables) -> _Round:
        recipe, (cut_key, restart_key) = self.recipe, jax.random.split(key)
        network = self.structure, variables, state.masks, self.sample
        if recipe.criterion == "thresholds":
            # h2 bounds a sum over all the rows.
            fold_below = recipe.fold_below * len(self.sample) / len(self.job.task.data)
            variables, masks = cut_pair(*network, recipe.merge_above, fold_below, recipe.absolute, recipe.compensate)
        else:
            widths = jnp.array(recipe.schedule(self.structure.widths))[state.cuts + 1]
            variables, masks = cut(
                *network, widths, criterion=recipe.criterion, compensate=recipe.compensate, key=cut_key
            )

        def go_on(state: _Round) -> _Round:
            fresh = self.job.trainer.restart(restart_key, self.task(masks), state.run.state, variables, recipe.radius)
            return state.replace(run=state.run.replace(state=fresh), masks=masks, cuts=state.cuts + 1)

        return when(_widths(masks).sum() < _widths(state.masks).sum(), go_on, state)

    def stage(self, task: Task, variables: Variables, masks: tuple[jax.Array, ...], step: jax.Array) -> Stage:
        widths, validation = _widths(masks), self.job.validation
        return Stage(
            variables=variables,
            masks=masks,
            widths=widths,
            parameters=jnp.asarray(self.structure.parameters(widths), jnp.int32),
            loss=task.evaluate(variables, task.data),
            validation_loss=None if validation is None else task.evaluate(variables, validation),
            step=step,
        )

    def choose(self, stages: Stage, cuts: jax.Array) -> jax.Array:
        """The smallest network that is as good as the best, judged on training or validation rows only."""
        if self.recipe.pick == "last":
            return cuts
        if stages.validation_loss is not None:
            losses = jnp.where(jnp.isnan(stages.validation_loss), jnp.inf, stages.validation_loss)
            equal = losses <= losses.min() + self.recipe.tolerance * jnp.abs(losses.min())
            return jnp.max(jnp.where(equal, jnp.arange(len(losses)), 0))
        data = self.job.task.data
        rows = len(data) if data.weights is None else jnp.sum(data.weights > 0)
        # The log-likelihood of a row, as in Akaike's criterion.
        misfit = jnp.log(stages.loss + 1e-6) / 2 if self.job.task.loss == "mse" else stages.loss
        charged = rows * misfit + self.recipe.price * stages.parameters
        return jnp.argmin(jnp.where(jnp.isnan(charged), jnp.inf, charged))


class _Masks(Struct):
    structure: Structure = static()
    masks: tuple[jax.Array, ...]


def _masked(masks: _Masks, variables: Variables) -> Variables:
    return masks.structure.mask(variables, masks.masks)


def _widths(masks: tuple[jax.Array, ...]) -> jax.Array:
    return jnp.array([mask.sum() for mask in masks], jnp.int32)


@jax.jit
def _step(job: Job, task: Task, key: jax.Array, state: Any) -> tuple[Any, Record]:
    return job.trainer.step(key, task, state)


def _walk(loop: _Loop) -> tuple[Stage, jax.Array, jax.Array, Run]:
    job, trained, key = loop.job.begin(loop.recipe.steps)
    loop, masks, zero = loop.replace(job=job), loop.structure.all_kept(), jnp.int32(0)
    masks = tuple(map(jnp.asarray, masks))
    task = loop.task(masks)
    run = Run.start(key, trained, jax.eval_shape(_step, job, task, key, trained)[1], loop.recipe.steps)
    shapes = jax.eval_shape(lambda: loop.stage(task, job.trainer.variables(key, task, trained), masks, zero))
    stages = jax.tree.map(lambda leaf: jnp.zeros((loop.stage_count, *leaf.shape), leaf.dtype), shapes)
    unreached = stages.loss + jnp.inf
    stages = stages.replace(loss=unreached, validation_loss=None if job.validation is None else unreached)
    state = _Round(run=run, masks=masks, cuts=zero, stages=stages, done=jnp.array(False))
    state = repeat_while(lambda state: ~state.done, loop.round, state)
    run = state.run.replace(history=state.run.full_history(), state=None)
    return state.stages, state.cuts, loop.choose(state.stages, state.cuts), run


def prune_path(
    model: Any,
    data: tuple[Any, ...],
    key: jax.Array,
    *,
    optimizer: Any = "smpso",
    preset: str | Recipe = "default",
    variables: Variables | None = None,
    validation: tuple[Any, ...] | None = None,
    batch_size: int | None = None,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Path:
    """Trains, cuts and trains on, keeping the network at every width. It works under `jit`, `vmap` and `sweep`.

    Args:
        model: A Flax module, as wide as it may ever need to be.
        data: (x, y), or (x, y, weights).
        key: A random key.
        optimizer: As in `train`, or "smpso", "pso", "gradient" or "hybrid" for that trainer as the preset has it.
        preset: "default", "paper" (Tu, Zhan and Han's loop), or a `Recipe`.
        variables: A warm start.
        validation: Held-out (x, y) on which to choose the width. Never pass the test rows.
        batch_size: Rows a step; by default all.
        train_kwargs: As in `train`.
        eval_kwargs: As in `train`.
        **settings: Changes to the preset: any field of `Recipe`, such as `steps`, `loss` or `weight_decay`.
    """
    recipe, network = recipe_for(preset, **settings), Network.of(model, train_kwargs, eval_kwargs)
    if isinstance(optimizer, str):
        optimizer = named_trainer(optimizer, preset if isinstance(preset, str) else "default")
    job = make_job(
        network,
        data,
        key,
        optimizer=optimizer,
        loss=recipe.loss,
        variables=variables,
        validation=validation,
        batch_size=batch_size,
        weight_decay=recipe.weight_decay,
    )
    sample = _sample(job.task.data)
    structure = _analysed(network, job.shapes, jax.ShapeDtypeStruct(sample.shape, sample.dtype))
    loop = _Loop(job=job, recipe=recipe.replace(loss=None), structure=structure, sample=sample)
    stages, cuts, chosen, run = call_compiled(_walk, loop, options=for_steps(job.step_bytes))
    return Path(
        network=network, sample=sample, stages=stages, cuts=cuts, chosen=chosen, history=run.history, steps=run.taken
    )


@jax.jit
def _sample(data: Any) -> jax.Array:
    """Rows spread evenly over those that have weight."""
    count = min(len(data), _SAMPLE_ROWS)
    if data.weights is None:
        return data.x[(jnp.arange(count) * (len(data) / count)).astype(int)]
    (weighted,) = jnp.nonzero(data.weights > 0, size=len(data))
    return data.x[weighted[(jnp.arange(count) * (jnp.sum(data.weights > 0) / count)).astype(int)]]


@functools.lru_cache(maxsize=64)
def _analysed(network: Network, shapes: Keyed, x: jax.ShapeDtypeStruct) -> Structure:
    return analyse(network, shapes.value, x)


def train_and_prune(model: Any, data: tuple[Any, ...], key: jax.Array, **settings: Any) -> PrunedFit:
    """The smallest network that does the job: `prune_path(...).shrink()`, with the same arguments."""
    return prune_path(model, data, key, **settings).shrink()
