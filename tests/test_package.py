import ast
import doctest
import graphlib
import inspect
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jswarm

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [name for name in jswarm.__all__ if ">>>" in (getattr(jswarm, name).__doc__ or "")]


def test_every_public_name_has_a_docstring_and_every_function_an_example():
    assert [name for name in jswarm.__all__ if not getattr(jswarm, name).__doc__] == []
    functions = [name for name in jswarm.__all__ if inspect.isfunction(getattr(jswarm, name))]
    assert [name for name in functions if name not in WITH_EXAMPLES] == []


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jswarm": jswarm, "key": jax.random.key(0)}
    names["__name__"] = "__main__"
    example = doctest.DocTestParser().get_doctest(getattr(jswarm, name).__doc__, names, name, None, None)
    assert doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example).failed == 0


def test_the_api_page_is_current():
    page = runpy.run_path(ROOT / "docs" / "build_api.py")["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(), "run docs/build_api.py"


def test_training_loads_no_heavy_library_and_changes_no_setting():
    script = """
import logging, sys, jax, flax.linen, optax
before = dict(jax.config.values), list(logging.root.handlers)
import jswarm
jswarm.minimize, jswarm.train, jswarm.prune, jswarm.prune_path
assert all(jax.config.values[name] == value for name, value in before[0].items()) and logging.root.handlers == before[1]
print(*{"pandas", "matplotlib", "sklearn", "tensorflow_datasets"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_no_import_runs_in_a_circle():
    graph = grimp.build_graph("jswarm", cache_dir=None)
    order = graphlib.TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules})
    assert len(list(order.static_order())) == len(graph.modules)


def test_no_type_name_is_defined_twice():
    nodes = [node for path in (ROOT / "jswarm").rglob("*.py") for node in ast.parse(path.read_text()).body]
    names = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    names += [node.name.id for node in nodes if isinstance(node, ast.TypeAlias)]
    assert [name for name, count in Counter(name.lstrip("_") for name in names).items() if count > 1] == []


def test_a_type_checker_catches_wrong_calls_from_outside(tmp_path):
    wrong = [
        "jswarm.minimise(1, nonsense=2)",
        "jswarm.minimize(abs, 1.0, key, nonsense=2)",
        "jswarm.train(abs, (1, 2), key, steps='many')",
        "jswarm.train(abs, (1, 2), key).varaibles",
        "jswarm.train_and_prune(abs, (1, 2), key, stpes=3)",
        "jswarm.pso(4, inertai=0.5)",
        "jswarm.prune(abs, {}, 1, keep='half')",
        "jswarm.sweep(abs, seeds='many')",
    ]
    right = ["import jax, jswarm", "key = jax.random.key(0)", "jswarm.train(abs, (1, 2), key, optimizer=jswarm.pso(4))"]
    (tmp_path / "user.py").write_text("\n".join(right + wrong))
    # The project's own settings, so that its cache serves.
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    lines = {int(line.split(":")[1]) for line in report.splitlines() if "user.py" in line and "error" in line}
    assert [call for number, call in enumerate(right + wrong, 1) if number in lines] == wrong
