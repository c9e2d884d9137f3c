"""A saved result: `result.h5`, which holds all of it, and three views of it for other tools."""

import io
import json
import os
import shutil
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mechkit.messages import MechkitError, announce
from mechkit.results.codec import Reader, Writer
from mechkit.results.kinds import class_of
from mechkit.results.manifest import FORMAT
from mechkit.results.paths import anchored_at
from mechkit.runtime.files import take_lock, write_durably, writing

RESULT = "result.h5"
VIEWS = ("manifest.json", "table.csv", "figure.html")
FILES = (RESULT, *VIEWS)
FURTHER_VIEWS = {"report": ("report.html", "verdicts.json")}  # by kind
STAGING = ".saving"


def check_destination(folder: str | Path, kind: str = "") -> None:
    """Refuse, before the work starts, a folder that a result of `kind` could not be saved in.

    Args:
        folder: It need not exist.
        kind: A result's `kind`, where it writes more than the usual files.

    Example:
        >>> mk.scripting.check_destination("runs/new") is None
        True
    """
    folder = Path(folder).expanduser()
    with writing(folder):
        nearest = next(p for p in (folder, *folder.absolute().parents) if p.exists())
    if not nearest.is_dir():
        raise MechkitError(
            f"{nearest} is a file, and a result needs a folder. Choose another name."
        )
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise MechkitError(f"You may not write in {nearest}. Choose another folder.")
    held = _kind_in(folder)
    for name in FURTHER_VIEWS.get(kind, ()):
        if held != kind and (folder / name).exists():
            raise MechkitError(
                f"{folder / name} is not mechkit's view of the result there, and would be "
                "replaced. Move it, or choose another folder."
            )
    in_the_way = [name for name in FILES if (folder / name).exists()]
    if in_the_way and not held:
        raise MechkitError(
            f"{folder} holds no saved result, and saving one there would replace its "
            f"{' and '.join(in_the_way)}. Choose another folder."
        )


def _kind_in(folder: Path) -> str:
    """Either file is proof, so that a result with one of them damaged can be saved again."""
    try:
        with h5py.File(folder / RESULT, "r", locking=False) as file:
            return str(file.attrs.get("mechkit_result", ""))
    except OSError:
        pass
    try:
        saved = json.loads((folder / "manifest.json").read_bytes())["saved"]
        return str(saved["kind"]) if saved["files"] == list(FILES) else ""
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def is_result_file(path: Path) -> bool:
    """Whether an HDF5 file is a result. Raises OSError where it cannot be read at all."""
    with h5py.File(path, "r", locking=False) as file:
        return "mechkit_result" in file.attrs


def write_folder(folder: Path, result: Any, views: dict[str, bytes], paths: list[str]) -> None:
    """Save `result` and its `views` in place of another's, and touch nothing else in `folder`.

    `paths` are those in the result that are relative to `folder`.
    """
    contents = {RESULT: _to_hdf5(result, paths), **views}
    staging = folder / STAGING  # one fixed name, so that a save clears up after a killed one
    with writing(folder):
        staging.mkdir(parents=True, exist_ok=True)
        busy = f"Another process is saving a result in {folder}. Give each its own folder."
        with take_lock(staging / "lock", busy=busy):
            try:
                for name, content in contents.items():
                    write_durably(staging / name, content)
                further = FURTHER_VIEWS.get(held := _kind_in(folder), ())
                # Several renames cannot be one. Stopped between them, the folder has a whole
                # result.h5, and may lack a view but never shows a view of another result.
                for name in (*further, *VIEWS):
                    (folder / name).unlink(missing_ok=True)
                for name in contents:
                    (staging / name).replace(folder / name)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    if further and held != result.kind:
        announce(f"{folder} held a {held}, which is replaced, and with it {' and '.join(further)}.")


def _to_hdf5(result: Any, paths: list[str]) -> bytes:
    # Built in memory, because HDF5 can crash the process when a disk fills under it.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs.update(mechkit_result=result.kind, format=FORMAT)
        if paths:
            file.attrs["relative_paths"] = json.dumps(paths)
        tree = json.dumps(Writer(file).fields(result, "/arrays"), ensure_ascii=False)
        # Bytes, since an HDF5 string can hold neither NUL nor a lone surrogate.
        encoded = np.frombuffer(tree.encode(errors="surrogatepass"), dtype=np.uint8)
        file.create_dataset("fields", data=encoded, fletcher32=True)
    return buffer.getvalue()


def read_result(path: Path) -> Any:
    """The result in the file at `path`."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            if (found := file.attrs["format"]) > FORMAT:
                raise MechkitError(
                    f"{path} was saved by a newer mechkit, in format {found}; "
                    f"this one reads up to format {FORMAT}. Upgrade mechkit to open it."
                )
            tree = json.loads(file["fields"][()].tobytes().decode(errors="surrogatepass"))
            kind = file.attrs["mechkit_result"]
            result = Reader(file, class_of).instance(class_of(kind), tree, kind)
            paths = json.loads(file.attrs.get("relative_paths", "[]"))
            return anchored_at(path.parent, result, paths)
    except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> MechkitError:
    """The message for an HDF5 file that cannot be read."""
    return MechkitError(
        f"{path} is truncated or damaged ({error}). Copy it again, or repeat the run that made it."
    )
