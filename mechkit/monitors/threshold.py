"""A threshold from control scores, with an exact bound on its false alarms (Tong et al. 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, log

import numpy as np
import pandas as pd
from scipy.special import bdtr, betaincinv

from mechkit.messages import MechkitError, notice
from mechkit.stats import LEVEL

NEAR = (
    1.5  # where a control cannot be cut, it stands for texts up to so many times longer or shorter
)


def controls_needed(rate: float) -> int:
    return ceil(log(LEVEL) / log(1 - rate))


@cache
def alarms_allowed(controls: int, rate: float) -> int:
    """The most that still show, with 95% confidence, a true rate of at most `rate`; else -1."""
    return int((bdtr(np.arange(controls), controls, rate) <= LEVEL).sum()) - 1


@dataclass(frozen=True, eq=False)
class ControlSet:
    """Each control's unit, counted in two ways. The higher threshold of the two is taken.

    In `groups`, equal texts are merged, since they may be copies. In `draws` they are not, since a
    text that is common in truth would then count for too little.
    """

    groups: np.ndarray
    draws: np.ndarray
    rate: float
    rounding: float = 0.0  # what it may add to a score, as a share of the scores' size

    def __post_init__(self) -> None:
        if (count := len(set(self.groups))) < (needed := controls_needed(self.rate)):
            possible = f", or ask for {1 - LEVEL ** (1 / count):.2%} or more" if count else ""
            raise MechkitError(
                f"A false-alarm rate of {100 * self.rate:g}% takes {needed:,} independent "
                f"controls, and there are {count:,}. Texts that are equal or share a group count "
                f"once. Add {needed - count:,}{possible}."
            )

    @property
    def bound(self) -> float:
        """With 95% confidence the true rate is at most this."""
        counts = {len(set(self.groups)), len(set(self.draws))}
        allowed = {count: alarms_allowed(count, self.rate) for count in counts}
        return float(max(betaincinv(k + 1, n - k, 1 - LEVEL) for n, k in allowed.items()))

    def threshold(self, scores: np.ndarray) -> float:
        """A score above it is an alarm."""
        return float(self._thresholds(scores[:, None])[0])

    def cut(self, so_far: Sequence[np.ndarray]) -> np.ndarray:
        """A threshold for each length in tokens, from each control's score up to each token.

        A control that is cut has no ending, so none is lower than that of the whole controls.
        """
        reach = sorted(map(len, so_far))[-controls_needed(self.rate)]
        scores = np.full((len(so_far), 1 + reach), np.nan)
        for row, running in zip(scores, so_far, strict=True):
            row[1 : 1 + len(running)] = running[:reach]
        return np.maximum(
            self._thresholds(scores), self.threshold(np.array([s[-1] for s in so_far]))
        )

    def near(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The same for a probe of one token, from the controls of about each length.

        Where those are most of the controls, they need not be enough by themselves.
        """
        asked = np.arange(1 + int(NEAR * lengths.max()))
        alike = (asked <= NEAR * lengths[:, None]) & (lengths[:, None] <= NEAR * asked)
        found, whole = (
            self._thresholds(np.where(alike, scores[:, None], np.nan)),
            self.threshold(scores),
        )
        return np.where(
            np.isnan(found) & (alike.mean(axis=0) > 0.5), whole, np.maximum(found, whole)
        )

    def _thresholds(self, scores: np.ndarray) -> np.ndarray:
        """For each column of `[control, column]`; NaN where too few have a score in it.

        A unit counts by its highest score. Many texts may share one, as where a max falls in their
        template, so a threshold stands clear of it by what rounding may add.
        """
        each = []
        for units in (self.groups, self.draws):
            falling = -np.sort(-pd.DataFrame(scores).groupby(units).max().to_numpy(), axis=0)
            allowed = np.array(
                [alarms_allowed(n, self.rate) for n in (~np.isnan(falling)).sum(axis=0)]
            )
            each.append(np.where(allowed < 0, np.nan, falling[allowed, np.arange(len(allowed))]))
        return np.maximum(*each) + self.rounding * np.nan_to_num(abs(scores)).max(axis=0)


def at_length(thresholds: np.ndarray, length: int) -> float:
    return float(thresholds[length]) if length < len(thresholds) else np.nan


def longest_covered(thresholds: np.ndarray) -> int:
    return int(np.flatnonzero(~np.isnan(thresholds)).max(initial=0))


def note_uncovered(covered: list[bool]) -> None:
    if count := covered.count(False):
        notice(
            f"{count:,} of the texts get a score and no flag, since too few controls are as long, "
            "or have their prompt format. To judge them, set the threshold on controls like them."
        )
