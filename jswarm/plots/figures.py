"""What all pictures share. They are made without pyplot, so they open no window and change no setting."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_MOST_NAMES_INSIDE = 6


class Picture(Figure):
    """A figure that a notebook shows even though pyplot was never imported."""

    def savefig(self, *args: Any, **options: Any) -> None:
        # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        return figure_bytes(self, "png")


def figure_bytes(figure: Figure, kind: str) -> bytes:
    figure.savefig(content := io.BytesIO(), format=kind)
    return content.getvalue()


def new_figure(width: float = 6.4, height: float = 4.0) -> Figure:
    return Picture(figsize=(width, height), dpi=110, layout="constrained")


def open_axes(axes: Axes | None = None) -> tuple[Figure, Axes]:
    """The given axes, or those of a new figure, in the house style."""
    axes = axes or new_figure().subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes.get_figure(root=True), axes  # type: ignore[return-value]


def literal(text: object) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def readable(column: str) -> str:
    """A column's name as a label."""
    words = "evaluations" if column == "evaluation_curve" else column.removesuffix("_curve")
    return words.replace("_", " ").replace(".", " ")


def spans_decades(values: ArrayLike) -> bool:
    """Whether a logarithmic scale suits: the values span a factor of 30, and none is below 0 except by rounding."""
    finite = np.ma.masked_invalid(np.asarray(values, float)).compressed()
    largest, least_positive = finite.max(initial=0), finite[finite > 0].min(initial=np.inf)
    return bool(largest > 30 * least_positive and finite.min() > -1e-5 * min(largest, 1))


def series_style(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


def add_legend(axes: Axes, artists: Mapping[str, Any]) -> None:
    """Name the artists, beside the axes if they are many. A name may start with an underscore."""
    if any(artists):
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "x-small"}
        place = beside if len(artists) > _MOST_NAMES_INSIDE else {"fontsize": "small"}
        axes.legend(list(artists.values()), [literal(name) for name in artists], frameon=False, handlelength=3, **place)
