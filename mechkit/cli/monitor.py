"""`mechkit monitor`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mechkit.cli.flags.common import (
    FramingFlags,
    Group,
    ModelFlags,
    OutputFlags,
    Response,
    UsualText,
)


def monitor(
    sweep: Annotated[Path, Argument(help="A saved probe sweep.")],
    controls: Annotated[Path, Argument(help="Texts that should raise no alarm.")],
    model: ModelFlags,
    framing: FramingFlags,
    output: OutputFlags,
    false_positives: Annotated[float, Option(help="The highest rate of false alarms.")] = 0.01,
    positives: Annotated[Path | None, Option(help="New texts that should raise one.")] = None,
    text: UsualText = None,
    response: Response = None,
    group: Group = None,
) -> None:
    """Give a probe a threshold, with a bound on its false alarms."""
    import mechkit as mk

    probe, rows = mk.open(sweep), framing.read_texts(controls)
    options: dict[str, Any] = {"text": text, "response": response, "group": group}
    options |= {"positives": positives and framing.read_texts(positives), **framing.given()}
    output.deliver(
        mk.monitor(probe, model.load(), rows, false_positives=false_positives, **options)
    )
