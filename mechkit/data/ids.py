"""Token ids in place of text. They are used exactly as given."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from mechkit.messages import MechkitError

_WRITTEN = re.compile(r"\s*[\[(]?\s*\d+(?:(?:\s*[,;]\s*|\s+)\d+)*\s*,?\s*[\])]?\s*", re.ASCII)


class TokenIds(list[int]):
    """Ids that stand for a prompt or an answer, and not for a list of numbers."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __str__(self) -> str:
        return " ".join(map(str, self))


def as_ids(cell: Any) -> TokenIds | None:
    """The ids in a list, array or tensor of integers; None for any other cell."""
    values = cell.tolist() if hasattr(cell, "tolist") else cell
    if not isinstance(values, list | tuple) or not values:
        return None
    if not all(isinstance(v, Integral) and not isinstance(v, bool | np.bool_) for v in values):
        return None
    if min(values) < 0:
        raise MechkitError(f"{min(values)} is no token id. Leave padding and masked labels out.")
    return TokenIds(map(int, values))


def parsed_ids(cells: Sequence[Any], column: str) -> list[TokenIds]:
    """Cells that are declared to hold ids: lists, or text such as "464 3290" or "[464, 3290]"."""
    found = []
    for row, cell in enumerate(cells):
        written = isinstance(cell, str | Integral) and _WRITTEN.fullmatch(str(cell))
        ids = TokenIds(map(int, re.findall(r"\d+", written[0]))) if written else as_ids(cell)
        if ids is None:
            raise MechkitError(
                f'Row {row + 1} of "{column}" holds {str(cell)[:40]!r}, not token ids. Write whole '
                "numbers with spaces or commas between them."
            )
        found.append(ids)
    return found
