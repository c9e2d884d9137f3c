"""A saved result: one folder, four files."""

from pathlib import Path

from mechkit._messages import MechkitError


def check_destination(folder: str | Path) -> None:
    """Refuse, before the work starts, a folder that a result could not be saved in."""
    if Path(folder).is_file():
        raise MechkitError(f"{folder} is a file, and a result is saved as a folder.")
