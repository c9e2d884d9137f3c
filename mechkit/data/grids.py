"""Find the table in a grid of cells, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from mechkit._messages import MechkitError, notice

Line = tuple[int, list[str]]  # where a row begins in its file, and its cells

LINES_SAMPLED = 200
CHARACTERS_SAMPLED = 2**20
MAX_TITLE_LINES = 10


def split_cells(text: str, path: Path) -> list[Line]:
    """Split CSV or TSV text at whichever of comma, semicolon and tab makes it a table."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    if declared := re.match(r"sep=(.)\n", text):  # Excel's way of naming it
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        usual_first = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
        delimiter = max(usual_first, key=lambda mark: _fit(text, mark))

    # A prompt's leading space matters, unless the header shows that it is part of the separator.
    header, *_ = _sample(text, delimiter=delimiter) or [[]]
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    if spaced:
        notice(f"{path} has a space after each separator; only quoted cells keep a leading one.")

    lines: list[Line] = []
    try:
        lines.extend(_lines(text, delimiter=delimiter, skipinitialspace=spaced, strict=True))
    except csv.Error:
        if delimiter == "\t":  # many programs write TSV with no quoting at all
            notice(f"{path} does not quote its cells as CSV does, so quotation marks are kept.")
            return list(_lines(text, delimiter=delimiter, quoting=csv.QUOTE_NONE))
        raise MechkitError(
            f"{path} has a quotation mark that does not close its cell, after line "
            f'{lines[-1][0] if lines else 0}. Quote the whole cell and double each " inside it.'
        ) from None
    return lines


def under_header(lines: list[Line], path: Path) -> pd.DataFrame:
    """The rows below the header, less blank rows, blank columns and repeats of the header."""
    start = _header_index(lines)
    if titles := [cells for _, cells in lines[:start] if _length(cells)]:
        notice(f'{path}: the header is on line {lines[start][0]}; skipping "{titles[0][0]}".')
    filled = [(number, cells) for number, cells in lines[start:] if _length(cells)]
    if not filled:
        return pd.DataFrame()
    (_, header), *body = filled
    named = _named(header, [cells for _, cells in body])
    for number, cells in body:
        # A short row is refused too: it is what an unquoted newline or a cut file looks like.
        if len(cells) < named or _length(cells) > named:
            raise MechkitError(
                f"{path}, line {number}, has {len(cells)} cell(s), but the header names {named}. "
                "Name every column, and quote each cell that holds a separator or a newline."
            )
    rows = [cells[:named] for _, cells in body if cells[:named] != header[:named]]
    if len(rows) < len(body):
        notice(f"{path} repeats its header further down; skipping the repeats.")
    used = [i for i in range(named) if header[i].strip() or any(row[i].strip() for row in rows)]
    return pd.DataFrame(rows, columns=header[:named], dtype=str).iloc[:, used]


def _lines(text: str, **dialect: Any) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), **dialect)
    number = 1
    for cells in reader:
        yield number, cells
        number = reader.line_num + 1


def _length(cells: list[str]) -> int:
    """How many cells there are, up to the last that holds something."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _named(header: list[str], rows: list[list[str]]) -> int:
    """How many columns there are. A last one with no name counts only if every row fills it."""
    return max(_length(header), min(len(header), min(map(_length, rows), default=0)))


def _header_index(lines: list[Line]) -> int:
    """A title fills only its first cell, or stands apart and is narrower than the table."""
    sample = [cells for _, cells in lines[:LINES_SAMPLED]]
    filled = [i for i, cells in enumerate(sample) if _length(cells)]
    if len(filled) < 3:
        return 0
    lengths = sorted(_length(sample[i]) for i in filled)
    usual = lengths[len(lengths) // 2]
    top, *_ = filled
    # One bare word directly above the rows heads a single column, whose cells may hold commas.
    if len(sample[top]) == 1 and sample[top][0].strip().isidentifier() and top + 1 in filled:
        return top
    for i in filled[: MAX_TITLE_LINES + 1]:
        apart = any(j not in filled for j in range(i + 1, min(i + MAX_TITLE_LINES, filled[-1])))
        if _length(sample[i]) >= usual or (_length(sample[i]) > 1 and not apart):
            return i
    return top


def _sample(text: str, **dialect: Any) -> list[list[str]]:
    """The header and the first rows."""
    lines = list(islice(_lines(text[:CHARACTERS_SAMPLED], **dialect), LINES_SAMPLED))
    return [cells for _, cells in lines[_header_index(lines) :] if _length(cells)]


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows `delimiter` cuts as it cuts the header, and into how many."""
    rows = _sample(text, delimiter=delimiter, skipinitialspace=True)
    if not rows or len(rows[0]) < 2:
        return 0, 0
    named = _named(rows[0], rows[1:])
    return sum(_length(cells) <= named <= len(cells) for cells in rows), named
