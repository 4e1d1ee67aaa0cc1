import re
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import safetensors

import jswarm
from jswarm.backend.device import assume

FORMATS = Path(__file__).parents[1] / "formats" / "state-1"
KEY = jax.random.key(0)
X = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]


def search(checkpoint, **more):
    settings = {"optimizer": jswarm.smpso(4), "steps": 6, "checkpoint": checkpoint}
    return jswarm.minimize(lambda x: ((x - 1) ** 2).sum(), np.zeros(2, np.float32), KEY, **settings, **more)


def descend(checkpoint, **more):
    return jswarm.train(
        jswarm.MLP((), 1), (X, 2 * X), KEY, optimizer=optax.adam(0.1), steps=6, checkpoint=checkpoint, **more
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("run", [search, descend])
def test_a_stored_checkpoint_goes_on_from_its_third_step(run, version, tmp_path):
    seen, folder = [], FORMATS.with_name(f"state-{version}")
    path = shutil.copy(folder / f"{run.__name__}.ckpt", tmp_path)
    result = run(jswarm.Checkpoint(path, every=1), callback=lambda taken, record: seen.append(taken))
    assert seen == [4, 5, 6]
    np.testing.assert_array_equal(result.history["loss"][:3], np.loadtxt(folder / f"{run.__name__}.txt", np.float32))


def test_a_version_1_state_opens_and_another_shape_is_refused():
    like = jax.eval_shape(jswarm.pso(4).init, KEY, np.zeros(2, np.float32))
    like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
    assert jswarm.load_state(FORMATS / "swarm.state", like).params.tolist() == [3, 4]
    with pytest.raises(ValueError, match="its best differs"):
        jswarm.load_state(FORMATS / "swarm.state", like.replace(best=np.zeros(3, np.float32)))


def stop(taken, record):
    return True


def test_a_version_1_checkpoint_of_other_code_or_settings_is_refused_and_kept(tmp_path):
    searched, descended = (shutil.copy(FORMATS / name, tmp_path) for name in ("search.ckpt", "descend.ckpt"))
    settings = {"optimizer": jswarm.smpso(4), "steps": 6, "checkpoint": jswarm.Checkpoint(searched)}
    with pytest.raises(ValueError, match="its loss differs"):
        jswarm.minimize(lambda x: ((x - 2) ** 2).sum(), np.zeros(2, np.float32), KEY, **settings)
    with pytest.raises(ValueError, match="its target differs"):
        search(jswarm.Checkpoint(searched), target=0.0)
    with pytest.raises(ValueError, match="its loss differs"):
        settings = {"optimizer": optax.adam(0.2), "steps": 6, "checkpoint": jswarm.Checkpoint(descended)}
        jswarm.train(jswarm.MLP((), 1), (X, 2 * X), KEY, **settings)
    assert Path(searched).read_bytes() == (FORMATS / "search.ckpt").read_bytes()


def test_a_callback_whose_optimum_moved_is_refused(tmp_path):
    def run(shift, **more):
        def simulate(x):
            return np.float32((x - shift - float((tmp_path / "shift").read_text())) ** 2)

        def loss(x):
            return jax.pure_callback(simulate, x, x, vmap_method="sequential")

        checkpoint = jswarm.Checkpoint(tmp_path / "run", every=2)
        return jswarm.minimize(
            loss, np.float32(0), KEY, optimizer=jswarm.pso(4), steps=6, checkpoint=checkpoint, **more
        )

    (tmp_path / "shift").write_text("0")
    run(1.0, callback=stop)
    with pytest.raises(ValueError, match=r"its loss differs\)"):
        run(3.0)
    (tmp_path / "shift").write_text("2")
    with pytest.raises(ValueError, match="now scores"):
        run(1.0)
    (tmp_path / "shift").write_text("0")
    assert run(1.0).steps == 6


def test_a_changed_activation_is_refused_and_another_device_is_not(tmp_path):
    def run(activation, **more):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return activation(nn.Dense(1)(x))

        checkpoint = jswarm.Checkpoint(tmp_path / "run", every=2)
        return jswarm.train(Model(), (X, X), KEY, optimizer=optax.sgd(0.1), steps=4, checkpoint=checkpoint, **more)

    run(nn.tanh, callback=stop)
    with pytest.raises(ValueError, match="its model differs"):
        run(nn.relu)
    with assume("gpu"):
        assert run(nn.tanh).steps == 4


def test_a_file_holds_no_name_from_the_code(tmp_path):
    for run in (search, descend):
        run(jswarm.Checkpoint(tmp_path / run.__name__))
        with safetensors.safe_open(tmp_path / run.__name__, "numpy") as file:
            text = " ".join([*file.keys(), file.metadata()["identity"]])
        assert not re.search(r"\.state|\.job|trainer|Swarm|Gradient|_Search|best_score", text)
