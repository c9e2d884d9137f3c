"""Positions that are found in a prompt's text."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from mechkit.data.positions import as_span, span_column, split_offset
from mechkit.data.tables import has_column
from mechkit.data.texts import cell_texts


def span_cells(table: pd.DataFrame, names: Sequence[str]) -> dict[str, list[str]]:
    """The columns that the positions `names` take their spans from."""
    spans = (name for name in map(as_span, names) if name.startswith("span:"))
    columns = (span_column(name, partial(has_column, table)) for name in spans)
    return {column: cell_texts(table, column) for column in columns}


def found_in_text(names: Sequence[str], row: Mapping[str, Any]) -> list[str]:
    """The positions, or those that they count from, that are found in the text."""
    bases = (
        f"span:{span_column(n, row.__contains__)}" if n.startswith("span:") else split_offset(n)[0]
        for n in map(as_span, names)
    )
    return [n for n in dict.fromkeys(bases) if n.endswith("_end") or n.startswith("span:")]


def occurrences(phrase: str, text: str, start: int) -> list[tuple[int, int]]:
    """Where `phrase` stands as whole words, or failing that, anywhere."""
    literal = re.escape(phrase)
    whole = re.compile(rf"(?<!\w){literal}(?!\w)").finditer(text, start)
    return [m.span() for m in list(whole) or re.compile(literal).finditer(text, start)]
