import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jswarm
from jswarm.sweeps.ablation import Ablation
from jswarm.sweeps.comparison import holm
from jswarm.sweeps.statistics import mean_interval


def runs_of(**losses):
    rows = [(seed, method, loss) for method, values in losses.items() for seed, loss in enumerate(values)]
    table = pd.DataFrame(rows, columns=["seed", "method", "loss"])
    table["diverged"] = ~np.isfinite(table.loss)
    table.attrs["settings"] = ["method"]
    return table


def test_the_interval_agrees_with_scipy_for_many_skewed_runs():
    values = np.random.default_rng(0).exponential(size=3000)
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    np.testing.assert_allclose(mean_interval(values), [values.mean(), *theirs], rtol=0.01)


def coverage(samples, truth):
    _, low, high = mean_interval(samples)
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("runs", [2, 3, 4, 5, 10, 30, 300])
def test_the_interval_covers_the_true_mean_as_often_as_it_says(runs):
    rng, shape = np.random.default_rng(0), (runs, 8000)
    assert 0.94 < coverage(rng.normal(size=shape), 0) < 0.975
    assert (0.93 if runs >= 5 else 0.9) < coverage(rng.exponential(size=shape), 1) < 0.975


def test_intervals_by_hand():
    np.testing.assert_allclose(mean_interval([1, 3]), [2, 2 - 12.706, 2 + 12.706], rtol=1e-4)
    half = 4.3027 * np.sqrt(1 / 3 + 0.2 / 0.8)
    np.testing.assert_allclose(mean_interval([1, 2, 3], test_share=0.2), [2, 2 - half, 2 + half], rtol=1e-4)
    assert mean_interval([4, 4, 4]) == (4, 4, 4)


def test_a_summary_counts_diverged_runs_and_leaves_them_out():
    summary = jswarm.summarize(runs_of(b=[1, 3, np.inf], a=[5.0]))
    assert summary[["method", "runs", "diverged", "loss"]].values.tolist() == [["b", 3, 1, 2], ["a", 1, 0, 5]]
    assert np.isnan(summary.loss_low[1])


def test_pooling_settings_does_not_narrow_the_interval():
    values = np.arange(10.0)
    pooled = jswarm.summarize(runs_of(a=values, b=values, c=values), by=[])
    assert (pooled.loss_low[0], pooled.loss_high[0]) == mean_interval(values)[1:]


def test_holm_by_hand():
    np.testing.assert_allclose(holm([0.04, 0.01, 0.03, 0.005, 0.6]), [0.09, 0.04, 0.09, 0.025, 0.6])


def test_runs_are_paired_by_seed_in_any_row_order():
    base = np.array([10.0, 50, 20, 90, 30, 70])
    table = runs_of(base=base, good=base - np.arange(1, 7), same=base).sample(frac=1, random_state=0)
    result = jswarm.compare(table, "loss", better="lower", baseline="base").set_index("method")
    # Six wins of six: two of the 64 patterns of signs are as extreme.
    expected = {"difference": -3.5, "wins": 6, "ties": 0, "losses": 0, "p": 2 / 64, "p_holm": 4 / 64}
    assert result.loc["good", list(expected)].to_dict() == pytest.approx(expected)
    assert result.loc["same", ["ties", "p"]].tolist() == [6, 1]
    flipped = jswarm.compare(table, "loss", better="higher", baseline="base").set_index("method")
    assert flipped.loc["good", ["difference", "losses"]].tolist() == [-3.5, 6]


def test_a_few_large_losses_do_not_hide_a_clear_effect():
    table = runs_of(nothing=np.r_[np.zeros(48), 1e3, 1e3], part=np.linspace(1, 2, 50))
    ablation = Ablation(table.rename(columns={"method": "without"}), [])
    (row,) = ablation.effects("loss", better="lower").itertuples()
    assert (row.without, row.losses, row.wins, row.the_part) == ("part", 48, 2, "helps")
    assert row.difference < 0


def test_a_comparison_that_could_never_be_clear_says_so():
    def verdicts(seeds, **others):
        table = runs_of(base=np.zeros(seeds), **{name: np.resize(values, seeds) for name, values in others.items()})
        return jswarm.compare(table, "loss", better="lower", baseline="base").verdict.tolist()

    assert verdicts(5, good=-1) == ["too few seeds"]
    assert verdicts(6, good=-1) == ["better"]
    assert verdicts(6, good=-1, bad=1) == ["too few seeds"] * 2
    assert verdicts(7, good=-1, bad=1, mixed=[1, -1]) == ["better", "worse", "no clear difference"]


def test_a_diverged_run_loses():
    (row,) = jswarm.compare(runs_of(a=[5, 5, np.nan], b=[4, np.nan, np.nan]), "loss", better="lower").itertuples()
    assert (row.difference, row.wins, row.ties, row.losses) == (-1, 1, 1, 1)


def test_rounding_does_not_break_ties_between_equal_differences():
    rng = np.random.default_rng(0)
    right, change = rng.integers(20, 42, 60), rng.integers(-2, 4, 60)
    table = runs_of(a=np.float32(right / 45), b=np.float32((right + change) / 45))
    assert jswarm.compare(table, "loss", better="lower").p[0] == pytest.approx(stats.wilcoxon(change).pvalue)


def test_ranks_agree_with_scipy_and_the_published_critical_value():
    values = np.random.default_rng(0).integers(0, 4, (3, 12)) + np.array([[1.0], [0], [2]])
    ranking = jswarm.rank(runs_of(a=values[0], b=values[1], c=values[2]), "loss", better="lower")
    assert ranking.method.tolist() == ["b", "a", "c"]
    assert ranking.friedman_p[0] == pytest.approx(stats.friedmanchisquare(*values).pvalue)
    assert ranking.critical_difference[0] == pytest.approx(2.343 * np.sqrt(3 * 4 / (6 * 12)), rel=1e-3)


def test_problems_are_kept_apart():
    table = pd.concat([runs_of(a=[1, 2], b=[3, 4]).assign(data="x"), runs_of(a=[9, 8], b=[7, 6]).assign(data="y")])
    table.attrs["settings"] = ["method", "data"]
    assert jswarm.compare(table, "loss", better="lower", within="data").wins.tolist() == [0, 2]
    assert jswarm.rank(table, "loss", better="lower", over="data").mean_rank.tolist() == [1.5, 1.5]
    with pytest.raises(ValueError, match="add data"):
        jswarm.compare(table, "loss", better="lower", by="method")
    with pytest.raises(ValueError, match="exactly one of: a; b"):
        jswarm.compare(table, "loss", better="lower", within="data", baseline="c")
    with pytest.raises(ValueError, match="no column 'los'"):
        jswarm.summarize(table, "los")


def test_an_ablation_finds_what_helps_what_hurts_and_what_does_nothing():
    def run(key, good, bad, idle, scale):
        return {"loss": scale * (5.0 - 2 * good + bad)}

    ablation = jswarm.ablate(run, ["good", "bad", "idle"], 12, {"scale": [1.0, 10.0]})
    effects = ablation.effects("loss", better="lower")
    assert effects.difference.tolist() == [2, -1, 0, 20, -10, 0]
    assert effects.the_part.tolist() == ["helps", "hurts", "no clear effect"] * 2
    with pytest.raises(ValueError, match="several values"):
        jswarm.ablate(run, {"size": {"scale": 2.0}}, 2, {"scale": [1.0, 10.0]})


def test_tables_join_intervals_and_keep_text_as_text():
    frame = pd.DataFrame(
        {"my_name": ["a|<b>\n50%"], "x": [0.99312], "x_low": [0.99281], "x_high": [0.99354], "p": 2e-5}
    )
    header, _, row = jswarm.to_markdown(frame).splitlines()
    assert header.split() == ["|", "my_name", "|", "x", "|", "p", "|"]
    assert row == r"| a\|\<b\> 50% | 0.9931 [0.9928, 0.9935] | 2e-05 |"
    expected = r"a\textbar{}\textless{}b\textgreater{} 50\% & $0.9931\;[0.9928, 0.9935]$ & $2{\times}10^{-5}$ \\"
    assert jswarm.to_latex(frame).splitlines()[2:5] == [r"my\_name & x & p \\", r"\midrule", expected]


def test_tables_keep_an_index_that_says_something():
    table = runs_of(a=[1.0, 3.0], b=[5.0, 7.0])
    by_method = table.groupby("method")
    assert jswarm.to_latex(by_method.loss.mean()).splitlines()[2:5:2] == [r"method & loss \\", r"a & $2$ \\"]
    words = jswarm.to_markdown(by_method[["loss"]].agg(["min", "max"])).replace("|", "").splitlines()
    assert [words[0].split(), words[3].split()] == [["method", "loss", "min", "loss", "max"], ["b", "5", "7"]]
    assert "| mean " in jswarm.to_markdown(table.describe())
    assert jswarm.to_markdown(table[table.loss > 1][["loss"]]).startswith("| loss |\n")
