"""Rows of unequal length, kept flat."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class Ragged:
    """A list of integer lists: row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: NDArray[np.int32]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]]) -> "Ragged":
        """Takes one row at a time, so the rows need never all exist as lists."""
        values, offsets = array("i"), array("q", [0])
        for row in rows:
            values.extend(row)
            offsets.append(len(values))
        return cls(np.asarray(values, np.int32), np.asarray(offsets, np.int64))

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def take(self, rows: ArrayLike) -> "Ragged":
        index = np.asarray(rows)
        lengths = self.offsets[index + 1] - self.offsets[index]
        return Ragged(self.values[flat_index(self.offsets, index)], offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> tuple[int, ...]:
        row = range(len(self))[row]
        return tuple(self.values[self.offsets[row] : self.offsets[row + 1]].tolist())

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return (self[row] for row in range(len(self)))


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    """Where each row starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def flat_index(offsets: NDArray[np.int64], rows: NDArray[np.intp]) -> NDArray[np.int64]:
    """The places in a flat array that belong to `rows`, in their order."""
    lengths = offsets[rows + 1] - offsets[rows]
    return np.repeat(offsets[rows] - offsets_of(lengths)[:-1], lengths) + np.arange(lengths.sum())
