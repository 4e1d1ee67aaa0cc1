"""Every rule that chooses among the widths of a path. None of them sees a test row.

Losses come in the order of the stages, from the widest. A stage that diverged or was not reached is never chosen.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# What counts as no worse than the best: a share of it, a difference, and a number of standard errors.
SHARE, _DIFFERENCE, _ERRORS = 0.025, 0.002, 0.5


def narrowest_within[Losses: (jax.Array, np.ndarray)](losses: Losses, tolerance: ArrayLike = SHARE) -> Losses:
    """The last stage whose loss is above the lowest by at most this share of it. NumPy losses compile nothing."""
    xp = losses.__array_namespace__()
    losses = xp.where(xp.isnan(losses), xp.inf, losses)
    as_good = losses <= losses.min() + tolerance * xp.abs(losses.min())
    return xp.max(xp.where(as_good, xp.arange(len(losses)), 0))


def best_at_price(
    losses: jax.Array, parameters: jax.Array, rows: ArrayLike, price: ArrayLike, *, squared_error: bool
) -> jax.Array:
    """The stage with the lowest summed training loss once each parameter is charged, as in Akaike's criterion."""
    misfit = jnp.log(losses + 1e-6) / 2 if squared_error else losses
    charged = rows * misfit + price * parameters
    return jnp.argmin(jnp.where(jnp.isnan(charged), jnp.inf, charged))


def narrowest_within_noise(errors: np.ndarray) -> tuple[int, int]:
    """The path and the stage of the narrowest network that validation rows cannot tell from the best.

    `errors` is (paths, stages, rows), with the paths in order of rising weight decay. Where one unit will do, it
    gets the most decay that will do.
    """
    errors = np.nan_to_num(errors, nan=1e30)
    means = errors.mean(axis=-1)
    gaps = errors - errors[np.unravel_index(means.argmin(), means.shape)]
    noise = _ERRORS * gaps.std(axis=-1) / np.sqrt(errors.shape[-1])
    # The best of many is partly lucky, so the last stage, which is almost a linear model, gets more of the doubt.
    noise[:, -1] *= 2
    as_good = gaps.mean(axis=-1) <= np.maximum(noise, max(_DIFFERENCE, SHARE / 2 * means.min()))
    if as_good[:, -1].any():
        return int(np.flatnonzero(as_good[:, -1])[-1]), means.shape[1] - 1
    stage = int(np.flatnonzero(as_good.any(axis=0))[-1])
    return int(means[:, stage].argmin()), stage
