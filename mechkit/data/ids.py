"""Token ids in place of text. Nothing is added to them, and only padding is taken away."""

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


def token_id(tokenizer: Any, token: str | int) -> int:
    """The id of a token that a user names by its text or its id."""
    ids = (
        tokenizer(token, add_special_tokens=False)["input_ids"]
        if isinstance(token, str)
        else [token]
    )
    if len(ids) != 1 or not 0 <= int(ids[0]) < len(tokenizer):
        pieces = f", but {[tokenizer.decode([one]) for one in ids]}" if len(ids) > 1 else ""
        raise MechkitError(
            f"{token!r} is not one token of this model{pieces}. Give an id, or a token's text with "
            'any leading space, such as " Paris".'
        )
    return int(ids[0])


def without_padding(ids: TokenIds, mask: Any) -> TokenIds:
    """The ids that an attention mask keeps. A file holds the mask as text."""
    if isinstance(mask, str):
        mask = [int(mark) for mark in re.findall(r"\d+", mask)]
    marks = mask.tolist() if hasattr(mask, "tolist") else mask
    if not isinstance(marks, list | tuple) or len(marks) != len(ids) or set(marks) - {0, 1}:
        raise MechkitError(f"must have a 0 or a 1 for each of the row's {len(ids):,} token ids.")
    kept = np.flatnonzero(marks)
    if not len(kept) or np.ptp(kept) >= len(kept):
        raise MechkitError(
            "must keep one unbroken run of tokens. Pad only at the ends, or give the ids unpadded."
        )
    return TokenIds(ids[kept[0] : kept[-1] + 1])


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
