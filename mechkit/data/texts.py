"""A row's text: a column, a template over columns, or a column of chat messages."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mechkit.data.chats import (
    TOOLS,
    Message,
    as_json,
    message_text,
    read_chat,
    read_tools,
    split_tools,
    words_of,
)
from mechkit.data.formats import cell_text
from mechkit.data.ids import TokenIds, as_ids, without_padding
from mechkit.data.tables import find_column, has_column
from mechkit.messages import MechkitError, notice

MAX_CHARACTERS = 2_000_000  # a tokenizer needs hundreds of bytes for each

Words = str | list[Message]  # a text, or chat messages
Content = Words | TokenIds
Answer = str | TokenIds
T = TypeVar("T")

_FIELD = re.compile(r"\{\{|\}\}|\\n|\{([^{}]+)\}")
_LITERALS = {"{{": "{", "}}": "}", "\\n": "\n"}  # a shell passes \n as two characters
_NESTED = list | tuple | np.ndarray | Mapping


def row_texts(table: pd.DataFrame, text: str, *, bare: bool = False) -> list[Content]:
    """Each row's text, from the column or the template `text`.

    Unless `bare`, a column `system` or `tools` makes each row a chat that has them.
    """
    fields = [match[1] for match in _FIELD.finditer(text) if match[1]]
    if has_column(table, text) or not fields:
        fields = [column := find_column(table, text)]
        contents = [_content(cell, row, column) for row, cell in enumerate(_cells(table, column))]
        contents = _unpadded(table, column, contents, is_prompt=True)
    else:
        cells = {field: cell_texts(table, field, empty=True) for field in fields}

        def fill(row: int) -> str:
            return _FIELD.sub(lambda m: cells[m[1]][row] if m[1] else _LITERALS[m[0]], text)

        contents = [_content(fill(row), row, text) for row in range(len(table))]
    if bare:
        return contents
    # A column that the text holds already is not given to the model a second time.
    unused = table[:0].drop(columns=[find_column(table, field) for field in fields])
    if has_column(unused, "system"):
        systems = cell_texts(table, "system", empty=True)
        contents = list(map(_under_system, contents, systems, range(len(table))))
    if has_column(unused, "tools") and any(tools := row_tools(table)):
        contents = list(map(_with_tools, contents, tools))
    return contents


def row_words(table: pd.DataFrame, text: str, *, bare: bool = False) -> list[Words]:
    """As `row_texts`, for work that needs the words."""
    contents = row_texts(table, text, bare=bare)
    words = [content for content in contents if not isinstance(content, TokenIds)]
    if len(words) < len(contents):
        raise MechkitError(f'"{text}" holds token ids, and words are needed here. Decode them.')
    return words


def row_tools(table: pd.DataFrame) -> list[list[dict[str, Any]]]:
    """The definitions that each row has in a column `tools`."""
    if not has_column(table, "tools"):
        return [[] for _ in range(len(table))]
    column = find_column(table, "tools")
    return [_read(read_tools, cell, row, column) for row, cell in enumerate(table[column])]


def row_replies(table: pd.DataFrame, name: str) -> list[list[Message]]:
    """Each row's reply as messages, from a text, a message or a list of them. An empty has none."""
    column, replies = find_column(table, name), []
    for row, cell in enumerate(_cells(table, column)):
        messages = _read(read_chat, [cell] if isinstance(cell, Mapping) else cell, row, column)
        if messages is None and isinstance(cell, _NESTED):
            raise MechkitError(
                f'Row {row + 1} of "{column}" must be a text or chat messages. Put the reply in a '
                "column of its own."
            )
        if messages is None and (words := cell_text(cell)):
            messages = [{"role": "assistant", "content": words}]
        replies.append(messages or [])
    return replies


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
    if all(len(parts) == 1 for parts in found):
        answers = _unpadded(table, column, [parts[0] for parts in found], is_prompt=False)
        return [[answer] for answer in answers]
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
    """All that a prompt says, for display and for finding rows of identical text."""
    if isinstance(content, str | TokenIds):
        return str(content)
    messages, tools = split_tools(content)
    lines = [f"tools: {as_json(tools)}"] if tools else []
    return "\n".join(lines + [f"{m['role']}: {message_text(m)}" for m in messages])


def corrupt_texts(table: pd.DataFrame, corrupt: str = "corrupt") -> list[str] | None:
    """Those of a table of pairs, by which mirror images are found; None for any other table."""
    with suppress(MechkitError):  # only patching needs them, and it says what is amiss
        return list(map(as_text, row_texts(table, corrupt)))
    return None


def as_messages(words: Words) -> list[Message]:
    return [{"role": "user", "content": words}] if isinstance(words, str) else words


def followed_by(words: Words, text: str) -> Words:
    """A text, or a chat's last message, with more at its end."""
    if isinstance(words, str):
        return words + text
    return [*words[:-1], {**words[-1], "content": words[-1]["content"] + text}]


def _under_system(content: Content, system: str, row: int) -> Content:
    if isinstance(content, TokenIds):
        return content
    messages = as_messages(content)
    if not system.strip():
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if words_of(messages[0]).strip() != system.strip():
        raise MechkitError(
            f"Row {row + 1} has one system prompt in its messages and another in the column "
            '"system". Keep one, or rename the column if it is no system prompt.'
        )
    return messages


def _with_tools(content: Content, tools: list[dict[str, Any]]) -> Content:
    if isinstance(content, TokenIds):
        return content
    first, *rest = as_messages(content)
    return [{**first, TOOLS: tools} if tools else first, *rest]


def _unpadded(table: pd.DataFrame, column: str, cells: list[Any], *, is_prompt: bool) -> list[Any]:
    """Token ids without the padding that their attention mask marks."""
    if column.lower().endswith("input_ids"):
        mask = column[: -len("input_ids")] + "attention_mask"
    elif has_column(table, "input_ids") or not is_prompt:
        return cells
    else:  # the ids were renamed
        mask = "attention_mask"
    if not has_column(table, mask):
        return cells
    return [
        _read(partial(without_padding, ids), marks, row, mask) if isinstance(ids, TokenIds) else ids
        for row, (ids, marks) in enumerate(zip(cells, table[find_column(table, mask)], strict=True))
    ]


def _read(reader: Callable[[Any], T], cell: Any, row: int, column: str) -> T:
    """A reader's refusal goes on from the name of the cell."""
    try:
        return reader(cell)
    except MechkitError as error:
        raise MechkitError(f'Row {row + 1} of "{column}" {error}') from None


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
    if messages := _read(read_chat, cell, row, column):
        _check_length(sum(len(message_text(message)) for message in messages), row, column)
        return messages
    if isinstance(cell, _NESTED):
        raise MechkitError(
            f'Row {row + 1} of "{column}" must be text, a list of whole token ids, or a list of '
            'messages that each have a "role" and a "content".'
        )
    if pd.isna(cell) or cell == "":
        raise _empty(row, column)
    return str(cell)


def _empty(row: int, column: str) -> MechkitError:
    return MechkitError(f'Row {row + 1} has nothing in "{column}". Fill it in or remove the row.')
