"""Lenses that others have published: Jacobian ones in their usual file, and tuned-lens's."""

import json
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechkit.data.text_files import read_text
from mechkit.geometry.fitted_lens import FittedLens
from mechkit.messages import MechkitError
from mechkit.results import new_manifest
from mechkit.results.opening import open as open_result
from mechkit.results.verbs import verb

TUNED = "tuned:"
TUNED_SPACE = "AlignmentResearch/tuned-lens"
REGISTRY = "transformer_lens/tools/analysis/jacobian_lens_registry.json"


@verb()
def load_lens(source: str | Path, *, model: Any = None, force: bool = False) -> FittedLens:
    """Open a Jacobian lens or a tuned lens. Only tensors and plain data are read from a file.

    Args:
        source: A saved `fit_lens`; a Jacobian lens's `.pt` file; a tuned lens's folder; a model's
            name, for its published Jacobian lens; "tuned:" and a name, for its published tuned
            lens; or owner/repository/file.pt.
        model: It is checked against the lens, and stands for a model that the file does not name.
        force: Take `model` for the lens's own, whatever name the file gives.

    Notes:
        A published file holds at most its model's name, so a fine-tune of that name cannot be told
        from it.

    Example:
        >>> from mechkit import geometry
        >>> texts = ["We went to the shop", "It rained all day"]
        >>> _ = geometry.fit_lens(model, texts, layers=10, tokens=[" Paris"], skip=1).save("lens")
        >>> geometry.load_lens("lens").layers
        [10]
    """
    path, name = Path(source).expanduser(), str(source)
    if (path / "result.h5").is_file():
        found = open_result(path)
        if not isinstance(found, FittedLens):
            raise MechkitError(f"{source} holds no fitted lens. Make one with geometry.fit_lens.")
    elif (path / "params.pt").is_file() or (path.name == "params.pt" and path.is_file()):
        folder = path if path.is_dir() else path.parent
        found = _tuned(folder / "config.json", folder / "params.pt")
    elif name.startswith(TUNED):
        folder_name = f"lens/{name.removeprefix(TUNED)}"
        found = _tuned(
            *(
                _download(TUNED_SPACE, f"{folder_name}/{file}", repo_type="space")
                for file in ("config.json", "params.pt")
            )
        )
    else:
        found = _jacobian(
            path / "lens.pt" if path.is_dir() else path if path.exists() else _published(name)
        )
    if model is None:
        return found
    from mechkit.hooks import load

    model = load(model)
    bound = replace(
        found, model=model.describe(), depth=found.depth or model.n_layers, _model=model
    )
    (bound if force or not (found.model or found.names) else found).check(model)
    return bound


def as_lens(given: Any) -> FittedLens | None:
    """What a verb was given as `lens=`."""
    if isinstance(given, str | Path):
        return load_lens(given)
    if not isinstance(given, FittedLens | None):
        raise MechkitError(
            f"lens comes from fit_lens or load_lens, and is no {type(given).__name__}."
        )
    return given


def _registry() -> dict[str, Any]:
    """TransformerLens's list of published lenses. Importing that package would take seconds."""
    return json.loads(
        Path(str(distribution("transformer-lens").locate_file(REGISTRY))).read_bytes()
    )


def _published(name: str) -> Path:
    registry = _registry()
    for short, entry in registry.items():
        if isinstance(entry, dict) and name in (short, *entry["aliases"]):
            return _download(entry["repo_id"], entry["filename"], revision=registry["revision"])
    *repository, file = name.split("/", 2)
    if (
        len(repository) < 2
        or not all(repository)
        or name.startswith((".", "~"))
        or not file.endswith(".pt")
    ):
        raise MechkitError(
            f'There is no lens "{name}", here or among the published ones. Give its file, or fit '
            "one "
            "with geometry.fit_lens."
        )
    return _download("/".join(repository), file)


def _download(repository: str, file: str, **where: Any) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, **where))
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise MechkitError(
            f"Cannot download {file} from {repository}: {type(error).__name__}. Check the name and "
            "your connection, or give a file."
        ) from None


def _tensors(file: Path) -> dict[str, Any]:
    """torch's reader of weights alone, which builds no other object and runs no code."""
    import torch

    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except Exception:  # a damaged archive raises whatever its first bad byte leads to
        raise MechkitError(
            f"Cannot read {file} as tensors and plain data. It is missing or damaged, or holds "
            "other objects, which are never loaded. Download it again."
        ) from None


def _jacobian(file: Path) -> FittedLens:
    held = _tensors(file)
    if not isinstance(held.get("J"), dict) or not held["J"]:
        raise MechkitError(f'{file} is no finished Jacobian lens: it has no matrices "J".')
    said, layers = held.get("metadata") or {}, sorted(held["J"], key=int)
    if (said.get("processing") or {}).get("compatibility_mode"):
        raise MechkitError(f"{file} was fitted on processed weights. Fit it on the raw ones.")
    entries = (entry for entry in _registry().values() if isinstance(entry, dict))
    listed = [
        name for e in entries if Path(e["filename"]).name == file.name for name in e["aliases"]
    ]
    return _checked(
        file,
        list(map(int, layers)),
        [held["J"][layer].float().numpy() for layer in layers],
        method="jacobian",
        names=[said["model_name"]] if said.get("model_name") else listed,
        depth=said["target_layer"] + 1 if "target_layer" in said else None,
        manifest=new_manifest("load_lens", file=file.name, texts=held.get("n_prompts")),
    )


def _tuned(config_file: Path, file: Path) -> FittedLens:
    """Its translator n reads the residual before block n, and adds to it."""
    held = {key: value.float().numpy() for key, value in _tensors(file).items()}
    try:
        config = json.loads(read_text(config_file))
        depth, eye = config["num_hidden_layers"], np.eye(config["d_model"], dtype=np.float32)
        matrices = [held[f"{n}.weight"] + eye for n in range(1, depth)]
        biases = np.stack([held.get(f"{n}.bias", 0 * eye[0]) for n in range(1, depth)])
    except (LookupError, TypeError, ValueError) as error:
        raise MechkitError(
            f"{file.parent} is no whole tuned lens: {error!r}. Download it again."
        ) from None
    return _checked(
        file,
        list(range(depth - 1)),
        matrices,
        method="tuned",
        biases=biases,
        names=list(filter(None, [config.get("base_model_name_or_path")])),
        depth=depth,
        manifest=new_manifest("load_lens", file=file.parent.name),
    )


def _checked(
    file: Path, layers: list[int], matrices: list[np.ndarray], **fields: Any
) -> FittedLens:
    square = {matrix.shape for matrix in matrices} == {(len(matrices[0]),) * 2}
    if not square or not all(np.isfinite(x).all() for x in (*matrices, fields.get("biases", 0))):
        raise MechkitError(
            f"The matrices of {file} are not all square and finite. Download it again."
        )
    table = pd.DataFrame({"layer": layers, "norm": list(map(np.linalg.norm, matrices))})
    return FittedLens(table=table, matrices=np.stack(matrices), model={}, **fields)
