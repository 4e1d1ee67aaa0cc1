import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import LogNorm

import jswarm
from jswarm.sweeps.ablation import Ablation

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


def test_runs_with_their_own_evaluations_are_compared_at_equal_evaluations():
    axes = jswarm.plot_bands({"a": [[8, 4, 2], [6, 0, 0]]}, x=[[1, 90, 100], [1, 10, 10]]).axes[0]
    assert np.interp([5, 50, 95], *axes.lines[0].get_data()).tolist() == [7, 4, 2]


def test_ten_methods_on_24_problems_do_not_overlap():
    rows = [
        {"seed": 0, "problem": f"f{problem} Griewank-Rosenbrock", "method": f"PSO with restarts, number {method}"}
        for problem in range(24)
        for method in range(10)
    ]
    table = pd.DataFrame(rows).assign(loss_curve=[np.array([1e4, 1e-8])] * 240)
    figure = jswarm.plot_convergence(table, "loss_curve", by="method", within="problem")
    figure.draw_without_rendering()
    boxes = [artist.get_tightbbox() for artist in (*figure.axes, *figure.legends, *figure.texts)]
    assert len(boxes) == 27 and [box.count_overlaps(boxes) for box in boxes] == [1] * 27
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 10
    assert figure.get_supylabel() == "loss"


def test_an_ablations_effects_are_drawn_with_their_intervals(table):
    table["without"] = np.where(table.method == "other", "halving", "nothing")
    table["score"] += table.seed * (table.method == "other")
    effects = Ablation(table, ["size"]).effects("score", better="higher")
    axes = drawn(jswarm.plot_effects(effects))
    assert [label.get_text() for label in axes.get_yticklabels()][1] == "size=1, without halving"
    assert axes.lines[0].get_xdata() == pytest.approx([102 - 1.963, 102 + 1.963], abs=1e-3)
    assert axes.get_xlabel() == "change in score"


def test_a_heat_map_that_spans_decades_has_log_colours_despite_a_zero(table):
    table["score"] = np.where(table.method == "other", 1e3 ** table["size"], table["size"] - 1)
    assert isinstance(drawn(jswarm.plot_heatmap(table, "score", x="size", y="method")).images[0].norm, LogNorm)
