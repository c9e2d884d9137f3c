"""Everything about a capture that is known before its activations are."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mechkit.cache.precision import SPARSE, STORED
from mechkit.cache.ragged import Ragged
from mechkit.messages import MechkitError

FEATURE = "feature"  # the site of a dictionary's features
CellKey = tuple[str, int, str]  # site, layer, position


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """The rows of a capture, and the width and number format of each cell."""

    rows: pd.DataFrame
    texts: list[str]
    tokens: Ragged
    responses: Ragged | None
    offsets: dict[str, NDArray[np.int64]]  # of the ragged positions
    cells: dict[CellKey, tuple[int, str]]
    manifest: dict[str, Any]

    def span(self, cell: CellKey, rows: range) -> slice:
        """The part of a cell's array that holds `rows`."""
        if (offsets := self.offsets.get(cell[2])) is None:
            return slice(rows.start, rows.stop)
        return slice(int(offsets[rows.start]), int(offsets[rows.stop]))

    def shape(self, cell: CellKey) -> tuple[int, int]:
        return self.span(cell, range(len(self.rows))).stop, self.cells[cell][0]

    def dtype(self, cell: CellKey) -> np.dtype:
        return STORED[self.cells[cell][1]]

    @property
    def is_sparse(self) -> bool:
        return any(dtype == SPARSE for _, dtype in self.cells.values())

    @property
    def nbytes(self) -> int:
        return sum(math.prod(self.shape(cell)) * self.dtype(cell).itemsize for cell in self.cells)


def name_of(cell: CellKey) -> str:
    """A cell, as a message names it."""
    return "{} (layer {}, position {})".format(*cell)


def check_same_quantity(*manifests: dict[str, Any]) -> None:
    """Refuse to take gradients for activations, whose manifest may be left empty."""
    metrics = dict.fromkeys(manifest.get("gradient_of") for manifest in manifests)
    if len(metrics) > 1:
        held = (f"gradients of {metric}" if metric else "activations" for metric in metrics)
        raise MechkitError(f"This would mix {' with '.join(held)}. Use one kind throughout.")


def size_text(nbytes: int) -> str:
    power = min(4, (len(str(nbytes)) - 1) // 3)
    return f"{nbytes / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
