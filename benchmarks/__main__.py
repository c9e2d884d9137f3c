"""Run every benchmark, and print the table of docs/performance.md.

    python -m benchmarks [NAME ...] [--device cuda] [--repeats N]

All of them take about 45 minutes on two cores. Each runs in a process of its own.
"""

import subprocess
import sys

from benchmarks.measure import flags

MAPS = "--peers transformer_lens --sample 12 --only"
RUNS = {
    "patching": "patching --sample 24",
    "default-kernel": f"patching {MAPS} position,heads,long --default-kernel",
    "llama": f"patching {MAPS} position,heads,long --shape smollm2",
    "capture": "capture --sample 8 --only shared,ragged",
    **{name: name for name in ("steering", "generation", "probes", "inspection", "circuits")},
    **{name: name for name in ("features", "monitors", "explaining", "lenses", "commands")},
}


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS), help=f"Of {', '.join(RUNS)}.")
    options, failed, notes = parser.parse_args(), [], []
    if unknown := set(options.names) - set(RUNS):
        parser.error(f"There is no benchmark {unknown.pop()}.")
    print("| Work | mechkit | Peers | Share of the limit |\n|---|---|---|---|", flush=True)
    for name in options.names:
        module, *arguments = RUNS[name].split()
        arguments += ["--device", options.device, "--repeats", str(options.repeats)]
        command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        failed += [name] * bool(done.returncode)
        print(f"| **{name}** | | | |")
        for line in filter(None, done.stdout.splitlines()):
            if line.count("|") != 5:
                notes += [line] * (line not in notes)
            elif not line.startswith(("| Work", "|---")):
                print(line, flush=True)
    print("", *notes, sep="\n")
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
