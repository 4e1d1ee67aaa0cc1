import pandas as pd
import pytest

from jswarm.cli.main import run

FUNCTION = """
import jax, jax.numpy as jnp

def run(key, rate, shift=1.0, name="plain"):
    curve = jnp.exp(-rate * jnp.arange(5.0)) + shift + jax.random.uniform(key) / 100
    return {"loss": curve[-1], "loss_curve": curve}
"""
OWN = 'function = "own.py:run"\nseeds = 8\n'
REPORT = '[report]\nvalue = "loss"\nbetter = "lower"\n'


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own.py").write_text(FUNCTION)

    def sweep(text, *options, encoding="utf-8"):
        (tmp_path / "study.toml").write_text(text, encoding=encoding)
        return run(["sweep", str(tmp_path / "study.toml"), *options]), *capsys.readouterr()

    return sweep


def test_a_study_is_run_reported_and_resumed(sweep, tmp_path):
    status, out, _ = sweep(OWN + '[grid]\nrate = [0.1, 0.5]\nshift = [0, 1.5]\nname = "=1+1"\n' + REPORT)
    assert status == 0
    assert out.split("Ranks")[1].splitlines()[4].startswith("| rate=0.5, shift=0.0 |")
    tables = {f"{name}.{kind}" for name in ("summary", "comparison", "ranks") for kind in ("md", "tex")}
    expected = {"chunks", "runs.csv", "heatmap.png", "heatmap.pdf", "curve-loss.png", "curve-loss.pdf", *tables}
    assert {path.name for path in (tmp_path / "study").iterdir()} == expected
    assert set(pd.read_csv(tmp_path / "study" / "runs.csv").name) == {"'=1+1"}

    grown = OWN.replace("8", "9") + '[grid]\nrate = 0.5\nshift = 1.5\nname = "=1+1"\n'
    status, _, err = sweep(grown.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert (status, "9 runs, of which 8 are already" in err) == (0, True)
    assert not (tmp_path / "study" / "ranks.md").exists()

    (tmp_path / "own.py").write_text(FUNCTION.replace("100", "10"))
    status, _, err = sweep(grown)
    assert (status, "different study" in err) == (2, True)


def test_an_ablation_reports_each_part(sweep):
    status, out, _ = sweep(OWN + '[grid]\nrate = 0.5\n[ablation]\n"the decay" = { rate = 0 }\n' + REPORT)
    (row,) = [line.split("|") for line in out.split("Ablation")[1].splitlines() if "the decay" in line]
    assert (status, row[2].split()[0][:5], row[-2].strip()) == (0, "0.864", "helps")


def test_the_built_in_study_learns_from_a_table(sweep, tmp_path):
    rows = [f"{size},{colour},{2 * size + 10 * (colour == 'red')}" for size in range(40) for colour in ("red", "blue")]
    (tmp_path / "boxes.csv").write_text("\n".join(["size,colour,price", *rows]))
    grid = 'data = "boxes.csv"\ntrainer = "adam"\nlearning_rate = [0, 0.1]\nsteps = 100\nhidden = [[3]]'
    status, _, err = sweep(f"seeds = 2\n[grid]\n{grid}")
    runs = pd.read_csv(tmp_path / "study" / "runs.csv")
    assert (status, "regression of 'price'" in err) == (0, True)
    assert runs.score[runs.learning_rate == 0].max() < 0.5 < 0.95 < runs.score[runs.learning_rate > 0].min()
    assert set(runs.parameters) == {3 * 3 + 3 + 3 + 1}


def test_a_suite_compares_a_variant_in_one_file(sweep, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import jswarm\n"
        "class Mine(jswarm.Swarm):\n"
        "    def guides(self, key, state):\n"
        "        return state.bests, state.leader\n"
        "def bowls(function, dimensions, key):\n"
        "    return lambda x: ((x - 1) ** 2).sum(), (-5, 5)\n"
    )
    grid = 'function = "bowl"\ndimensions = 2\nevaluations = 600\nparticles = 10\nsocial = [1.5, 0.0]'
    status, _, err = sweep(f'suite = "mine.py:bowls"\nseeds = 6\n[grid]\n{grid}\nmethod = "mine.py:Mine"')
    assert status == 0, err
    assert (tmp_path / "study" / "errors.md").read_text().splitlines()[-1].split()[-2] == "0/0/1"
    assert (tmp_path / "study" / "results.tex").exists()


def test_a_study_can_start_its_swarm_from_the_models_initialiser(sweep, tmp_path):
    assert sweep('seeds = 2\n[grid]\ndata = "iris"\ntrainer = "pso"\nspread = "model"\nsteps = 60')[0] == 0
    assert pd.read_csv(tmp_path / "study" / "runs.csv").score.min() > 0.8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("seeds = ", "not a TOML file"),
        ("sedes = 3", "did you mean 'seeds'"),
        ('seeds = "many"', "seeds must be a count or a list"),
        ('[grid]\ndata = "iris"\nseeds = 3', "belongs at the top"),
        ('[grid]\ndata = "iris"\ninertai = [0.5]', "did you mean 'inertia'"),
        ('[grid]\ndata = "iris"\ntrainer = "smpos"', "did you mean 'smpso'"),
        ('[grid]\ndata = "iris"\ntrainer = ["pso", "adam"]\ninertia = 0.5', "[[methods]]"),
        ('[grid]\ndata = "iris"\ninertia = "0.5"', "without quotes"),
        ('[grid]\ndata = "iris"\nbounds = [-1, 1]', "[[-1, 1]]"),
        ('[grid]\ndata = "iris"\n[ablation]\nspeed = { max_velocty = "none" }', "did you mean 'max_velocity'"),
        ('[grid]\ndata = "iris"\nmerge_above = 0.9', "only with prune"),
        ('[grid]\ndata = "iris"\nprune = "yes"', "prune is true, false or a preset"),
        ('[grid]\ndata = "irs"', "there is no file"),
        ("[grid]\nsteps = 3", "needs data"),
        ('[methods]\ntrainer = "pso"', "[[methods]]"),
        (OWN + "[grid]\nrtae = 0.5", "did you mean 'rate'"),
        (OWN + "[grid]\nshift = 0.5", "rate"),
        (OWN + "[grid]\nrate = 0.5\n" + REPORT.replace("value", "valeu"), "did you mean 'value'"),
        (OWN + "[grid]\nrate = 0.5\n" + REPORT.replace("lower", "less"), "'lower' or 'higher'"),
        (OWN + "[grid]\nrate = 0.5\n" + REPORT.replace("loss", "los"), "did you mean 'loss'"),
        (OWN + "[grid]\nrate = [0.5, 1]\n" + REPORT + "baseline = 2", "exactly one of"),
        ('suite = "bbob"\n[grid]\nmethod = "psso"', "did you mean 'pso'"),
        ('suite = "bbob"\n[grid]\nmethod = "pso"\ninertai = 0.5', "inertai"),
        ('suite = "bbob"\n[grid]\nfunction = [25]', "1 to 24"),
        ('function = "own.py:rnu"', "did you mean 'run'"),
        ('function = "absent.py:run"', "No such file"),
    ],
)
def test_a_mistake_is_refused_in_one_line_before_any_work(sweep, tmp_path, text, message):
    status, out, err = sweep(text)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "study").exists()


def test_a_folder_of_other_work_is_left_alone(sweep, tmp_path):
    (tmp_path / "chunks").mkdir()
    (tmp_path / "chunks" / "part-1.txt").write_text("mine")
    status, _, err = sweep(OWN + "[grid]\nrate = 0.5", "--out", str(tmp_path))
    assert (status, "not written by" in err) == (2, True)
    assert len(list((tmp_path / "chunks").iterdir())) == 1


def test_a_report_replaces_only_what_it_wrote(sweep, tmp_path):
    sweep(OWN + "[grid]\nrate = [0.1, 0.5]\n" + REPORT)
    mine = [tmp_path / "study" / name for name in ("heatmap.png", "curve-mine.png", "summary.tex", "comparison.md")]
    for path in mine:
        path.write_text("mine")
    status, _, err = sweep(OWN + "[grid]\nrate = 0.5")
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert (status, "the new one is summary-2.tex" in err) == (0, True)
    assert [(tmp_path / "study" / name).exists() for name in ("summary-2.tex", "comparison.tex")] == [True, False]
