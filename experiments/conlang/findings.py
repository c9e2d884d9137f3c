"""A step's tables and figures, written to a folder."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from mechkit.scripting import Chart, export_chart, write_table


def write_findings(
    folder: Path, findings: Mapping[str, pd.DataFrame | Chart | None], **settings: Any
) -> None:
    """Write each finding under its file name, and the manifest. None is a figure with no data."""
    for name, finding in findings.items():
        if finding is None:  # an earlier run's figure must not pass for this one's
            (folder / name).unlink(missing_ok=True)
        elif isinstance(finding, Chart):
            export_chart(finding, folder / name)
        else:
            write_table(finding, folder / name)
    files = [name for name, finding in findings.items() if finding is not None]
    manifest = {"format": 1, "mechkit": version("mechkit"), **settings, "files": files}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2, default=str))
