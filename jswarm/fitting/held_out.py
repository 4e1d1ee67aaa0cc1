"""From a table to a held-out score. `jswarm fit` and studies draw the same splits, and score them alike."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.data.splits import TEST_SHARE, split_groups, standardise
from jswarm.data.tables.encoding import Encoded, Encoder
from jswarm.data.tables.problem import Problem
from jswarm.fitting import scoring
from jswarm.fitting.table_settings import TableSettings
from jswarm.fitting.table_training import TableTraining, train_models
from jswarm.sweeps.statistics import mean_interval

_FEWEST_ROWS = 10
_CELLS_AT_ONCE, _MOST_STEPS_IN_ALL = 10_000_000, 50_000_000
_FEWEST_SPLITS_FOR_SPREAD = 5


@dataclass(frozen=True, eq=False)
class SplitScore:
    """One split: what was trained on it, and how that did on its test rows."""

    seed: int
    training: TableTraining
    truth: np.ndarray
    predicted: np.ndarray
    score_by_width: dict[int, float]
    linear_score: float

    def row(self) -> dict[str, float]:
        """The figures at the width that training chose, without sight of the test rows."""
        model = self.training.model
        scores = {"score": self.score_by_width[model.hidden], "linear_score": self.linear_score}
        return {"seed": self.seed, **scores, "hidden": model.hidden, "parameters": model.parameters}


def score_splits(
    problem: Problem, settings: TableSettings, seeds: range, progress: Callable[[float], None] = lambda done: None
) -> list[SplitScore]:
    """Train and score on a split for each seed. Nothing of a test part reaches its preprocessing or training."""
    if len(problem.y) < _FEWEST_ROWS:
        raise ValueError(f"{len(problem.y)} rows are too few to train and score on; {_FEWEST_ROWS} is the least")
    if len(seeds) * settings.loop.steps > _MOST_STEPS_IN_ALL:
        raise ValueError(
            f"{len(seeds):,} splits of {settings.loop.steps:,} steps are over {_MOST_STEPS_IN_ALL:,} in all"
        )
    splits: list[SplitScore] = []
    # Splits are copies, so a large table takes them a few at a time.
    cells = len(problem.y) * (4 * len(problem.columns) if settings.sparse else settings.inputs)
    for group in batched(seeds, max(1, _CELLS_AT_ONCE // (cells * len(settings.penalties)))):
        trains, tests = zip(*map(problem.split, group), strict=True)
        trainings = train_models(trains, group, settings, lambda done: progress(len(splits) + done))
        for seed, training, train, test in zip(group, trainings, trains, tests, strict=True):
            x_train, x = (training.model.encoder.encode(part.columns) for part in (train, test))
            answers = {model.hidden: model.decide(model.outputs(x)) for model in training.path}
            answers[0] = _predict_linear(x_train, train.y, x, settings.metric, problem.counts)
            scores = {n: float(scoring.score(settings.metric, test.y, y, problem.counts)) for n, y in answers.items()}
            linear = scores.pop(0)
            splits.append(SplitScore(seed, training, test.y, answers[training.model.hidden], scores, linear))
    return splits


def _predict_linear(x: Encoded, y: np.ndarray, x_test: Encoded, metric: str, counts: np.ndarray | None) -> np.ndarray:
    """Ridge or logistic regression, with the same shift for the metric as the network gets."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    if counts is None:
        return Ridge().fit(x.astype(np.float64), y).predict(x_test)
    if (y == y[0]).all():
        return np.full(x_test.shape[0], y[0])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        linear = LogisticRegression(max_iter=300).fit(x, y)

    def logits(rows: Encoded) -> np.ndarray:
        every_class = np.full((rows.shape[0], len(counts)), -np.inf)
        every_class[:, linear.classes_] = np.log(linear.predict_proba(rows).clip(1e-30))
        return every_class

    return (logits(x_test) + scoring.choose_offsets(metric, logits(x), y, counts)).argmax(axis=1)


def summarize_splits(problem: Problem, settings: TableSettings, splits: list[SplitScore]) -> dict[str, Any]:
    """What `jswarm fit --json` prints."""
    counts, labels, rows = problem.counts, problem.target.labels, [split.row() for split in splits]
    summary = {
        "task": problem.target.task,
        "rows": len(problem.y),
        "features": len(problem.columns),
        "inputs": list(problem.columns),
        "left_out": problem.left_out,
        "target": problem.target.name,
        "classes": labels,
        "seeds": len(splits),
        "test_share": TEST_SHARE,
        "metric": settings.metric,
        **{name: float(np.mean([row[name] for row in rows])) for name in rows[0]},
        "seed": splits[0].seed,
        "interval": _interval(splits, settings.metric, counts),
        "hidden_before": settings.hidden,
        "parameters_before": settings.parameters,
        "trainer": settings.loop.trainer,
        "preset": settings.loop.preset,
    }
    if labels and counts is not None and settings.metric == "f1" and len(labels) == 2:
        summary["positive_class"] = labels[scoring.rarer_class(counts)]
    return summary


def _interval(splits: list[SplitScore], metric: str, counts: np.ndarray | None) -> tuple[float, float]:
    """A 95% interval for the mean score: from the spread of the splits, or, if they are few, of the test rows."""
    scores = [split.row()["score"] for split in splits]
    if len(splits) >= _FEWEST_SPLITS_FOR_SPREAD:
        _, low, high = map(float, mean_interval(scores, test_share=TEST_SHARE))
    else:
        half = 1.96 * np.mean([scoring.error_over_rows(metric, one.truth, one.predicted, counts) for one in splits])
        low, high = float(np.mean(scores) - half), float(np.mean(scores) + half)
    if counts is None:
        return low, min(high, 1.0)
    # Scores without any spread still leave doubt: no error in n rows allows an error rate of 3 / n.
    doubt = 3 / min(counts.sum(), len(splits) * len(splits[0].truth))
    return float(max(min(low, high - doubt), 0)), min(high, 1.0)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A problem as arrays of fixed shape, so that a traced run can draw its own split.

    Which categories get an input, and where far values are clipped, is thus settled on all the rows, without the
    target. Means and spreads come from each split's training rows.
    """

    x: np.ndarray
    y: np.ndarray
    strata: np.ndarray
    originals: np.ndarray
    numeric: np.ndarray
    outputs: int

    @classmethod
    def of(cls, problem: Problem) -> Self:
        encoder, target = Encoder.learn(problem.columns), problem.target.learn(problem.y)
        x, numeric = np.array(encoder.encode(problem.columns)), np.isin(encoder.names, list(problem.columns))
        numbers = [column for column in problem.columns.values() if isinstance(column, np.ndarray)]
        for place, column in zip(np.flatnonzero(numeric), numbers, strict=True):
            x[np.isnan(column), place] = np.nan
        return cls(x, target.encode(problem.y), problem.strata, problem.originals, numeric, target.outputs)

    def draw(self, key: jax.Array) -> tuple[tuple[jax.Array, ...], Callable[..., jax.Array]]:
        """The training data, and `score(apply, variables)`, the accuracy or R² on the other rows.

        Where rows have copies, the sizes of the parts vary, so both are padded with rows of no weight.
        """
        order, count = split_groups(key, self.strata, self.originals)
        groups = len(np.unique(self.originals))
        test_groups = round(groups * TEST_SHARE)
        least, most = groups - test_groups, len(order) - test_groups
        x, y, trains = jnp.asarray(self.x)[order], jnp.asarray(self.y)[order], jnp.arange(len(order)) < count
        known = jnp.where(trains[:, None], x, jnp.nan)
        varies = jnp.nanmax(known, axis=0) > jnp.nanmin(known, axis=0)
        x = jnp.where(self.numeric, standardise(x, known), (x - jnp.nanmean(known, axis=0)) * varies)

        def score(apply: Callable[..., jax.Array], variables: Any) -> jax.Array:
            outputs, classes = apply(variables, x[least:]), y.ndim == 1
            answers = outputs.argmax(axis=1) if classes else outputs[:, 0]
            return scoring.score("accuracy" if classes else "r2", y[least:].ravel(), answers, weights=~trains[least:])

        weights = () if least == most else (trains[:most].astype(x.dtype),)
        return (x[:most], y[:most], *weights), score
