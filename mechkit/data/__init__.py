"""Tables, prompts and positions. Nothing here touches a model."""

from mechkit.data.positions import (
    GENERATED,
    Prompt,
    is_mean,
    is_ragged,
    parse_positions,
    shared_start,
)
from mechkit.data.prompts import Framing, Prompter, text_or_file
from mechkit.data.tables import (
    TableLike,
    check_repeats,
    find_column,
    group_column,
    group_ids,
    has_column,
    label_key,
    labels,
    numbers,
    read_table,
    select_rows,
)
from mechkit.data.templates import framing_difference, tell_framings
from mechkit.data.texts import Content, as_text, cell_texts, row_texts, stack_texts

__all__ = [
    "GENERATED",
    "Content",
    "Framing",
    "Prompt",
    "Prompter",
    "TableLike",
    "as_text",
    "cell_texts",
    "check_repeats",
    "find_column",
    "framing_difference",
    "group_column",
    "group_ids",
    "has_column",
    "is_mean",
    "is_ragged",
    "label_key",
    "labels",
    "numbers",
    "parse_positions",
    "read_table",
    "row_texts",
    "select_rows",
    "shared_start",
    "stack_texts",
    "tell_framings",
    "text_or_file",
]
