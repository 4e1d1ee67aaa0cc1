"""`jswarm fit` and `jswarm predict` on tables. Most tests share one small compiled program."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jswarm
from jswarm.artifacts import run_folder
from jswarm.cli.main import run
from jswarm.plots import fits as fit_plots

QUICK = ["--trainer", "gradient", "--hidden", "4", "--steps", "210", "--seeds", "2"]
LABELS = ["-1", "=1+1", "[red]$x^$"]
STORED = Path(__file__).parents[1] / "formats"


@pytest.fixture
def jswarm_says(capsys):
    def call(*arguments):
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def frame():
    generator = np.random.default_rng(0)
    kind = np.arange(120) % 3
    columns = {
        "id": np.arange(120),
        "[red]": 1000 + 100 * (kind == 1) + 10 * generator.normal(size=120),
        "noise": generator.normal(size=120),
        "*/": np.where(kind == 2, "north", generator.choice(["east", "west"], 120)),
        "$x^$": np.array(LABELS)[kind],
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def data(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def saved(data):
    assert run(["fit", str(data), *QUICK, "--out", str(data.parent / "run")]) == 0
    return data.parent / "run"


@pytest.fixture
def copy(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "run"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_refused(result, cause):
    status, output, errors = result
    assert (status, output) == (2, "")
    assert errors.splitlines()[-1].startswith("jswarm: ")
    assert cause in errors.splitlines()[-1]


def test_the_main_job(jswarm_says):
    status, output, errors = jswarm_says("fit", "iris", "--json")
    fit = json.loads(output)
    assert status == 0
    assert errors == "Read iris: 150 rows, 4 inputs, target 'species' (classification, 3 classes).\n"
    assert [fit[name] for name in ("task", "rows", "features", "trainer")] == ["classification", 150, 4, "smpso"]
    assert fit["interval"][0] < fit["score"] < fit["interval"][1]
    assert fit["score"] > 0.94 and fit["linear_score"] > 0.92 and fit["hidden"] <= 2
    assert fit["parameters"] == pytest.approx(8 * fit["hidden"] + 3)


def test_fit_says_what_it_read_and_repeats_itself(jswarm_says, data, saved):
    _, output, errors = jswarm_says("fit", data, *QUICK)
    assert "120 rows, 3 inputs, target '$x^$'" in errors and "Left out (a row number): 'id'." in errors
    assert output.startswith("Held-out accuracy  100.0%  (95% interval 95.8% to 100.0%")  # 1 - 3 / 72 test rows
    again, before = (
        json.loads(jswarm_says("fit", data, *QUICK, "--json")[1]),
        json.loads((saved / "scores.json").read_text()),
    )
    assert all(again[name] == before[name] for name in again if name != "seconds")
    assert {"convergence.png", "widths.png", "errors.png", "splits.csv"} < set(contents(saved))


def test_shuffled_labels_score_at_chance(jswarm_says, frame, tmp_path):
    frame.assign(**{"$x^$": np.random.default_rng(1).permutation(frame["$x^$"])}).to_csv(
        tmp_path / "s.csv", index=False
    )
    fit = json.loads(jswarm_says("fit", tmp_path / "s.csv", *QUICK, "--seeds", 20, "--json")[1])
    assert fit["interval"][0] < 1 / 3 < fit["interval"][1] < 0.6


def test_predict_matches_names_and_keeps_every_row_and_label(jswarm_says, saved, tmp_path):
    (tmp_path / "new.csv").write_text("*/;extra;NOISE;[red]\neast;a;0,1;1000\nwest;b;;1100\nnorth;;?;1000\nmars;c;1;\n")
    with (tmp_path / "new.csv").open("a") as file:
        file.write(";;;\neast;;0;999999\n")
    status, output, errors = jswarm_says("predict", saved, tmp_path / "new.csv", "--probabilities")
    assert [line.partition(": ")[2] for line in errors.splitlines()] == [
        "Cells missing: 6 (2 in '[red]', 3 in 'noise', 1 in '*/').",
        "Cells unseen or rare: 1 (1 in '*/').",
        "Cells far outside training: 1 (1 in '[red]').",
    ]
    header, *rows = csv.reader(io.StringIO(output))
    assert (status, header) == (0, ["prediction", *(f"probability_{label}" for label in LABELS)])
    assert [row[0] for row in rows[:3]] == ["-1", "'=1+1", "[red]$x^$"] and len(rows) == 6
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float).sum(axis=1), 1, atol=1e-5)


def test_the_saved_network_is_a_plain_mlp_with_the_same_outputs(saved, frame):
    model = jswarm.TableModel.load(saved)
    x = ((model.encoder.expand(frame) - model.encoder.mean) / model.encoder.scale).astype(np.float32)
    np.testing.assert_allclose(model.network.apply(model.variables, x), model.outputs(x), atol=1e-4)
    assert model.hidden < 4


def test_a_regression_without_a_header_is_predicted_by_position(jswarm_says, tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    np.savetxt(tmp_path / "r.txt", np.column_stack([500 + 30 * x[:, 0] - 20 * x[:, 1], x]))
    fit = json.loads(
        jswarm_says("fit", tmp_path / "r.txt", "--target", 1, *QUICK, "--json", "--out", tmp_path / "r")[1]
    )
    assert fit["task"] == "regression" and fit["score"] > 0.97
    for row in ("1,-1", "0,1,-1"):
        (tmp_path / "new.csv").write_text(row)
        assert float(jswarm_says("predict", tmp_path / "r", tmp_path / "new.csv")[1].split()[1]) == pytest.approx(
            550, abs=5
        )
    (tmp_path / "new.csv").write_text("1,2,3,4")
    assert_refused(jswarm_says("predict", tmp_path / "r", tmp_path / "new.csv"), "but it has 4")


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_each_format_still_predicts(version):
    flowers = pd.DataFrame([[5.1, 3.5, 1.4, 0.2], [5.5, 2.4, 3.8, 1.1], [7.7, 3.0, 6.1, 2.3]])
    flowers.columns = ["sepal_length", "sepal_width", "petal_length", "petal_width"]
    assert jswarm.TableModel.load(STORED / f"table-{version}").predict(flowers).tolist() == [
        "setosa",
        "versicolor",
        "virginica",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit", "nowhere.csv"], "there is no file 'nowhere.csv'"),
        (["fit", "iris", "--target", "colour"], "there is no column 'colour'"),
        (["fit", "iris", "--trainer", "bees"], "unknown trainer 'bees'"),
        (["fit", "iris", "--preset", "fast"], "unknown preset 'fast'"),
        (["fit", "iris", "--metric", "r2"], "the metric for classification is"),
        (["fit", "iris", "--model", "pd-cnn"], "the model for a table is mlp"),
        (["fit", "iris", "--hidden", "100000"], "at most 1,024"),
        (["fit", "iris", "--seeds", "0"], "--seeds"),
        (["fit", "iris", "--target", "1", "--preset", "paper"], "for classification"),
        (["fit", "iris", "--seeds", "10000", "--steps", "10000000"], "in all"),
        (["fit"], "Missing argument"),
        (["predict", ".", "new.csv"], "it has no run.json"),
    ],
)
def test_a_mistake_gets_one_line(jswarm_says, arguments, cause):
    assert_refused(jswarm_says(*arguments), cause)


def test_predict_names_a_missing_column(jswarm_says, saved, frame, tmp_path):
    frame.drop(columns="noise").to_csv(tmp_path / "new.csv", index=False)
    assert_refused(jswarm_says("predict", saved, tmp_path / "new.csv"), "the model needs 'noise'")


@pytest.mark.parametrize("name", ["run.json", "table.json", "model.safetensors"])
def test_a_damaged_folder_is_refused(jswarm_says, copy, data, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    assert_refused(jswarm_says("predict", copy, data), f"{name} is ")


def test_out_never_overwrites_other_work(jswarm_says, copy, data):
    before = contents(copy)
    assert_refused(jswarm_says("fit", data, "--out", copy), "add --replace")
    assert_refused(jswarm_says("fit", data, "--out", data.parent, "--replace"), "was not written by")
    (copy / "notes.txt").write_text("mine")
    assert_refused(jswarm_says("fit", data, "--out", copy, "--replace"), "notes.txt was added or changed")
    assert contents(copy) == before | {"notes.txt": b"mine"}


def test_a_failed_run_leaves_the_old_one_whole_and_a_good_one_replaces_it(jswarm_says, copy, data, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    before, again = contents(copy), ["fit", data, *QUICK, "--seed", 5, "--out", copy, "--replace"]
    monkeypatch.setattr(fit_plots, "draw_table_scores", full_disk)
    assert_refused(jswarm_says(*again), "No space left")
    assert contents(copy) == before and list(copy.parent.iterdir()) == [copy]
    monkeypatch.setattr(fit_plots, "draw_table_scores", lambda *_: None)
    assert jswarm_says(*again)[0] == 0
    assert json.loads((copy / "scores.json").read_text())["seed"] == 5


def test_a_rerun_clears_what_a_killed_run_left_and_puts_the_old_one_back(copy):
    before, scratch = contents(copy), copy.with_name(".run.jswarm-partial")
    (scratch / "new").mkdir(parents=True)
    copy.rename(scratch / "old")
    with pytest.raises(FileExistsError, match="earlier run"), run_folder.writing(copy, "table"):
        pass
    assert contents(copy) == before and list(copy.parent.iterdir()) == [copy]


def test_a_folder_that_is_taken_during_the_run_costs_no_model(tmp_path):
    with (
        pytest.raises(FileExistsError, match=r"the model is in .*run-2"),
        run_folder.writing(tmp_path / "run", "table") as new,
    ):
        (new / "model").write_text("hours of work")
        with pytest.raises(FileExistsError, match="another run"), run_folder.writing(tmp_path / "run", "table"):
            pass
        (tmp_path / "run").write_text("mine")
    assert (tmp_path / "run-2" / "model").read_text() == "hours of work" and (tmp_path / "run").read_text() == "mine"


def test_an_error_that_we_did_not_raise_is_our_bug(jswarm_says, monkeypatch):
    monkeypatch.setattr("jswarm.fitting.table_settings.padded_size", np.random.default_rng(0).dirichlet)
    status, _, errors = jswarm_says("fit", "iris")
    assert status == 1 and "a bug in jswarm" in errors and len(errors.splitlines()) == 1
    monkeypatch.setenv("JSWARM_TRACEBACK", "1")
    assert "in choose_settings" in jswarm_says("fit", "iris")[2]


def test_a_model_remembers_how_its_table_was_written(jswarm_says, tmp_path):
    km = np.random.default_rng(0).permutation(np.r_[100:700:10, 1500:2100:10])
    lines = [f"{f'{value:,}'.replace(',', '.')},{'far' if value > 1000 else 'near'}" for value in km]
    (path := tmp_path / "km.csv").write_text("\n".join(["km,y", *lines, "650,other"]))
    assert jswarm_says("fit", path, *QUICK, "--decimal", ",", "--out", tmp_path / "run")[0] == 0
    assert jswarm_says("predict", tmp_path / "run", path)[1].split()[1:-1] == [line.split(",")[1] for line in lines]


def test_plots_draw_labels_as_text():
    figure = fit_plots.plot_confusion(np.array([0, 1, 1]), np.array([0, 1, 0]), ["$x^$", "a\x1b[31m"])
    figure.savefig(io.BytesIO())  # Matplotlib raises here if it reads $x^$ as mathematics.
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [r"\$x^\$", r"a\x1b[31m"]
    assert [text.get_text() for text in figure.axes[0].texts] == ["1", "1", "1"]


def python(code, **environment):
    unset = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    return subprocess.run([sys.executable, "-c", code], env=unset | environment, capture_output=True, text=True)


def test_help_loads_nothing_heavy():
    code = "import sys, jswarm.cli.main as c; c.run(['fit', '--help']); print({'jax', 'pandas'} & set(sys.modules))"
    assert python(code).stdout.endswith("set()\n")


def test_a_cut_off_cache_entry_is_replaced_in_silence(tmp_path):
    code = """if True:
        from jswarm.cli import main as cli
        def command(_):
            import jax
            print(jax.jit(lambda x: x * 3)(2))
        cli.run = command
        cli.main()
    """
    python(code, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    again = python(code, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    assert (again.stdout, again.stderr) == ("6\n", "")
    assert entry.stat().st_size > 100
