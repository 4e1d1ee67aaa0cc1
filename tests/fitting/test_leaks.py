"""Nothing but the inputs may raise a score, and nothing but the data may lower it."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

import jswarm
from jswarm.data.tables.encoding import Encoder
from jswarm.data.tables.leaks import usual_range
from jswarm.data.tables.problem import read_problem
from jswarm.fitting.held_out import HeldOut, score_splits, summarize_splits
from jswarm.fitting.table_settings import choose_settings


@pytest.fixture(scope="module")
def pose(tmp_path_factory):
    path = tmp_path_factory.mktemp("leaks") / "table.csv"

    def call(frame, **options):
        frame.to_csv(path, index=False)
        return read_problem(path, **options)

    return call


def noise(seed, inputs, *, copies, by_class, counter, shuffled):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(120, inputs)).round(3)).add_prefix("x")
    frame["y"] = generator.permutation(np.repeat(["a", "b"], 60))

    def copied(frame):
        return pd.concat([frame, {"none": frame[:0], "all": frame, "one class": frame[frame.y == "a"]}[copies]])

    frame = copied(frame) if counter == "after copying" else frame
    frame = frame.sort_values("y", kind="stable") if by_class else frame
    if counter:
        steps = generator.integers(1, 4 if shuffled else 500, len(frame)) * generator.choice([1, -1])
        frame.insert(1, "patient", 100_000 + steps.cumsum())
    frame = frame if counter == "after copying" else copied(frame)
    return frame.sample(frac=1, random_state=seed) if shuffled else frame


def fit(problem):
    settings = choose_settings(problem, trainer="gradient", hidden=4, steps=210)
    return summarize_splits(problem, settings, score_splits(problem, settings, range(4)))


@given(
    seed=st.integers(0, 1000),
    inputs=st.integers(2, 6),
    copies=st.sampled_from(["none", "all", "one class"]),
    by_class=st.booleans(),
    counter=st.sampled_from([None, "before copying", "after copying"]),
    shuffled=st.booleans(),
)
def test_noise_scores_at_chance_under_counters_copies_and_sorting(pose, **table):
    """The nearest neighbour stands in for the network, as nothing makes more of a leak."""
    problem, recalls = pose(noise(**table)), []
    for train, test in map(problem.split, range(5)):
        encoder = Encoder.learn(train.columns)
        guesses = (
            KNeighborsClassifier(1).fit(encoder.encode(train.columns), train.y).predict(encoder.encode(test.columns))
        )
        recalls += [np.mean(guesses[test.y == label] == label) for label in (0, 1)]
    assert np.mean(recalls) < 0.64


def test_the_network_scores_at_chance_on_all_of_them_together(pose):
    problem = pose(noise(0, 6, copies="all", by_class=True, counter="before copying", shuffled=False))
    assert problem.left_out == {"patient": "a counter"}
    assert problem.describe()[-1] == "Rows that copy another, and stay on its side of each split: 120."
    assert fit(problem)["score"] < 0.6


def test_rows_that_repeat_by_chance_are_no_copies(pose):
    generator = np.random.default_rng(0)
    town = generator.integers(12, size=600)
    towns = pd.DataFrame({"town": town, "zip": town * 7, "height": town * 1.5, "y": generator.random(600) < town / 12})
    for problem in (
        read_problem("wisconsin"),
        pose(towns),
        pose(pd.get_dummies(town).assign(y=town % 2).add_prefix("t")),
    ):
        np.testing.assert_array_equal(problem.originals, np.arange(len(problem.y)))


def test_a_measurement_that_the_file_is_sorted_by_is_kept(pose, houses):
    frame = houses.assign(area=np.arange(120) ** 2 + 500, price=lambda rows: rows.price + 30 * rows.area)
    assert pose(frame).left_out == {}
    km = np.random.default_rng(0).integers(100, 1500, 120)
    frame = houses.assign(km=km, y=km > 1000)
    assert pose(frame).left_out == pose(frame.sort_values("km")).left_out == {}


def test_a_study_draws_the_split_of_fit_with_its_scaling(pose):
    frame = noise(0, 2, copies="one class", by_class=False, counter=None, shuffled=True)
    frame.insert(0, "colour", np.where(frame.x0 > 0, "red", "blue"))
    problem = pose(frame.assign(x1=frame.x1.mask(frame.x1 > 1)))
    train, test = problem.split(3)
    encoder = Encoder.learn(train.columns)

    @jax.jit
    def run(key):
        training, score = HeldOut.of(problem).draw(key)
        return training, score(lambda _, x: x[:, :2], None)

    (x, y, weights), score = run(jax.random.key(3))
    np.testing.assert_allclose(x[weights > 0], encoder.encode(train.columns), atol=1e-5)
    np.testing.assert_array_equal(y[weights > 0], train.y)
    assert score == pytest.approx(np.mean((np.asarray(test.columns["colour"]) == "red") == test.y))


@pytest.fixture
def houses():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"town": np.repeat(["A", "B", "C"], 40), "area": generator.uniform(20, 200, 120).round(1)})
    return frame.assign(price=(1000 * frame.area + 3000 * generator.normal(size=120)).round())


def total(rows):
    return pd.DataFrame([{"town": "Sum", "area": round(rows.area.sum()), "price": rows.price.sum()}])


@pytest.mark.parametrize(
    "arranged",
    [
        lambda rows: [rows, total(rows)],
        lambda rows: [total(rows), rows],
        lambda rows: [rows, total(rows).assign(area="Total")],
        lambda rows: [*(part for _, town in rows.groupby("town") for part in (town, total(town))), total(rows)],
    ],
    ids=["below", "above", "among numbers", "subtotals"],
)
def test_rows_of_sums_are_left_out_and_named(pose, houses, arranged):
    problem = pose(pd.concat(arranged(houses)))
    np.testing.assert_array_equal(problem.y, houses.price)
    assert any(line.startswith("Left out as a total of other rows: line ") for line in problem.describe())


def test_stand_ins_flatten_neither_an_input_nor_the_target(pose, houses):
    frame = houses.assign(dear=np.where(houses.area > 100, "yes", "no"))
    frame.loc[[3, 50, 90], "area"], frame.loc[7, "price"] = 999_999, -99_999_999
    problem = pose(frame, ignore=["price"])
    assert "Far values are clipped: 'area' has '999999' in 3 rows. --missing makes one a gap." in problem.describe()
    assert fit(problem)["score"] > 0.9
    assert [len(pose(frame, target="price", keep=keep).y) for keep in ([], ["price"])] == [119, 120]


@pytest.mark.parametrize(
    ("values", "usual"),
    [
        ([0, 1, 999], (0, 1)),
        ([-999] * 50 + [1, 2, 3, 4, 5, 99], (1, 5)),
        ([0] * 100 + [30, 80, 500], (0, 500)),
        (2.0 ** np.arange(30), (1, 2**29)),
    ],
)
def test_what_is_far(values, usual):
    assert usual_range(np.array(values, float)) == usual


def test_many_categories_stay_sparse_and_are_learned():
    codes = np.random.default_rng(0).integers(100, size=(13_500, 4))
    frame, y = pd.DataFrame(codes).add_prefix("c").map("v{}".format), codes[:, 0] % 2
    classifier = jswarm.SwarmClassifier(4, trainer="gradient", steps=210, weight_decay=1e-4).fit(
        frame[:13_000], y[:13_000]
    )
    model = classifier.model_
    assert model.encoder.sparse and classifier.score(frame[13_000:], y[13_000:]) == 1
    dense = model.network.apply(model.variables, model.encoder.expand(frame[:50]).astype(np.float32))
    np.testing.assert_allclose(jax.nn.softmax(dense), model.predict_proba(frame[:50]), atol=1e-5)
