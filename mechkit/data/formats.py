"""Turn whatever holds a table into a DataFrame. Cells from a file stay text, as written."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mechkit.data.arrow import arrow_columns, from_pandas, values_of
from mechkit.data.grids import BOM, split_cells, too_many_rows, under_header
from mechkit.data.ids import as_ids
from mechkit.data.sheets import sheet_lines
from mechkit.data.text_files import read_text
from mechkit.messages import MechkitError

TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any] | Iterable[Any]

MAX_BYTES = 4 * 2**30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000


def read_table(source: TableLike, *, most_rows: int | None = None) -> pd.DataFrame:
    """Read a file, a DataFrame, a `datasets.Dataset`, a dict of columns or a list of rows.

    A row is a dict, or else a prompt: a string, chat messages or token ids. `most_rows` is a
    limit below the usual one, so that a file that its caller would refuse is not read whole.
    """
    most_rows = most_rows or MAX_ROWS
    if hasattr(source, "manifest"):  # a result, such as the replies of `mk.generate`
        source = getattr(source, "table", source)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        table = _read_file(Path(source).expanduser(), most_rows)
        table.attrs["source"] = name
    elif isinstance(source, pd.DataFrame):
        name = "The table"
        named = [level for level in source.index.names if level and level not in source.columns]
        table = (source.reset_index(named) if named else source).reset_index(drop=True)
        for place in np.flatnonzero(table.dtypes == "object"):
            table.isetitem(place, from_pandas(table.iloc[:, place]))
    else:
        name = "The table"
        table = _from_values(source, name)

    _check_size(name, len(table), len(table.columns), most_rows)
    headers = [str(header).strip() or f"column_{i + 1}" for i, header in enumerate(table.columns)]
    if twice := [header for header, count in Counter(headers).items() if count > 1]:
        raise MechkitError(f'{name} has more than one column "{twice[0]}". Rename all but one.')
    table.columns = headers
    return table


def cell_text(cell: Any) -> str:
    """A cell as a spreadsheet shows it: a missing one is empty, and 7.0 is 7."""
    if isinstance(cell, str):
        return cell
    if pd.isna(cell) is True:
        return ""
    return str(cell).removesuffix(".0") if isinstance(cell, float | np.floating) else str(cell)


def _check_size(name: str, rows: int, columns: int, most_rows: int) -> None:
    if not rows or not columns:
        raise MechkitError(f"{name} has no rows. A table needs a header and at least one row.")
    if rows > most_rows:
        raise too_many_rows(name, most_rows)
    if columns > MAX_COLUMNS:
        raise MechkitError(
            f"{name} has {columns:,} columns; the limit is {MAX_COLUMNS:,}. Split it."
        )


def _read_file(path: Path, most_rows: int) -> pd.DataFrame:
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a prompt-long name
        raise MechkitError(
            f'There is no file "{path}". Give a table\'s path, or a list of prompts.'
        )
    if path.suffix.lower() not in READERS:
        raise MechkitError(f"{path} is not a known kind of table. Use {', '.join(READERS)}.")
    if path.stat().st_size > MAX_BYTES:
        raise MechkitError(f"{path} is over the limit of {MAX_BYTES // 2**30} GiB. Split it.")
    return READERS[path.suffix.lower()](path, most_rows)


def _read_delimited(path: Path, most_rows: int) -> pd.DataFrame:
    return under_header(split_cells(read_text(path), path, most_rows), path)


def _read_sheet(path: Path, most_rows: int) -> pd.DataFrame:
    return under_header(sheet_lines(path, cell_text), path)


def _read_parquet(path: Path, most_rows: int) -> pd.DataFrame:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            _check_size(str(path), file.metadata.num_rows, file.metadata.num_columns, most_rows)
            columns = arrow_columns(file.read())
    except (ArrowException, OSError) as error:
        raise MechkitError(
            f"{path} is not a whole Parquet file ({error}). Save it again."
        ) from None
    columns.pop("__index_level_0__", None)
    return _as_text(_from_values(columns, str(path)))


def _read_json(path: Path, most_rows: int) -> pd.DataFrame:
    """One JSON value or a run of them, since both go by both suffixes."""
    text = read_text(path).rstrip()
    if text.count("}\n{") >= most_rows:  # only between the rows of JSON Lines
        raise too_many_rows(path, most_rows)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise MechkitError(f'{path} has the key "{key}" twice in one object. Remove one.')
        return row

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    values, end = [], 0
    try:
        while end < len(text):
            while text[end : end + 1].isspace() or text.startswith(BOM, end):  # of joined files
                end += 1
            value, end = decoder.raw_decode(text, end)
            values.append(value)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(values, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:  # neither a tokenizer nor HDF5 would take it
        near = error.object[max(0, error.start - 30) : error.start]
        raise MechkitError(f'{path} has half of a character after "{near}". Remove it.') from None
    except (ValueError, RecursionError) as error:
        raise MechkitError(f"{path} is not valid JSON ({error}). Mend it there.") from None
    # A lone object is one row in JSON Lines, but may hold the whole table in JSON.
    whole = len(values) == 1 and (path.suffix.lower() == ".json" or isinstance(values[0], list))
    whole = whole and not _is_chat(values[0])
    return _as_text(_from_values(_unwrap(values[0]) if whole else values, str(path)))


def _unwrap(document: Any) -> Any:
    """Find the rows in a JSON document: a list, columns, or the one list of objects in it."""
    if not isinstance(document, dict):
        return document
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if any(map(_is_chat, lists)):  # one conversation, perhaps with its tools
        return [document]
    if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):
        return lists[0]
    if all(isinstance(value, dict) for value in values):
        # pandas writes {column: {row number: cell}}; other people write {id: row}.
        if all(key.isdigit() for value in values for key in value):
            return pd.DataFrame(document, dtype=object).to_dict("list")
        return [{"id": key, **row} for key, row in document.items()]
    return document if len(lists) == len(values) else [document]


def _from_values(source: Any, name: str) -> pd.DataFrame:
    shapes = "Give a list of rows (dicts or prompts), or a dict of columns of one length."
    if isinstance(source, Mapping):
        if any(hasattr(column, "column_names") for column in source.values()):
            raise MechkitError(f"{name} has the splits {', '.join(source)}. Pass one of them.")
        lengths = {len(c) if pd.api.types.is_list_like(c) else None for c in source.values()}
        if len(lengths) > 1 or None in lengths:
            raise MechkitError(f"{name} has columns that are not equally long lists. {shapes}")
        if max(filter(None, lengths), default=0) > MAX_ROWS:
            raise too_many_rows(name, MAX_ROWS)
        rows: Any = {key: pd.Series(list(values_of(c)), dtype=object) for key, c in source.items()}
    elif hasattr(source, "column_names") and hasattr(source, "num_rows"):  # datasets or pyarrow
        _check_size(name, source.num_rows, len(source.column_names), MAX_ROWS)
        stored = source.with_format("arrow")[:] if hasattr(source, "with_format") else source
        return _from_values(arrow_columns(stored), name)
    elif pd.api.types.is_list_like(source):
        if (
            len(given := list(islice(values_of(source), MAX_ROWS + 1))) > MAX_ROWS
        ):  # it may have no end
            raise too_many_rows(name, MAX_ROWS)
        rows = [_as_row(row, f"{name}, row {i + 1},", shapes) for i, row in enumerate(given)]
        _check_size(name, len(rows), len({key for row in rows for key in row}), MAX_ROWS)
    else:
        raise MechkitError(f"{name} is a {type(source).__name__}. {shapes}")
    # As objects, because one missing cell would turn a column of long integers into floats.
    return pd.DataFrame(rows, dtype=object)


def _as_row(row: Any, name: str, shapes: str) -> dict[str, Any]:
    if ids := as_ids(row):
        return {"prompt": ids}
    if isinstance(row, Mapping):
        return dict(row)
    if isinstance(row, str) or _is_chat(row):
        return {"prompt": row}
    raise MechkitError(f"{name} is neither a dict, a text, chat messages nor token ids. {shapes}")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    """In the form of the chat APIs, or in ShareGPT's."""
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return "content" in value or "tool_calls" in value
    return isinstance(value.get("from"), str) and isinstance(value.get("value"), str)


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    return table.map(lambda cell: cell if isinstance(cell, list | dict) else cell_text(cell))


READERS: dict[str, Callable[[Path, int], pd.DataFrame]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".xlsx": _read_sheet,
}
