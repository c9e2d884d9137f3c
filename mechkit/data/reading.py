"""`mk.read_table`: a table as the verbs read it, for a user who has more to say about it."""

from collections.abc import Sequence

import pandas as pd

from mechkit.data import formats
from mechkit.data.ids import parsed_ids
from mechkit.data.tables import find_column


def read_table(source: formats.TableLike, *, ids: str | Sequence[str] = ()) -> pd.DataFrame:
    """Read a file or rows into a DataFrame, as every function that takes a table does.

    Args:
        source: A CSV, TSV, JSON, JSON Lines, Parquet or Excel file; a DataFrame; a
            `datasets.Dataset`; a dict of columns; or a list of rows or of prompts.
        ids: The columns that hold token ids, such as "464 3290".

    Notes:
        A cell stays text until its column is used, so `NA`, `null` and `007` survive. Headers are
        matched trimmed and in any case, and a space counts as `_`; an exact match wins. Labels that
        differ only in case or Unicode form are one level, as are `True`, `1` and `1.0`. An empty
        label is an error, and so is `#N/A`.

        A number is `1234.5` or `1234,5`, with one decimal mark in a column and no grouping. A
        column whose commas could all mark thousands is refused, as is `1.234` beside `980`. `50%`
        is 0.5. pandas, JSON and Parquet lose the `.0` of `1.0`, so give such an answer as text.

        - CSV: UTF-8, with commas, semicolons or tabs. A byte-order mark, CRLF, quoted newlines,
          Excel's `sep=;`, blank rows and blank columns are all read. An unnamed column is
          `column_1`. A space after every separator, in the header too, is dropped. With tabs,
          quotation marks that are not CSV quoting stay as text, and a pair around lines that could
          each be a row is refused.
        - Up to ten title lines above a header of two or more columns are skipped; put a blank line
          under a one-word title. A header that recurs, as after `cat`, is skipped too. It is
          refused in another order, or if it is one column other than `prompt` or `text`, since that
          could be a row.
        - JSON: a list of rows, an object of columns, or an object with one list of rows.
        - Excel: the first visible sheet of more than one row. A number in a format such as `0%` or
          `000` is read as shown; one such as `$#,##0`, or a date, as stored. A merged cell fills
          each of its rows. An error cell, or a formula with no saved value, is refused.
        - Parquet and `datasets` give each object the keys of all the others, as nulls. Those are
          dropped, but for `content` beside `tool_calls`. They do not record the order of keys, or
          that `5` was whole beside `2.5`. Where that matters, use JSON Lines.

        A ragged row, an unclosed quotation mark, a name given twice and another encoding are
        refused. Messages count rows from 1, below the header.

    Example:
        >>> mk.read_table(["The cat", "A dog"]).to_dict("list")
        {'prompt': ['The cat', 'A dog']}
        >>> list(mk.read_table({"prompt": ["464 3290"]}, ids="prompt")["prompt"][0])
        [464, 3290]
    """
    table = formats.read_table(source)
    for name in filter(None, ids.split(",") if isinstance(ids, str) else ids):
        column = find_column(table, name.strip())
        table[column] = pd.Series(parsed_ids(table[column].tolist(), column), dtype=object)
    return table
