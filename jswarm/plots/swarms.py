"""Pictures of a swarm's run, from the history of `minimize` or `train`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jswarm.plots.figures import COLOURS, new_figure
from jswarm.plots.sweeps import plot_bands

_MOST_FRAMES = 100


def plot_history(results: Any, curve: str = "loss", *, axes: Axes | None = None) -> Figure:
    """A curve of the history, such as "loss" or "diversity", against evaluations, with a band over seeds.

    Args:
        results: What `minimize` or `train` returned, for one key or under `vmap` over many; or a dictionary of those.
        curve: A name in the history.
        axes: Where to draw; by default a new figure.

    Example:
        >>> result = jswarm.minimize(jnp.square, 1.0, key, optimizer=jswarm.pso(), steps=30)
        >>> jswarm.plot_history(result).savefig("history.png")
    """
    histories = {
        name: run.history for name, run in (results if isinstance(results, Mapping) else {"": results}).items()
    }
    for history in histories.values():
        if curve not in history:
            raise ValueError(f"the history has no {curve!r}; it holds {', '.join(history)}")
    curves = {name: np.atleast_2d(history[curve]) for name, history in histories.items()}
    spent = {name: np.atleast_2d(history["evaluations"]).max(axis=0) for name, history in histories.items()}
    return plot_bands(curves, x=spent, xlabel="evaluations", ylabel=curve.replace("_", " "), axes=axes)


def animate_swarm(result: Any, loss: Callable[[Any], Any]) -> FuncAnimation:
    """The particles of a two-dimensional run over the contours of its loss. Save it with `.save("swarm.gif")`.

    Args:
        result: From `minimize(..., keep_positions=True)`.
        loss: A function of a vector of two numbers.

    Example:
        >>> def bowl(x):
        ...     return jnp.sum(x**2)
        >>> result = jswarm.minimize(bowl, jnp.ones(2), key, optimizer=jswarm.pso(5), steps=2, keep_positions=True)
        >>> jswarm.animate_swarm(result, bowl).save("swarm.gif", writer="pillow")
    """
    if "positions" not in result.history or result.history["positions"].shape[2:] != (2,):
        raise ValueError("animate_swarm needs one run of minimize in two dimensions, with keep_positions=True")
    positions = np.asarray(result.history["positions"])[: int(result.steps)]
    seen = np.concatenate([positions[0], positions[-1]])
    low, high = seen.min(axis=0), seen.max(axis=0)
    across, up = np.meshgrid(*np.linspace(low - (high - low) / 10, high + (high - low) / 10, 120).T)
    heights = np.asarray(jax.vmap(jax.vmap(loss))(np.stack([across, up], axis=-1)))

    figure = new_figure(4.2, 4.2)
    axes = figure.subplots()
    # Bands of equal area show a narrow valley as well as a wide bowl.
    levels = np.unique(np.quantile(heights[np.isfinite(heights)], np.linspace(0, 1, 16)))
    axes.contourf(across, up, np.digitize(heights, levels), levels=len(levels), cmap="Blues_r", alpha=0.6)
    dots = axes.scatter(
        positions[0, :, 0], positions[0, :, 1], s=16, color=COLOURS[1], edgecolors="white", linewidths=0.4
    )
    axes.set(xlim=(across.min(), across.max()), ylim=(up.min(), up.max()))

    def draw(step: int) -> list[Any]:
        dots.set_offsets(positions[step])
        axes.set_title(f"step {step + 1}, best loss {float(result.history['loss'][step]):.3g}")
        return [dots]

    frames = np.unique(np.linspace(0, len(positions) - 1, _MOST_FRAMES).astype(int))
    return FuncAnimation(figure, draw, frames=frames.tolist(), interval=100)
