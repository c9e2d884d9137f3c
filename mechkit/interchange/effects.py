"""From each pair's raw values to effects, with intervals and p-values by group.

An *effect* is a share of the gap between clean and corrupt. Where there is no gap to share, it is
NaN, and the *raw effect*, in the metric's own units, stands beside it under a name with `raw_`.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from mechkit.interchange.patcher import Raw
from mechkit.interchange.success import SUCCESS
from mechkit.metrics.built_in import METRICS
from mechkit.results.result import Paired
from mechkit.stats import LEVEL, bootstrap_interval, bootstrap_weights, sign_flip_map
from mechkit.stats.bootstrap import ratio_and_error, ratio_interval, student_interval
from mechkit.stats.groups import group_sums
from mechkit.stats.products import weighted_sums

CELLS_AT_ONCE = 512
RAW = "raw_"


@dataclass(frozen=True, eq=False)
class Effects:
    """One metric's effects, where 1 means that a patch carries all of clean minus corrupt."""

    moved: np.ndarray  # [pair, patch], in the metric's units; NaN where a pair has no such token
    gaps: np.ndarray  # [pair]: clean minus corrupt
    groups: np.ndarray
    raw_because: str  # why there are only raw effects; empty if there are shares

    @classmethod
    def of(cls, raw: Raw, metric: str, groups: np.ndarray, *, mode: str, seed: int) -> "Effects":
        patched, clean, corrupt = (part[metric].astype(float) for part in vars(raw).values())
        moved = patched - corrupt[:, None] if mode == "denoise" else clean[:, None] - patched
        return cls(moved, clean - corrupt, groups, _why_no_share(raw, metric, groups, seed))

    @cached_property
    def raw(self) -> "Effects":
        """The same, in the metric's own units."""
        return replace(self, gaps=np.ones(len(self.gaps)), raw_because="")

    @property
    def shown(self) -> "Effects":
        """The shares if there are any, and else the raw effects."""
        return self.raw if self.raw_because else self

    def _parts(self, moved: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numerator and the denominator that each pair adds to each effect."""
        return np.nan_to_num(moved), ~np.isnan(moved) * self.gaps[:, None]

    @cached_property
    def _totals(self) -> np.ndarray:
        """[patch]: the summed gap of the pairs that have the cell; NaN if it cannot be shared."""
        totals = self._parts(self.moved)[1].sum(0)
        # A cell that only some pairs reach may rest on those whose gap points the wrong way.
        usable = (totals * self.gaps.sum() > 0) & (not self.raw_because)
        return np.where(usable, totals, np.nan)

    @property
    def values(self) -> np.ndarray:
        """[patch], with the metric averaged over pairs first."""
        return np.nansum(self.moved, axis=0) / self._totals + 0.0  # adding zero turns -0 into 0

    @property
    def by_pair(self) -> np.ndarray:
        """[pair, patch], on the common scale, so that they average to `values`."""
        return self.moved * (~np.isnan(self.moved)).sum(0) / self._totals + 0.0

    @property
    def errors(self) -> np.ndarray:
        """[patch]: the standard error of each value."""
        return ratio_and_error(*(group_sums(x, self.groups) for x in self._parts(self.moved)))[1]

    def named(self, name: str) -> dict[str, np.ndarray]:
        """`values` as a column of this name, and the raw effects too where there are no shares."""
        return {name: self.values} | ({RAW + name: self.raw.values} if self.raw_because else {})

    def paired(self, items: pd.DataFrame, labels: pd.DataFrame, unit: str) -> Paired:
        """For `mk.compare`."""
        shown, raw = self.shown, "raw " if self.raw_because else ""
        return Paired(items, self.groups, labels, shown.moved, shown.gaps, raw + unit)

    def intervals(
        self, seed: int, resampled: int | None = None, level: float = LEVEL
    ) -> dict[str, np.ndarray]:
        """The columns effect, low and high. Only the `resampled` largest get a bootstrap."""
        values = self.values
        if self.raw_because:
            raw = self.raw.intervals(seed, resampled, level)
            return dict.fromkeys(raw, values) | {RAW + name: raw[name] for name in raw}
        # Among prompts of several lengths, a cell may rest on only some of the groups.
        held = (group_sums(~np.isnan(self.moved), self.groups) > 0).sum(0)
        low, high = (np.where((held > 1) & (values == 0), 0, np.nan) for _ in range(2))
        varied = self._varied[~np.isnan(values[self._varied])]
        ranked = varied[np.argsort(-abs(values[varied]), kind="stable")]
        largest, rest = np.split(ranked, [len(ranked) if resampled is None else resampled])
        ways = (largest, partial(ratio_interval, seed=seed)), (rest, student_interval)
        for cells, interval in ways:
            for first in range(0, len(cells), CELLS_AT_ONCE):
                some = cells[first : first + CELLS_AT_ONCE]
                parts = self._parts(self.moved[:, some])
                low[some], high[some] = interval(
                    *(group_sums(x, self.groups) for x in parts), level=level
                )
        return {"effect": values, "low": low, "high": high}

    @cached_property
    def _varied(self) -> np.ndarray:
        return np.flatnonzero(np.nan_to_num(self.moved).any(0))

    def inference(self, seed: int, resampled: int | None = None) -> dict[str, np.ndarray]:
        """The columns of `intervals`, and p, p_adjusted and pairs."""
        pairs, varied = (~np.isnan(self.moved)).sum(0), self._varied
        p, adjusted = (np.where(pairs, 1.0, np.nan) for _ in range(2))
        if len(varied):
            moved = np.nan_to_num(self.moved[:, varied])
            p[varied], adjusted[varied] = sign_flip_map(moved, self.groups, seed=seed)
        return {**self.intervals(seed, resampled), "p": p, "p_adjusted": adjusted, "pairs": pairs}


def without_blanks(table: pd.DataFrame) -> pd.DataFrame:
    """`table` without the columns of shares that have only raw values beside them."""
    return table.drop(columns=[name for name in table if RAW + name in table])


def as_shown(table: pd.DataFrame) -> pd.DataFrame:
    """`table` with any raw values under the shares' names, for a figure that says its own unit."""
    return without_blanks(table).rename(columns=lambda name: name.removeprefix(RAW))


def largest_first(table: pd.DataFrame) -> pd.DataFrame:
    """The rows by the size of their effect, or of their raw effect."""
    column = f"{RAW}effect" if f"{RAW}effect" in table else "effect"
    return table.sort_values(column, key=abs, ascending=False, kind="stable")


def _why_no_share(raw: Raw, metric: str, groups: np.ndarray, seed: int) -> str:
    clean, corrupt = raw.clean[metric].astype(float), raw.corrupt[metric].astype(float)
    gaps = clean - corrupt
    # Percentiles stay inside the gaps that were seen, so a few pairs that all agree have shares.
    weights = bootstrap_weights(groups, seed=seed)
    low, high = bootstrap_interval(weighted_sums(weights, gaps) / weights.sum(1), len(set(groups)))
    then = "so there is no gap to share, and only raw effects, in the metric's own units."
    if low <= 0 <= high or abs(gaps.mean()) <= 1e-4 * np.mean(abs(clean) + abs(corrupt)):
        interval = "" if np.isnan(low) else f", interval {low:.3g} to {high:.3g}"
        gap = f"a gap of {gaps.mean():.3g}{interval}"
        return f"Clean and corrupt cannot be told apart ({gap}), {then}"
    if gaps.mean() > 0 or _lower_is_better(raw, metric):
        return ""
    levels = f"clean {clean.mean():.3g} is below corrupt {corrupt.mean():.3g}"
    if metric in METRICS:
        return f"The model does not prefer the right answer on the clean prompts: {levels}, {then}"
    return f"On this metric {levels}, {then} If lower is better, negate the metric."


def _lower_is_better(raw: Raw, metric: str) -> bool:
    """Of a user's metric that falls on clean prompts, whether the answers rise there."""
    if metric in METRICS or SUCCESS not in raw.clean:
        return metric in METRICS and bool(METRICS[metric].lower_is_better)
    return bool(raw.clean[SUCCESS].mean() > raw.corrupt[SUCCESS].mean())
