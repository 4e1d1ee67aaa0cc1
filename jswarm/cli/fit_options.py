"""What `jswarm fit` hands to its table side and its image side, and what it gets back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options that tables and images share. None leaves the choice to the side that fits."""

    source: str
    data_dir: Path | None = None
    model: str | None = None
    trainer: str | None = None
    preset: str = "default"
    seeds: int | None = None
    seed: int = 0
    steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What settles an ambiguous table file: the keyword arguments of `open_table`."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    missing: list[str] = field(default_factory=list)
    sheet: str | None = None


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The options that only tables have."""

    target: str | None = None
    task: str | None = None
    metric: str | None = None
    hidden: int | None = None
    ignore: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    reading: ReadOptions = ReadOptions()


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """The options that only images have."""

    epochs: float | None = None
    stop_at: float | None = None
    dropout: str | None = None
    prune: float | None = None
    checkpoint: Path | None = None
    size: int | None = None
    classes: str | None = None
    writers: str | None = None


@dataclass(frozen=True)
class FitReport:
    """A finished fit: the object that `--json` prints, and the lines that are printed otherwise."""

    summary: dict[str, Any]
    lines: list[str]
