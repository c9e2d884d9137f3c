"""The commands about an edit's dose and its files."""

import json
from pathlib import Path
from typing import Any

import mechkit as mk
from mechkit.cli.commands import command
from mechkit.cli.values import Loader, open_direction, open_edits
from mechkit.messages import MechkitError

JOB = "Steering"


@command(JOB, "mechkit.steering.dose_response:dose_response")
def dose_response(
    model: Loader,
    prompts: Any,
    *,
    outcome: str,
    direction: "mk.Direction | None" = None,
    edits: Any = None,
    **options: Any,
) -> "mk.DoseResponse":
    """Score replies under more and more of an edit, and find where they stop being text.

    Args:
        prompts: A table of prompts.
        outcome: A scorer, such as contains:sorry.
    """
    if (direction is None) == (edits is None):
        raise MechkitError("Give one of --direction and --edits.")
    return mk.dose_response(model, prompts, direction or edits, outcome=outcome, **options)


@command(JOB)
def export_edits(
    model: Loader,
    saved: Path,
    path: Path,
    *,
    format: str | None = None,
    strength: float | None = None,
) -> "mk.Export":
    """Write an edit for llama.cpp, any server or other code, and check that the file does the same.

    Args:
        saved: A result of `steer`, with its verdict, or of `dose-response`; a direction, to add at
            every token; or an exported edit.
        path: A new .gguf or .safetensors file, or a new folder.
        format: For a folder, weights or lora.
        strength: Multiplies a direction, or chooses a dose.
    """
    edits: Any = mk.open(saved) if (saved / "result.h5").exists() else None
    if isinstance(edits, mk.DoseResponse):
        edits = edits.edits(strength)
    elif edits is not None and not isinstance(edits, mk.Outcome):
        edits = mk.Add(
            open_direction(saved), 1.0 if strength is None else strength, at="all", on="both"
        )
    elif strength is not None:
        raise MechkitError("This edit has its strength already. Leave out --strength.")
    return mk.export_edits(
        model, open_edits(str(saved), model) if edits is None else edits, path, format=format
    )


@command(JOB)
def load_edits(model: Loader, path: Path) -> None:
    """Check an exported edit or a control vector against a model, and say what it holds.

    Args:
        path: The file or folder. Other commands take it as --edits.
    """
    from mechkit.exporting.load_edits import read_edits
    from mechkit.results import plain

    edits, record = read_edits(path, model)
    held = {"edits": [edit.describe() for edit in edits], "judged": record.get("judged")}
    print(json.dumps(plain(held), indent=2))
