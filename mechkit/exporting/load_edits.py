"""`mk.load_edits`: the edits in a file that mechkit, repeng or llama.cpp wrote."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mechkit.exporting import control_vector, tensor_file
from mechkit.hooks import Edit, HookedModel, check_edits, load
from mechkit.hooks.binding import Together
from mechkit.messages import MechkitError, announce
from mechkit.results.models import model_name, other_model

IN_A_FOLDER = "mechkit/edits.safetensors"  # a server takes any such file at the top for weights


def load_edits(path: str | Path, model: HookedModel | str) -> list[Edit]:
    """Read the edits in a file. They are made together, and `mk.steer` judges them so.

    Args:
        path: A `.gguf` control vector, from any tool; or what `mk.export_edits` wrote.
        model: The model to edit, or its name. A file for another is refused.

    Example:
        >>> _ = mk.export_edits(model, mk.Zero(layer=9, head=9), "off.safetensors")
        >>> [(edit.layer, edit.head) for edit in mk.load_edits("off.safetensors", model)]
        [(9, 9)]
    """
    return read_edits(Path(path).expanduser(), model)[0]


def read_edits(path: Path, model: HookedModel | str) -> tuple[list[Edit], dict[str, Any]]:
    """With the file's record."""
    file = path / IN_A_FOLDER if path.is_dir() else path
    reader: Any = {".gguf": control_vector, ".safetensors": tensor_file}.get(file.suffix.lower())
    if reader is None or not file.is_file():
        raise MechkitError(
            f"{path} holds no edit. Give a .gguf or .safetensors file, or a folder that "
            "mk.export_edits wrote."
        )
    try:
        edits, record = reader.read(file)
    except (SafetensorError, ValueError, LookupError, TypeError, OverflowError, MemoryError):
        raise MechkitError(f"{file} is cut short or damaged. Copy or export it again.") from None
    if not edits:
        raise MechkitError(f"{file} holds no vector. Export it again.")
    model = load(model)
    if other_model(record.get("model", {}), model.describe()):
        raise MechkitError(
            f"{path} was made for other weights ({model_name(record['model'])}), and means nothing "
            f"certain in {model.name}. Load that model."
        )
    try:
        check_edits(model, edits)
    except MechkitError as error:
        raise MechkitError(f"{path} is for another model. {error}") from None
    if record.get("hint") not in (None, family := model.network.config.model_type):
        announce(
            f'{path} was made for a model of the family "{record["hint"]}", and this one is of '
            f'"{family}". It names no weights, so check that it is for {model.name}.'
        )
    return Together(edits), record
