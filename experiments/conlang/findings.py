"""A step's tables and figures, written to a folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mechkit.results import Chart, chart_png, csv_bytes, new_manifest, plain, replace_file


def write_findings(
    folder: Path, findings: Mapping[str, pd.DataFrame | Chart | None], **settings: Any
) -> None:
    """Write each finding under its file name, and the manifest. None is a figure with no data."""
    for name, finding in findings.items():
        if finding is None:  # an earlier run's figure must not pass for this one's
            (folder / name).unlink(missing_ok=True)
        elif isinstance(finding, Chart):
            replace_file(folder / name, chart_png(finding))
        else:
            replace_file(folder / name, csv_bytes(finding))
    files = [name for name, finding in findings.items() if finding is not None]
    manifest = plain(new_manifest("conlang", **settings, files=files))
    replace_file(folder / "manifest.json", json.dumps(manifest, indent=2).encode())
