"""Captured activations, with the rows that they belong to."""

import html
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, issparse

from mechkit.cache.layout import FEATURE, CellKey, Layout, name_of
from mechkit.cache.precision import unpack
from mechkit.cache.ragged import Ragged, flat_index, offsets_of
from mechkit.data import TableLike, find_column, group_column, read_table
from mechkit.data.formats import cell_text
from mechkit.data.splits import seen_in
from mechkit.figures.text import visible
from mechkit.messages import MechkitError, choose
from mechkit.results import new_manifest, text_table
from mechkit.results.models import model_name
from mechkit.results.text import html_table, plain


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Activations:
    """An array for each cell (site, layer, position), read one at a time and only when asked for.

    `rows`, `texts` and `tokens` are in the table's order, as every array is. An empty text is an
    unknown one. `responses` holds the generated tokens, if a position needed any. `path` is the
    cache file, or None in memory.
    """

    kind: ClassVar[str] = "activations"
    rows: pd.DataFrame
    texts: list[str]
    tokens: Ragged
    cells: list[CellKey]
    manifest: dict[str, Any]
    responses: Ragged | None = None
    path: Path | None = None
    _read: Callable[[CellKey], NDArray]
    _offsets: Mapping[str, NDArray[np.int64]]  # of the ragged positions, over all stored rows
    _index: NDArray[np.intp]  # the stored rows that this view shows

    @classmethod
    def _of(
        cls, layout: Layout, read: Callable[[CellKey], NDArray], path: Path | None = None
    ) -> "Activations":
        return cls(
            rows=layout.rows,
            texts=layout.texts,
            tokens=layout.tokens,
            responses=layout.responses,
            cells=list(layout.cells),
            manifest=layout.manifest,
            path=path,
            _read=read,
            _offsets=layout.offsets,
            _index=np.arange(len(layout.rows)),
        )

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[CellKey, ArrayLike],
        rows: TableLike,
        texts: Sequence[str] | None = None,
        model: Mapping[str, Any] | None = None,
        *,
        offsets: Mapping[str, ArrayLike] | None = None,
    ) -> "Activations":
        """Wrap arrays [row, width] made elsewhere. A ragged position needs its `offsets`."""
        table = read_table(rows)
        texts = [""] * len(table) if texts is None else list(texts)
        starts = {at: np.asarray(given, dtype=np.int64) for at, given in (offsets or {}).items()}
        held = {(s, int(n), str(at)): np.asarray(a, np.float32) for (s, n, at), a in arrays.items()}
        if not held:
            raise MechkitError("There are no arrays. Give one for each (site, layer, position).")
        if {len(texts), *(len(given) - 1 for given in starts.values())} != {len(table)}:
            raise MechkitError(
                f"Give one text, and one span of offsets, for all {len(table)} rows."
            )
        for cell, array in held.items():
            length = starts[cell[2]][-1] if cell[2] in starts else len(table)
            if array.ndim != 2 or len(array) != length:
                raise MechkitError(
                    f"{name_of(cell)} has shape {array.shape}, but needs ({length}, width)."
                )
            if not np.isfinite(array).all():
                row = np.isfinite(array).all(axis=1).argmin() + 1
                raise MechkitError(f"{name_of(cell)} is NaN or infinite in row {row}. Drop it.")
        return cls(
            rows=table,
            texts=texts,
            tokens=Ragged.of([()] * len(table)),
            cells=list(held),
            manifest=new_manifest("from_arrays", model=dict(model or {})),
            _read=held.__getitem__,
            _offsets=starts,
            _index=np.arange(len(table)),
        )

    @property
    def model(self) -> dict[str, Any]:
        """What the model said of itself, or {} if it is unknown."""
        return self.manifest["model"]

    @property
    def notices(self) -> list[str]:
        """What was said while they were captured. A result that is made from them inherits it."""
        return self.manifest.get("notices", [])

    @property
    def seen(self) -> np.ndarray:
        """What anything that is fitted to these rows keeps, so as not to be judged on them."""
        column = group_column(self.rows, None)
        names = () if column is None else map(cell_text, self.rows[find_column(self.rows, column)])
        return seen_in(self.texts, filter(None, names))

    def get(
        self, site: str | None = None, layer: int | None = None, position: str | int | None = None
    ) -> NDArray[np.float32]:
        """A fresh array [row, width]. Leave out whatever there is only one of.

        A ragged position gives every row's tokens one after another; see `offsets`.
        """
        return self.rows_of(slice(None), self.cell(site, layer, position))

    def rows_of(self, rows: Any, cell: CellKey) -> NDArray[np.float32]:
        """`get` for some rows, with no view made of their table."""
        found = self._rows(cell, rows)
        return found.toarray() if issparse(found) else unpack(found)

    def sparse(
        self, site: str | None = None, layer: int | None = None, position: str | int | None = None
    ) -> csr_array:
        """The same as a SciPy sparse array, which for a dictionary's features is far smaller."""
        rows = self._rows(self.cell(site, layer, position))
        return rows if issparse(rows) else csr_array(unpack(rows))

    def _rows(self, cell: CellKey, rows: Any = slice(None)) -> Any:
        offsets, stored = self._offsets.get(cell[2]), self._read(cell)
        index = self._index[rows] if offsets is None else flat_index(offsets, self._index[rows])
        return (stored if issparse(stored) else np.asarray(stored))[index]

    def cell(
        self, site: str | None = None, layer: int | None = None, position: str | int | None = None
    ) -> CellKey:
        """The one stored cell that these name. A negative layer counts from the model's end."""
        site = FEATURE if hasattr(site, "n_features") else site
        if str(layer).startswith("-") and str(layer)[1:].isdecimal() and "layers" in self.model:
            layer = int(str(layer)) + self.model["layers"]
        cells = self.cells
        asked = {"site": site, "layer": layer, "position": position}
        for axis, (what, name) in enumerate(asked.items()):
            held = list(dict.fromkeys(str(cell[axis]) for cell in cells))
            if name is None and len(held) > 1:
                raise MechkitError(f"Name a {what}: these activations hold {', '.join(held)}.")
            chosen = held[0] if name is None else choose(str(name), held, f"captured {what}")
            cells = [cell for cell in cells if str(cell[axis]) == chosen]
        return cells[0]

    def offsets(self, position: str | int = "all") -> NDArray[np.int64]:
        """Row i of `get(..., position)` is `[offsets[i] : offsets[i + 1]]`."""
        at = choose(str(position), dict.fromkeys(c[2] for c in self.cells), "captured position")
        if at not in self._offsets:
            return np.arange(len(self) + 1)
        return offsets_of(np.diff(self._offsets[at])[self._index])

    def select(self, mask: ArrayLike) -> "Activations":
        """A view of some rows, by a boolean mask or by row numbers. No activation is read."""
        asked = np.asarray(mask)
        if asked.dtype == object:  # as is any column of a table that came as dicts
            asked = np.array(asked.tolist())
        if asked.dtype.kind in "iu" and asked.size == len(self) > 2 and {*asked.flat} <= {0, 1}:
            raise MechkitError("Zeros and ones would be taken as row numbers. Compare with == 1.")
        try:
            index = np.arange(len(self))[asked].reshape(-1)
        except IndexError as error:
            raise MechkitError(f"Cannot select from {len(self):,} rows: {error}.") from None
        return replace(
            self,
            rows=self.rows.iloc[index].reset_index(drop=True),
            texts=[self.texts[row] for row in index],
            tokens=self.tokens.take(index),
            responses=None if self.responses is None else self.responses.take(index),
            _index=self._index[index],
        )

    def flattened(self, at: str) -> "Activations":
        """A view of one ragged position, in which each token is a row with its text's columns."""
        texts = np.repeat(np.arange(len(self)), np.diff(self.offsets(at)))
        return replace(
            self,
            rows=self.rows.iloc[texts].reset_index(drop=True),
            texts=[self.texts[row] for row in texts],
            tokens=Ragged.of([()] * len(texts)),
            responses=None,
            cells=[cell for cell in self.cells if cell[2] == at],
            _offsets={},
            _index=flat_index(self._offsets[at], self._index),
        )

    def summary(self) -> str:
        """A few lines for a terminal."""
        return f"{self._headline()}\n{text_table(self._contents())}"

    def to_json(self) -> str:
        """What is held and how it was made, without the activations themselves."""
        held = {"kind": self.kind, "path": self.path, "rows": len(self), "cells": self.cells}
        return json.dumps(plain({**held, "manifest": self.manifest}))

    def _headline(self) -> str:
        model = model_name(self.model)
        edits = len(self.manifest.get("edits", ()))
        under = f" under {edits} edit{'s' if edits > 1 else ''}" if edits else ""
        metric = self.manifest.get("gradient_of")
        what = f"Gradients of {metric} in" if metric else "Activations of"
        return (
            f"{what} {model}{under}: {len(self):,} rows, in {self.path or 'memory'}\n"
            f"columns: {', '.join(map(visible, self.rows.columns))}"
        )

    def _contents(self) -> pd.DataFrame:
        layers: dict[tuple[str, str], list[int]] = {}
        for site, layer, at in self.cells:
            layers.setdefault((site, at), []).append(layer)
        return pd.DataFrame(
            {
                "site": site,
                "layers": _runs(held),
                "position": at,
                "vectors": self.offsets(at)[-1],
                "width": self._read((site, held[0], at)).shape[1],
            }
            for (site, at), held in layers.items()
        )

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        headline = html.escape(self._headline()).replace("\n", "<br>")
        # The classes keep a notebook from typesetting what lies between two dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{headline}</p>'
            f"{html_table(self._contents())}</div>"
        )


def _runs(layers: list[int]) -> str:
    unbroken = len(layers) > 2 and layers == list(range(layers[0], layers[-1] + 1))
    return f"{layers[0]} to {layers[-1]}" if unbroken else ",".join(map(str, layers))
