"""Edits in a safetensors file: their arrays as tensors, and the rest as JSON in its metadata."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from mechkit.exporting.record import KEY, read_record, record_text
from mechkit.hooks import Add, Clamp, Edit, Erase, ProjectOut, Replace, Scale, Zero
from mechkit.hooks.directed_edits import Exchange, Limit
from mechkit.messages import MechkitError
from mechkit.results import Direction
from mechkit.results.text import saved_fields

KINDS = {
    kind.__name__: kind
    for kind in (Add, Clamp, Limit, ProjectOut, Erase, Exchange, Replace, Scale, Zero)
}
PLACE = ("site", "layer", "position", "method")


def write(file: Path, edits: Sequence[Edit], record: dict[str, Any]) -> None:
    """Edit n's vector is the tensor `n.direction`."""
    tensors: dict[str, np.ndarray] = {}
    described = []
    for number, edit in enumerate(edits):
        fields = {name: value for name, value in saved_fields(edit).items() if name != "others"}
        arrays = {
            name: fields.pop(name) for name in [*fields] if isinstance(fields[name], np.ndarray)
        }
        if direction := fields.get("direction"):
            arrays |= {"direction": direction.vector, "seen": direction.seen}
            fields["direction"] = {name: getattr(direction, name) for name in PLACE}
        tensors |= {
            f"{number}.{name}": np.array(array, order="C") for name, array in arrays.items()
        }
        described.append(
            {"edit": type(edit).__name__, **{k: _finite(v) for k, v in fields.items()}}
        )
    save_file(tensors, file, {KEY: record_text(**record, edits=described)})


def read(file: Path) -> tuple[list[Edit], dict[str, Any]]:
    with safe_open(file, "np") as opened:
        text, keys = (opened.metadata() or {}).get(KEY), opened.keys()
        if text is None:
            raise MechkitError(
                f"{file} does not say where its tensors go. Read a vector from it yourself, and "
                "place it with mk.Direction.of(vector, layer=...)."
            )
        tensors = {key: opened.get_tensor(key) for key in keys}
    record = read_record(text, file)
    edits: list[Edit] = []
    for number, fields in enumerate(record["edits"]):
        arrays = {k.partition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{number}.")}
        fields = {k: float(v) if v in ("inf", "-inf") else v for k, v in fields.items()}
        if "direction" in fields:
            direction = Direction.of(
                arrays.pop("direction"), **fields["direction"], model=record["model"]
            )
            fields["direction"] = replace(direction, seen=arrays.pop("seen"))
        edits.append(KINDS[fields.pop("edit")](**fields, **arrays))
    return edits, record


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is the open end of a bound."""
    return str(value) if isinstance(value, float) and np.isinf(value) else value
