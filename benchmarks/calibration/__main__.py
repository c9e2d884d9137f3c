"""How often claims are supported where the truth is known. It downloads nothing.

Run it as `python -m benchmarks.calibration`, or name some parts. It fails
 if a false claim is supported more often than chance explains.
"""

import argparse
import re
from dataclasses import replace
from functools import partial

from benchmarks.calibration import (
    World,
    arrays,
    circuits,
    claims,
    count,
    edits,
    monitors,
    most_by_chance,
    subspaces,
)
from benchmarks.calibration.studies import (
    CONFOUNDS,
    MODERATE,
    NULL,
    STRONG,
    climbs,
    harmless,
    passes_unseen,
)
from mechkit.ladder.rungs.rung import NAMES

RUNGS = range(1, len(NAMES) + 1)
HEADS = [f"{rung} {name}" for rung, name in zip(RUNGS, NAMES, strict=True)]
PARTS = ("rungs", "power", "edits", "claims", "circuits", "subspaces", "monitors", "arrays")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"Of {', '.join(PARTS)}.")
    parser.add_argument("--nulls", type=int, default=200, help="Studies of each false claim.")
    parser.add_argument("--planted", type=int, default=50, help="Studies of each true one.")
    parser.add_argument("--match", default="", help="Only the rows that match this pattern.")
    flags, fooled = parser.parse_args(), []

    def row(name: object, worlds: list[World], studies: int, *, false: bool = False) -> None:
        if not re.search(flags.match, str(name)):
            return
        counts = [count(world, studies) for world in worlds]
        print(f"| {name} | {' | '.join(f'{n} of {studies}' for n in counts)} |", flush=True)
        if false and max(counts) > most_by_chance(studies):
            fooled.append(name)

    def head(*columns: object) -> None:
        print(f"\n| {' | '.join(map(str, columns))} |\n{'|---' * len(columns)}|")

    if "rungs" in flags.parts:
        head("Truth", *HEADS)
        row("Nothing", [partial(climbs, NULL, rung) for rung in RUNGS], flags.nulls, false=True)
        row("Strong effects", [partial(climbs, STRONG, rung) for rung in RUNGS], flags.planted)
        head("Confound", "Supported at the rung that must stop it")
        for name, (truth, rung) in CONFOUNDS.items():
            row(f"{rung}: {name}", [partial(climbs, truth, rung)], flags.nulls, false=True)
        for axis in ("family", "paraphrase"):
            lucky = partial(passes_unseen, CONFOUNDS[f"a signal for each {axis}"][0], axis)
            row(f"4: a signal for each {axis}, by its p alone", [lucky], flags.nulls, false=True)
    if "power" in flags.parts:
        head("Groups", *HEADS)
        for groups in (10, 20, 40, 80, 160):
            truth = replace(MODERATE, groups=groups, battery=groups)
            row(groups, [partial(climbs, truth, rung) for rung in RUNGS], flags.planted)
        head("Groups a side", 80, 160, 240)
        sizes = [partial(harmless, groups) for groups in (80, 160, 240)]
        row("Rung 6, where the edit flips 8% of answers either way", sizes, flags.nulls)
    for module in (edits, claims, circuits, subspaces, monitors, arrays):
        if module.__name__.rpartition(".")[2] in flags.parts:
            head("False claim", "Supported")
            for name, world in module.FALSE.items():
                row(name, [world], flags.nulls, false=True)
            head("True claim", "Supported")
            for name, world in module.TRUE.items():
                row(name, [world], flags.planted)
            for name, (by_size, sizes) in getattr(module, "CURVES", {}).items():
                head("Effect's size", *sizes)
                row(name, [partial(by_size, size) for size in sizes], flags.planted)
    if "arrays" in flags.parts:
        head("95% interval", *(f"{groups} groups" for groups in (8, 16, 30, 60)))
        for name, covered in arrays.COVERED.items():
            row(name, [partial(covered, groups) for groups in (8, 16, 30, 60)], flags.nulls)
    if fooled:
        raise SystemExit(f"Supported too often: {'; '.join(map(str, fooled))}.")


if __name__ == "__main__":
    main()
