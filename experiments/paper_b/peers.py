"""evosax's algorithms on the `swarm` trainer's network, batches and compiled loss, at `tune.py`'s best settings."""

import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import PSO, Open_ES

from experiments.paper_b.runs import WATCH_POINTS, accuracy, compiled, error, watched_part
from jswarm.backend.chunks import map_in_chunks
from jswarm.backend.layout import laid_out
from jswarm.models.losses import cross_entropy
from jswarm.training.rows import Rows

# Our 16 particles are scored twice a step, as their bests are scored again.
POPULATION = 32


def evosax_pso(recipe, inertia=0.85, pull=1.5, spread=0.05, one_batch=True):
    """It never scores a best again, so `one_batch` offers it a fixed loss, on 8 times the rows for fewer steps."""

    def begin(key, params, score, steps, inertia, pull, spread):
        algorithm = PSO(POPULATION, params)
        settings = algorithm.default_params.replace(inertia_coeff=inertia, cognitive_coeff=pull, social_coeff=pull)
        noise = jax.vmap(lambda key: optax.tree.random_like(key, params))(jax.random.split(key, POPULATION))
        population = jax.tree.map(lambda leaf, noise: leaf + spread * noise, params, noise)
        return algorithm, settings, algorithm.init(key, population, score(population, 0), settings)

    return _method(
        recipe, begin, lambda algorithm, state: algorithm.get_best_solution(state), one_batch, inertia, pull, spread
    )


def evosax_es(recipe, rate=0.01, spread=0.02):
    """OpenAI's evolution strategy with Adam and a falling rate. Its answer is its mean."""

    def begin(key, params, score, steps, rate, spread):
        adam = optax.chain(optax.adam(optax.linear_schedule(1.0, 0.0, steps)), optax.scale(rate))
        algorithm = Open_ES(POPULATION, params, optimizer=adam, std_schedule=lambda step: spread)
        return algorithm, algorithm.default_params, algorithm.init(key, params, algorithm.default_params)

    return _method(recipe, begin, lambda algorithm, state: algorithm.get_mean(state), False, rate, spread)


def _method(recipe, begin, answer, one_batch, *numbers):
    model, factor = recipe.model, 8 if one_batch else 1
    size, steps = recipe.arguments["batch_size"] * factor, recipe.arguments["steps"] // factor

    @compiled
    def fit(train, watched, key, numbers):
        init_key, start_key, batch_key, loop_key = jax.random.split(key, 4)

        def score(population, step):
            batch = Rows(x=train[0], y=train[1]).minibatch(batch_key, jnp.int32(0 if one_batch else step), size)
            loss = laid_out(lambda params, x, y: cross_entropy(model.apply(params, x), y).mean(), size)
            return map_in_chunks(lambda params: loss(params, batch.x, batch.y), population)

        algorithm, settings, state = begin(start_key, model.init(init_key, train[0][:1]), score, steps, *numbers)

        def generation(state, step):
            ask_key, tell_key = jax.random.split(jax.random.fold_in(loop_key, step))
            population, state = algorithm.ask(ask_key, state, settings)
            return algorithm.tell(tell_key, population, score(population, step), state, settings)[0], None

        def stretch(state, numbers):
            state, _ = jax.lax.scan(generation, state, numbers)
            return state, error(model, answer(algorithm, state), *watched)

        numbered = jnp.arange(steps // WATCH_POINTS * WATCH_POINTS).reshape(WATCH_POINTS, -1)
        state, errors = jax.lax.scan(stretch, state, numbered)
        return answer(algorithm, state), errors

    def run(train, test, seed):
        (variables, errors), seconds = fit(train, watched_part(test), jax.random.key(seed), numbers)
        return {"accuracy": accuracy(model, variables, test), "seconds": seconds, "errors": errors}

    return run
