"""`mechkit score`"""

from mechkit.cli.flags.common import FramingFlags, ItemFlags, ItemTable, ModelFlags, OutputFlags


def score(
    table: ItemTable,
    model: ModelFlags,
    items: ItemFlags,
    framing: FramingFlags,
    output: OutputFlags,
) -> None:
    """Score each item's answer against its wrong one."""
    import mechkit as mk

    rows = items.read(table)
    output.deliver(mk.score(model.load(), rows, **vars(items), **framing.keywords()))
