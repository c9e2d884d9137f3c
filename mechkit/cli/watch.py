"""`mechkit watch`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from mechkit.cli.flags.common import (
    FramingFlags,
    ModelFlags,
    OutputFlags,
    Response,
    UsualText,
    open_monitor,
)


def watch(
    monitor: Annotated[Path, Argument(help="A saved monitor.")],
    texts: Annotated[Path, Argument(help="A table, or a text on each line.")],
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    text: UsualText = None,
    response: Response = None,
) -> None:
    """Flag texts with a saved monitor. With --out, its page shows them as coloured tokens."""
    saved, rows = open_monitor(monitor), framing.read_texts(texts)
    output.deliver(saved.apply(model.load(), rows, text=text, response=response, **framing.given()))
