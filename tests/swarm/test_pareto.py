import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jswarm
from jswarm.plots.fronts import plot_front
from jswarm.swarm.archive import Tradeoffs, hypervolume, select
from jswarm.swarm.pareto import pareto

KEY = jax.random.key(0)


@pytest.mark.parametrize("objectives", [2, 3, 4])
def test_the_hypervolume_is_a_count_of_cells(objectives):
    points = np.random.default_rng(objectives).integers(0, 7, (12, objectives)).astype(float)
    points[0, 1] = np.nan
    cells = sum((points <= cell).all(axis=1).any() for cell in itertools.product(range(5), repeat=objectives))
    assert hypervolume(points, 5) == cells > 0
    assert jax.jit(hypervolume)(points, 5.0) == cells


def test_the_archive_keeps_the_ends_and_then_the_widest_gap_of_what_is_undominated():
    losses = jnp.array([[0, 9], [1, 8.5], [4, 4], [4, 4], [5, 5], [9, 0], [-1, -1], [jnp.nan, -5]])
    candidates = Tradeoffs.of(jnp.arange(8.0)[:, None], losses, jnp.zeros(8).at[6].set(0.1))
    kept, count = jax.jit(select, static_argnums=1)(candidates, 6)
    assert kept.points[:count, 0].tolist() == [0, 5, 2, 1] and np.isinf(kept.violation[count:]).all()


def test_a_shifted_front_is_found_under_jit_and_vmap():
    def zdt1(x):
        g = 1 + 9 * jnp.abs(x[1:] - 0.3).mean()
        return x[0], g - jnp.sqrt(x[0] * g)

    def run(key):
        front = pareto(zdt1, jnp.full(8, 0.9), key, bounds=(0, 1), evaluations=5000, size=40, particles=50)
        return front, front.hypervolume(1.1)

    fronts, volumes = jax.jit(jax.vmap(run))(jax.random.split(KEY, 3))
    # The true front dominates 1.1 ** 2 - 1 / 3.
    assert (volumes > 0.85).all() and (volumes < 1.21 - 1 / 3).all() and (fronts.evaluations == 5000).all()
    np.testing.assert_allclose(np.transpose(jax.vmap(zdt1)(fronts.params[0])), fronts.losses[0], atol=1e-6)
    steps = np.diff(fronts.losses[0, : fronts.size[0]], axis=0)
    assert (steps[:, 0] > 0).all() and (steps[:, 1] < 0).all()


@pytest.mark.parametrize("plain", [False, True])
def test_variables_and_constraints_give_the_front_that_trying_everything_gives(plain, tmp_path):
    space = {"units": jswarm.integer(1, 6), "kind": jswarm.choice(["cheap", "good", "poor"])}
    prices = {"cheap": (1, 12), "good": (3, 1), "poor": (4, 20)}

    def losses(point):
        price, error = prices[point["kind"]]
        return price * point["units"], error / point["units"]

    settings = {"evaluations": 400, "constraints": lambda point: point["units"] - 4, "size": 10}
    with ThreadPoolExecutor(1) as threads:
        settings |= {"checkpoint": jswarm.Checkpoint(tmp_path / "run"), "workers": threads if plain else None}
        front, resumed = (pareto(losses, space, KEY, **settings) for _ in range(2))
    found = list(zip(front.params["kind"], front.params["units"], strict=True))
    assert found == [("cheap", 1), ("cheap", 2), ("good", 1), ("good", 2), ("good", 3), ("good", 4)]
    np.testing.assert_array_equal(resumed.losses, front.losses)
    assert front.violation == 0 and (not plain or len(front.table) == front.evaluations <= 18)


@pytest.mark.parametrize(
    ("losses", "settings", "message"),
    [(abs, {}, "two or more"), (lambda x: (x, -x), {"breeding": 2}, "breeding"), (abs, {"size": 10**6}, "size")],
)
def test_mistakes(losses, settings, message):
    with pytest.raises(ValueError, match=message):
        pareto(losses, 0.0, KEY, **settings)


def test_the_plot_has_a_panel_for_each_pair():
    figure = plot_front({"ours": np.eye(3), "theirs": np.eye(3) + 1}, names=["a", "$b", "c"])
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes] == [
        ("a", r"\$b"),
        ("a", "c"),
        (r"\$b", "c"),
    ]
    np.testing.assert_array_equal(figure.axes[0].collections[1].get_offsets().max(axis=0), [2, 2])
