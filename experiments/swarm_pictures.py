"""The pictures of docs/swarms.md: uv run python -m experiments.swarm_pictures"""

import jax
import jax.numpy as jnp

import jswarm
from jswarm.plots.figures import new_figure


def run(key, optimizer):
    valley = jswarm.shifted("rosenbrock", key, 10, rotate=True)
    return jswarm.minimize(valley, jnp.zeros(10), key, optimizer=optimizer, bounds=(-5, 5), evaluations=30_000)


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 16)
    optimizers = {"default_swarm": jswarm.default_swarm(), "pso": jswarm.pso(), "smpso": jswarm.smpso()}
    results = {name: jax.vmap(run, (0, None))(keys, optimizer) for name, optimizer in optimizers.items()}
    figure = new_figure(9, 3.4)
    for axes, curve in zip(figure.subplots(1, 2), ("loss", "diversity"), strict=True):
        jswarm.plot_history(results, curve, axes=axes)
    figure.suptitle("A shifted, rotated Rosenbrock function in 10 dimensions, 16 seeds")
    figure.savefig("docs/images/swarm-history.png")

    ackley = jswarm.shifted("ackley", keys[0], 2, within=2)
    settings = {"optimizer": jswarm.pso(bounds=(-5, 5)), "steps": 30, "keep_positions": True}
    result = jswarm.minimize(ackley, jnp.zeros(2), keys[0], **settings)
    jswarm.animate_swarm(result, ackley).save("docs/images/swarm.gif", writer="pillow", dpi=70)
