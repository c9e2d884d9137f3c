"""How the levels of `by` differ, on the items that they share."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from mechkit.stats import holm, mean_interval, sign_flip

MOST_LEVELS = 6  # that are compared each with each; more are each compared with the first
COLUMNS = ["metric", "by", "minus", "difference", "low", "high", "p", "pairs"]


def paired_differences(
    scores: Mapping[str, np.ndarray],
    levels: np.ndarray,
    groups: np.ndarray,
    asked: Sequence[str],
    seed: int,
) -> pd.DataFrame:
    """For each score and two levels, the mean of the later one minus the earlier.

    Rows are paired by group and by what was asked, or by group alone where two levels word an item
    differently. Repeats are averaged first, and a pair with an abstention is left out.
    """
    names, rows = list(map(str, pd.unique(levels))), []
    compared = list(combinations(names, 2))[: None if len(names) <= MOST_LEVELS else len(names) - 1]
    for first, second in compared:
        both = np.isin(levels, [first, second])
        keys = pd.DataFrame({"group": groups, "asked": asked, "level": levels})[both]
        if not (keys.groupby(["group", "asked"])["level"].nunique() == 2).any():
            keys["asked"] = ""
        for metric, values in scores.items():
            means = keys.assign(value=values[both]).groupby(list(keys))["value"].mean().unstack()
            if len(gaps := (means[second] - means[first]).dropna()):
                paired_groups = gaps.index.get_level_values("group")
                interval = _interval(gaps.to_numpy(), paired_groups, values[both], seed)
                p = sign_flip(gaps.to_numpy(), paired_groups, seed=seed)
                rows.append([metric, second, first, gaps.mean(), *interval, p, len(gaps)])
    table = pd.DataFrame(rows, columns=COLUMNS)
    table.insert(COLUMNS.index("pairs"), "p_adjusted", holm(table["p"]))
    return table


def _interval(gaps: np.ndarray, groups: pd.Index, scores: np.ndarray, seed: int) -> list[float]:
    """Scores from 0 to 1 differ by at most 1, and may do so in groups that were not drawn."""
    low, high = mean_interval(gaps, groups, seed=seed)
    if np.nanmin(scores) < 0 or np.nanmax(scores) > 1:
        return [float(low), float(high)]
    if np.isclose(low, high):
        unseen = 1 - 0.025 ** (1 / groups.nunique())  # the exact bound on a share never seen
        low, high = low - unseen * (1 + low), high + unseen * (1 - high)
    return np.clip([low, high], -1, 1).tolist()
