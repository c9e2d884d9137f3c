"""How often each rung is supported on simulated studies: under nulls, confounds and true effects.

Run it as `python -m benchmarks.calibration`. It needs no model.
"""

import argparse
from dataclasses import replace

from scipy.stats import binom

from benchmarks.simulation import CONFOUNDS, MODERATE, NULL, STRONG, Simulated, Truth
from mechkit.ladder.verdict import LEVEL, NAMES

RUNGS = range(1, len(NAMES) + 1)
GROUPS = (10, 20, 40, 80, 160)


def supported(truth: Truth, rung: int, studies: int) -> int:
    """In how many of so many studies the rung is supported."""
    return sum(Simulated(truth, seed).rung(rung).verdict == "supported" for seed in range(studies))


def most_by_chance(studies: int) -> int:
    """A test that holds its level is supported more often than this once in a hundred runs."""
    return int(binom.ppf(0.99, studies, LEVEL))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nulls", type=int, default=200, help="Studies of each null.")
    parser.add_argument("--planted", type=int, default=50, help="Studies of each true effect.")
    flags = parser.parse_args()
    heads = " | ".join(f"{rung} {name}" for rung, name in zip(RUNGS, NAMES, strict=True))

    def row(name: object, truth: Truth, studies: int) -> list[int]:
        counts = [supported(truth, rung, studies) for rung in RUNGS]
        print(f"| {name} | {' | '.join(f'{n / studies:.1%}' for n in counts)} |", flush=True)
        return counts

    print(f"| Truth | {heads} |\n{'|---' * (1 + len(RUNGS))}|")
    false = row(f"Nothing, {flags.nulls} studies", NULL, flags.nulls)
    row(f"Strong effects, {flags.planted} studies", STRONG, flags.planted)

    print("\n| Confound | Must stop at | Supported there |\n|---|---|---|")
    for name, (truth, rung) in CONFOUNDS.items():
        false.append(supported(truth, rung, flags.nulls))
        print(f"| {name} | {rung} {NAMES[rung - 1]} | {false[-1] / flags.nulls:.1%} |", flush=True)

    print(f"\n| Groups | {heads} |\n{'|---' * (1 + len(RUNGS))}|")
    for groups in GROUPS:
        row(groups, replace(MODERATE, groups=groups, battery=groups), flags.planted)
    if max(false) > most_by_chance(flags.nulls):
        raise SystemExit(f"A false claim was supported in {max(false)} of {flags.nulls} studies.")


if __name__ == "__main__":
    main()
