import csv
import io
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jswarm
from jswarm.artifacts.checkpoint import Checkpoint
from jswarm.cli.main import run
from jswarm.data.images.image_set import Preparation

LABELS = ["-1", "=1+1 $x^$"]
RANDOM = np.random.default_rng(0)


def stripes(label, side=6):
    """Noisy stripes, across for one class and down for the other."""
    pixels = (RANDOM.integers(0, 60, (6, 6)) + 180 * (np.arange(6) // 3 == RANDOM.integers(2))).astype(np.uint8)
    return Image.fromarray(pixels.T if label == LABELS[0] else pixels).resize((side, side), Image.Resampling.NEAREST)


def write_classes(folder, count):
    for label in LABELS:
        (folder / label).mkdir(parents=True)
        for number in range(count):
            stripes(label).save(folder / label / f"{number}.png")


def test_a_folder_is_fitted_saved_and_predicted_with_its_own_labels(tmp_path, capsys):
    write_classes(tmp_path / "pictures", 15)
    command = ["fit", str(tmp_path / "pictures"), "--trainer", "readout", "--steps", "1", "--json"]
    assert run([*command, "--out", str(tmp_path / "run")]) == 0
    output, errors = capsys.readouterr()
    summary = json.loads(output)
    assert "2 classes ('-1', '=1+1 $x^$')" in errors
    assert [summary[name] for name in ("rows", "test_rows", "features", "score")] == [30, 6, 36, 1.0]
    assert {"errors.png", "convergence.png", "scores.json"} <= {path.name for path in (tmp_path / "run").iterdir()}

    (new := tmp_path / "new").mkdir()
    stripes(LABELS[1], 50).convert("RGB").save(new / "a.jpg")
    stripes(LABELS[0]).save(new / "b.png")
    assert run(["predict", str(tmp_path / "run"), str(new), str(new / "b.png"), "--probabilities"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["prediction"].lstrip("'") for row in rows] == [LABELS[1], "-1", "-1"]
    assert not rows[0]["prediction"].startswith("=")
    assert float(rows[1]["probability_-1"]) > 0.9

    (new / "c.png").write_text("a,b")
    assert run(["predict", str(tmp_path / "run"), str(new)]) == 2
    assert "c.png is not a picture" in capsys.readouterr().err


def test_the_default_resumes_and_prunes_to_a_plain_narrower_network(tmp_path, capsys, monkeypatch):
    write_classes(tmp_path / "pictures" / "train", 20)
    write_classes(tmp_path / "pictures" / "test", 4)
    command = ["fit", str(tmp_path / "pictures"), "--steps", "4", "--json", "--checkpoint", str(tmp_path / "progress")]
    save, saved = Checkpoint.save, []

    def save_then_fail(self, state):
        save(self, state)
        saved.append(int(state.taken))
        if saved == [1, 2]:
            raise OSError("interrupted")

    monkeypatch.setattr(Checkpoint, "save", save_then_fail)
    assert run(command) == 2
    assert run([*command, "--prune", "0.25", "--out", str(tmp_path / "run")]) == 0
    assert saved == [1, 2, 3, 4, 1, 2, 3, 4]
    summary = json.loads(capsys.readouterr().out)
    assert (summary["own_test_part"], summary["test_rows"], summary["score"]) == (True, 8, 1.0)
    assert summary["multiply_adds"] <= summary["before_pruning"]["multiply_adds"] / 4
    model = jswarm.ImageModel.load(tmp_path / "run")
    assert type(model.network) is jswarm.PDCNN
    assert sum(leaf.size for leaf in jax.tree.leaves(model.variables["params"])) == summary["parameters"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere --trainer smpso", "choose from hybrid"),
        ("nowhere --model mlp", "pd-cnn"),
        ("nowhere --prune 25", "between 0 and 1"),
        ("nowhere --epochs 1 --steps 5", "not both"),
        ("nowhere --epochs 1e12", "more than 10,000,000 steps"),
        ("nowhere --checkpoint run/ck --out run", "cannot be inside --out"),
        ("nowhere --dropout some", "adaptive"),
        ("hcl2000 --writers 1-", "--writers takes"),
        ("hcl2000 --size 100000", "from 1 to 512"),
        ("chinese-mnist --classes 5", "only for hcl2000"),
        ("No-such-set", "known data set"),
        ("iris --epochs 2", "options for images"),
    ],
)
def test_mistakes_get_one_line(capsys, tmp_path, arguments, cause):
    assert run(["fit", *arguments.split(), "--data-dir", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("rows", [10, 1001, 60_000])
def test_the_control_takes_as_many_gradients_as_the_hybrid(rows):
    hybrid, control = (jswarm.image_recipe(rows, 10, trainer=name).arguments for name in ("hybrid", "gradient"))
    assert hybrid["steps"] * hybrid["optimizer"].updates * hybrid["optimizer"].swarm.particles == control["steps"]
    assert hybrid["batch_size"] == control["batch_size"]


def test_the_swarm_recipe_learns_without_gradients():
    y = np.arange(64) % 2
    x = np.stack([np.asarray(stripes(LABELS[label])) for label in y])
    recipe = jswarm.image_recipe(64, 2, trainer="swarm", steps=60)
    # A swarm is chaotic, so the bar is only well under the loss of guessing.
    assert recipe.train((x, y), jax.random.key(0)).loss < 0.3


@pytest.mark.parametrize(("version", "white"), [(1, 65535), (2, 4095)])
def test_a_saved_model_of_each_version_opens(version, white):
    model = jswarm.ImageModel.load(Path(__file__).parents[1] / "formats" / f"images-{version}")
    assert model.prepare([Image.fromarray(np.full((2, 2), white // 5, np.uint16))]).max() == 51
    assert (model.labels, model.preparation) == (("dark", "light"), Preparation((2, 2, 1)))
    assert model.predict([Image.new("RGB", (9, 5), "white"), np.zeros((3, 3), np.uint8)]).tolist() == ["light", "dark"]
    with pytest.raises(ValueError, match="must be uint8"):
        model.predict(np.zeros((3, 2, 2, 1)))
