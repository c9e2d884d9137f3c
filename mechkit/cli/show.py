"""`mechkit show`"""

from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def show(
    result: Annotated[Path, Argument(help="A result's folder, a study's folder or a cache file.")],
    json: Annotated[bool, Option("--json", help="Print JSON in place of the summary.")] = False,
) -> None:
    """Print a saved result. No model is loaded."""
    from mechkit._open import open
    from mechkit.results import Result
    from mechkit.results.text import plain

    saved = open(result)
    if not json:
        print(saved.summary())
    elif isinstance(saved, Result):
        print(saved.to_json())
    else:
        cache = {"kind": saved.kind, "rows": len(saved), "cells": saved.cells}
        print(dumps(plain({**cache, "manifest": saved.manifest})))
