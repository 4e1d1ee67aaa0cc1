"""`jswarm check`."""

import json
from typing import Annotated, Any

import typer

from jswarm.cli.terminal import printable


def check(
    seconds: Annotated[float, typer.Option(min=0, help="The longest sweep to time; 0 skips the benchmark.")] = 10.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check the results and time the scaling on this machine's accelerator or CPU. Exits with 1 if a check fails."""
    import jax
    import pandas as pd

    from jswarm.cli import checks
    from jswarm.sweeps.engine import count_cores
    from jswarm.sweeps.program import describe_environment
    from jswarm.sweeps.tables import to_markdown

    def say(text: str) -> None:
        if not as_json:
            print(text, flush=True)

    counts = {"devices": jax.local_device_count(), "cores": count_cores()}
    environment = {**describe_environment(jax.local_devices()[0]), **counts}
    say(", ".join(f"{name} {value}" for name, value in environment.items()) + "\n")
    outcomes: list[dict[str, Any]] = []
    for name, run in checks.list_checks().items():
        try:
            passed, detail = run()
        except Exception as error:  # On untried hardware, what still works is worth knowing too.
            passed, detail = False, printable(f"{type(error).__name__}: {error}"[:300])
        outcomes.append({"check": name, "passed": bool(passed), "detail": detail})
        say(f"{'ok    ' if passed else 'FAILED'} {name} ({detail})")
    sound = all(outcome["passed"] for outcome in outcomes)
    scaling = list(checks.measure_scaling(seconds)) if seconds and sound else []
    if scaling:
        say(f"\nPSO on Iris 4-8-3, {checks.STEPS} steps of 40 particles, compiled:\n")
        say(to_markdown(pd.DataFrame(scaling)).rstrip())
    if as_json:
        print(json.dumps({"environment": environment, "checks": outcomes, "scaling": scaling}))
    if not sound:
        raise typer.Exit(1)
