"""Scores, their intervals, and the shift of class scores that serves a metric."""

from typing import Any

import numpy as np

METRICS = {"classification": ("accuracy", "balanced_accuracy", "f1"), "regression": ("r2",)}
_FEWEST_ROWS = 5


def choose_metric(metric: str | None, task: str) -> str:
    """The metric's own name, or the task's default."""
    name = METRICS[task][0] if metric is None else metric.lower().replace("-", "_")
    if name not in METRICS[task]:
        raise ValueError(f"the metric for {task} is {' or '.join(METRICS[task])}, not {metric!r}")
    return name


def score(metric: str, truth: Any, predicted: Any, counts: Any = None, weights: Any = None) -> Any:
    """The metric, where `counts` holds the size of each class in the whole table.

    F1 is that of the rarer of two classes, or else the mean over the classes that occur. Accuracy and R² take
    `weights`, and JAX arrays too.
    """
    xp = truth.__array_namespace__()
    if metric == "accuracy":
        return xp.average(truth == predicted, weights=weights)
    if metric == "r2":
        guesses = predicted, xp.average(truth, weights=weights)
        error, spread = (xp.average((truth - guess) ** 2, weights=weights) for guess in guesses)
        return xp.where(spread > 0, 1 - error / xp.where(spread > 0, spread, 1), error == 0)
    hits, true, claimed = (np.bincount(y, minlength=len(counts)) for y in (truth[truth == predicted], truth, predicted))
    if metric == "balanced_accuracy":
        return float(np.mean(hits[true > 0] / true[true > 0]))
    f1 = 2 * hits / np.maximum(true + claimed, 1)
    return float(f1[rarer_class(counts)] if len(counts) == 2 else f1[true + claimed > 0].mean())


def rarer_class(counts: np.ndarray) -> int:
    """The class of two that F1 is about."""
    return int(counts[1] <= counts[0])


def choose_offsets(metric: str, logits: np.ndarray, truth: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """What to add to each class's logit so that the largest one serves the metric, from training rows.

    Dividing the probabilities by the classes' shares is the best rule for balanced accuracy. F1 wants
    something between that and no shift, so the power of the shares is tuned: for two classes, a threshold.
    """
    if metric == "accuracy":
        return np.zeros(len(counts))
    seen = np.bincount(truth, minlength=len(counts))
    # The probability of a class with a row or two is too rough to be scaled up in full.
    seen = np.where(seen > 0, seen, seen.max()).clip(min=_FEWEST_ROWS)
    balancing = np.log(seen.max() / seen)
    if metric == "balanced_accuracy":
        return balancing
    powers = np.linspace(0, 1, 21)
    scores = np.array([score(metric, truth, (logits + power * balancing).argmax(axis=1), counts) for power in powers])
    # Neighbours vote too, so that one lucky row does not place the threshold.
    smooth = np.convolve(np.pad(scores, 2, mode="edge"), np.ones(5), mode="valid")
    return powers[smooth.argmax()] * balancing


def error_over_rows(metric: str, truth: np.ndarray, predicted: np.ndarray, counts: np.ndarray | None) -> float:
    """The standard error of one split's score, by resampling its test rows."""
    generator = np.random.default_rng(0)
    samples = (generator.integers(len(truth), size=len(truth)) for _ in range(200))
    return float(np.std([score(metric, truth[rows], predicted[rows], counts) for rows in samples], ddof=1))
