"""Many circuits on the same pairs. A few pairs go first, and show which need not see the rest."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from mechkit.circuits.edge_runner import EdgeRunner
from mechkit.circuits.evidence import MARGIN
from mechkit.circuits.faithfulness import kept_share
from mechkit.circuits.ranking import largest
from mechkit.interchange.effects import Effects
from mechkit.interchange.patcher import Raw
from mechkit.runtime.progress import progress

GROWTH = 1.2  # from one size that is tried to the next
NEARLY_ALL = 0.95  # of the pairs that choose, which a size must hold
FIRST_SIZES, SIZES_TOGETHER = 3, 4  # groups that see a size first; sizes that share a pass
FIRST_CONTROLS = 6  # groups that see a random circuit first
FAR = 0.7  # from a faithfulness of 1


def run(
    runner: EdgeRunner, masks: list[np.ndarray], rows: np.ndarray, among: np.ndarray | None = None
) -> tuple[Raw, Effects]:
    """Each mask on `rows`, or on some `among` them."""
    used = rows if among is None else among
    keys = [np.packbits(mask).tobytes() for mask in masks]
    distinct = dict(zip(keys, masks, strict=True))  # the two curves end in the same one
    with progress("Running circuits", len(distinct) * len(used)) as advance:
        raw = runner.run(list(distinct.values()), rows.tolist(), advance, used.tolist())
    columns = list(map(list(distinct).index, keys))
    raw = replace(raw, patched={name: x[:, columns] for name, x in raw.patched.items()})
    return raw, kept_share(runner.patcher, raw, used)


def held(effects: Effects) -> np.ndarray:
    """[pair, circuit]: whether it keeps over half of that pair's own gap."""
    gaps = effects.gaps[:, None]
    return effects.moved * np.sign(gaps) > abs(gaps) / 2


def chosen_size(runner: EdgeRunner, scores: np.ndarray, tune: np.ndarray, asked: float) -> int:
    """Faithfulness does not rise steadily with size, so sizes are tried from the smallest up.

    The first that comes near owes that partly to luck, and falls short on other pairs. So those up
    to twice as large are tried too, and the one whose interval reaches least far from 1 is taken.
    """
    reaches = dict[int, float]()
    for size, mask, failures in _sizes(runner, scores, tune):
        if size > 2 * min(reaches, default=size):
            break
        if 1 - failures / len(tune) >= NEARLY_ALL:
            effects = run(runner, [mask], tune)[1]
            distance = abs(1 - effects.values[0])
            if distance <= 1 - asked and held(effects).mean() >= NEARLY_ALL:
                reaches[size] = distance + 2 * np.nan_to_num(effects.errors[0])
    return min(reaches, key=reaches.__getitem__, default=len(scores))


def of_controls(
    runner: EdgeRunner, mask: np.ndarray, controls: list[np.ndarray], test: np.ndarray
) -> np.ndarray:
    """The faithfulness of each control, on the first few groups alone where that is decisive.

    It is so where the circuit is near 1 there, and the control is `FAR` from it. Of 40 circuits
    that are drawn alike, at most two can then beat all the others: the best on all pairs, and the
    best of those that begin near 1. So the test keeps the level 0.05.
    """
    found = np.full(len(controls), np.nan)
    if 2 * len(first := _first_groups(runner, test, FIRST_CONTROLS)) <= len(test):
        own, *others = run(runner, [mask, *controls], test, first)[1].values
        decided = (abs(1 - own) <= MARGIN) & (abs(1 - np.array(others)) >= FAR)
        found = np.where(decided, others, np.nan)
    if len(rest := np.flatnonzero(np.isnan(found))):
        found[rest] = run(runner, [controls[nth] for nth in rest], test)[1].values
    return found


def _sizes(
    runner: EdgeRunner, scores: np.ndarray, tune: np.ndarray
) -> Iterator[tuple[int, np.ndarray, int]]:
    """Each size with its edges, and how many of the first few pairs it fails to hold."""
    masks, first = _growing(runner, scores), _first_groups(runner, tune, FIRST_SIZES)
    while some := dict(islice(masks, SIZES_TOGETHER)):
        failures = (~held(run(runner, list(some.values()), tune, first)[1])).sum(0)
        yield from zip(some, some.values(), failures, strict=True)


def _growing(runner: EdgeRunner, scores: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    size, connected = 1, 0
    while size < len(scores):
        if (mask := largest(runner.graph, scores, size)).sum() > connected:
            connected = mask.sum()
            yield size, mask
        size = int(GROWTH * size) + 1


def _first_groups(runner: EdgeRunner, rows: np.ndarray, count: int) -> np.ndarray:
    groups = runner.patcher.pairs.groups[rows]
    return rows[np.isin(groups, list(dict.fromkeys(groups))[:count])]
