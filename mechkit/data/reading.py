"""`mk.read_table`: a table as the verbs read it, for a user who has more to say about it."""

from collections.abc import Sequence

import pandas as pd

from mechkit.data import formats
from mechkit.data.ids import parsed_ids
from mechkit.data.tables import find_column


def read_table(source: formats.TableLike, *, ids: str | Sequence[str] = ()) -> pd.DataFrame:
    """Read a file or rows, as every verb does. The columns `ids` hold token ids: "464 3290"."""
    table = formats.read_table(source)
    for name in filter(None, ids.split(",") if isinstance(ids, str) else ids):
        column = find_column(table, name.strip())
        table[column] = pd.Series(parsed_ids(table[column].tolist(), column), dtype=object)
    return table
