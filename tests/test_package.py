import subprocess
import sys

import jswarm


def test_every_public_name_loads_and_has_a_docstring():
    assert [name for name in jswarm.__all__ if not getattr(jswarm, name).__doc__] == []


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
