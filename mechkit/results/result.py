"""The base of every result."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from mechkit.results.chart import Chart


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """A tidy table of numbers, and the record of how they were made.

    A subclass is a frozen dataclass that names its `kind` and defines `chart` and `summary`. Its
    fields are saved for it: tables, arrays, plain values, and dataclasses, tuples, lists and
    dicts of those. A field whose name starts with `_` is live state: it needs a default, and is
    not saved. A field added after a release needs a default too, so that older files still open.
    """

    kind: ClassVar[str]
    table: pd.DataFrame
    manifest: dict[str, Any]

    def chart(self) -> Chart:
        """The figure, as plain data."""
        raise NotImplementedError

    def summary(self) -> str:
        """A few lines for a terminal."""
        raise NotImplementedError
