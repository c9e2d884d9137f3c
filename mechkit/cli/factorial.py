"""`mechkit factorial`"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mechkit._messages import MechkitError
from mechkit.cli._options import FramingFlags, ItemFlags, ModelFlags, OutputFlags, Seed


def factorial(
    table: Annotated[Path, Argument(help="Items: a prompt, its answer and a wrong one.")],
    model: ModelFlags,
    items: ItemFlags,
    framing: FramingFlags,
    output: OutputFlags,
    tuned: Annotated[str, Option(help="The weights to compare with --model.")],
    target_system: Annotated[Path | None, Option(help="To compare with --system.")] = None,
    target_prefix: Annotated[Path | None, Option(help="To compare with --prefix.")] = None,
    sides: Annotated[str | None, Option(help="The two sides in order, as FIRST,SECOND.")] = None,
    rule: Annotated[str, Option(help="mean or sum of a phrase's log-probabilities.")] = "mean",
    seed: Seed = 0,
) -> None:
    """Cross two models with two prompts: main effects and interaction."""
    import mechkit as mk
    from mechkit.data import text_or_file

    given = {"system": target_system, "prefix": target_prefix}
    target = {place: text_or_file(file) for place, file in given.items() if file}
    if not target:
        raise MechkitError("Give the second prompt with --target-system or --target-prefix.")
    rows = items.read(table)
    options: dict[str, Any] = {**vars(items), "sides": sides, "rule": rule, "seed": seed}
    other = replace(model, model=tuned, revision=None)
    models = {"base": partial(model.load), "tuned": partial(other.load)}
    prompts: dict[str, Any] = {"control": {}, "target": target}
    output.deliver(mk.factorial(models, rows, prompts=prompts, **options, **framing.keywords()))
