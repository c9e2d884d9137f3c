"""`mechkit top-examples`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.flags.common import (
    FramingFlags,
    ModelFlags,
    OutputFlags,
    ReadAlong,
    Seed,
    UsualText,
    Window,
    open_reader,
)


@dataclass(frozen=True)
class SearchFlags:
    """What is read, and how much is kept."""

    site: Annotated[str, Option(help="neuron, head, or any other.")] = "neuron"
    layer: Annotated[int | None, Option(help="The layer to read.")] = None
    units: Annotated[str, Option(help="Neurons or heads, written as layers are.")] = "all"
    k: Annotated[int, Option(min=1, help="Examples for each unit.")] = 10
    text: UsualText = None
    limit: Annotated[int | None, Option(min=1, help="Read only so many texts.")] = None
    window: Window = None
    first: Annotated[bool, Option("--first", help="Count each text's first token too.")] = False
    promotes: Annotated[int, Option(min=0, help="Tokens to list that each unit promotes.")] = 8
    seed: Seed = 0


def top_examples(
    texts: Annotated[Path, Argument(help="A table, or a .txt file with a text on each line.")],
    model: ModelFlags,
    search: SearchFlags,
    framing: FramingFlags,
    output: OutputFlags,
    direction: ReadAlong = None,
) -> None:
    """Find what a neuron, a head or a direction responds to."""
    import mechkit as mk

    rows, source = framing.read_texts(texts), open_reader(direction)
    options: dict[str, Any] = {**vars(search), **framing.given()}
    output.deliver(mk.top_examples(model.load(), rows, direction=source, **options))
