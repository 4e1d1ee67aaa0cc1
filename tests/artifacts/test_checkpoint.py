import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jswarm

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


@pytest.mark.parametrize("run", [search, descend])
def test_a_version_1_checkpoint_goes_on_from_its_third_step(run, tmp_path):
    seen = []
    path = shutil.copy(FORMATS / f"{run.__name__}.ckpt", tmp_path)
    result = run(jswarm.Checkpoint(path, every=1), callback=lambda taken, record: seen.append(taken))
    assert seen == [4, 5, 6]
    np.testing.assert_array_equal(result.history["loss"][:3], np.loadtxt(FORMATS / f"{run.__name__}.txt", np.float32))


def test_a_version_1_state_opens_and_another_shape_is_refused():
    like = jax.eval_shape(jswarm.pso(4).init, KEY, np.zeros(2, np.float32))
    like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
    assert jswarm.load_state(FORMATS / "swarm.state", like).params.tolist() == [3, 4]
    with pytest.raises(ValueError, match="its best differs"):
        jswarm.load_state(FORMATS / "swarm.state", like.replace(best=np.zeros(3, np.float32)))
