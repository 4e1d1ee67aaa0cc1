from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import jswarm

HISTORY = {
    "loss": np.array([9.0, 4, 1]),
    "evaluations": np.array([5, 10, 15]),
    "positions": np.random.default_rng(0).normal(size=(3, 5, 2)),
}
RESULT = SimpleNamespace(history=HISTORY, steps=3)


def test_a_curve_is_drawn_against_evaluations():
    (line,) = jswarm.plot_history(RESULT).axes[0].lines
    assert line.get_xydata().tolist() == [[5, 9], [10, 4], [15, 1]]
    with pytest.raises(ValueError, match="has no 'diversity'"):
        jswarm.plot_history(RESULT, "diversity")


def test_an_animation_has_a_frame_for_each_step(tmp_path):
    jswarm.animate_swarm(RESULT, lambda x: (x**2).sum()).save(tmp_path / "swarm.gif", writer="pillow", dpi=30)
    assert Image.open(tmp_path / "swarm.gif").n_frames == 3
