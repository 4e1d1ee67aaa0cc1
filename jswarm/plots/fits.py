"""The pictures of a fit. Users' text is drawn as it is, never read as mathematics."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import confusion_matrix

from jswarm.artifacts.table_model import TableModel
from jswarm.core.text import printable
from jswarm.fitting.held_out import SplitScore
from jswarm.plots.figures import COLOURS, literal, new_figure, open_axes
from jswarm.plots.sweeps import plot_bands

_MOST_CLASSES_SHOWN = 25
_MOST_POINTS = 5000


def draw_table_scores(splits: Sequence[SplitScore], model: TableModel, metric: str, folder: Path) -> None:
    """Put the pictures of a fit on a table into `folder`."""
    by_width = defaultdict(list)
    for width, score in (item for split in splits for item in split.score_by_width.items()):
        by_width[width].append(score)
    linear = float(np.mean([split.linear_score for split in splits]))
    plot_score_by_width(by_width, model.hidden, linear, metric).savefig(folder / "widths.png")
    losses, widths = np.stack([[split.training.losses, split.training.widths] for split in splits], axis=1)
    plot_training(losses, widths).savefig(folder / "convergence.png")
    truth, predicted = np.hstack([[split.truth, split.predicted] for split in splits])
    if model.labels is None:
        plot_residuals(truth, predicted, model.target.name).savefig(folder / "errors.png")
    else:
        plot_confusion(truth, predicted, model.labels).savefig(folder / "errors.png")


def draw_image_scores(
    losses: np.ndarray, truth: np.ndarray, predicted: np.ndarray, labels: Sequence[str], folder: Path
) -> None:
    """Put the pictures of a fit on images into `folder`."""
    plot_bands({"": losses}, ylabel="training loss").savefig(folder / "convergence.png")
    plot_confusion(truth, predicted, labels).savefig(folder / "errors.png")


def _axes(title: str, size: tuple[float, float] = (6.4, 4.0)) -> tuple[Figure, Axes]:
    figure, axes = open_axes(new_figure(*size).subplots())
    axes.set_title(title, loc="left")
    return figure, axes


def _short(text: object, most: int = 24) -> str:
    shown = printable(str(text))
    return literal(shown if len(shown) <= most else f"{shown[: most - 1]}…")


def plot_training(losses: np.ndarray, widths: np.ndarray) -> Figure:
    """The training loss and the hidden units by step, from arrays with a row for each split."""
    figure, axes = _axes("Training loss, as units are cut")
    steps = np.arange(1, losses.shape[1] + 1)
    plot_bands({"": losses}, axes=axes)
    handles = [*axes.get_lines()]
    units = axes.twinx()
    handles += units.step(steps, np.median(widths, axis=0), color="0.5", linestyle=":", where="post")
    units.set(ylabel="hidden units", ylim=(0, None))
    units.yaxis.set_major_locator(MaxNLocator(integer=True))
    units.spines["top"].set_visible(False)
    names = ["loss (median and middle half of the splits)", "hidden units"]
    figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    return figure


def plot_score_by_width(by_width: dict[int, list[float]], chosen: int, linear: float, metric: str) -> Figure:
    """Held-out scores at each width, beside the linear model's."""
    figure, axes = _axes("Held-out score by width")
    widths = sorted(by_width)
    low, high = np.array([np.quantile(by_width[width], [0.25, 0.75]) for width in widths]).T
    axes.fill_between(widths, low, high, alpha=0.2, linewidth=0, label="middle half of the splits")
    axes.plot(widths, [np.mean(by_width[width]) for width in widths], marker="o", label="mean")
    axes.axhline(linear, color="0.4", linestyle="--", label="linear model")
    axes.axvline(chosen, color=COLOURS[1], linestyle=":", label="saved model")
    axes.set(xlabel="hidden units", ylabel=metric, xscale="log" if widths[-1] > 12 else "linear")
    axes.set_xticks(widths, [str(width) for width in widths])
    axes.minorticks_off()
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    return figure


def plot_confusion(truth: np.ndarray, predicted: np.ndarray, labels: Sequence[object]) -> Figure:
    """How often each class was taken for each other one. Of many classes, those most often mistaken are shown."""
    truth, predicted = np.asarray(truth, int), np.asarray(predicted, int)
    mistakes = np.bincount(truth[truth != predicted], minlength=len(labels))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_SHOWN])
    places = np.full(len(labels), len(shown))
    places[shown] = np.arange(len(shown))
    counts = confusion_matrix(places[truth], places[predicted], labels=range(len(shown) + 1))[:-1]
    shares, counts = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[:, :-1], counts[:, :-1]

    side = 4.0 + 0.2 * len(shown)
    part = "" if len(shown) == len(labels) else f": {len(shown)} of {len(labels):,} classes"
    figure, axes = _axes(f"Held-out rows{part}", (side + 1, side))
    axes.grid(False)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the true class", shrink=0.8)
    names = [_short(labels[label]) for label in shown.tolist()]
    slanted = max(map(len, names)) > 3
    axes.set_xticks(range(len(shown)), names, rotation=40 * slanted, ha=("center", "right")[slanted])
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="predicted", ylabel="true")
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if shares[row, column] > 0.6 else "black"
        size = 10 if len(shown) < 8 else 7
        axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=colour, fontsize=size)
    return figure


def plot_residuals(truth: np.ndarray, predicted: np.ndarray, name: str) -> Figure:
    """Predicted against true values, for a regression."""
    figure, axes = _axes("Held-out rows", (5.0, 4.8))
    axes.scatter(truth[:_MOST_POINTS], predicted[:_MOST_POINTS], s=9, alpha=0.35, linewidths=0)
    axes.axline((truth[0], truth[0]), slope=1, color="0.4", linestyle="--")
    axes.set_xlabel(f"true {_short(name, 40)}")
    axes.set_ylabel(f"predicted {_short(name, 40)}")
    return figure
