"""`mechkit steer`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mechkit.cli.flags.common import (
    FramingFlags,
    ItemFlags,
    ItemTable,
    ModelFlags,
    OutputFlags,
    open_direction,
)


@dataclass(frozen=True)
class SettingFlags:
    """What to try. Where that is more than one setting, one is chosen on the tune rows."""

    strength: Annotated[str | None, Option(help="Such as 2, or 1,2,4 to choose among.")] = None
    layer: Annotated[str | None, Option(help="Such as 16, or 8:24:4 to choose among.")] = None
    edit: Annotated[str, Option(help="add, clamp, project_out, mean_ablate, leace, or all.")] = (
        "add"
    )
    relative: Annotated[bool, Option("--relative", help="Strength is a share of the norm.")] = False
    at: Annotated[str | None, Option(help="Positions; by default the direction's.")] = None
    on: Annotated[str, Option(help="prompt, generated or both.")] = "prompt"


@dataclass(frozen=True)
class ClaimFlags:
    """What counts as a success, and what the edit should do to successes."""

    outcome: Annotated[
        str | None, Option(help="Judge generated text, by a scorer such as contains:sorry.")
    ] = None
    threshold: Annotated[float, Option(help="The score above which a reply succeeds.")] = 0.5
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 32
    expect: Annotated[str, Option(help="corrects, or disrupts to test necessity.")] = "corrects"


def steer(
    table: ItemTable,
    model: ModelFlags,
    items: ItemFlags,
    settings: SettingFlags,
    claim: ClaimFlags,
    framing: FramingFlags,
    output: OutputFlags,
    direction: Annotated[
        list[Path] | None,
        Option(help="A saved direction or sweep; may be repeated. Default: answer minus wrong."),
    ] = None,
    placebos: Annotated[int, Option(help="How many random directions to beat.")] = 39,
) -> None:
    """Steer along a direction, and judge the corrections against placebos."""
    import mechkit as mk

    rows = framing.read(table) if claim.outcome else items.checked(framing.read(table))
    directions = [open_direction(saved) for saved in direction] if direction else None
    options: dict[str, Any] = {**vars(items), **vars(settings), **vars(claim)}
    options |= framing.keywords()
    output.deliver(mk.steer(model.load(), rows, directions, placebos=placebos, **options))
