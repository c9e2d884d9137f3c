"""Texts that arrive a few at a time, cut into windows that a model can read."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechkit.data.prompts import Prompter
from mechkit.data.tables import find_column, has_column, read_table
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
    tables, total = stream_tables(source, text)
    both = (zip(rows, row_texts(own, text_column(own, text)), strict=True) for rows, own in tables)
    return chain.from_iterable(both), total


def stream_tables(source: Any, text: str | None) -> tuple[Iterator[Numbered], int | None]:
    """As `stream_texts`, a few whole rows at a time."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".txt":
        source = _lines(Path(source).expanduser())
    if isinstance(source, str | os.PathLike | pd.DataFrame | Mapping) or hasattr(source, "ndim"):
        table = read_table(source)
        firsts = range(0, len(table), ROWS_AT_ONCE)
        return _numbered((table.iloc[n : n + ROWS_AT_ONCE] for n in firsts), text), len(table)
    if not isinstance(source, Iterable):
        raise MechkitError(f"Cannot read texts from a {type(source).__name__}. Give a table.")
    rows, total = iter(source), len(source) if isinstance(source, Sized) else None
    batches = iter(lambda: list(islice(rows, ROWS_AT_ONCE)), [])
    return _numbered(map(read_table, batches), text), total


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


def _numbered(tables: Iterable[pd.DataFrame], text: str | None) -> Iterator[Numbered]:
    numbers = count()
    for table in tables:
        column, rows = text_column(table, text), np.array(list(islice(numbers, len(table))))
        if has_column(table, column):
            cells = table[find_column(table, column)]
            filled = (cells.notna() & cells.map(lambda cell: bool(str(cell).strip()))).to_numpy()
            table, rows = table[filled], rows[filled]
        if len(table):
            yield rows.tolist(), table.reset_index(drop=True)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from (line.removesuffix("\n") for line in file)
    except (OSError, UnicodeDecodeError) as error:
        raise MechkitError(f"Cannot read {path} as UTF-8 text: {error}.") from None
