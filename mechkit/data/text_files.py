"""A prompt that is given as text, or as the name of its file."""

import os
import re
from pathlib import Path

from mechkit.messages import MechkitError


def _names_a_file(text: str) -> bool:
    """With a space in it, such as "Read notes.txt", it is a name only if the file is there."""
    if not re.fullmatch(r".+\.(txt|md|xml)", text, re.IGNORECASE):
        return False
    return " " not in text or os.path.isfile(text)  # noqa: PTH113 - Path.is_file raises if too long


def text_or_file(value: str | Path | None) -> str | None:
    """A path, or a string that can only be a file's name, is read; other text is itself."""
    if value is None or (isinstance(value, str) and not _names_a_file(value)):
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise MechkitError(
            f"Cannot read {value}: there is no such file. Save the text in one, and give its name."
        ) from None
    except (OSError, UnicodeDecodeError) as error:
        raise MechkitError(f"Cannot read {value} as UTF-8 text: {error}.") from None
