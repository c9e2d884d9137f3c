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
