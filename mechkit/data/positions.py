"""The names of token positions. `Prompt.positions` resolves them for each row."""

import re
from collections.abc import Sequence
from numbers import Integral

from mechkit._messages import MechkitError, suggest

GENERATED = frozenset({"first_generated", "response", "response_mean"})  # not in the prompt
NAMES = (
    "last",
    "system_end",
    "user_end",
    "decision",
    "mean",
    "all",
    "first_generated",
    "response",
    "response_mean",
)


def parse_positions(at: str | int | Sequence[str | int]) -> list[str]:
    """Turn `"last,0"`, `-2` or a list of such into distinct canonical names."""
    if isinstance(at, Integral | int):
        return [str(at)]
    parts = at.split(",") if isinstance(at, str) else at
    names = [_canonical(str(part).strip()) for part in parts]
    if not names:
        raise MechkitError('No position was given. Name one, such as "last".')
    return list(dict.fromkeys(names))


def is_mean(at: str) -> bool:
    """Whether the position stands for the average over its tokens."""
    return at in ("mean", "response_mean")


def is_ragged(at: str) -> bool:
    """Whether the position gives each row as many vectors as it has tokens."""
    return at in ("all", "response")


def _canonical(name: str) -> str:
    if re.fullmatch(r"[+-]?[0-9]+", name):
        return str(int(name))
    kind, _, column = name.partition(":")
    if kind.lower() == "span" and column.strip():
        return f"span:{column.strip()}"
    if name.lower() in NAMES:
        return name.lower()
    raise MechkitError(
        f'There is no position "{name}". {suggest(name, NAMES)} An index or span:COLUMN works too.'
    )
