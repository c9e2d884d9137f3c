"""Other people's text and values, made safe to show in a terminal or a spreadsheet."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mechkit.figures.text import shorten, visible

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*")

# How a summary says what a table holds under a short name.
WORDS = {
    "top1": "top-1 accuracy",
    "top1_change": "change in top-1",
    "mass": "answers' probability",
    **{name: name.replace("_", " ") for name in ("not_supported", "not_testable", "not_run")},
}


def cell_text(value: Any) -> str:
    """A table's cell for a reader: short, on one line, and never a small number shown as zero."""
    if value is None or value is pd.NA:
        return "-"
    if isinstance(value, float | np.floating):
        if math.isnan(number := float(value)):
            return "-"
        return f"{number:.2g}" if 0 < abs(number) < 0.001 else f"{number + 0.0:.3f}"
    return shorten(visible(value), 60)


def text_table(frame: pd.DataFrame, *, rows: int = 40) -> str:
    """The first `rows` of `frame` as aligned columns for a terminal.

    Args:
        frame: Any DataFrame. Control characters are shown, and long texts are shortened.
        rows: How many to show.

    Example:
        >>> mk.scripting.text_table(mk.read_table([{"p": 0.00002}])).split()
        ['p', '2e-05']
    """
    columns = []
    if {"low", "high"} <= set(frame.columns) and len(frame) and frame["low"].isna().all():
        frame = frame.drop(columns=["low", "high"])  # one group gives no interval
    for name, column in frame.head(rows).items():
        own = column.astype(object)
        own = (
            own.map(lambda cell: WORDS.get(cell, cell))
            if name in ("metric", "verdict") and own.isin(list(WORDS)).any()
            else own
        )
        cells = [visible(WORDS.get(name, name)), *map(cell_text, own)]
        align = str.rjust if column.dtype.kind in "iuf" else str.ljust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    lines = ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
    if len(frame) > rows:
        lines.append(f"... and {len(frame) - rows:,} more rows")
    return "\n".join(lines)


def html_table(frame: pd.DataFrame, *, rows: int = 20) -> str:
    """The first `rows` of `frame` for a notebook."""
    head = frame.head(rows).astype(object).map(cell_text)
    return head.set_axis(list(map(visible, frame.columns)), axis=1).to_html(index=False, border=0)


def saved_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, without its live state: the private ones, and those marked unsaved."""
    kept = (f for f in dataclasses.fields(instance) if f.init and f.metadata.get("saved", True))
    return {f.name: getattr(instance, f.name) for f in kept if f.name[0] != "_"}


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it. NaN and infinity become null."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int):
        return value
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("records"))
    if dataclasses.is_dataclass(value):
        return plain(saved_fields(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value)


def csv_bytes(table: pd.DataFrame) -> bytes:
    """`table` as UTF-8 CSV in which no cell is a spreadsheet formula."""
    safe = table.copy(deep=False)
    for i, (_, column) in enumerate(table.items()):
        if column.dtype.kind not in "biufcmM":
            safe.isetitem(i, pd.Series(map(_inert, column), index=table.index, dtype=object))
    header = [_inert(str(name)) for name in table.columns]
    # The csv module quotes a carriage return only if the line ending holds one.
    return safe.to_csv(index=False, header=header, lineterminator="\r\n").encode()


def _inert(cell: Any) -> Any:
    if isinstance(cell, list | tuple | dict | np.ndarray):
        cell = json.dumps(plain(cell), ensure_ascii=False)
    if not isinstance(cell, str):
        return cell
    cell = cell.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
