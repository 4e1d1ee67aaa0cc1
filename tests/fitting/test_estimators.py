import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jswarm

QUICK = {"trainer": "gradient", "hidden": 4, "steps": 210}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [jswarm.SwarmClassifier(**QUICK), jswarm.SwarmRegressor(**QUICK)], ids=type)
def test_scikit_learns_checks(estimator):
    assert sum(result["status"] == "passed" for result in check_estimator(estimator)) > 40


def test_folds_and_grids_compile_nothing_new(no_compilation):
    x, y = jswarm.load_dataset("iris")
    jswarm.SwarmClassifier(**QUICK).fit(x[::2], y[::2])
    pipeline = make_pipeline(StandardScaler(), jswarm.SwarmClassifier(**QUICK))
    with no_compilation():
        assert cross_val_score(pipeline, x, y, cv=4).mean() > 0.93
        search = GridSearchCV(pipeline, {"swarmclassifier__weight_decay": [10.0, 0.01]}, refit=False).fit(x, y)
    assert search.best_params_ == {"swarmclassifier__weight_decay": 0.01}


def test_a_data_frame_with_text_and_gaps(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"colour": generator.choice(["red", "blue", None], 100), "size": generator.normal(size=100)})
    frame["fixed"] = 1.0
    frame.loc[::7, "size"] = np.nan
    y = frame.colour == "red"
    classifier = jswarm.SwarmClassifier(**QUICK).fit(frame, y)
    assert classifier.predict(frame).tolist() == y.tolist() and classifier.hidden_ == 1
    # A column that never varied in training has no say.
    np.testing.assert_array_equal(classifier.predict_proba(frame.assign(fixed=99.0)), classifier.predict_proba(frame))
    classifier.model_.save(tmp_path / "run")
    assert jswarm.TableModel.load(tmp_path / "run").predict(frame[["fixed", "size", "colour"]]).tolist() == y.tolist()


def test_validation_keeps_the_units_that_are_needed_and_no_others():
    generator = np.random.default_rng(0)
    x, noise = generator.normal(size=(2200, 2)), generator.normal(size=2200)
    bent = np.abs(x[:, 0])
    needed = jswarm.SwarmRegressor(**QUICK).fit(x[:200], bent[:200])
    assert needed.hidden_ > 1 and needed.score(x[200:], bent[200:]) > 0.8
    assert jswarm.SwarmRegressor(**QUICK).fit(x[:200], x[:200, 0] + noise[:200]).hidden_ == 1


def test_a_metric_moves_the_decision_toward_the_rare_class():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(120, 2))
    y = generator.logistic(size=120) < x[:, 0] - 2.5
    plain, balanced = (jswarm.SwarmClassifier(metric=m, **QUICK).fit(x, y) for m in ("accuracy", "balanced_accuracy"))
    np.testing.assert_array_equal(balanced.predict(x), plain.predict_proba(x)[:, 1] > y.mean())
    assert balanced.predict(x).sum() > plain.predict(x).sum()


def test_an_estimator_is_a_model_to_train_and_prune():
    x, y = jswarm.load_dataset("iris")
    classifier = jswarm.SwarmClassifier(**QUICK).fit(x[::2], y[::2])
    model = classifier.model_
    encoded = ((x - model.encoder.mean) / model.encoder.scale).astype(np.float32)
    same = jswarm.prune(classifier, None, encoded, keep=1.0)
    np.testing.assert_allclose(same.predict(encoded), model.outputs(encoded), atol=1e-4)
    fit = jswarm.train(model, (encoded, y), jax.random.key(0), optimizer=optax.sgd(0.0), steps=1)
    np.testing.assert_array_equal(fit.predict(encoded).argmax(axis=1), classifier.predict(x))
