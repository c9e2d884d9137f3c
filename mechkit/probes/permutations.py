"""Relabelings under which nothing can be decoded, but the grouping is as it was."""

from collections import defaultdict

import numpy as np

from mechkit.stats import LEVEL, Check


def permute(
    values: np.ndarray, groups: np.ndarray, strata: np.ndarray, *, count: int, seed: int
) -> np.ndarray:
    """`[1 + count, row]`: the observed labels, then permutations that keep each in its stratum.

    A group's labels are shuffled inside it, then move as one block to a group of the same layout.
    """
    rng = np.random.default_rng(seed)
    # A unit is a row or, where labels never vary inside them, all of a group's rows in a stratum.
    cells = groups * (strata.max() + 1) + strata
    _, first, unit = np.unique(cells, return_index=True, return_inverse=True)
    if (values != values[first][unit]).any():
        first = np.argsort(cells, kind="stable")
        unit = np.argsort(first)
    observed, stratum = values[first], strata[first]

    drawn = np.tile(observed, (count, 1))
    layouts = defaultdict(list)
    for block in np.split(np.arange(len(first)), np.flatnonzero(np.diff(groups[first])) + 1):
        layout = tuple(stratum[block])
        layouts[layout].append(block)
        if len(set(layout)) < len(layout):
            drawn[:, block] = _shuffle_inside(observed[block], stratum[block], count, rng)
    for blocks in map(np.array, layouts.values()):
        donors = blocks[rng.random((count, len(blocks))).argsort(1)]
        drawn[:, blocks] = drawn[np.arange(count)[:, None, None], donors]
    return np.vstack([observed, drawn])[:, unit]


def hardest(nulls: np.ndarray) -> np.ndarray:
    """From `nulls[key, permutation, ...]`, one null that gives the largest of their p."""
    return nulls[0] if len(nulls) == 1 else np.sort(nulls, axis=1).max(axis=0)


def too_alike(labelings: np.ndarray, *, binary: bool) -> bool:
    """Whether so many permutations repeat the observed labels that no p could reach the level."""
    same = labelings[1:] == labelings[0]
    # Swapping two classes throughout is the same problem, and gets the same score.
    repeats = (same.all(1) | (binary & ~same.any(1))).sum()
    return bool(repeats and (1 + repeats) / len(labelings) > LEVEL)


def _shuffle_inside(
    values: np.ndarray, strata: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`[count, row]` for one group, whose rows are sorted by stratum."""
    classes, codes = np.unique(values, return_inverse=True)
    parts = np.split(np.arange(len(values)), np.flatnonzero(np.diff(strata)) + 1)
    if all(np.ptp(np.bincount(codes[part], minlength=len(classes))) == 0 for part in parts):
        # Classes trade places whole. Rewordings of one side of a pair resemble each other, and
        # shuffling them singly would count each as fresh evidence.
        return classes[rng.random((count, len(classes))).argsort(1)][:, codes]
    # Every stratum gets the same shuffle, so that rows which were matched stay matched.
    keys = rng.random((count, max(map(len, parts))))
    return np.hstack([values[part][keys[:, : len(part)].argsort(1)] for part in parts])


def beats_permutations(p: float, score: float, groups: int, *, yes: str, no: str) -> Check:
    """A perfect `score` that misses the level says nothing against the probe: none could pass."""
    if p > LEVEL and np.isclose(score, 1):
        why = "Too many of those are perfect as well for any score to pass. Add harder items."
        return Check("permuted labels", "undecided", f"{no} {why}", p)
    return Check.positive("permuted labels", p, groups, yes=yes, no=no)
