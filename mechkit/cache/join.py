"""`mk.join`: several captures of one model as one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse, vstack

from mechkit.cache.activations import Activations
from mechkit.cache.layout import CellKey, check_same_quantity
from mechkit.cache.precision import unpack
from mechkit.cache.ragged import Ragged, offsets_of
from mechkit.data import is_ragged, tell_framings
from mechkit.data.positions import check_same_mean
from mechkit.data.tables import with_columns
from mechkit.messages import MechkitError
from mechkit.results.models import differences
from mechkit.results.verbs import verb

FRAMED_APART = (
    "These captures framed their texts in different ways, so a probe of them has no framing of "
    "its own. Give it one when it reads new text."
)


@verb()
def join(
    captures: Sequence[Activations] | Mapping[str, Activations], *, column: str = "source"
) -> Activations:
    """Join captures of one model: their rows one after another, or their cells side by side.

    Captures of the same cells give all their rows, and captures of the same rows all their cells.
    Nothing is copied until it is read.

    Args:
        captures: From `mk.capture` or `mk.open`: a list, or a dict with a name for each.
        column: The new column that holds those names.

    Example:
        >>> both = {w: mk.capture(model, [f"So {w}", f"Too {w}"], layers=4) for w in ("hot", "icy")}
        >>> joined = mk.join(both)
        >>> joined.get().shape, joined.rows["source"].tolist()
        ((4, 768), ['hot', 'hot', 'icy', 'icy'])
    """
    parts = list(captures.values() if isinstance(captures, Mapping) else captures)
    if not parts or not all(isinstance(part, Activations) for part in parts):
        raise MechkitError("Give a list or a dict of captures, from mk.capture or mk.open.")
    first, *others = parts
    for other in others:
        if changed := differences(first.model, other.model):
            raise MechkitError(
                f"These captures are of models that differ in their {' and '.join(changed)}, so "
                "they cannot be joined. To compare two models, use mk.transfer."
            )
    if len({part.manifest.get("dictionary", {}).get("checksum") for part in parts}) > 1:
        raise MechkitError("These captures hold other dictionaries' features. Capture them alike.")
    check_same_quantity(*(part.manifest for part in parts))
    means = [part for part in parts if any(cell[2] == "mean" for cell in part.cells)]
    check_same_mean(*(("mean", part.manifest) for part in means))
    tell_framings(*(part.manifest for part in parts))
    if all(set(other.cells) == set(first.cells) for other in others):
        names = list(captures) if isinstance(captures, Mapping) else []
        return _stacked(parts, {column: np.repeat(names, list(map(len, parts)))} if names else {})
    if all(_same_runs(first, other) for other in others):
        return _side_by_side(parts)
    raise MechkitError(
        "Captures are joined if they hold the same cells, or the same rows under the same edits. "
        "These differ in both: capture them with the same site, layers and at."
    )


def _same_runs(first: Activations, other: Activations) -> bool:
    replies = [list(part.responses) for part in (first, other) if part.responses is not None]
    return (
        (first.texts, list(first.tokens)) == (other.texts, list(other.tokens))
        and first.manifest.get("edits") == other.manifest.get("edits")
        and replies[:1] == replies[-1:]
    )


def _manifest(parts: list[Activations]) -> dict[str, Any]:
    """The first's, but for what only some of them have."""
    each = [part.manifest for part in parts]
    manifest = {key: value for one in reversed(each) for key, value in one.items()}
    manifest["positions"] = {k: v for one in each for k, v in one.get("positions", {}).items()}
    manifest["edits"] = [edit for one in each for edit in one.get("edits", ())]
    manifest["notices"] = list(dict.fromkeys(chain(*(part.notices for part in parts))))
    if any(one.get("framing") != each[0].get("framing") for one in each):
        manifest["framing"] = {}
        manifest["notices"].append(FRAMED_APART)
    return manifest | {"verb": "join", "fingerprint": None, "joined": each}


def _stacked(parts: list[Activations], columns: dict[str, np.ndarray]) -> Activations:
    def read(cell: CellKey) -> Any:
        arrays = [part._rows(cell) for part in parts]
        return vstack(arrays, "csr") if issparse(arrays[0]) else np.vstack([*map(unpack, arrays)])

    # Rows that came from several texts of one row must not be taken for another capture's.
    tables = [
        part.rows.assign(
            source_row=[f"{number}:{row}" for row in part.rows.get("source_row", range(len(part)))]
        )
        if any("source_row" in other.rows for other in parts)
        else part.rows
        for number, part in enumerate(parts)
    ]
    replies = [part.responses for part in parts if part.responses is not None]
    rows = with_columns(pd.concat(tables, ignore_index=True), columns)
    return replace(
        parts[0],
        rows=rows,
        texts=[text for part in parts for text in part.texts],
        tokens=Ragged.of(chain(*(part.tokens for part in parts))),
        responses=Ragged.of(chain(*replies)) if len(replies) == len(parts) else None,
        manifest=_manifest(parts),
        path=None,
        _read=read,
        _offsets={
            at: offsets_of(np.concatenate([np.diff(part.offsets(at)) for part in parts]))
            for at in parts[0]._offsets
        },
        _index=np.arange(len(rows)),
    )


def _side_by_side(parts: list[Activations]) -> Activations:
    owners = {cell: part for part in parts for cell in part.cells}
    rows = pd.concat([part.rows for part in parts], axis=1)
    return replace(
        parts[0],
        rows=rows.loc[:, ~rows.columns.duplicated()],
        responses=next((part.responses for part in parts if part.responses is not None), None),
        cells=list(owners),
        manifest=_manifest(parts) | {"edits": parts[0].manifest.get("edits", [])},
        path=None,
        _read=lambda cell: owners[cell]._rows(cell),
        _offsets={at: part.offsets(at) for (_, _, at), part in owners.items() if is_ragged(at)},
        _index=np.arange(len(rows)),
    )
