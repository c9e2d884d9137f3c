"""Worlds that need no model: a baseline below chance, a skewed map, and intervals."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import ndtri

import mechkit as mk
from benchmarks.calibration import World
from mechkit import stats


def counterbalanced(seed: int) -> bool:
    """Noise, against words that mislead: each one's label is the opposite in its other group."""
    rng, rows = np.random.default_rng(seed), np.arange(160)
    label = (rows // 4 % 2) == 0
    cells = {("resid_post", 0, "last"): rng.normal(size=(len(rows), 16))}
    table = pd.DataFrame({"group": rows // 4, "label": label})
    acts = mk.Activations.from_arrays(cells, table, [f"word{row // 8} n{row}" for row in rows])
    baselines = mk.probe(acts, "label", permutations=0, seed=seed).baselines.set_index("baseline")
    assert baselines.loc["bag of words", "score"] < 0.3
    return bool(baselines.loc["bag of words", "p"] <= stats.LEVEL)


def loud_cell(groups: int, seed: int, effect: float = 0) -> bool:
    """A patch map's test, where one skewed cell is ten times as loud as 49 others."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(groups, 50)) / 10
    values[:, 0] = rng.exponential(size=groups) - 1 + effect
    return bool(stats.sign_flip_map(values, np.arange(groups), seed=seed)[1].min() <= stats.LEVEL)


def mean_covered(shape: str, groups: int, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    values, truth = {
        "normal": (rng.normal(size=groups), 0),
        "exponential": (rng.exponential(size=groups), 1),
        "lognormal": (rng.lognormal(size=groups), np.exp(0.5)),
        "share": (rng.random(groups) < 0.9, 0.9),
    }[shape]
    low, high = stats.mean_interval(values, np.arange(groups), seed=seed)
    return bool(low <= truth <= high)


def auc_covered(groups: int, seed: int, auc: float = 0.95) -> bool:
    """One dimension holds the label, so any probe that points the right way has this AUC."""
    labels = np.arange(2 * groups) % 2
    x = np.random.default_rng(seed).normal(size=len(labels)) + labels * ndtri(auc) * np.sqrt(2)
    options = {"permutations": 0, "surface": False, "kind": "mean_difference", "seed": seed}
    best = mk.probe(x[:, None], labels, group=np.arange(len(labels)) // 2, **options).best
    return bool(best.low <= auc <= best.high)


FALSE: dict[str, World] = {
    "Noise beats a bag of words that is below chance": counterbalanced,
    **{
        f"A map with one loud, skewed cell, {groups} groups": lambda seed, n=groups: loud_cell(
            n, seed
        )
        for groups in (8, 16, 60)
    },
}
TRUE: dict[str, World] = {
    "That cell, with an effect of 1.5 deviations, 8 groups": lambda seed: loud_cell(8, seed, 1.5),
}
COVERED: dict[str, Callable[[int, int], bool]] = {
    **{
        f"Mean, {shape}": lambda groups, seed, shape=shape: mean_covered(shape, groups, seed)
        for shape in ("normal", "exponential", "lognormal")
    },
    "Share of 0.9": lambda groups, seed: mean_covered("share", groups, seed),
    "AUC of 0.95": auc_covered,
}
