"""`mechkit show`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def show(
    result: Annotated[Path, Argument(help="A result's folder, a study's folder or a cache file.")],
    json: Annotated[bool, Option("--json", help="Print JSON in place of the summary.")] = False,
) -> None:
    """Print a saved result. No model is loaded."""
    from mechkit._open import open

    saved = open(result)
    print(saved.to_json() if json else saved.summary())
