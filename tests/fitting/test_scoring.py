import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from jswarm.artifacts.spreadsheet import write_csv
from jswarm.fitting import scoring


@pytest.mark.parametrize("shares", [[0.2, 0.8], [0.6, 0.3, 0.1]])
def test_scores_equal_scikit_learns(shares):
    truth, predicted = np.random.default_rng(0).choice(len(shares), (2, 200), p=shares)
    f1 = {"pos_label": 0} if len(shares) == 2 else {"average": "macro"}
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "f1": metrics.f1_score(truth, predicted, **f1),
    }
    assert {name: scoring.score(name, truth, predicted, np.bincount(truth)) for name in expected} == pytest.approx(
        expected
    )
    assert scoring.score("r2", truth, predicted, None) == pytest.approx(metrics.r2_score(truth, predicted))
    weights = np.arange(200) % 3
    traced = scoring.score("r2", jnp.asarray(truth), jnp.asarray(predicted), weights=weights)
    assert traced == pytest.approx(metrics.r2_score(truth, predicted, sample_weight=weights), rel=1e-5)


@pytest.mark.parametrize("metric", ["f1", "balanced_accuracy"])
def test_the_shift_raises_the_metric_on_new_rows(metric):
    generator = np.random.default_rng(0)
    logit = 1.5 * generator.normal(size=8000) - 3.5
    truth = (generator.logistic(size=8000) < logit).astype(int)
    logits, counts = np.column_stack([0 * logit, logit]), np.bincount(truth)
    offsets = scoring.choose_offsets(metric, logits[:4000], truth[:4000], counts)
    plain, shifted = (
        scoring.score(metric, truth[4000:], (logits[4000:] + add).argmax(1), counts) for add in (0, offsets)
    )
    assert shifted > plain + 0.1


def test_a_class_of_one_row_does_not_swamp_the_others():
    truth = np.repeat([0, 1, 2], [20, 20, 1])
    logits = np.log([[0.85, 0.1, 0.05], [0.1, 0.85, 0.05], [0.4, 0.4, 0.2]])[truth]
    offsets = scoring.choose_offsets("balanced_accuracy", logits, truth, np.bincount(truth))
    np.testing.assert_array_equal((logits + offsets).argmax(axis=1), truth)


def test_formulas_stay_text_and_numbers_stay_numbers():
    file = io.StringIO()
    write_csv(pd.DataFrame({"=A1": ["=1+1", "@x", "-2+3", "+cmd", "-1", "+", "a=b"]}), file)
    assert file.getvalue().split() == ["'=A1", "'=1+1", "'@x", "'-2+3", "'+cmd", "-1", "+", "a=b"]
