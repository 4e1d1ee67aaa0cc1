"""scikit-learn estimators that train and prune with the code behind `jswarm fit`."""

from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from jswarm.artifacts.table_model import TableModel
from jswarm.core.workers import leave_accelerator
from jswarm.data.tables.encoding import Target
from jswarm.data.tables.files import position_name
from jswarm.data.tables.problem import Problem
from jswarm.data.tables.table import Dialect, Table
from jswarm.fitting.table_settings import choose_settings
from jswarm.fitting.table_training import train_models


class _SwarmEstimator(BaseEstimator):
    hidden: int | None
    trainer: str | None
    preset: str
    steps: int | None
    weight_decay: float | None
    random_state: Any
    model_: TableModel

    def _table(self, X: Any, *, reset: bool) -> Table:
        """The inputs under the names that the model knows. Only a data frame may hold text."""
        if isinstance(X, pd.DataFrame) and X.size:
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=reset, ensure_all_finite="allow-nan"), copy=False)
        names = getattr(self, "feature_names_in_", None)
        frame = X.set_axis(list(map(position_name, range(X.shape[1])) if names is None else names), axis=1)
        return Table(frame, Dialect(has_header=names is not None), Dialect() if reset else self.model_.source)

    def _check_targets(self, table: Table, y: Any, dtype: Any) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
        check_consistent_length(table.frame, y)
        return y

    def _fit(self, table: Table, y: np.ndarray, target: Target, metric: str | None) -> Self:
        leave_accelerator()
        columns = {name: table.numbers_or_text(name) for name in table.names}
        problem = Problem(columns, y, target, table.as_written())
        settings = choose_settings(
            problem,
            hidden=self.hidden,
            trainer=self.trainer,
            preset=self.preset,
            steps=self.steps,
            weight_decay=self.weight_decay,
            metric=metric,
        )
        generator = check_random_state(self.random_state)
        seed = self.random_state if isinstance(self.random_state, Integral) else generator.randint(2**31 - 1)
        (training,) = train_models([problem], [int(seed)], settings)
        self.model_, self.trainer_, self.loss_curve_ = training.model, settings.loop.trainer, training.losses
        self.hidden_, self.n_parameters_ = training.model.hidden, training.model.parameters
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The prediction for each row of `X`."""
        check_is_fitted(self, "model_")
        return self.model_.predict(self._table(X, reset=False))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class SwarmClassifier(ClassifierMixin, _SwarmEstimator):
    """A scikit-learn classifier that trains a network and prunes it to the smallest that does as well.

    It scales its inputs, fills in missing values, and encodes the text columns of a data frame.

    Args:
        hidden: The hidden units to start from. This and the other settings left at None suit the data.
        trainer: "smpso", "pso", "hybrid" or "gradient".
        preset: "default", or "paper" for the merge-and-fold loop of Tu, Zhan and Han.
        steps: The most training steps, over all widths.
        weight_decay: The penalty on squared weights, beside the mean loss.
        metric: What `predict` serves: "accuracy", "balanced_accuracy" or "f1". It shifts the decision only.
        random_state: A seed, a `RandomState`, or None for NumPy's global one.

    Attributes:
        model_: The `TableModel`, which can be saved and exported.
        classes_: The labels, in the order of `predict_proba`.
        hidden_: The hidden units left.
        n_parameters_: The weights and biases left.
        trainer_: The trainer that was used.
        loss_curve_: The training loss at each step.

    >>> x, y = jswarm.load_dataset("iris")
    >>> classifier = jswarm.SwarmClassifier(4, trainer="gradient", steps=210).fit(x[::2], y[::2])
    >>> classifier.score(x[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        hidden: int | None = None,
        *,
        trainer: str | None = None,
        preset: str = "default",
        steps: int | None = None,
        weight_decay: float | None = None,
        metric: str = "accuracy",
        random_state: Any = 0,
    ) -> None:
        self.hidden = hidden
        self.trainer = trainer
        self.preset = preset
        self.steps = steps
        self.weight_decay = weight_decay
        self.metric = metric
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train and prune on the rows of `X` and their labels `y`."""
        name = str(getattr(y, "name", None) or "target")
        table = self._table(X, reset=True)
        y = self._check_targets(table, y, dtype=None)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has one class, {self.classes_.tolist()[0]!r}, so there is nothing to learn")
        return self._fit(table, codes, Target(name, self.classes_.tolist()), self.metric)

    def predict(self, X: Any) -> np.ndarray:
        """The label for each row of `X`."""
        return super().predict(X).astype(self.classes_.dtype)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, for each row of `X`."""
        check_is_fitted(self, "model_")
        return self.model_.predict_proba(self._table(X, reset=False))


class SwarmRegressor(RegressorMixin, _SwarmEstimator):
    """A scikit-learn regressor that trains a network and prunes it to the smallest that does as well.

    It scales the target too. Its arguments and attributes are those of `SwarmClassifier`, without `metric`
    and `classes_`.

    >>> x = np.linspace(0, 1, 50)[:, None]
    >>> jswarm.SwarmRegressor(4, trainer="gradient", steps=210).fit(x, 30 * x[:, 0]).predict([[0.5]]).round()
    array([15.])
    """

    def __init__(
        self,
        hidden: int | None = None,
        *,
        trainer: str | None = None,
        preset: str = "default",
        steps: int | None = None,
        weight_decay: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.hidden = hidden
        self.trainer = trainer
        self.preset = preset
        self.steps = steps
        self.weight_decay = weight_decay
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train and prune on the rows of `X` and their values `y`."""
        name = str(getattr(y, "name", None) or "target")
        table = self._table(X, reset=True)
        return self._fit(table, self._check_targets(table, y, dtype=np.float64), Target(name), None)
