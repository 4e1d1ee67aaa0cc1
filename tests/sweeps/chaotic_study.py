"""A study in which any change of rounding changes the result. As a script: FOLDER SEEDS [stall]."""

import sys
import time

import jax
import jax.numpy as jnp

import jswarm

GRID = {"gain": [2.0, 3.0]}


def run(key, gain):
    weights = jax.random.normal(key, (9, 9))
    curve = jax.lax.fori_loop(0, 300, lambda _, x: jnp.sin(gain * weights @ x), jnp.ones(9))
    return {"end": curve.sum(), "curve": curve}


def stall(done, total):
    """Wait to be killed, once half is saved."""
    if done >= total / 2:
        print(done, flush=True)
        time.sleep(60)


if __name__ == "__main__":
    folder, seeds, *mode = sys.argv[1:]
    print(jax.device_count(), flush=True)
    jswarm.sweep(run, int(seeds), GRID, out=folder, progress=stall if mode else None)
