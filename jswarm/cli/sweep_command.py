"""`jswarm sweep`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from jswarm.cli.terminal import note, printable, progress_bar


def sweep(
    study: Annotated[Path, typer.Argument(help="A TOML file of seeds and settings.")],
    out: Annotated[
        str | None, typer.Option(help="A folder or fsspec URL for the results. [default: the study's name]")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")] = None,
) -> None:
    """Run a study of seeds and settings. Run it again to resume."""
    from jswarm.cli.study_report import check_folder, tabulate, write_report
    from jswarm.fitting.study import read_study
    from jswarm.sweeps import ablation, tables
    from jswarm.sweeps.sweep import sweep as run_sweep

    plan = read_study(study)
    function, report = plan.function, plan.report
    if function is None:
        from jswarm.fitting.study_training import DEFAULT_REPORT, prepare_training

        function, report = prepare_training(plan, study.parent), {**DEFAULT_REPORT, **report}
    folder = str(study.with_suffix("")) if out is None else out
    check_folder(folder)

    with ExitStack() as stack:
        bars: list[Callable[[int], None]] = []

        def show(done: int, total: int) -> None:
            if not bars:
                note(f"{total:,} runs" + (f", of which {done:,} are already in {folder}" if done else ""))
                bars.append(stack.enter_context(progress_bar("Running", total)))
            bars[0](done)

        options = {**plan.options, "out": folder, "scheduler": scheduler, "progress": show}
        ablated = ablation.ablate(function, plan.parts, plan.seeds, plan.grids[0], **options) if plan.parts else None
        runs = ablated.runs if ablated else run_sweep(function, plan.seeds, plan.grids, **options)

    found = tabulate(runs, report, ablated)
    for name, table in found.items():
        heading = name.capitalize() + (
            "" if name == "summary" else f": {report['value']}, {report['better']} is better"
        )
        print(printable(heading), "", *map(printable, tables.to_markdown(table).splitlines()), "", sep="\n")
    sys.stdout.flush()
    write_report(folder, runs, found, report)
    note(f"Runs, tables and pictures are in {folder}")
