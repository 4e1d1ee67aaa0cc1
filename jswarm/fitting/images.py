"""From labelled images to a scored PD-CNN: the code behind `jswarm fit` on images."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.stats import binomtest

from jswarm.artifacts.checkpoint import Checkpoint
from jswarm.artifacts.image_model import ImageModel
from jswarm.data.images.image_set import ImageSet, Labelled
from jswarm.data.splits import split_groups
from jswarm.pruning.structure import analyse
from jswarm.training.image_recipe import ImageRecipe, image_recipe, prune_and_tune

TEST_SHARE = 0.2
MOST_STEPS = 10_000_000

type ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[float], None]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """The options of `jswarm fit` for training on images. Mistakes are refused before any image is read."""

    trainer: str = "hybrid"
    preset: str = "default"
    steps: int | None = None
    epochs: float | None = None
    stop_at: float | None = None
    dropout: str | None = None
    prune: float | None = None
    checkpoint: Path | None = None

    def __post_init__(self) -> None:
        if self.prune is not None and not 0 < self.prune < 1:
            raise ValueError(f"--prune takes the share of multiply-adds to keep, between 0 and 1, not {self.prune}")
        if self.dropout is not None and self.trainer == "readout":
            raise ValueError("--dropout does not apply to readout, whose ridge term stands for fixed dropout")
        if self.epochs is not None and self.epochs > MOST_STEPS:
            raise ValueError(f"--epochs {self.epochs:g} would take more than {MOST_STEPS:,} steps")
        if self.stop_at is not None and not 0 <= self.stop_at < math.inf:
            raise ValueError(f"--stop-at takes a loss of at least 0, not {self.stop_at}")
        self.recipe((1, 28, 28), classes=2)

    def recipe(self, shape: tuple[int, ...], classes: int) -> ImageRecipe:
        """The network and its training, for images of this shape: (count, height, width, ...)."""
        chosen = {name: getattr(self, name) for name in ("trainer", "preset", "epochs", "steps", "dropout")}
        given = {name: value for name, value in chosen.items() if value is not None}
        recipe = image_recipe(shape[0], classes, size=(shape[1], shape[2]), **given)
        if recipe.arguments["steps"] > MOST_STEPS:
            raise ValueError(f"--epochs {self.epochs:g} would take more than {MOST_STEPS:,} steps")
        return recipe


@dataclasses.dataclass(frozen=True)
class ImageScores:
    """What `--json` prints; the first seed's model; each seed's losses; and all their test images' classes."""

    summary: dict[str, Any]
    model: ImageModel
    losses: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray


def score_images(images: ImageSet, settings: ImageSettings, seeds: range, progress: ProgressBar) -> ImageScores:
    """Train for each seed, and score on the set's own test part, or else on a split."""
    runs, classes = [], []
    for seed in seeds:
        seen, pieces = (images.train, images.test_pieces) if images.test_pieces else _split(images.train, seed)
        runs.append(train_images(dataclasses.replace(images, train=seen), settings, seed, progress, f"seed-{seed}"))
        # A large set reads each piece from its files, so all the models see it while it is there.
        classes.append(np.hstack([[y, *(model.classify(x) for model in runs[-1][0])] for x, y in pieces]))
    scores = np.array([(found[1:] == found[0]).mean(axis=1) for found in classes])
    figures = [
        {"score": float(scores[:, place].mean()), **_mean_sizes(models)}
        for place, models in enumerate(zip(*(models for models, _ in runs), strict=True))
    ]
    tested = classes[0].shape[1]
    # Runs share their test images, so more runs do not narrow this.
    interval = binomtest(round(figures[0]["score"] * tested), tested).proportion_ci(method="wilson")
    summary = {
        "task": "classification",
        "rows": len(images.train[0]),
        "features": math.prod(images.preparation.shape),
        "classes": list(images.labels),
        "test_rows": tested,
        "own_test_part": bool(images.test_pieces),
        "seeds": len(seeds),
        "seed": seeds[0],
        "metric": "accuracy",
        **figures[0],
        "scores": scores[:, 0].tolist(),
        "interval": [float(interval.low), float(interval.high)],
        "trainer": settings.trainer,
        "preset": settings.preset,
        **({} if settings.prune is None else {"before_pruning": figures[1]}),
    }
    return ImageScores(summary, runs[0][0][0], np.stack([losses for _, losses in runs]), *np.hstack(classes)[:2])


def train_images(
    images: ImageSet, settings: ImageSettings, seed: int, progress: ProgressBar, name: str
) -> tuple[list[ImageModel], np.ndarray]:
    """The trained model, followed by the whole one if it is pruned; and the loss at each step."""
    data, key = images.train, jax.random.key(seed)
    recipe = settings.recipe(data[0].shape, len(images.labels))

    def run(function: Callable[..., Any], name: str, *args: Any) -> Any:
        checkpoint = settings.checkpoint and Checkpoint(settings.checkpoint / f"{name}.safetensors")
        with progress(f"Training {name}", recipe.arguments["steps"]) as show:
            return function(*args, target=settings.stop_at, checkpoint=checkpoint, callback=lambda step, _: show(step))

    fits = [fit := run(recipe.train, name, data, key)]
    if not math.isfinite(fit.loss):
        raise ValueError(f"training diverged with seed {seed}; try another --trainer or --seed")
    if settings.prune is not None:
        fits.insert(0, run(prune_and_tune, f"{name}-pruned", recipe, fit.variables, data, key, settings.prune))
    models = [
        ImageModel(getattr(one, "model", recipe.model), one.variables, images.labels, images.preparation)
        for one in fits
    ]
    return models, np.asarray(fit.history["loss"])


def _split(part: Labelled, seed: int) -> tuple[Labelled, Sequence[Labelled]]:
    """A stratified split that keeps copies of a picture together, unless there is hardly anything but copies."""
    x, y = part
    firsts: dict[bytes, int] = {}
    originals = np.array([firsts.setdefault(hashlib.blake2b(image).digest(), row) for row, image in enumerate(x)])
    groups = originals if len(firsts) >= 10 else np.arange(len(y))
    order, count = jax.device_get(split_groups(jax.random.key(seed), y, groups, TEST_SHARE))
    return (x[order[:count]], y[order[:count]]), [(x[order[count:]], y[order[count:]])]


def _mean_sizes(models: Sequence[ImageModel]) -> dict[str, float]:
    sizes = []
    for model in models:
        structure = analyse(model.network, model.variables, np.zeros((2, *model.preparation.shape), np.uint8))
        counts = structure.parameters(structure.widths), structure.multiply_adds(structure.widths)
        sizes.append([sum(model.network.maps) + model.network.hidden, *counts])
    return dict(zip(("hidden", "parameters", "multiply_adds"), np.mean(sizes, axis=0).tolist(), strict=True))
