import json
import subprocess
import sys

from jswarm.cli import checks
from jswarm.cli.main import run

ABSENT = ("pandas", "typer", "sklearn", "pyarrow", "fsspec", "safetensors", "pydantic", "chardet", "pooch", "openpyxl")


def test_check_passes_here_and_races_evosax(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(checks, "STEPS", 20)
    status = run(["check", "--json", "--seconds", "0.001", "--out", str(tmp_path / "report.json")])
    report = json.loads(capsys.readouterr().out)
    assert [outcome for outcome in report["checks"] if not outcome["passed"]] == []
    assert (status, json.loads((tmp_path / "report.json").read_text())) == (0, report)
    sizes = [(row["devices"], row["settings"], row["runs"]) for row in report["scaling"]]
    assert sizes == [(1, 1, 32), (1, 16, 32), (2, 1, 64)]
    # Guessing a third for each class loses 0.33.
    assert max(report["scaling"][0]["loss"], report["scaling"][0]["evosax_loss"]) < 0.3
    assert [row["accuracy"] > 0.3 for row in report["images"]] == [True, True]


def test_check_fails_on_a_wrong_answer_or_a_crash(capsys, monkeypatch):
    monkeypatch.setattr(checks, "list_checks", lambda: {"wrong": lambda: (False, "off"), "crash": lambda: 1 / 0})
    assert run(["check", "--seconds", "0"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 2


def test_check_loads_without_the_packages_for_tables_and_commands():
    script = f"""
import sys
sys.modules.update(dict.fromkeys({(*ABSENT, "joblib", "cloudpickle", "threadpoolctl")}))
import jswarm, jswarm.cli.check
jswarm.minimize, jswarm.shifted, jswarm.train, jswarm.prune, jswarm.map_runs, jswarm.image_recipe
assert len(jswarm.cli.checks.iris()[0]) == 105
"""
    subprocess.run([sys.executable, "-c", script], check=True)
