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
    from jswarm.artifacts.study_folder import StudyFolder
    from jswarm.fitting.study import load_function, read_study
    from jswarm.fitting.study_suite import prepare_suite
    from jswarm.fitting.study_tables import check_report, tabulate
    from jswarm.fitting.study_training import prepare_training
    from jswarm.plots.studies import report_files
    from jswarm.sweeps.tables import to_markdown

    plan = read_study(study)
    if plan.function:
        function = load_function(plan, study.parent)
    else:
        plan, function = prepare_suite(plan, study.parent) if plan.suite else prepare_training(plan, study.parent, note)
    folder = str(study.with_suffix("")) if out is None else out
    StudyFolder(folder).check()
    check_report(plan, function)

    with ExitStack() as stack:
        bars: list[Callable[[int], None]] = []

        def show(done: int, total: int) -> None:
            if not bars:
                note(f"{total:,} runs" + (f", of which {done:,} are already in {folder}" if done else ""))
                bars.append(stack.enter_context(progress_bar("Running", total)))
            bars[0](done)

        runs = plan.run(function, out=folder, scheduler=scheduler, progress=show)

    report, found = plan.report, tabulate(runs, plan)
    for name, table in found.items():
        heading = name.capitalize() + ("" if name == "summary" else f": {report.value}, {report.better} is better")
        print(printable(heading), "", *map(printable, to_markdown(table).splitlines()), "", sep="\n")
    sys.stdout.flush()
    for name, instead in StudyFolder(folder).publish(report_files(runs, found, plan)).items():
        note(f"{name} is not as this command wrote it, so it is left alone: the new one is {instead}")
    note(f"Runs, tables and pictures are in {folder}")
