"""The control for a graph: other nodes of the same layers, tokens and sizes."""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache
from math import comb, prod

import numpy as np
import pandas as pd
import torch

from mechkit.explaining.nodes import PromptRuns, TracedNode, Units
from mechkit.hooks.request import Put, Write

RANDOM_SETS = 39
SMALLEST_CLASS = 4


def random_sets(runs: PromptRuns, nodes: Sequence[TracedNode], seed: int) -> list[list[TracedNode]]:
    """39 other sets that have as many nodes from each class; none if there are not so many.

    A class is the units of one layer and token whose sizes lie within a factor of two, or else the
    four nearest in size. Classes do not depend on `nodes`, and a set may share some of those, so
    that a set which was itself drawn at random ranks first once in 40.
    """

    @cache
    def classes(units: Units, position: int) -> np.ndarray:
        return _classes(runs.values(units)[position].norm(dim=-1).numpy())

    counts = Counter((n.units, n.position, classes(n.units, n.position)[n.unit]) for n in nodes)
    members = {key: np.flatnonzero(classes(*key[:2]) == key[2]) for key in counts}
    if prod(comb(len(members[key]), count) for key, count in counts.items()) <= RANDOM_SETS:
        return []
    rng, found = np.random.default_rng(seed), {frozenset(nodes): list(nodes)}
    while len(found) <= RANDOM_SETS:
        drawn = [
            TracedNode(*key[:2], int(unit))
            for key, count in counts.items()
            for unit in rng.choice(members[key], count, replace=False)
        ]
        found.setdefault(frozenset(drawn), drawn)
    return list(found.values())[1:]


def judged(
    origin: PromptRuns, judges: Sequence[PromptRuns], sets: Sequence[Sequence[TracedNode]]
) -> pd.DataFrame:
    """For each set and judged prompt: the metric `clean`, `ablated`, `blank` and `restored`.

    The blank run has zeros for the embeddings of the tokens where nodes may lie.
    """
    parts = []
    for number, runs in enumerate(judges):
        places = matching(origin.prompt.stem, runs.prompt.stem)
        moved = [
            [
                node._replace(position=places[node.position])
                for node in nodes
                if node.position in places
            ]
            for nodes in sets
        ]
        zeros = Put(torch.zeros(runs.model.width, device="cpu"))
        blank = (Write("resid_pre", 0, runs.positions, zeros),)
        ablated = runs.measure(list(map(runs.ablating, moved)), "Ablating sets")
        restored = runs.measure(
            [blank, *(blank + runs.restoring(some) for some in moved)], "Restoring"
        )
        columns = {"prompt": number, "set": range(len(sets)), "nodes": list(map(len, moved))}
        columns |= {"clean": runs.baseline, "ablated": ablated}
        parts.append(pd.DataFrame(columns | {"blank": restored[0], "restored": restored[1:]}))
    return pd.concat(parts, ignore_index=True)


def matching(tokens: Sequence[int], other: Sequence[int]) -> dict[int, int]:
    """Where each token stands in a paraphrase, if it does. The last stands for the last."""
    blocks = SequenceMatcher(None, tokens[:-1], other[:-1], autojunk=False).get_matching_blocks()
    same = {a + step: b + step for a, b, size in blocks for step in range(size)}
    return same | {len(tokens) - 1: len(other) - 1}


def _classes(sizes: np.ndarray) -> np.ndarray:
    order = np.argsort(-sizes, kind="stable")
    falling, found, first = -sizes[order], np.zeros(len(sizes), int), 0
    while first < len(sizes):
        end = max(first + SMALLEST_CLASS, int(falling.searchsorted(falling[first] / 2, "right")))
        end = len(sizes) if len(sizes) - end < SMALLEST_CLASS else end
        found[order[first:end]], first = first, end
    return found
