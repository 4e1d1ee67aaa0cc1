"""The settings of the train-and-prune loop. The default and the paper's are two values of one class."""

from typing import Any, TypedDict

from jswarm.core.struct import Struct, static
from jswarm.core.trees import require_count
from jswarm.pruning.criteria import check_criterion


class Recipe(Struct):
    """When to cut, what to cut, and which width to keep. Real numbers can be traced.

    Attributes:
        loss: As in `train`.
        weight_decay: As in `train`.
        steps: The most training steps in all.
        interval: Steps between two chances to cut. By default the steps are shared out among the widths.
        first_share: With that default, the share of the steps that comes before the first cut.
        patience: Take a chance to cut early, when the loss has not fallen for this many steps.
        criterion: How `prune` chooses the units to go. "thresholds" is the paper's rule, one merge or fold at a time.
        keep: The share of each layer's units that a cut leaves. At least one goes, down to a width of 1.
        compensate: Whether the next layer makes up for a cut.
        cut_below: e1: cut only while the loss is below this.
        stop_below: e2: stop when the loss is below this.
        cut_before_stop: Whether the cuts that are due at e2 are made first.
        merge_above: h1: merge two units whose correlation is above this.
        fold_below: h2: fold a unit whose summed squared deviation is below this into the next bias.
        absolute: Whether to merge on the absolute correlation.
        radius: After a cut the swarm is scattered within this of the pruned network.
        pick: "smallest" that is as good as the best, or the "last" that the loop reached.
        price: Without validation data, what one parameter must gain in summed training loss to be kept.
        tolerance: With it, how much higher than the best a validation loss may be, as a share, and count as equal.

    >>> jswarm.Recipe(keep=0.5).schedule((8, 2))
    [(8, 2), (4, 1), (2, 1), (1, 1)]
    """

    loss: Any = static(None)
    weight_decay: Any = 2e-3
    steps: int = static(2000)
    interval: int | None = static(None)
    first_share: float = static(0.25)
    patience: Any = None
    criterion: str = "default"
    keep: float = static(0.7)
    compensate: bool = True
    cut_below: Any = None
    stop_below: Any = None
    cut_before_stop: bool = False
    merge_above: Any = 0.9
    fold_below: Any = 0.1
    absolute: bool = False
    radius: Any = 0.5
    pick: str = "smallest"
    price: Any = 0.25
    tolerance: Any = 0.02

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("interval", 1 if self.interval is None else self.interval)
        if self.criterion != "thresholds":
            check_criterion(self.criterion)
        if self.pick not in ("smallest", "last"):
            raise ValueError(f'pick must be "smallest" or "last", not {self.pick!r}')
        if not 0 <= self.first_share < 1:
            raise ValueError(f"first_share must be at least 0 and below 1, not {self.first_share}")
        if not 0 < self.keep < 1:
            raise ValueError(f"keep must be between 0 and 1, not {self.keep}")

    def schedule(self, widths: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The widths after each cut, from the full network down to one unit in every layer."""
        plan = [widths]
        while max(plan[-1], default=1) > 1:
            plan.append(tuple(max(1, min(width - 1, round(width * self.keep))) for width in plan[-1]))
        return plan


class RecipeSettings(TypedDict, total=False):
    """The fields of `Recipe`, for a type checker."""

    loss: Any
    weight_decay: Any
    steps: int
    interval: int | None
    first_share: float
    patience: Any
    criterion: str
    keep: float
    compensate: bool
    cut_below: Any
    stop_below: Any
    cut_before_stop: bool
    merge_above: Any
    fold_below: Any
    absolute: bool
    radius: Any
    pick: str
    price: Any
    tolerance: Any


PRESETS = {
    "default": Recipe(),
    "paper": Recipe(
        loss="sigmoid_mse",
        weight_decay=None,
        interval=20,
        criterion="thresholds",
        cut_below=5e-4,
        stop_below=1e-5,
        merge_above=0.7,
        pick="last",
    ),
}


def recipe_for(preset: str | Recipe, **changes: Any) -> Recipe:
    """A preset with some of its settings changed."""
    if not isinstance(preset, Recipe) and preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    return (preset if isinstance(preset, Recipe) else PRESETS[preset]).replace(**changes)
