"""Particle swarms for JAX, and pruning that makes networks really smaller."""

import lazy_loader

# The names are in __init__.pyi. They load on use, so that `import jswarm` and `jswarm --help` stay quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
