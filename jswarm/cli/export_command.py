"""`jswarm export`."""

from pathlib import Path
from typing import Annotated

import typer

from jswarm.core.text import listing, printable


def export(
    run: Annotated[Path, typer.Argument(help="A folder written by `jswarm fit --out`.")],
    file: Annotated[Path, typer.Argument(help="The file to write: NAME.onnx, NAME.c, NAME.stablehlo or NAME.mlir.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a fitted model as ONNX, C or StableHLO, with its scaling included."""
    import numpy as np

    import jswarm

    written = jswarm.export(run, file, replace=replace)
    inputs = f"{' x '.join(map(str, written.shape))} {np.dtype(written.dtype)}"
    print(printable(f"Wrote {file} ({file.stat().st_size:,} bytes)."))
    print(printable(f"An input is {inputs}: {listing(written.names) if written.names else 'height, width, channels'}."))
