"""Texts that arrive a few at a time, cut into windows that a model can read."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechkit.data.arrow import values_of
from mechkit.data.formats import cell_text, read_table
from mechkit.data.grids import BOM, HEADERS
from mechkit.data.prompts import Prompter
from mechkit.data.tables import find_column, has_column
from mechkit.data.text_files import read_lines
from mechkit.data.texts import Content, row_texts
from mechkit.messages import MechkitError

USUAL_COLUMNS = ("prompt", "text", "clean")
ROWS_AT_ONCE = 256
LONGEST_WINDOW = 1024
OVERLAP = 8  # a later window begins with one part in so many of the text before it

Numbered = tuple[list[int], pd.DataFrame]  # some rows, with their numbers


@dataclass(frozen=True)
class Window:
    """`tokens[fresh:]` are the row's from its position `start`. Those before are only context."""

    row: int
    tokens: tuple[int, ...]
    fresh: int = 0
    start: int = 0


def text_column(table: pd.DataFrame, text: str | None) -> str:
    """The column that was named, or else the first of the usual ones that the table has."""
    return text or next((name for name in USUAL_COLUMNS if has_column(table, name)), "prompt")


def stream_texts(source: Any, text: str | None) -> tuple[Iterator[tuple[int, Content]], int | None]:
    """Each text with its row's number, and how many rows there are, if that is known.

    `source` is a table, a `.txt` file with a text on each line, or any iterable of texts or rows,
    such as a `datasets` stream. Blank texts are passed over.
    """
    tables, total = stream_tables(source, text, annotated=True)
    return chain.from_iterable(_texts(rows, table, text) for rows, table in tables), total


def stream_tables(
    source: Any, text: str | None, *, annotated: bool = False
) -> tuple[Iterator[Numbered], int | None]:
    """As `stream_texts`, a few whole rows at a time.

    A row with no text is refused unless all of it is blank. In an `annotated` corpus it may also
    fill the columns that texts come with, such as an id or an address.
    """
    if is_text_file(source):
        source = _lines(Path(source).expanduser())
    whole = hasattr(source, "ndim") or hasattr(source, "manifest")  # an array, or a result
    if whole or isinstance(source, str | os.PathLike | pd.DataFrame | Mapping):
        table = read_table(source)
        parts = (table.iloc[n : n + ROWS_AT_ONCE] for n in range(0, len(table), ROWS_AT_ONCE))
        return _numbered(parts, text, annotated), len(table)
    if not isinstance(source, Iterable):
        raise MechkitError(f"Cannot read texts from a {type(source).__name__}. Give a table.")
    rows, total = values_of(source), len(source) if isinstance(source, Sized) else None
    batches = iter(lambda: list(islice(rows, ROWS_AT_ONCE)), [])
    return _numbered(map(read_table, batches), text, annotated), total


def is_text_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".txt"


def table_of_lines(file: Any) -> pd.DataFrame:
    """A `.txt` file, whole: a prompt for each line that is not blank."""
    if not (lines := list(filter(str.strip, _lines(Path(file).expanduser())))):
        raise MechkitError(f"{file} has no text. Write a prompt on each line.")
    return read_table(lines)


@contextmanager
def numbered_as(rows: Sequence[int]) -> Iterator[None]:
    """Let a refusal about some rows of a stream name the row by its place in the whole."""
    try:
        yield
    except MechkitError as error:
        message = re.sub(r"^Row (\d+)", lambda row: f"Row {rows[int(row[1]) - 1] + 1}", str(error))
        raise MechkitError(message) from None


def window_size(window: int | None, context: int | None) -> int:
    if window is not None and not OVERLAP <= window <= (context or window):
        most = f" and the model's context of {context:,}" if context else " and more"
        raise MechkitError(f"A window is between {OVERLAP} tokens{most}, not {window}.")
    return window or min(context or LONGEST_WINDOW, LONGEST_WINDOW)


def windows(
    texts: Iterable[tuple[int, Content]], prompter: Prompter, size: int
) -> Iterator[Window]:
    """Every token is fresh in exactly one window. A BOS that opens a text opens each of its own."""
    for row, content in texts:
        try:
            tokens = prompter.encode(content).tokens
        except MechkitError as error:
            raise MechkitError(f"Row {row + 1}: {error}") from None
        yield from cut(row, tokens, size, prompter.tokenizer.bos_token_id)


def cut(row: int, tokens: tuple[int, ...], size: int, bos: int | None) -> Iterator[Window]:
    yield Window(row, tokens[:size])
    lead = tokens[:1] if tokens[0] == bos else ()
    fresh = len(lead) + size // OVERLAP
    for start in range(size, len(tokens), size - fresh):
        yield Window(
            row, lead + tokens[start - size // OVERLAP : start + size - fresh], fresh, start
        )


def _texts(rows: list[int], table: pd.DataFrame, text: str | None) -> Iterator[tuple[int, Content]]:
    with numbered_as(rows):
        return zip(rows, row_texts(table, text_column(table, text)), strict=True)


def _numbered(
    tables: Iterable[pd.DataFrame], text: str | None, annotated: bool
) -> Iterator[Numbered]:
    numbers, annotations = count(), set[str]()
    for table in tables:
        column, rows = text_column(table, text), np.array(list(islice(numbers, len(table))))
        if has_column(table, column):
            filled, column = table.map(_is_filled), find_column(table, column)
            has_text = filled[column].to_numpy()
            if annotated:
                annotations.update(table.columns[filled[has_text].any()])
            others = filled.drop(columns=list(annotations), errors="ignore")
            if len(strays := np.argwhere(others.to_numpy(bool) & ~has_text[:, None])):
                row, place = strays[0]
                raise MechkitError(
                    f'Row {rows[row] + 1} has nothing in "{column}", though it has something in '
                    f'"{others.columns[place]}". Put its text in "{column}", or remove the row.'
                )
            table, rows = table[has_text], rows[has_text]
        if len(table):
            yield rows.tolist(), table.reset_index(drop=True)


def _is_filled(cell: Any) -> bool:
    return pd.api.types.is_list_like(cell) or bool(cell_text(cell).strip())


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_lines(path)):
        if not number and any(name.strip(' "').lower() in HEADERS for name in line.split("\t")):
            raise MechkitError(
                f'{path} begins with the header "{line[:60]}", but each line of a .txt file is a '
                "text. Remove that line or, if the file is a table, rename it to end in .tsv."
            )
        yield line.removeprefix(BOM)  # where files were joined
