"""A row's text: a column, a template over columns, or a column of chat messages."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mechkit.data.formats import cell_text
from mechkit.data.ids import TokenIds, as_ids
from mechkit.data.tables import find_column, has_column
from mechkit.messages import MechkitError, notice

MAX_CHARACTERS = 2_000_000  # a tokenizer needs hundreds of bytes for each

Words = str | list[dict[str, Any]]  # a text, or chat messages
Content = Words | TokenIds
Answer = str | TokenIds

_FIELD = re.compile(r"\{\{|\}\}|\\n|\{([^{}]+)\}")
_LITERALS = {"{{": "{", "}}": "}", "\\n": "\n"}  # a shell passes \n as two characters
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_NESTED = list | tuple | np.ndarray | Mapping


def row_texts(table: pd.DataFrame, text: str) -> list[Content]:
    """Each row's text, from the column or the template `text`."""
    fields = [match[1] for match in _FIELD.finditer(text) if match[1]]
    if has_column(table, text) or not fields:
        column = find_column(table, text)
        return [_content(cell, row, column) for row, cell in enumerate(_cells(table, column))]
    cells = {field: cell_texts(table, field, empty=True) for field in fields}

    def fill(row: int) -> str:
        return _FIELD.sub(lambda m: cells[m[1]][row] if m[1] else _LITERALS[m[0]], text)

    return [_content(fill(row), row, text) for row in range(len(table))]


def row_words(table: pd.DataFrame, text: str) -> list[Words]:
    """As `row_texts`, for work that needs the words."""
    contents: list[Any] = row_texts(table, text)
    if any(isinstance(content, TokenIds) for content in contents):
        raise MechkitError(f'"{text}" holds token ids, and words are needed here. Decode them.')
    return contents


def cell_answers(table: pd.DataFrame, name: str) -> list[list[Answer]]:
    """Each row's answers in a column: one text, one list of token ids, or a list of such."""
    column = find_column(table, name)
    if not any(isinstance(cell, _NESTED) or as_ids(cell) for cell in table[column]):
        return [[text] for text in cell_texts(table, column)]
    found: list[list[Answer]] = []
    for row, cell in enumerate(table[column]):
        several = isinstance(cell, list | tuple | np.ndarray) and not as_ids(cell)
        parts = [as_ids(part) or part for part in (cell if several else [cell])]
        if not parts or not all(isinstance(part, str | TokenIds) and part for part in parts):
            raise MechkitError(
                f'Row {row + 1} of "{column}" must be a text, a list of token ids, or a list of '
                "those."
            )
        found.append(parts)
    return found


def cell_texts(table: pd.DataFrame, name: str, *, empty: bool = False) -> list[str]:
    """A column's cells exactly as written. An empty one is refused unless `empty`."""
    column = find_column(table, name)
    cells = _cells(table, column)
    for row, cell in enumerate(cells):
        if isinstance(cell, str):
            _check_length(len(cell), row, column)
        elif isinstance(cell, _NESTED):
            raise MechkitError(
                f'Row {row + 1} of "{column}" holds a list or an object where one text is needed. '
                "Put that text in a column of its own."
            )
    texts = ["" if pd.isna(cell) is True else str(cell) for cell in cells]
    if not empty and "" in texts:
        raise _empty(texts.index(""), column)
    return texts


def stack_texts(
    table: pd.DataFrame, text: str | Sequence[str]
) -> tuple[pd.DataFrame, list[Content]]:
    """One row for each prompt. Given several texts, each row repeats: see `which`, `source_row`."""
    names = [text] if isinstance(text, str) else list(text)
    if not names or len(set(names)) < len(names):
        raise MechkitError("Give each text once: a column, or a template over columns.")
    if len(names) == 1:
        return table, row_texts(table, names[0])
    for added in ("which", "source_row"):
        if has_column(table, added):
            raise MechkitError(
                f'Several texts add a column "{added}". Rename the one in the table.'
            )
    source = np.repeat(np.arange(len(table)), len(names))
    stacked = table.iloc[source].reset_index(drop=True)
    stacked = stacked.assign(which=names * len(table), source_row=source)
    by_row = zip(*(row_texts(table, name) for name in names), strict=True)
    return stacked, [content for contents in by_row for content in contents]


def as_text(content: Content) -> str:
    """The words of a prompt, for display and for finding rows of identical text."""
    if isinstance(content, str | TokenIds):
        return str(content)
    return "\n".join(f"{message['role']}: {message['content']}" for message in content)


def _cells(table: pd.DataFrame, column: str) -> list[Any]:
    """One fraction or gap turns a column's integers into floats, and "1.0" is not the token "1"."""
    cells = table[column]
    if pd.api.types.infer_dtype(cells) != "floating":
        return cells.tolist()
    numbers = list(cells.array)  # as float32 they would gain digits in `tolist`
    texts = [cell_text(number) for number in numbers]
    if whole := next((text for text in texts if text.lstrip("-").isdigit()), None):
        notice(f'In "{column}", the float {whole}.0 is read as "{whole}". Give text to keep ".0".')
    return texts


def _check_length(characters: int, row: int, column: str) -> None:
    if characters > MAX_CHARACTERS:
        raise MechkitError(
            f'Row {row + 1} of "{column}" has {characters:,} characters, over the limit of '
            f"{MAX_CHARACTERS:,}. Shorten it, or look for a stray quotation mark in the file."
        )


def _content(cell: Any, row: int, column: str) -> Content:
    if isinstance(cell, str):
        _check_length(len(cell), row, column)
    elif ids := as_ids(cell):
        return ids
    if isinstance(cell, str) and _MESSAGES.match(cell):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise MechkitError(
                f'Row {row + 1} of "{column}" looks like chat messages but is not JSON: {error}. '
                "Write them with json.dumps, or save the table as JSON Lines."
            ) from None
    if isinstance(cell, _NESTED):
        if len(cell) and all(_is_message(message) for message in cell):
            _check_length(sum(len(message["content"]) for message in cell), row, column)
            return [{**message, "role": message["role"].strip().lower()} for message in cell]
        raise MechkitError(
            f'Row {row + 1} of "{column}" must be text, a list of whole token ids, or a list of '
            'messages that each have a "role" and a "content".'
        )
    if pd.isna(cell) or cell == "":
        raise _empty(row, column)
    return str(cell)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


def _empty(row: int, column: str) -> MechkitError:
    return MechkitError(f'Row {row + 1} has nothing in "{column}". Fill it in or remove the row.')
