"""`mechkit init`"""

from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument


def init(
    name: Annotated[str, Argument(help="starter (raw text), or paired (chat, with two sides).")],
    folder: Annotated[Path, Argument(help="Where to write it. Nothing there is replaced.")],
) -> None:
    """Write a study to edit."""
    from mechkit.ladder.study.file import copy_study

    written = ", ".join(file.name for file in copy_study(name, folder))
    place = quote(str(folder))
    print(f"Wrote {written} in {folder}. Edit them, and then:")
    print(f"  mechkit check {place}\n  mechkit run {place}")
