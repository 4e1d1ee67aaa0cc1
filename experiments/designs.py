"""`minimize` beside SciPy's differential evolution on problems with short budgets, constraints or integers.

    uv run --group benchmark python -m experiments.designs [problems | mixed | large]

All is in float64, and with no gradients but in `large`. Differential evolution gets the best of three settings for each
problem and budget, chosen on the very runs that are reported.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jswarm
from experiments import design_peers as peers

TARGETS = np.logspace(2, -8, 51)


def space_of(ranges, seed):
    """The variables, at a random start, as differential evolution has."""
    rng = np.random.default_rng(seed)
    return [
        jswarm.integer(low, high, start=rng.integers(low, high + 1))
        if isinstance(low, int)
        else jswarm.real(low, high, start=rng.uniform(low, high))
        for low, high in ranges
    ]


class Current:
    """COCO's problem in hand. One object serves all, so that JAX compiles once for each budget."""

    function = None

    def __call__(self, points):
        return np.reshape([self.function(x)[0] for x in np.reshape(points, (-1, points.shape[-1]))], points.shape[:-1])


CURRENT = Current()


def run_traced(function, ranges, budget):
    """The loss for each seed, or infinity if it is not feasible."""
    constrained = len(function(np.mean(ranges, axis=1))[1])

    @jax.jit
    def run(key, space):
        result = jswarm.minimize(
            lambda x: function(jnp.array(x, float))[0],
            space,
            key,
            optimizer=jswarm.default_optimizer(space, evaluations=budget, constrained=constrained, gradients=False),
            evaluations=budget,
            constraints=(lambda x: function(jnp.array(x, float))[1]) if constrained else None,
        )
        return jnp.where(result.violation == 0, result.loss, jnp.inf)

    return [float(run(jax.random.key(seed), space_of(ranges, seed))) for seed in range(peers.SEEDS)]


def run_coco(function, ranges, budget, seed):
    def loss(x):
        shape = jax.ShapeDtypeStruct((), float)
        return jax.pure_callback(CURRENT, shape, jnp.array(x, float), vmap_method="expand_dims")

    CURRENT.function, space = function, space_of(ranges, seed)
    return float(jswarm.minimize(loss, space, jax.random.key(seed), evaluations=budget, target=TARGETS[-1]).loss)


def problems():
    rows = []
    for name, (function, ranges, budgets, known) in peers.PROBLEMS.items():
        for column, budget in enumerate(budgets):
            ours = run_traced(function, ranges, budget)
            theirs = min(peers.scipy_on(name)[:, :, column], key=np.median)
            rows.append((name, budget, known, np.median(ours), max(ours), np.median(theirs), max(theirs)))
    columns = ["problem", "evaluations", "best known", "jswarm", "its worst", "SciPy", "its worst"]
    print(pd.DataFrame(rows, columns=columns).to_string(index=False, float_format="{:.14g}".format))
    print(
        "Optuna's TPE on Hartmann-6:", np.median(peers.tpe_on_hartmann(), axis=0), peers.tpe_on_hartmann().max(axis=0)
    )


def mixed():
    def share(errors):
        return 100 * np.mean(errors[..., None] <= TARGETS)

    for column, budget in enumerate(peers.MIXED_BUDGETS):
        ours = np.array([run_coco(*problem, budget, seed) for seed, problem in enumerate(peers.mixed_suite())])
        theirs = max(peers.scipy_on_mixed()[:, :, column], key=share)
        medians = [np.median(np.maximum(errors, TARGETS[-1]).reshape(24, -1), axis=1) for errors in (ours, theirs)]
        # Two runs that find the same local minimum differ in their last digits.
        tied = np.isclose(*medians, rtol=1e-6, atol=0)
        print(
            f"{budget}: targets {share(ours):.1f}% against {share(theirs):.1f}%; median error {np.median(ours):.3g} "
            f"against {np.median(theirs):.3g}; by function {np.sum(~tied & np.less(*medians))} wins, "
            f"{tied.sum()} ties, and losses on {1 + np.flatnonzero(~tied & np.greater(*medians))}"
        )


def large():
    """Traced, in float32, with every default."""

    def rosenbrock(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def valley(x):
        return jnp.sum(jnp.logspace(0, 3, len(x)) * (x - 1) ** 2)

    with jax.enable_x64(False):
        for loss, dimensions, budget in ((rosenbrock, 1000, {}), (valley, 100_000, {"evaluations": 1000})):
            began = time.process_time()
            result = jswarm.minimize(loss, jnp.zeros(dimensions), jax.random.key(0), target=1e-4, **budget)
            print(
                f"{loss.__name__}, {dimensions}: {result.loss:.2g} by {result.stage} after {result.evaluations} "
                f"evaluations, {result.gradients} with gradients; {time.process_time() - began:.0f} CPU s"
            )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for part in sys.argv[1:] or ["problems", "mixed", "large"]:
        {"problems": problems, "mixed": mixed, "large": large}[part]()
