"""Other people's text, made safe to look at."""

import pandas as pd


def text_table(frame: pd.DataFrame, *, rows: int = 20) -> str:
    """The first `rows` of `frame` as aligned columns for a terminal."""
    more = f"\n... and {len(frame) - rows:,} more rows" if len(frame) > rows else ""
    return frame.head(rows).to_string(index=False, float_format="{:.3f}".format) + more
