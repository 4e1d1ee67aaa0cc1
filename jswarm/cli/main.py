"""The `jswarm` command.

Each command lives in a module of its own and imports JAX and other heavy libraries inside its function, so
that `--help` is quick. It reports a user's mistake by raising ValueError or OSError itself.
"""

import gc
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from jswarm.cli import compilation_cache
from jswarm.cli.check_command import check
from jswarm.cli.export_command import export
from jswarm.cli.fit_command import fit
from jswarm.cli.predict_command import predict
from jswarm.cli.sweep_command import sweep
from jswarm.cli.terminal import note

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

# Commands, in the order that --help lists them: app.command()(function)
app.command()(fit)
app.command()(predict)
app.command()(export)
app.command()(sweep)
app.command()(check)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train networks with particle swarms, and prune them into really smaller ones."""
    if context.invoked_subcommand is None:
        print(f"jswarm {version('jswarm')}" if show_version else context.get_help())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not compilation_cache.absorb(str(message)):
        note(f"jswarm: warning: {' '.join(str(message).split())}")


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status: 2 for a user's mistake, and 1 for a bug of ours."""
    try:
        return app(list(arguments), prog_name="jswarm", standalone_mode=False) or 0
    except Exception as error:
        if os.environ.get("JSWARM_TRACEBACK"):
            traceback.print_exc()
        status, cause = _blame(error)
    note(f"jswarm: {' '.join(line.strip() for line in cause.splitlines())}")
    return status


def _blame(error: Exception) -> tuple[int, str]:
    """The exit status for an error, and what to say. A ValueError names a mistake only if jswarm itself raised it."""
    if isinstance(error, typer.TyperException):
        return 2, error.format_message()
    if isinstance(error, OSError):
        return 2, f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return 2, f"there is not enough memory for this job ({error})"
    package, frames = str(Path(__file__).parents[1]), traceback.extract_tb(error.__traceback__)
    if isinstance(error, ValueError) and frames[-1].filename.startswith(package) and "raise " in str(frames[-1].line):
        return 2, str(error)
    installed = package, "<", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    what = f"{type(error).__name__}: {error}. Run it with JSWARM_TRACEBACK=1 for the traceback"
    if own := [
        frame for frame in frames if frame.filename.endswith(".py") and not frame.filename.startswith(installed)
    ]:
        return 2, f"{own[-1].filename}, line {own[-1].lineno}: {what}"
    return 1, f"this is a bug in jswarm, not a mistake of yours; please report it. {what}"


def main() -> None:
    """The installed command: `run`, with the settings that only a whole process may change."""
    compilation_cache.enable()
    warnings.showwarning = _show_warning
    # Importing and tracing make millions of objects that stay: looking through them costs a tenth of a small job.
    gc.set_threshold(100_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
