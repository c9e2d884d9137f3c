"""What every exported file says of itself."""

import json
from pathlib import Path
from typing import Any

from mechkit.messages import MechkitError
from mechkit.results import plain

FORMAT = 1
KEY = "mechkit.record"


def record_text(**entries: Any) -> str:
    return json.dumps(plain({"format": FORMAT, **entries}))


def read_record(text: str, file: Path) -> dict[str, Any]:
    record = json.loads(text)
    if record["format"] > FORMAT:
        raise MechkitError(
            f"{file} is in format {record['format']}, from a newer mechkit. Upgrade."
        )
    return record
