"""`mechkit run`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli.flags.common import ModelFlags


def run(
    model: ModelFlags,
    study: Annotated[
        Path | None, Argument(help="A study file or its folder. By default, the starter study.")
    ] = None,
    out: Annotated[Path | None, Option(help="The study's folder. By default, runs/NAME.")] = None,
    rungs: Annotated[str | None, Option(help="Such as 1,2, in place of the study's.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON in place of the summary.")] = False,
) -> None:
    """Climb the evidence ladder: how far is a claim about a prompt supported?"""
    import mechkit as mk

    report = mk.run(study, out=out, rungs=rungs, **vars(model))
    print(report.to_json() if json else report.summary(), flush=True)
    steps, redone = len(report.manifest["steps"]), len(report.manifest["redone"])
    reused = f" ({steps - redone} of {steps} steps were saved already)" * (redone < steps)
    print(
        f"\nThe report is {Path(report.manifest['folder'], 'report.html')}{reused}", file=sys.stderr
    )
