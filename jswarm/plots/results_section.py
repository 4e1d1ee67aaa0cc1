"""A paper's results section: the tables and figures of a benchmark, and a LaTeX document that holds them."""

import os
import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jswarm.artifacts.study_folder import StudyFolder
from jswarm.plots.comparisons import plot_ranks, plot_targets
from jswarm.plots.figures import figure_bytes
from jswarm.plots.sweeps import plot_convergence
from jswarm.sweeps.comparison import rank
from jswarm.sweeps.problems import results_table, running_time
from jswarm.sweeps.statistics import name_setting, require_columns, setting_columns, split_table, varying_columns
from jswarm.sweeps.tables import escape_latex, to_latex, to_markdown

_SECTIONS = ("dimensions", "evaluations")
_ERT_TARGET = 0.1
# More would have to be shrunk past reading to fit a page.
_MOST_COLUMNS = 6
_DOCUMENT = r"""\documentclass[a4paper]{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
%% Shrinks a table or a figure, if it must, to the width and the height of a page.
\newsavebox{\held}
\newcommand{\fitted}[1]{\sbox{\held}{#1}%%
  \ifdim\wd\held>\linewidth\sbox{\held}{\resizebox{\linewidth}{!}{\usebox{\held}}}\fi
  \ifdim\dimexpr\ht\held+\dp\held>0.9\textheight\resizebox*{!}{0.9\textheight}{\usebox{\held}}\else\usebox{\held}\fi}
\begin{document}
%s
\end{document}
"""


def write_results(runs: pd.DataFrame, folder: str | os.PathLike[str], *, baseline: Any = None) -> str:
    """Writes the tables and figures of a `benchmark`, and returns the name of the document for `pdflatex`.

    Tables are saved as LaTeX and Markdown, and figures as PDF and SVG, for each number of dimensions. A later call
    replaces them, but not a file that you have edited: the new one is then written beside it, with a number.

    Args:
        runs: What `benchmark` returned, or some of its rows.
        folder: A folder or fsspec URL; it may be the benchmark's own `out`.
        baseline: The method that the others are tested against. The default is the first.

    Example:
        >>> import pandas as pd
        >>> curves = {"error_curve": [np.array([5, 0.5])], "evaluation_curve": [np.array([10, 20])]}
        >>> runs = pd.DataFrame({"seed": 0, "method": "a", "function": "f1", "error": 0.5, **curves})
        >>> jswarm.write_results(runs, "paper")
        'results.tex'
    """
    return StudyFolder(folder).publish(results_files(runs, baseline)).get("results.tex", "results.tex")


def results_files(runs: pd.DataFrame, baseline: Any) -> dict[str, bytes]:
    require_columns(runs, ["function", "error", "error_curve", "evaluation_curve"])
    settings = setting_columns(runs, None if "settings" in runs.attrs else "method")
    by = varying_columns(runs, [name for name in settings if name not in ("function", *_SECTIONS)])
    files: dict[str, bytes] = {}
    body = []
    sections = list(split_table(runs, [name for name in _SECTIONS if name in runs]))
    for section, part in sections:
        suffix = "".join(f"-{value}" for value in section.values()) * (len(sections) > 1)
        setup = "".join(f"{value:,} {name}, " for name, value in section.items()) + f"{part['seed'].nunique()} seeds"
        for name, content, caption in _exhibits(part, by, baseline):
            stem = re.sub(r"[^\w-]", "_", name + suffix)
            if isinstance(content, Figure):
                files |= {f"{stem}.{kind}": figure_bytes(content, kind) for kind in ("pdf", "svg")}
                kind, include = "figure", rf"\includegraphics{{{stem}.pdf}}"
            else:
                files |= {f"{stem}.tex": to_latex(content).encode(), f"{stem}.md": to_markdown(content).encode()}
                kind, include = "table", rf"\input{{{stem}.tex}}"
            lines = rf"\begin{{{kind}}}[p]\centering", rf"\fitted{{{include}}}", rf"\caption{{{caption} ({setup}).}}"
            body += [*lines, rf"\end{{{kind}}}"]
        body.append(r"\clearpage")
    return files | {"results.tex": (_DOCUMENT % "\n".join(body)).encode()}


def _exhibits(runs: pd.DataFrame, by: list[str], baseline: Any) -> list[tuple[str, pd.DataFrame | Figure, str]]:
    """Each table and figure, between its file's name and its caption."""
    methods = {name_setting(method): own for method, own in split_table(runs, by)}
    baseline = next(iter(methods)) if baseline is None and len(methods) > 1 else baseline
    errors = results_table(runs, "error", better="lower", over="function", by=by, baseline=baseline)
    against = name_setting(baseline) if isinstance(baseline, dict) else str(baseline)
    marks = (
        f"; $+$ is better than {escape_latex(against)}, "
        r"$-$ is worse, $=$ is not clearly either and $?$ has too few seeds, "
        r"by Wilcoxon's signed-rank test at 5\% with Holm's correction in each row"
    )
    times = {name: running_time(own, _ERT_TARGET, by="function") for name, own in methods.items()}
    caption = "The final error: median and quartiles, with the best method in bold" + marks * (baseline is not None)
    parts = np.array_split(errors.columns, -(-len(errors.columns) // _MOST_COLUMNS))
    exhibits = [(f"errors{'-continued' * place}", errors[names], caption) for place, names in enumerate(parts)]
    expected = pd.DataFrame({name or "evaluations": time.set_index("function")["ert"] for name, time in times.items()})
    exhibits += [
        (
            "running-times",
            expected,
            rf"Expected evaluations to an error of {_ERT_TARGET}; $\infty$ if never reached",
        ),
        ("targets", plot_targets(runs, by=by), "The share of 51 targets, from $10^2$ to $10^{-8}$, that were reached"),
    ]
    if "mean rank" in errors.index:
        diagram = plot_ranks(rank(runs, "error", better="lower", by=by, over="function"))
        exhibits.append(("critical-difference", diagram, r"Bars join methods alike at Nemenyi's 5\% level"))
    curves = plot_convergence(runs, "error_curve", x="evaluation_curve", by=by, within="function", log=True)
    return [*exhibits, ("convergence", curves, "The median error, in a band that holds the middle half of the runs")]
