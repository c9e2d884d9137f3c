"""`mechkit factorial`"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import FramingFlags, ItemFlags, ItemTable, ModelFlags, OutputFlags
from mechkit.messages import MechkitError


def factorial(
    table: ItemTable,
    model: ModelFlags,
    items: ItemFlags,
    framing: FramingFlags,
    output: OutputFlags,
    tuned: Annotated[str, Option(help="The weights to compare with --model.")],
    target_system: Annotated[Path | None, Option(help="To compare with --system.")] = None,
    target_prefix: Annotated[Path | None, Option(help="To compare with --prefix.")] = None,
) -> None:
    """Cross two models with two prompts: main effects and interaction."""
    import mechkit as mk
    from mechkit.data import text_or_file

    given = {"system": target_system, "prefix": target_prefix}
    target = {place: text_or_file(file) for place, file in given.items() if file}
    if not target:
        raise MechkitError("Give the second prompt with --target-system or --target-prefix.")
    rows = items.checked(framing.read(table))
    options: dict[str, Any] = {**vars(items), **framing.keywords()}
    other = replace(model, model=tuned, revision=None)
    models = {"base": partial(model.load), "tuned": partial(other.load)}
    prompts: dict[str, Any] = {"control": {}, "target": target}
    output.deliver(mk.factorial(models, rows, prompts=prompts, **options))
