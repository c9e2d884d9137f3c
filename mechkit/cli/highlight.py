"""`mechkit highlight`"""

from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.flags.common import (
    FramingFlags,
    ModelFlags,
    OutputFlags,
    ReadAlong,
    UsualText,
    Window,
    open_reader,
)


def highlight(
    texts: Annotated[str, Argument(help="A table, a .txt file of lines, ioi, or repeated.")],
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    direction: ReadAlong = None,
    site: Annotated[str | None, Option(help="That of --unit.  [default: neuron]")] = None,
    layer: Annotated[int | None, Option(help="That of --unit.")] = None,
    unit: Annotated[int | None, Option(help="A neuron, or a head.")] = None,
    text: UsualText = None,
    window: Window = None,
) -> None:
    """Colour each token by a direction, a probe or a unit; by default, by its log-probability."""
    import mechkit as mk

    rows, source = framing.read_texts(texts), open_reader(direction)
    options: dict[str, Any] = {"site": site, "layer": layer, "unit": unit, "text": text}
    options |= {"window": window, **framing.given()}
    output.deliver(mk.highlight(model.load(), rows, source, **options))
