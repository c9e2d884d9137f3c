"""`mechkit init`"""

from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument


def init(
    name: Annotated[str, Argument(help="starter, paired, refusal, truth or finetune.")],
    folder: Annotated[Path, Argument(help="Where to write it. Nothing there is replaced.")],
) -> None:
    """Write a study to edit."""
    from mechkit.ladder.study.file import copy_study

    files = copy_study(name, folder)
    written = ", ".join(file.name for file in files)
    place = quote(str(folder))
    print(f"Wrote {written} in {folder}. Edit them, and then:")
    for script in (file for file in files if file.suffix == ".py"):
        print(f"  python {quote(str(script))}")
    print(f"  mechkit check {place}\n  mechkit run {place}")
