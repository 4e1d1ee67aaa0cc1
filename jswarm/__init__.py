"""Particle swarms for JAX, and pruning that makes Flax networks really smaller."""

from importlib import import_module
from typing import Any

# Names load on use, so that `import jswarm` and `jswarm --help` stay quick.
_HOMES: dict[str, str] = {
    "Checkpoint": "app.checkpoint",
    "Fit": "training.train",
    "ImageModel": "app.image_model",
    "Jitter": "models.augment",
    "MLP": "models.mlp",
    "Mutations": "swarm.mutations",
    "Optimizer": "swarm.optimizer",
    "PDCNN": "models.pdcnn",
    "Path": "training.outcome",
    "Recipe": "training.recipe",
    "Result": "swarm.minimize",
    "State": "swarm.state",
    "Swarm": "swarm.pso",
    "SwarmClassifier": "app.estimators",
    "SwarmRegressor": "app.estimators",
    "TableModel": "app.table_model",
    "Trainer": "training.trainer",
    "ablate": "sweeps.ablation",
    "animate_swarm": "app.swarm_plots",
    "clpso": "swarm.clpso",
    "compare": "sweeps.comparison",
    "constriction": "swarm.pso",
    "cso": "swarm.cso",
    "default_swarm": "swarm.pso",
    "export": "app.export",
    "from_evosax": "swarm.evosax",
    "hybrid": "training.hybrid",
    "image_recipe": "training.image_recipe",
    "load": "app.storage",
    "load_dataset": "data.builtin",
    "load_images": "data.images",
    "load_state": "app.checkpoint",
    "load_sweep": "sweeps.store",
    "map_runs": "sweeps.engine",
    "minimize": "swarm.minimize",
    "named_trainer": "training.recipe",
    "plot_accuracy_against_size": "app.sweep_plots",
    "plot_bands": "app.sweep_plots",
    "plot_convergence": "app.sweep_plots",
    "plot_correlations": "app.pruning_plots",
    "plot_heatmap": "app.sweep_plots",
    "plot_history": "app.swarm_plots",
    "plot_pruning_curve": "app.pruning_plots",
    "prune": "pruning.prune",
    "prune_path": "training.path",
    "pso": "swarm.pso",
    "rank": "sweeps.comparison",
    "read_table": "data.tables",
    "readout": "training.readout",
    "save": "app.storage",
    "save_state": "app.checkpoint",
    "shifted": "swarm.functions",
    "smpso": "swarm.pso",
    "split": "data.splits",
    "summarize": "sweeps.statistics",
    "sweep": "sweeps.sweep",
    "to_latex": "sweeps.tables",
    "to_markdown": "sweeps.tables",
    "train": "training.train",
    "train_and_prune": "training.path",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jswarm' has no attribute {name!r}")
    return getattr(import_module(f"jswarm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
