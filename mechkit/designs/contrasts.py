"""Differences between runs of the same items, with intervals and p-values by group."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mechkit.behavior.items import Items
from mechkit.behavior.result import LITTLE_MASS, NO_MASS, Scores
from mechkit.behavior.terms import side_weights, terms_of
from mechkit.stats import LEVEL, holm, mean_interval, sign_flip
from mechkit.stats.bounds import share_interval, wilson
from mechkit.stats.groups import group_sums


class Runs:
    """The scores of one table of items under several prompts or models.

    Every quantity is a weighted sum of the runs: `weights[k]` belongs to run k. The sum is taken
    item by item, so what makes an item hard in all of them cancels.
    """

    def __init__(self, items: Items, scores: Sequence[Scores], seed: int) -> None:
        self.n_groups = len(set(items.groups))
        self.metrics = [*(("D", "M") if items.sides else ("margin",)), "accuracy", "top1", "mass"]
        self._scores, self._seed = scores, seed
        self._terms = [terms_of(items, run.table, run.by_pair) for run in scores]
        shares = [_shares(items, run.table) for run in scores]
        self._sums = {
            name: np.stack([group_sums(share[name], items.groups) for share in shares])
            for name in self.metrics
        }

    def by_item(self, labels: pd.DataFrame) -> pd.DataFrame:
        """Every item's values in every run, under that run's row of `labels`."""
        parts = [
            pd.DataFrame({**label, "row": run.table.index, "group": run.groups}).join(
                run.table[["margin", "correct", "top1", "mass"]]
            )
            for label, run in zip(labels.to_dict("records"), self._scores, strict=True)
        ]
        return pd.concat(parts, ignore_index=True)

    def levels(self, labels: pd.DataFrame, weights: np.ndarray) -> pd.DataFrame:
        """`labels` with `metric, score, low, high`, for each row of `weights[label, run]`."""
        parts = [labels.assign(metric=n, **self._estimates(n, weights)) for n in self.metrics]
        return pd.concat(parts, ignore_index=True)

    def _estimates(self, name: str, weights: np.ndarray) -> dict[str, np.ndarray]:
        runs = np.stack([term[name].values for term in self._terms])
        values, groups = _exact(weights @ runs).T, self._terms[0][name].groups
        score = _exact(values.mean(axis=0))
        if runs.dtype == bool and (weights >= 0).all():
            low, high = share_interval(values, groups)
        else:
            low, high = mean_interval(values, groups, seed=self._seed)
            if runs.dtype == bool:
                # That all groups changed alike does not show that every group would.
                reach = wilson(0.0, self.n_groups)[1] * np.isclose(low, high)
                low, high = low - reach, high + reach
        return {"score": score, "low": low, "high": high}

    def effects(
        self, labels: pd.DataFrame, weights: np.ndarray, families: Sequence[object]
    ) -> pd.DataFrame:
        """As `levels`, for weights that sum to 0. Holm corrects within each metric and family."""
        table = self.levels(labels, weights).rename(columns={"score": "effect"})
        table["p"] = [
            sign_flip(sums, np.arange(self.n_groups), seed=self._seed)
            for name in self.metrics
            for sums in _exact(weights @ self._sums[name])
        ]
        within = [table["metric"], np.array([*families] * len(self.metrics))]
        return table.assign(p_adjusted=table.groupby(within)["p"].transform(holm))


def warnings_of(levels: pd.DataFrame, n_groups: int, tests: int) -> list[str]:
    """What a reader must know before trusting a table of `tests` corrected comparisons."""
    lines = []
    if tests * 2.0 ** (1 - n_groups) > LEVEL:
        lines.append(f"With {n_groups} groups, a corrected p can hardly reach {LEVEL}. Add items.")
    if levels.loc[levels["metric"] == "mass", "score"].max() < LITTLE_MASS:
        lines.append(NO_MASS)
    return lines


def _shares(items: Items, table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Each row's part in each metric, up to a constant factor."""
    margin = table["margin"].to_numpy()
    shares = {name: table[name].to_numpy(dtype=float) for name in ("margin", "top1", "mass")}
    shares |= {name: margin * w for name, w in side_weights(items.sign, items.pairs).items()}
    return shares | {"accuracy": 1.0 * (margin > 0)}


def _exact(values: np.ndarray) -> np.ndarray:
    """Three thirds minus one must be 0: a rounding error in every group would pass a sign test."""
    return np.round(values, 12)
