"""The files that `jswarm sweep` writes beside a study's runs."""

import io
import re
from collections.abc import Mapping

import fsspec
import pandas as pd

from jswarm.artifacts.spreadsheet import write_csv
from jswarm.fitting.study import StudyReport
from jswarm.plots.studies import draw_study
from jswarm.sweeps.statistics import array_values
from jswarm.sweeps.tables import to_latex, to_markdown

_OURS = re.compile(r"(summary|comparison|ranks|ablation)\.(md|tex)|(heatmap|size|curve-\w*)\.png")


def write_report(folder: str, runs: pd.DataFrame, tables: Mapping[str, pd.DataFrame], report: StudyReport) -> None:
    """Write `runs.csv`, each table as Markdown and LaTeX, and the pictures, in place of the earlier ones."""
    text = io.StringIO()
    write_csv(runs.drop(columns=array_values(runs)), text)
    contents = {"runs.csv": text.getvalue().encode()}
    for name, table in tables.items():
        contents |= {f"{name}.md": to_markdown(table).encode(), f"{name}.tex": to_latex(table).encode()}
    for name, figure in draw_study(runs, report):
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        contents[f"{name}.png"] = picture.getvalue()
    files, root = fsspec.url_to_fs(folder)
    for path in files.ls(root, detail=False):
        # A table left from an earlier grid would pass for one of this grid.
        if _OURS.fullmatch(name := path.rpartition("/")[2]) and name not in contents:
            files.rm_file(path)
    for name, content in contents.items():
        files.pipe_file(f"{root}/{name}", content)


def check_folder(folder: str) -> None:
    """Refuse a folder of other work, whose files the report could overwrite."""
    files, root = fsspec.url_to_fs(folder)
    if files.exists(root) and not files.exists(f"{root}/chunks") and files.ls(root):
        raise FileExistsError(f"{folder} exists and was not written by `jswarm sweep`; give --out a new folder")
