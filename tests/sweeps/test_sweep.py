import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jswarm
from jswarm.backend.device import assume
from jswarm.sweeps import program


def draw(key, scale=1.0, length=3):
    curve = scale * jax.random.uniform(key, (length,))
    return {"last": curve[-1], "curve": curve}


def test_each_row_is_the_function_of_its_seed_and_setting():
    table = jswarm.sweep(draw, seeds=[7, 2], grid={"scale": [0.5, 2.0], "length": [3, 4]})
    assert list(table.columns) == ["seed", "scale", "length", "last", "curve", "diverged"]
    expected = [(seed, scale, length) for scale in (0.5, 2.0) for length in (3, 4) for seed in (7, 2)]
    assert list(zip(table.seed, table.scale, table.length, strict=True)) == expected
    for row in table.itertuples():
        np.testing.assert_array_equal(row.curve, draw(jax.random.key(row.seed), row.scale, row.length)["curve"])
        assert row.last == row.curve[-1]


def test_floats_share_one_compilation_and_each_shape_has_its_own(sweep_compilations):
    def run(key, rate, size):
        return jax.random.uniform(key, (size,)).sum() * rate + 101

    table = jswarm.sweep(run, seeds=32, grid={"rate": [0, *np.linspace(0.1, 1, 24)], "size": [2, 3]})
    assert len(table) == 25 * 2 * 32
    assert len(sweep_compilations) == 2


def test_an_equal_function_over_new_data_compiles_nothing_and_sees_the_new_data(sweep_compilations):
    for offset in (0.0, 10.0):
        data = np.arange(4, dtype=np.float32) + offset
        table = jswarm.sweep(lambda key, data=data: jnp.sum(data) + 102, seeds=2 + int(offset))
        assert set(table.value) == {data.sum() + 102}
    assert len(sweep_compilations) == 1


def test_a_changed_variable_is_not_served_from_the_cache():
    factor = {"now": 2}

    def run(key):
        return jnp.ones(()) * factor["now"]

    jswarm.sweep(run)
    factor["now"] = 3
    assert jswarm.sweep(run).value[0] == 3


def test_a_list_gives_each_method_its_own_settings_and_values():
    def run(key, method, rate=None, steps=None):
        return {"loss": rate * 2, "extra": {"flag": True}} if method == "a" else {"loss": float(steps)}

    table = jswarm.sweep(run, grid=[{"method": "a", "rate": [0.5, 1.5]}, {"method": "b", "steps": 7}])
    assert table.loss.tolist() == [1, 3, 7]
    assert table.rate.isna().tolist() == table["extra.flag"].isna().tolist() == [False, False, True]


def test_objects_are_shown_by_name():
    table = jswarm.sweep(lambda key, f, g: f(g(4.0)), grid={"f": [jnp.sqrt, abs], "g": {"twice": lambda x: 4 * x}})
    assert table[["f", "g", "value"]].values.tolist() == [["sqrt", "twice", 4], ["abs", "twice", 16]]


def test_static_and_traced_override_the_rule(sweep_compilations):
    def run(key, share, power):
        return jnp.ones(int(share * 10)).sum() ** power

    grid = {"share": [0.2], "power": [1, 2, 3]}
    with pytest.raises(ValueError, match=r"static=\['share'\]"):
        jswarm.sweep(run, grid=grid)
    assert jswarm.sweep(run, grid=grid, static=["share"], traced=["power"]).value.tolist() == [2, 4, 8]
    assert len(sweep_compilations) == 1


def test_a_static_whole_number_among_floats_stays_whole():
    table = jswarm.sweep(lambda key, size: isinstance(size, int), grid={"size": [10, 0.5]}, static="size")
    assert table.value.tolist() == [True, False]


def test_a_run_that_diverges_is_marked_and_the_rest_go_on():
    table = jswarm.sweep(draw, seeds=2, grid={"scale": [1.0, float("inf"), 2.0]})
    assert table.diverged.tolist() == [False, False, True, True, False, False]
    own = jswarm.sweep(lambda key: {"time_to_target": jnp.inf, "diverged": False})
    assert not own.diverged[0]
    assert jswarm.sweep(lambda key: jnp.array([1, jnp.nan])).diverged[0]


@pytest.mark.parametrize("width", [1, 4])
def test_a_result_does_not_depend_on_the_place_of_its_seed(width):
    def chaotic(key):
        weights = jax.random.normal(key, (9, 9))
        return jax.lax.fori_loop(0, 200, lambda _, x: jnp.sin(3 * weights @ x), jnp.ones(9)).sum()

    whole = jswarm.sweep(chaotic, seeds=7, width=width).set_index("seed").value
    some = jswarm.sweep(chaotic, seeds=[6, 1, 3], width=width).set_index("seed").value
    pd.testing.assert_series_equal(some, whole[[6, 1, 3]], check_exact=True)
    assert whole.nunique() == 7


def test_double_precision_reaches_the_threads():
    with jax.enable_x64(True):
        table = jswarm.sweep(lambda key, tiny: 1 + tiny, grid={"tiny": [1e-12]})
    assert table.value[0] == 1 + 1e-12


def test_map_runs_equals_vmap_on_pytrees_with_keys():
    def run(row):
        return {"key": jax.random.fold_in(row["key"], 1), "sum": (row["x"].sum(), None)}

    inputs = {"key": jax.random.split(jax.random.key(0), 9), "x": np.arange(18.0).reshape(9, 2)}
    seen = []
    mapped, expected = jswarm.map_runs(run, inputs, progress=lambda *counts: seen.append(counts)), jax.vmap(run)(inputs)
    assert (mapped["key"] == expected["key"]).all()
    np.testing.assert_array_equal(mapped["sum"][0], expected["sum"][0])
    assert (seen[0], seen[-1]) == ((0, 9), (9, 9))
    with pytest.raises(ValueError, match="one row per run"):
        jswarm.map_runs(run, {**inputs, "x": np.zeros((8, 2))})


@pytest.fixture
def accelerator(monkeypatch):
    """Sweeps on a device that claims some memory, and runs out past some width. It lists the widths compiled."""

    def sweep(runs, memory=1e9, compiles_up_to=2000, runs_up_to=2000, **options):
        def exhausted(*arguments):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")

        def compile(*arguments):
            widths.append(width := arguments[-1])
            if width > compiles_up_to:
                exhausted()
            return real(*arguments) if width <= runs_up_to else exhausted

        widths, real = [], program._compile
        with monkeypatch.context() as patch, assume("tpu"):
            patch.setattr(program, "device_memory", lambda device: memory)
            patch.setattr(program, "_compile", compile)
            table = jswarm.sweep(thousand, runs, devices=jax.local_devices()[:1], **options)
        np.testing.assert_array_equal(np.stack(table.value)[:, 0], np.arange(runs))
        return widths

    def thousand(key):
        return jnp.full(1000, jax.random.key_data(key)[1])

    return sweep


def test_an_accelerator_gets_as_many_runs_as_its_memory_holds(accelerator):
    assert accelerator(1025) == [513]
    # A run's result alone takes 4,000 bytes, and 60,000 may be used.
    assert accelerator(100, memory=100_000) == [2, 13]


def test_the_width_halves_when_memory_runs_out(accelerator):
    assert accelerator(50, compiles_up_to=30, runs_up_to=20) == [50, 25, 13]
    assert accelerator(3, memory=1000, compiles_up_to=1) == [2, 1]
    with pytest.raises(ValueError, match="too small for a width of 1"):
        accelerator(3, compiles_up_to=0)
    with pytest.raises(ValueError, match="leave width= out"):
        accelerator(50, compiles_up_to=30, width=50)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 2.5}, "seeds must be"),
        ({"seeds": [-1]}, "seeds must be"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"grid": {"scale": []}}, "no values"),
        ({"grid": {"scale": [1, 1.0]}}, "listed twice"),
        ({"grid": {"scale": [float("nan")]}}, "NaN"),
        ({"grid": {"scael": [1.0]}}, "scael"),
        ({"grid": {"seed": [1]}}, "cannot be called 'seed'"),
        ({"grid": [1, 2]}, "grid must be"),
        ({"grid": {"scale": [1.0]}, "static": ["size"]}, "'size' is called static"),
        ({"grid": {"scale": ["big"]}, "traced": ["scale"]}, "only numbers"),
        ({"grid": [{"length": {"few": 2}, "scale": 1.0}, {"length": {"few": 3}, "scale": 2.0}]}, "both called 'few'"),
        ({"grid": {"scale": range(5000), "length": range(5000)}}, "limit"),
        ({"grid": {"scale": range(10**12)}}, "limit"),
        ({"grid": {"scale": [2**40]}, "traced": "scale"}, "too large"),
        ({"width": 0}, "width"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jswarm.sweep(draw, **options)


@pytest.mark.parametrize(
    ("result", "message"),
    [(None, "returns nothing"), ({"name": "text"}, "numbers and arrays"), ({"rate": 1.0}, "already the name")],
)
def test_bad_results_are_refused(result, message):
    with pytest.raises(ValueError, match=message):
        jswarm.sweep(lambda key, rate: result, grid={"rate": [1.0]})


def test_a_fit_is_an_output_and_labels_that_name_no_class_count_as_diverged():
    def run(key, last):
        data = jnp.eye(3), jnp.array([0, 1, 0]).at[2].set(last)
        return jswarm.train(jswarm.MLP(hidden=(2,), outputs=2), data, key, optimizer=optax.sgd(0.1), steps=2)

    table = jswarm.sweep(run, grid={"last": [1, 2, -1]}, traced="last")
    assert table.diverged.tolist() == [False, True, True]
    assert table["variables.params.Dense_1.kernel"][0].shape == (2, 2)
