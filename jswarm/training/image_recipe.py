"""A PD-CNN and the arguments of `train` that suit it, for each trainer. All were chosen on validation images."""

import dataclasses
import math
from typing import Any

import jax
import optax

from jswarm.core.trees import require_count
from jswarm.models.augment import Jitter
from jswarm.models.network import Variables
from jswarm.models.pdcnn import PDCNN
from jswarm.pruning.prune import prune
from jswarm.pruning.shrink import Pruned
from jswarm.swarm.pso import Swarm, pso
from jswarm.training.train import Fit, train
from jswarm.training.trainers import check_trainer
from jswarm.training.trainers.hybrid import hybrid
from jswarm.training.trainers.readout import readout

_MOST_STEPS = 10**7
_BATCH, _PARTICLES, _UPDATES = 32, 2, 10
JITTER = Jitter(shift=0.04, degrees=8, zoom=0.08)
_CALIBRATION_ROWS = 2000
_READOUT_FEATURES = 6144
_SHALLOW: dict[str, Any] = {"hidden": 0, "kernels": (5, 5, 1), "normalize": False, "filters": "smooth"}


@dataclasses.dataclass(frozen=True)
class ImageRecipe:
    """A `model`, and the `arguments` of `train` for it."""

    model: PDCNN
    arguments: dict[str, Any]

    def train(self, data: tuple[Any, ...], key: jax.Array, **changes: Any) -> Fit:
        """`jswarm.train` with these arguments; `changes` add to them or replace them."""
        return train(self.model, data, key, **self.arguments | changes)


def image_recipe(
    rows: int,
    classes: int,
    *,
    size: tuple[int, int] = (28, 28),
    trainer: str = "hybrid",
    preset: str = "default",
    epochs: float | None = None,
    steps: int | None = None,
    **network: Any,
) -> ImageRecipe:
    """What `jswarm fit` trains on images.

    Args:
        rows: The number of training images.
        classes: The number of classes.
        size: The height and width of the images.
        trainer: "hybrid"; "gradient", its control, which is Adam alone on as many batches; "readout"; or "swarm".
        preset: "default", or "paper" for sigmoids and squared error at LeNet-5's sizes, without augmentation.
        epochs: Passes over the images, by all particles together where they take gradients. By default 3 for
            60,000 images, and more for fewer.
        steps: The trainer's steps, in place of `epochs`.
        **network: Changes to the `PDCNN`, such as `dropout="adaptive"`.

    >>> jswarm.image_recipe(60_000, 10, trainer="gradient", epochs=1).arguments["steps"]
    1880
    """
    check_trainer(trainer, "images")
    if preset not in ("default", "paper"):
        raise ValueError(f"unknown preset {preset!r}; choose from default, paper")
    if epochs is not None and (steps is not None or not 0 < epochs < math.inf):
        raise ValueError("give epochs, above 0, or steps, but not both")
    require_count("rows", rows)
    require_count("steps", 1 if steps is None else steps)
    if (length := steps or (epochs or 0) * rows / min(_BATCH, rows)) > _MOST_STEPS:
        raise ValueError(
            f"that is {length:.2g} batches, and the most is {_MOST_STEPS:,}: ask for fewer epochs or steps"
        )
    if preset == "paper":
        model, loss = PDCNN.paper(classes, **network), "softmax_mse"
    elif trainer in ("readout", "swarm"):
        model, loss = PDCNN(classes, **_shallow(trainer, rows, size) | network), "cross_entropy"
    else:
        model, loss = PDCNN(classes, **network), "smoothed_cross_entropy"

    def count(batch: int, usual: int) -> int:
        return steps or (usual if epochs is None else math.ceil(epochs * rows / min(batch, rows)))

    arguments: dict[str, Any] = {"loss": loss}
    if trainer == "readout":
        # The fewer the rows, the more ridge they need.
        optimizer = readout(pso(6, spread="model"), dropout=min(40 / rows, 0.1))
        arguments |= {"optimizer": optimizer, "batch_size": 512, "steps": count(512, 10), "frozen": _is_deep}
    elif trainer == "swarm":
        length = count(_BATCH, 2000)
        arguments |= {"optimizer": restless_swarm(length), "batch_size": _BATCH, "steps": length}
    else:
        epochs = epochs or min(max(3 * math.sqrt(60_000 / rows), 3), 100)
        # A whole number of the hybrid's steps, so that its control takes exactly as many gradients.
        shared = _PARTICLES * _UPDATES
        rounds = math.ceil(epochs * rows / (min(_BATCH, rows) * shared))
        arguments |= {"batch_size": _BATCH, "augment": None if preset == "paper" else JITTER}
        if trainer == "hybrid":
            swarm = pso(_PARTICLES, inertia=0.2, cognitive=0.1, social=1.5, neighbourhood="centre")
            arguments["steps"] = steps or rounds
            arguments["optimizer"] = hybrid(swarm, _adam(arguments["steps"] * _UPDATES), _UPDATES)
        else:
            arguments["steps"] = steps or rounds * shared
            arguments["optimizer"] = _adam(arguments["steps"])
    return ImageRecipe(model, arguments)


def prune_and_tune(
    recipe: ImageRecipe, variables: Variables, data: tuple[Any, Any], key: jax.Array, share: float, **changes: Any
) -> Pruned:
    """Cuts the network that `recipe` trained to a `share` of its multiply-adds, then trains it on in the same way."""
    sample_key, train_key = jax.random.split(key)
    x = data[0]
    rows = jax.device_get(jax.random.randint(sample_key, (_CALIBRATION_ROWS,), 0, len(x)))
    small = prune(recipe.model, variables, x if len(x) <= _CALIBRATION_ROWS else x[rows], multiply_adds=float(share))
    fit = dataclasses.replace(recipe, model=small.model).train(data, train_key, variables=small.variables, **changes)
    return dataclasses.replace(small, variables=fit.variables)


def _shallow(trainer: str, rows: int, size: tuple[int, int]) -> dict[str, Any]:
    """Networks without F6. A swarm can afford only a few thousand weights, and least squares thousands of features."""
    if trainer == "swarm":
        return _SHALLOW | {"maps": (4, 8, 16), "rate": 0.0}
    probe = PDCNN(**_SHALLOW, maps=(1, 1, 1))
    variables = jax.eval_shape(probe.init, jax.random.key(0), jax.ShapeDtypeStruct((1, *size), "uint8"))
    places = variables["params"]["output"]["kernel"].shape[0]
    return _SHALLOW | {"maps": (32, 64, max(16, min(_READOUT_FEATURES, 2 * rows) // places)), "pooling": "mean"}


def restless_swarm(steps: int, speed: float = 0.1, social: float = 4.0) -> Swarm:
    """A swarm for noisy losses. It overshoots its centre, so it stays as wide as its falling speed limit allows."""
    limit = optax.linear_schedule(speed, speed / 10, steps)
    return pso(16, inertia=0.7, cognitive=1.0, social=social, max_velocity=limit, spread=speed, neighbourhood="centre")


def _adam(updates: int, peak: float = 8e-3) -> optax.GradientTransformation:
    warm = max(1, updates // 10)
    rise, fall = optax.linear_schedule(peak / 20, peak, warm), optax.linear_schedule(peak, 0, max(1, updates - warm))
    return optax.adamw(optax.join_schedules([rise, fall], [warm]), b2=0.99, weight_decay=0.03)


def _is_deep(path: str) -> bool:
    return path.split("/")[0] in ("C3", "C5", "F6")
