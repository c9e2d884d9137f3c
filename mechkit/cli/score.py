from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli._options import FramingFlags, ItemFlags, ModelFlags, OutputFlags, Seed


def score(
    table: Annotated[Path, Argument(help="Items: a prompt, its answer and a wrong one.")],
    model: ModelFlags,
    items: ItemFlags,
    framing: FramingFlags,
    output: OutputFlags,
    sides: Annotated[str | None, Option(help="The two sides in order, as FIRST,SECOND.")] = None,
    rule: Annotated[str, Option(help="mean or sum of a phrase's log-probabilities.")] = "mean",
    seed: Seed = 0,
) -> None:
    """Score each item's answer against its wrong one."""
    import mechkit as mk

    rows = items.read(table)
    options = {"sides": sides, "rule": rule, "seed": seed}
    output.deliver(mk.score(model.load(), rows, **vars(items), **options, **framing.keywords()))
