"""How well training does on rows that it has not seen, beside a linear model on the same splits."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from jswarm.data.splits import TEST_SHARE
from jswarm.data.tables.problem import Problem
from jswarm.fitting import scoring
from jswarm.fitting.table_settings import Settings
from jswarm.fitting.table_training import Trained, train_models

FEWEST_ROWS = 10
_CELLS_AT_ONCE = 20_000_000
_FEWEST_SPLITS_FOR_SPREAD = 5


@dataclass(frozen=True, eq=False)
class Trial:
    """One split: what was trained on it, and how that did on its test rows."""

    trained: Trained
    truth: np.ndarray
    predicted: np.ndarray
    score_by_width: dict[int, float]
    linear_score: float

    @property
    def score(self) -> float:
        """The score at the width that training chose, without sight of the test rows."""
        return self.score_by_width[self.trained.model.hidden]


def evaluate(
    problem: Problem, settings: Settings, seeds: range, progress: Callable[[float], None] = lambda done: None
) -> list[Trial]:
    """Train and score on a split for each seed. Nothing of a test part reaches its preprocessing or training."""
    if len(problem.y) < FEWEST_ROWS:
        raise ValueError(f"{len(problem.y)} rows are too few to train and score on; {FEWEST_ROWS} is the least")
    trials: list[Trial] = []

    def report(done: float) -> None:
        progress(len(trials) + done)

    # Splits are copies, so a large table takes them a few at a time.
    for group in batched(seeds, max(2, _CELLS_AT_ONCE // (len(problem.y) * settings.inputs))):
        trains, tests = zip(*(problem.split(seed) for seed in group), strict=True)
        trained = train_models(trains, group, settings, report)
        trials += [_try(*parts, settings.metric, problem.counts) for parts in zip(trained, trains, tests, strict=True)]
    return trials


def _try(trained: Trained, train: Problem, test: Problem, metric: str, counts: np.ndarray | None) -> Trial:
    encoder = trained.model.encoder
    x = encoder.encode(test.columns)
    predicted = {model.hidden: model.decide(model.outputs(x)) for model in trained.path}
    linear = _predict_linear(encoder.encode(train.columns), train.y, x, metric, counts)
    return Trial(
        trained=trained,
        truth=test.y,
        predicted=predicted[trained.model.hidden],
        score_by_width={width: scoring.score(metric, test.y, answers, counts) for width, answers in predicted.items()},
        linear_score=scoring.score(metric, test.y, linear, counts),
    )


def _predict_linear(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, metric: str, counts: np.ndarray | None
) -> np.ndarray:
    """Ridge or logistic regression, with the same shift for the metric as the network gets."""
    if counts is None:
        return Ridge().fit(x.astype(np.float64), y).predict(x_test)
    if (y == y[0]).all():
        return np.full(len(x_test), y[0])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        linear = LogisticRegression(max_iter=300).fit(x, y)

    def logits(rows: np.ndarray) -> np.ndarray:
        every_class = np.full((len(rows), len(counts)), -np.inf)
        every_class[:, linear.classes_] = np.log(linear.predict_proba(rows).clip(1e-30))
        return every_class

    return (logits(x_test) + scoring.choose_offsets(metric, logits(x), y, counts)).argmax(axis=1)


def interval(trials: list[Trial], metric: str, counts: np.ndarray | None) -> tuple[float, float]:
    """A 95% interval for the mean score: from the spread of the splits, or, if they are few, of the test rows."""
    scores = [trial.score for trial in trials]
    if len(trials) >= _FEWEST_SPLITS_FOR_SPREAD:
        low, high = scoring.interval_over_splits(scores, TEST_SHARE)
    else:
        half = 1.96 * np.mean([scoring.error_over_rows(metric, one.truth, one.predicted, counts) for one in trials])
        low, high = float(np.mean(scores) - half), float(np.mean(scores) + half)
    if counts is None:
        return low, min(high, 1.0)
    # Scores without any spread still leave doubt: no error in n rows allows an error rate of 3 / n.
    doubt = 3 / min(counts.sum(), len(trials) * len(trials[0].truth))
    return float(max(min(low, high - doubt), 0)), min(high, 1.0)
