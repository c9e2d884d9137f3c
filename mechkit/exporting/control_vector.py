"""llama.cpp's control vector: `direction.N` is added to every token after block N, from 0."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from mechkit.data.splits import nothing_seen
from mechkit.exporting.record import KEY, read_record, record_text
from mechkit.hooks import Add, Edit, HookedModel
from mechkit.messages import MechkitError
from mechkit.results import Direction

ARCHITECTURE = "controlvector"
# How many blocks before its own layer's end a site's addition falls.
BEFORE = {"resid_post": 0, "mlp_out": 0, "resid_pre": 1}


def vectors_of(model: HookedModel, edits: Sequence[Edit]) -> dict[int, np.ndarray]:
    """By the block that each follows."""
    found: dict[int, Any] = defaultdict(float)
    if model.width != model.network.config.get_text_config().hidden_size:
        raise MechkitError(
            f"{model.name} keeps several residual streams, and a control vector fits one. Export "
            "to .safetensors."
        )
    for edit in edits:
        if not isinstance(edit, Add) or edit.relative:
            nearest = (
                "mk.Add without relative"
                if isinstance(edit, Add)
                else 'format="weights", or .safetensors'
            )
            raise MechkitError(
                f"A control vector can only add a fixed vector, which this {type(edit).__name__} "
                f"does not. The nearest is {nearest}."
            )
        for site, layer, _ in edit.places(model):
            if site not in BEFORE or layer - BEFORE[site] < 1:
                raise MechkitError(
                    f"A control vector is added after a block, from layer 1 on, and not at {site} "
                    "of "
                    f'layer {layer}. The nearest is site="resid_post", layers={max(1, layer)}.'
                )
            found[layer - BEFORE[site]] += edit.strength * edit.direction.vector
    return dict(sorted(found.items()))


def write(file: Path, model: HookedModel, edits: Sequence[Any], record: dict[str, Any]) -> None:
    vectors, seen = (
        vectors_of(model, edits),
        np.concatenate([edit.direction.seen for edit in edits]),
    )
    writer = gguf.GGUFWriter(file, ARCHITECTURE)
    writer.add_string(f"{ARCHITECTURE}.model_hint", model.network.config.model_type)
    writer.add_uint32(f"{ARCHITECTURE}.layer_count", len(vectors))
    writer.add_string(KEY, record_text(**record, seen=np.unique(seen).tobytes().hex()))
    for layer, vector in vectors.items():
        writer.add_tensor(f"direction.{layer}", vector.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read(file: Path) -> tuple[list[Edit], dict[str, Any]]:
    reader = gguf.GGUFReader(file)
    said = {
        name: reader.fields[name].contents()
        for name in (KEY, f"{ARCHITECTURE}.model_hint")
        if name in reader.fields
    }
    record: dict[str, Any] = (
        read_record(said[KEY], file) if KEY in said else {"hint": next(iter(said.values()), None)}
    )
    seen = np.frombuffer(bytes.fromhex(record.get("seen", "")), nothing_seen().dtype)
    edits: list[Edit] = []
    for tensor in reader.tensors:
        named = re.fullmatch(r"direction\.(\d+)", tensor.name)
        if not named or tensor.data.dtype.kind != "f" or tensor.data.ndim != 1:
            raise MechkitError(
                f'{file} is no control vector: it holds "{tensor.name}", of the type '
                f"{tensor.tensor_type.name} and the shape {list(tensor.data.shape)}."
            )
        place: dict[str, Any] = {
            "layer": int(named[1]),
            "position": "all",
            "model": record.get("model"),
        }
        direction = Direction.of(tensor.data, method=f"control vector {file.name}", **place)
        edits.append(Add(replace(direction, seen=seen), on="both"))
    return edits, record
