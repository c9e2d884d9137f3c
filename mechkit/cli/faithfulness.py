"""`mechkit faithfulness`"""

from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import FramingFlags, ModelFlags, OutputFlags
from mechkit.cli.flags.pairs import Edges, PairFlags, PairTable


def faithfulness(
    table: PairTable,
    model: ModelFlags,
    pairs: PairFlags,
    framing: FramingFlags,
    output: OutputFlags,
    edges: Edges = None,
    heads: Annotated[str | None, Option(help="Heads to keep, as 9.9,9.6.")] = None,
) -> None:
    """Keep some edges or heads, corrupt the others, and measure what is left."""
    import mechkit as mk

    rows = pairs.read(table, framing)
    options: dict[str, Any] = {"edges": edges, "heads": heads, **vars(pairs), **framing.keywords()}
    output.deliver(mk.faithfulness(model.load(), rows, **options))
