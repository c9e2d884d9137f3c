"""Whole commands, from the shell: python -m benchmarks.commands [--only first,run]"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import Table, flags, timed


def mechkit(*arguments: object) -> None:
    command = [sys.executable, "-c", "from mechkit.cli import main; main()", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--only", default="first,run")
    options = parser.parse_args()
    table, device = Table(options.device), ("--device", options.device)
    with TemporaryDirectory() as folder:
        if "first" in options.only:
            table.add(
                "`mechkit --help`", timed(partial(mechkit, "--help"), options.repeats).seconds, {}
            )
            small = "patch", "ioi", "--model", "openai-community/gpt2", "--at", "last", *device
            first = timed(partial(mechkit, *small, "--out", Path(folder, "map")), options.repeats)
            table.add("`mechkit patch ioi --at last`, saved", first.seconds, {})
        if "run" in options.only:
            whole = timed(partial(mechkit, "run", *device, "--out", out := Path(folder, "run")))
            files = set(filter(Path.is_file, out.rglob("*"))) - set(out.glob("*.h5"))
            size = sum(file.stat().st_size for file in {*files, out / "result.h5"}) / 1e6
            table.add(
                f"`mechkit run`, which writes {size:.0f} MB beside its caches", whole.seconds, {}
            )


if __name__ == "__main__":
    main()
