import io

import numpy as np
import pandas as pd
import pytest

import jswarm

HOSTILE = r"_cost $\bad{$"


@pytest.fixture
def table():
    rows = [
        {"seed": seed, "method": method, "size": size, "score": 10 * size + seed + shift, "diverged": False}
        for method, shift in ((HOSTILE, 0), ("other", 100))
        for size in (2, 1)
        for seed in range(5)
    ]
    frame = pd.DataFrame(rows)
    frame["curve"] = [np.array([1.0, 2.0]) * score for score in frame.score]
    frame.attrs["settings"] = ["method", "size"]
    return frame


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png")
    return figure.axes[0]


def test_a_band_is_the_median_and_quartiles_of_the_runs_that_did_not_diverge(table):
    table.loc[4, "diverged"] = True
    axes = drawn(jswarm.plot_convergence(table[table["size"] == 2], "curve"))
    assert [line.get_ydata().tolist() for line in axes.lines] == [[21.5, 43], [122, 244]]
    assert set(axes.collections[1].get_paths()[0].vertices[:, 1]) == {121, 123, 242, 246}
    assert [text.get_text() for text in axes.get_legend().texts] == [r"_cost \$\bad{\$ (1 diverged)", "other"]


def test_a_heat_map_has_each_mean_in_its_cell(table):
    axes = drawn(jswarm.plot_heatmap(table, "score", x="size", y="method"))
    assert axes.images[0].get_array().tolist() == [[12, 22], [112, 122]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "2"]


def test_accuracy_against_a_setting_a_value_or_a_path(table):
    axes = drawn(jswarm.plot_accuracy_against_size(table, "score", "size"))
    assert axes.containers[1].lines[0].get_xydata().tolist() == [[1, 112], [2, 122]]
    table.attrs["settings"] = ["method"]
    axes = drawn(jswarm.plot_accuracy_against_size(table, "score", "size"))
    assert axes.containers[1].lines[0].get_xydata().tolist() == [[1.5, 117]]
    table["widths"] = [np.array([4, 8])] * len(table)
    axes = drawn(jswarm.plot_accuracy_against_size(table, "curve", "widths"))
    assert axes.containers[0].lines[0].get_xydata().tolist() == [[4, 17], [8, 34]]


def test_a_column_without_curves_is_refused(table):
    with pytest.raises(ValueError, match="must hold curves"):
        jswarm.plot_convergence(table, "score")


def test_an_ablations_curves_say_what_was_left_out(table):
    table["without"] = np.where(table.method == "other", "halving", "nothing")
    legend = drawn(jswarm.plot_convergence(table, "curve", by="without")).get_legend()
    assert [text.get_text() for text in legend.texts] == ["whole method", "without halving"]


@pytest.mark.parametrize(("last", "scale"), [(-4e-16, "log"), (0, "log"), (-0.5, "linear")])
def test_only_a_truly_negative_loss_makes_an_axis_linear(last, scale):
    assert jswarm.plot_bands({"a": [20, 1e-3, last]}).axes[0].get_yscale() == scale
