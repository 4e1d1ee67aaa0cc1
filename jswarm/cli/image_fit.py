"""`jswarm fit` and `jswarm predict` for images."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.stats import binomtest

from jswarm.artifacts.checkpoint import Checkpoint
from jswarm.artifacts.image_model import ImageModel
from jswarm.cli.fit_options import FitOptions, FitReport, ImageOptions
from jswarm.cli.terminal import note, progress_bar
from jswarm.data.images.folder import find_pictures, warn_left_out
from jswarm.data.images.image_set import ImageSet, Part
from jswarm.data.images.sources import IMAGE_SETS, load_images
from jswarm.data.splits import split_rows
from jswarm.pruning.structure import analyse
from jswarm.training.image_recipe import ImageRecipe, image_recipe, prune_and_tune

_TEST_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class _Run:
    model: ImageModel
    losses: np.ndarray
    unpruned: ImageModel


def fit_images(options: FitOptions, asked: ImageOptions, out: Path | None) -> FitReport:
    """Train and score, and fill `out`, if given, with the model and its plots."""
    started = time.perf_counter()
    trainer = _check(options, asked)
    images = _load(options, asked)
    count, height, width, channels = images.train[0].shape
    own_test = bool(images.test_pieces)
    scored_on = "its test images" if own_test else f"a held-out {_TEST_SHARE:.0%} of them"
    note(
        f"{options.source}: {count:,} {'grey' if channels == 1 else 'colour'} images at {height} x {width}, "
        f"{len(images.labels):,} classes; scoring on {scored_on}"
    )
    train = functools.partial(_train, images, options, asked, trainer)
    runs, truths, guesses, unpruned = [], [], [], []
    for seed in range(options.seed, options.seed + (options.seeds or 1)):
        seen, pieces = (images.train, images.test_pieces) if own_test else _split(images.train, seed)
        runs.append(run := train(seen, seed, f"seed-{seed}"))
        y, guessed = _classify(run.model, pieces)
        truths.append(y)
        guesses.append(guessed)
        if asked.prune is not None:
            unpruned.append(np.mean(np.equal(*_classify(run.unpruned, pieces))))
    scores = [float(np.mean(truth == guess)) for truth, guess in zip(truths, guesses, strict=True)]
    # Runs share their test images, so more runs do not narrow this.
    interval = binomtest(round(np.mean(scores) * len(y)), len(y)).proportion_ci(method="wilson")
    summary = {
        "task": "classification",
        "rows": count,
        "features": height * width * channels,
        "classes": list(images.labels),
        "test_rows": len(y),
        "own_test_part": own_test,
        "seeds": len(runs),
        "seed": options.seed,
        "metric": "accuracy",
        "score": float(np.mean(scores)),
        "scores": scores,
        "interval": [float(interval.low), float(interval.high)],
        "trainer": trainer,
        "preset": options.preset,
        **_mean_sizes([run.model for run in runs]),
    }
    if unpruned:
        summary["before_pruning"] = {"score": float(np.mean(unpruned)), **_mean_sizes([run.unpruned for run in runs])}
    if out:
        # The first run is saved, not the best: nothing is chosen on test images.
        (runs[0] if own_test else train(images.train, options.seed, "all-images")).model.write(out)
        _draw(runs, np.concatenate(truths), np.concatenate(guesses), images.labels, out)
    summary["seconds"] = round(time.perf_counter() - started, 2)
    return FitReport(summary, _describe(summary))


def predict_images(folder: Path, inputs: list[Path], probabilities: bool) -> pd.DataFrame:
    """A row for each picture among `inputs`, and for each one under the folders among them."""
    model, files = ImageModel.load(folder), []
    for path in inputs:
        pictures, others = find_pictures(path) if path.is_dir() else ([path], [])
        if not pictures:
            raise ValueError(f"{path} holds no pictures")
        warn_left_out(others)
        files += pictures
    answers: dict[str, Any] = {"file": [str(file) for file in files]}
    if not probabilities:
        return pd.DataFrame(answers | {"prediction": model.predict(files)})
    shares = model.predict_proba(files)
    answers["prediction"] = np.asarray(model.labels)[shares.argmax(axis=1)]
    answers |= {f"probability_{label}": share for label, share in zip(model.labels, shares.round(6).T, strict=True)}
    return pd.DataFrame(answers)


def _check(options: FitOptions, asked: ImageOptions) -> str:
    """Refuses mistakes before any image is read, and returns the trainer's name."""
    trainer = options.trainer or "hybrid"
    if options.model not in (None, "pd-cnn"):
        raise ValueError(f"{options.source!r} is not a table file, and the model for images is pd-cnn")
    if asked.prune is not None and not 0 < asked.prune < 1:
        raise ValueError(f"--prune takes the share of multiply-adds to keep, between 0 and 1, not {asked.prune}")
    if asked.dropout is not None and trainer == "readout":
        raise ValueError("--dropout does not apply to readout, whose ridge term stands for fixed dropout")
    _recipe(options, asked, trainer, (1, 28, 28), classes=2)
    return trainer


def _load(options: FitOptions, asked: ImageOptions) -> ImageSet:
    source: str | Path = options.source
    if options.data_dir and source not in IMAGE_SETS and not Path(source).exists():
        # TFDS keeps a set in a folder of its name too.
        folder = options.data_dir / source
        source = folder if folder.is_dir() and not any(folder.glob("**/dataset_info.json")) else source
    classes = int(asked.classes) if asked.classes and asked.classes.isdecimal() else asked.classes
    writers = None if asked.writers is None else _writers(asked.writers)
    return load_images(source, data_dir=options.data_dir, size=asked.size, classes=classes, writers=writers)


def _writers(text: str) -> int | range:
    first, _, last = text.partition("-")
    if not first.isdecimal() or not (text == first or last.isdecimal()):
        raise ValueError(f"--writers takes a count such as 50, or a range such as 101-150, not {text!r}")
    return range(int(first), int(last) + 1) if last else int(first)


def _split(part: Part, seed: int) -> tuple[Part, Sequence[Part]]:
    x, y = part
    train, test = jax.device_get(split_rows(jax.random.key(seed), y, _TEST_SHARE))
    return (x[train], y[train]), [(x[test], y[test])]


def _classify(model: ImageModel, pieces: Sequence[Part]) -> tuple[np.ndarray, np.ndarray]:
    """The true classes, and the model's."""
    truths, guesses = zip(*((y, model.classify(x)) for x, y in pieces), strict=True)
    return np.concatenate(truths), np.concatenate(guesses)


def _recipe(
    options: FitOptions, asked: ImageOptions, trainer: str, shape: tuple[int, ...], classes: int
) -> ImageRecipe:
    network: dict[str, Any] = {} if asked.dropout is None else {"dropout": asked.dropout}
    length: dict[str, Any] = {"epochs": asked.epochs, "steps": options.steps}
    return image_recipe(
        shape[0], classes, size=(shape[1], shape[2]), trainer=trainer, preset=options.preset, **length, **network
    )


def _train(
    images: ImageSet, options: FitOptions, asked: ImageOptions, trainer: str, data: Part, seed: int, name: str
) -> _Run:
    recipe, key = _recipe(options, asked, trainer, data[0].shape, len(images.labels)), jax.random.key(seed)

    def run(function: Any, name: str, *args: Any) -> Any:
        checkpoint = asked.checkpoint and Checkpoint(asked.checkpoint / f"{name}.safetensors")
        with progress_bar(f"Training {name}", recipe.arguments["steps"]) as show:
            return function(*args, target=asked.stop_at, checkpoint=checkpoint, callback=lambda step, _: show(step))

    fit = run(recipe.train, name, data, key)
    if not math.isfinite(fit.loss):
        raise ValueError(f"training diverged with seed {seed}; try another --trainer or --seed")
    unpruned = model = ImageModel(recipe.model, fit.variables, images.labels, images.preparation)
    if asked.prune is not None:
        small = run(prune_and_tune, f"{name}-pruned", recipe, fit.variables, data, key, asked.prune)
        model = dataclasses.replace(model, network=small.model, variables=small.variables)
    return _Run(model, np.asarray(fit.history["loss"]), unpruned)


def _mean_sizes(models: list[ImageModel]) -> dict[str, float]:
    sizes = []
    for model in models:
        structure = analyse(model.network, model.variables, np.zeros((2, *model.preparation.shape), np.uint8))
        counts = structure.parameters(structure.widths), structure.multiply_adds(structure.widths)
        sizes.append([sum(model.network.maps) + model.network.hidden, *counts])
    return dict(zip(("hidden", "parameters", "multiply_adds"), np.mean(sizes, axis=0).tolist(), strict=True))


def _draw(runs: list[_Run], truth: np.ndarray, guesses: np.ndarray, labels: tuple[str, ...], out: Path) -> None:
    # Matplotlib takes long to import, and most runs draw nothing.
    from jswarm.plots.fits import plot_confusion
    from jswarm.plots.sweeps import plot_bands

    plot_bands({"": np.stack([run.losses for run in runs])}, ylabel="training loss").savefig(out / "convergence.png")
    plot_confusion(truth, guesses, labels).savefig(out / "errors.png")


def _describe(summary: dict[str, Any]) -> list[str]:
    def size(part: dict[str, Any]) -> str:
        return f"{part['parameters']:,.0f} parameters, {part['multiply_adds']:,.0f} multiply-adds"

    (low, high), scores = summary["interval"], summary["scores"]
    lines = [f"Accuracy {summary['score']:.2%} on {summary['test_rows']:,} test images (95%: {low:.2%} to {high:.2%})"]
    if len(scores) > 1:
        lines.append(f"That is the mean of {len(scores)} runs, from {min(scores):.2%} to {max(scores):.2%}")
    lines.append(f"PD-CNN, {summary['trainer']} trainer: {size(summary)}; {summary['seconds']:.0f} s")
    if before := summary.get("before_pruning"):
        lines.append(f"Before pruning: {before['score']:.2%}, {size(before)}")
    return lines
