"""`mechkit score`"""

from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import FramingFlags, ItemFlags, ItemTable, ModelFlags, OutputFlags


def score(
    table: ItemTable,
    model: ModelFlags,
    items: ItemFlags,
    framing: FramingFlags,
    output: OutputFlags,
    metric: Annotated[
        str | None, Option(help="loss: that of each text. It needs no answers.")
    ] = None,
    logits: Annotated[
        list[str] | None, Option(help="A token whose logit to read; repeat it.")
    ] = None,
) -> None:
    """Score each item's answer against its wrong one."""
    import mechkit as mk

    rows = framing.read(table) if metric or logits else items.checked(framing.read(table))
    options: dict[str, Any] = {**vars(items), "metric": metric or (), "logits": logits or ()}
    output.deliver(mk.score(model.load(), rows, **options, **framing.keywords()))
