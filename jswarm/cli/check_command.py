"""`jswarm check`."""

from pathlib import Path
from typing import Annotated

import typer


def check(
    seconds: Annotated[float, typer.Option(min=0, help="The longest sweep to time; 0 skips the timings.")] = 10.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[Path | None, typer.Option(help="Write that object to this file too.")] = None,
) -> None:
    """Check the results and time jswarm on this machine's accelerator or CPU. Exits with 1 if a check fails."""
    from jswarm.cli.check import run

    if not run(seconds, as_json, out):
        raise typer.Exit(1)
