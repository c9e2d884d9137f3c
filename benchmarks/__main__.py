"""Run benchmarks, each in a process of its own, and save what they print in benchmarks/output.

    python -m benchmarks [NAME ...]

With no name, the timings run, which take most of an hour on two quiet cores. The error rates
take hours. `python -m tools.reference` then writes the saved output into the docs. For other
settings, such as a GPU, run a benchmark's own module: nothing is saved then.
"""

import argparse
import subprocess
import sys
from pathlib import Path

OUTPUT = Path(__file__).with_name("output")
TIMINGS = {
    "patching": ("Patch maps, on GPT-2", "patching --sample 12"),
    "circuits": ("Circuits, on GPT-2", "circuits --only attribution,faithfulness,circuit"),
    "features": ("Subspaces and SAEs, on GPT-2", "features"),
    "capture": ("Capture, on SmolLM2-135M", "capture --sample 8 --only shared,ragged --repeats 2"),
    "inspection": ("Top examples of 3,072 neurons, on GPT-2", "inspection --repeats 2"),
    "steering": ("Scores under edits, on SmolLM2-135M", "steering"),
    "generation": ("Replies under edits, on SmolLM2-135M", "generation --sample 2"),
    "explaining": ("One transcript", "explaining"),
    "lenses": ("Lenses and diffs", "lenses"),
    "probes": ("Probes, on simulated activations", "probes --repeats 1"),
    "commands": ("Commands, from the shell", "commands"),
    "overhead": ("", "overhead"),
    "large-model": ("", "large_model"),
}
ERROR_RATES = {
    "rungs": ("", "calibration rungs --nulls 40 --planted 5"),
    "power": ("", "calibration power --nulls 200 --planted 10"),
    "edits": ("Edits", "calibration edits --nulls 40 --planted 10"),
    "claims": ("Other claims", "calibration claims --nulls 20 --planted 10"),
    "false-circuits": ("Circuits", "calibration circuits --nulls 40 --planted 20"),
    "subspaces": ("Subspaces", "calibration subspaces --nulls 40 --planted 10"),
    "monitors": ("Monitors", "calibration monitors --nulls 40 --planted 20"),
    "arrays": ("Probes and patch maps", "calibration arrays --nulls 200 --planted 100"),
    "placebos": ("", "placebos"),
    "fluency": ("", "fluency"),
    "planted-facts": ("", "planted_facts --peer"),
    "scorecard": ("", "scorecard"),
}


def main() -> None:
    every, failed = TIMINGS | ERROR_RATES, []
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TIMINGS), help=f"Of {', '.join(every)}.")
    names = parser.parse_args().names
    if unknown := set(names) - set(every):
        parser.error(f"There is no benchmark {unknown.pop()}.")
    for name in names:
        title, arguments = every[name]
        command = [sys.executable, "-m", *f"benchmarks.{arguments}".split()]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout, flush=True)
        # A benchmark that misses its bound fails too, and that output belongs in the docs.
        (OUTPUT / f"{name}.md").write_text(f"# {title}\n" * bool(title) + done.stdout, "utf-8")
        failed += [name] * bool(done.returncode)
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
