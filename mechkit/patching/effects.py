"""From each pair's raw values to effects, with intervals and p-values by group."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from mechkit.patching.patcher import Raw
from mechkit.stats import bootstrap_interval, bootstrap_weights, sign_flip_map
from mechkit.stats.bootstrap import ratio_interval, student_interval
from mechkit.stats.groups import group_sums

CELLS_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class Effects:
    """One metric's effects, where 1 means that a patch carries all of clean minus corrupt."""

    moved: np.ndarray  # [pair, patch], in the metric's units; NaN where a pair has no such token
    gaps: np.ndarray  # [pair]: clean minus corrupt
    groups: np.ndarray
    raw_because: str  # why effects are left in the metric's units; empty if they are not

    @classmethod
    def of(cls, raw: Raw, metric: str, groups: np.ndarray, *, mode: str, seed: int) -> "Effects":
        patched, clean, corrupt = (part[metric].astype(float) for part in vars(raw).values())
        moved = patched - corrupt[:, None] if mode == "denoise" else clean[:, None] - patched
        gaps = clean - corrupt
        # This only chooses the units. Percentiles stay inside the gaps that were seen, so a few
        # pairs that all agree keep the normalized scale.
        weights = bootstrap_weights(groups, seed=seed)
        low, high = bootstrap_interval(weights @ gaps / weights.sum(1), len(set(groups)))
        reason = ""
        if low <= 0 <= high or abs(gaps.mean()) <= 1e-4 * np.mean(abs(clean) + abs(corrupt)):
            interval = "" if np.isnan(low) else f", interval {low:.3g} to {high:.3g}"
            reason = (
                f"Clean and corrupt cannot be told apart (a gap of {gaps.mean():.3g}{interval}), "
                "so effects are raw changes in the metric."
            )
        return cls(moved, gaps, groups, reason)

    def _parts(self, moved: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numerator and the denominator that each pair adds to each effect."""
        units = np.ones(len(moved)) if self.raw_because else self.gaps
        return np.nan_to_num(moved), ~np.isnan(moved) * units[:, None]

    @property
    def values(self) -> np.ndarray:
        """[patch], with the metric averaged over pairs first."""
        above, below = self._parts(self.moved)
        return _ratio(above.sum(0), below.sum(0))

    @property
    def by_pair(self) -> np.ndarray:
        """[pair, patch], on the common scale, so that they average to `values`."""
        _, below = self._parts(self.moved)
        return _ratio(self.moved * (~np.isnan(self.moved)).sum(0), below.sum(0))

    def intervals(self, seed: int, resampled: int | None = None) -> dict[str, np.ndarray]:
        """The columns effect, low and high. Only the `resampled` largest get a bootstrap."""
        values = self.values
        # Among prompts of several lengths, a cell may rest on only some of the groups.
        held = (group_sums(~np.isnan(self.moved), self.groups) > 0).sum(0)
        low, high = (np.where((held > 1) & (values == 0), 0, np.nan) for _ in range(2))
        ranked = self._varied[np.argsort(-abs(values[self._varied]), kind="stable")]
        largest, rest = np.split(ranked, [len(ranked) if resampled is None else resampled])
        ways = (largest, partial(ratio_interval, seed=seed)), (rest, student_interval)
        for cells, interval in ways:
            for first in range(0, len(cells), CELLS_AT_ONCE):
                some = cells[first : first + CELLS_AT_ONCE]
                parts = self._parts(self.moved[:, some])
                low[some], high[some] = interval(*(group_sums(x, self.groups) for x in parts))
        return {"effect": values, "low": low, "high": high}

    @cached_property
    def _varied(self) -> np.ndarray:
        return np.flatnonzero(np.nan_to_num(self.moved).any(0))

    def inference(self, seed: int) -> dict[str, np.ndarray]:
        """The columns effect, low, high, p, p_adjusted and pairs."""
        columns = self.intervals(seed)
        values, varied = columns["effect"], self._varied
        p, adjusted = (np.where(np.isnan(values), np.nan, 1.0) for _ in range(2))
        if len(varied):
            moved = np.nan_to_num(self.moved[:, varied])
            p[varied], adjusted[varied] = sign_flip_map(moved, self.groups, seed=seed)
        pairs = (~np.isnan(self.moved)).sum(0)
        return {**columns, "p": p, "p_adjusted": adjusted, "pairs": pairs}


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below == 0, np.nan, below) + 0.0  # adding zero turns -0 into 0
