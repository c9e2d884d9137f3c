"""`mechkit show`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from mechkit.cli.flags.common import Json


def show(
    result: Annotated[Path, Argument(help="A result's folder, a study's folder or a cache file.")],
    json: Json = False,
) -> None:
    """Print a saved result. No model is loaded."""
    import mechkit as mk

    saved = mk.open(result)
    print(saved.to_json() if json else saved.summary())
