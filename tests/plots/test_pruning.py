import numpy as np
import pytest

import jswarm
from tests.pruning.zoo import filled, outputs, rows

X = rows(100, 4)
MODEL = jswarm.MLP(hidden=(6,), outputs=3, activation="tanh")
VARIABLES = filled(MODEL, X)


def test_the_map_holds_the_units_correlations():
    axes = jswarm.plot_correlations(MODEL, VARIABLES, X, "Dense_0").axes[0]
    order = [int(label.get_text()) for label in axes.get_xticklabels()]
    layer = VARIABLES["params"]["Dense_0"]
    expected = np.corrcoef(np.tanh(X @ layer["kernel"] + layer["bias"])[:, order].T)
    np.testing.assert_allclose(axes.images[0].get_array(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="outputs"):
        jswarm.plot_correlations(MODEL, VARIABLES, X, "Dense_1")


def test_the_curve_holds_each_pruned_models_size_and_accuracy():
    labels = outputs(MODEL, VARIABLES, X).argmax(1)
    figure = jswarm.plot_pruning_curve(MODEL, VARIABLES, iter([X]), (X, labels), keep=[0.3], criteria=["magnitude"])
    small = jswarm.prune(MODEL, VARIABLES, X, keep=0.3, criterion="magnitude")
    accuracy = np.mean(outputs(small.model, small.variables, X).argmax(1) == labels)
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), [[19, accuracy], [51, 1]])
    with pytest.raises(ValueError, match="score="):
        jswarm.plot_pruning_curve(MODEL, VARIABLES, X, (X, X[:, 0]))
