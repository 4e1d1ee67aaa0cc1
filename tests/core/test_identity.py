import functools
import subprocess
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jswarm.core.identity import digest
from jswarm.core.tracing import Traced

X = jnp.ones(2)
SOURCES = {
    "a constant": "def f(x): return x + {}",
    "a global": "SHIFT = {}\ndef f(x): return x + SHIFT",
    "a helper": "def g(x): return [x + {} for _ in 'a'][0]\ndef f(x): return g(x)",
    "a closure": "f = (lambda shift: lambda x: x + shift)(np.full(2, {}))",
    "a default": "def f(x, shift={}): return x + shift",
    "a partial": "f = functools.partial(np.add, {})",
    "a cached helper": "@functools.cache\ndef g(): return {}\ndef f(x): return x + g()",
    "an attribute": "class A:\n def __call__(self, x): return x + self.s\nf = A(); f.s = {}; f.lock = threading.Lock()",
    "a method": "class A:\n def g(self): return {}\n def f(self, x): return x + self.g()\nf = A().f",
    "a module's name": "m = types.ModuleType('m'); m.SHIFT = {}\ndef f(x): return x + m.SHIFT",
    "recursion": "def f(x, n=0): return x + {} if n else f(x, 1)",
}


def calling(source, value):
    names = {"np": np, "functools": functools, "threading": threading, "types": types, "__name__": "__main__"}
    exec(source.format(value), names)
    return Traced.of(jax.jit(lambda x: jax.pure_callback(names["f"], x, x)), X).digest


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_digest_follows_what_a_callback_computes(source):
    assert calling(source, 1) == calling("\n\n" + source, 1) != calling(source, 2)


def test_a_digest_follows_arrays_and_a_custom_derivative():
    def straight(slope):
        rounded = jax.custom_jvp(lambda x: jnp.round(x))
        rounded.defjvp(lambda x, dx: (rounded(*x), slope * dx[0]))
        return Traced.of(rounded, X).digest

    assert straight(1.0) == straight(1.0) != straight(2.0)
    assert digest(np.ones(2, np.float32)) == digest(X) != digest(X[None])
    assert digest((1, 2), 3) != digest(1, (2, 3))


def test_a_digest_is_the_same_in_another_process():
    script = """
import jax, numpy as np
from jswarm.core.tracing import Traced
NAMES, RANDOM = {"a", "b", "c"}, np.random.default_rng(0)
def f(x):
    jax.debug.callback(print, x)
    return jax.pure_callback(lambda x: np.sin(x) + len(NAMES) + RANDOM.random(), x, jax.nn.relu(x))
print(Traced.of(f, np.ones(2, np.float32)).digest)
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second
