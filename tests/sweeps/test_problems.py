import numpy as np
import pandas as pd
import pytest
import scikit_posthocs
from scipy import stats

import jswarm


def runs_of(errors):
    """`errors` has, for each problem and method, a value for each seed."""
    rows = [
        {"seed": seed, "problem": problem, "method": method, "error": error, "diverged": not np.isfinite(error)}
        for problem, methods in errors.items()
        for method, values in methods.items()
        for seed, error in enumerate(values)
    ]
    table = pd.DataFrame(rows)
    table.attrs["settings"] = ["problem", "method"]
    return table


STEPS = np.arange(1.0, 10)
RUNS = runs_of(
    {
        "easy": {"old": STEPS, "new": STEPS / 1e5, "(μ, λ)": STEPS},
        "hard": {"old": STEPS, "new": STEPS + 10, "(μ, λ)": [0] * 5 + [np.nan] * 4},
    }
)


def test_a_table_of_results_by_hand():
    table = jswarm.results_table(RUNS, "error", better="lower", over="problem", baseline="old")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in jswarm.to_markdown(table).splitlines()]
    assert rows[0] == ["problem", "old", "new", "(μ, λ)"]
    assert rows[2:] == [
        ["easy", "5 [3, 7]", "**5e-05** [3e-05, 7e-05] +", "5 [3, 7] ="],
        ["hard", "5 [3, 7]", "15 [13, 17] -", "**0** [0, inf] ="],
        ["+/=/-", "", "1/0/1", "0/2/0"],
        ["mean rank", "2.25", "2.00", "1.75"],
    ]
    latex = jswarm.to_latex(table)
    assert r"{\boldmath$5{\times}10^{-5}$}\,$+$" in latex and r"($\mu$, $\lambda$)" in latex
    means = jswarm.results_table(RUNS, "error", better="higher", over="problem", statistic="mean")
    assert [str(cell) for cell in means.loc["hard"]] == ["5 ± 2.7", "15 ± 2.7", "-inf"]
    assert [cell.is_best(3) for cell in means.loc["hard"]] == [False, True, False]


def test_the_critical_difference_separates_the_pairs_that_scikit_posthocs_does():
    errors = np.random.default_rng(0).normal(size=(24, 6)) + np.arange(6) / 2.5
    table = runs_of({problem: {f"m{m}": [value] for m, value in enumerate(row)} for problem, row in enumerate(errors)})
    ranking = jswarm.rank(table, "error", better="lower", over="problem").sort_values("method")
    ranks = ranking.mean_rank.to_numpy()
    differ = abs(ranks[:, None] - ranks) > ranking.critical_difference[0]
    np.testing.assert_array_equal(differ, scikit_posthocs.posthoc_nemenyi_friedman(errors) < 0.05)
    assert 0 < differ.sum() < 30
    assert ranking.friedman_p[0] == pytest.approx(stats.friedmanchisquare(*errors.T).pvalue)

    bars = [line.get_xdata() for line in jswarm.plot_ranks(ranking).axes[0].lines if line.get_linewidth() == 3]
    joined = sum(np.outer(*[(low <= ranks) & (ranks <= high)] * 2) for low, high in bars) + np.eye(6)
    np.testing.assert_array_equal(joined == 0, differ)


def test_running_times_and_targets_by_hand():
    curves = {"error_curve": [[9, 1, 0], [9, 5], [np.nan, 0, 3]], "evaluation_curve": [[1, 20, 30], [1, 50], [1, 7, 8]]}
    table = pd.DataFrame({"seed": range(3), "method": "a", **curves})
    times = jswarm.running_time(table, [5, 1, -1], by="method")
    assert times[["successes", "ert"]].values.tolist() == [[3, 77 / 3], [2, 77 / 2], [0, np.inf]]
    spent, reached = jswarm.plot_targets(table, [5, 1]).axes[0].lines[0].get_data()
    assert np.interp([6, 10, 30, 50], spent, reached) == pytest.approx(100 * np.array([0, 2, 4, 5]) / 6)
