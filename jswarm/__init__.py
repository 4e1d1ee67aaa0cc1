"""Particle swarms for JAX, and pruning that makes Flax networks really smaller."""

from importlib import import_module
from typing import Any

# Names load on use, so that `import jswarm` and `jswarm --help` stay quick.
_HOMES: dict[str, str] = {
    "MLP": "models.mlp",
    "Jitter": "models.augment",
    "PDCNN": "models.pdcnn",
    "load_images": "data.images",
    "load_dataset": "data.builtin",
    "read_table": "data.tables",
    "split": "data.splits",
    "minimize": "swarm.minimize",
    "prune": "pruning.prune",
    "sweep": "sweeps.sweep",
    "load_sweep": "sweeps.store",
    "map_runs": "sweeps.engine",
    "train": "training.train",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jswarm' has no attribute {name!r}")
    return getattr(import_module(f"jswarm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
