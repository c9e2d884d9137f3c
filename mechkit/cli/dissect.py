"""`mechkit dissect`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mechkit.cli._options import FramingFlags, ItemFlags, ModelFlags, OutputFlags, Seed


def dissect(
    table: Annotated[Path, Argument(help="Items: a prompt, its answer and a wrong one.")],
    model: ModelFlags,
    items: ItemFlags,
    framing: FramingFlags,
    output: OutputFlags,
    designs: Annotated[str, Option(help="With commas.")] = "leave_out,reorder,dose,saturation",
    samples: Annotated[int, Option(help="The most orders, and subsets at each dose.")] = 6,
    sides: Annotated[str | None, Option(help="The two sides in order, as FIRST,SECOND.")] = None,
    rule: Annotated[str, Option(help="mean or sum of a phrase's log-probabilities.")] = "mean",
    seed: Seed = 0,
) -> None:
    """Ablate the [[name]]...[[/name]] sections of --system or --prefix."""
    import mechkit as mk
    from mechkit.behavior.dissection import marked, plan

    rows = items.read(table)
    plan(marked(framing.keywords())[1], designs, samples, seed)  # mistakes, before the model loads
    options = {"designs": designs, "samples": samples, "sides": sides, "rule": rule, "seed": seed}
    output.deliver(mk.dissect(model.load(), rows, **vars(items), **options, **framing.keywords()))
