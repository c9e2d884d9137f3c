"""Intervals from resampling whole groups."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

from mechkit.stats.bounds import share_interval
from mechkit.stats.groups import group_codes, group_sums
from mechkit.stats.products import weighted_sums

DRAWS = 2000
NUMBERS_AT_ONCE = 2**18
FEWEST_RESAMPLED = 5  # fewer groups have too few distinct resamples to show a skew
# A resample that misses the one group that moved has next to no spread, and a t without bound.
WIDEST = 4.0  # times Student's interval


class Estimate(NamedTuple):
    """A value, and the ends of its interval. It is formatted as "0.84 (0.75 to 0.91)"."""

    value: float
    low: float
    high: float

    @classmethod
    def of_mean(cls, values: ArrayLike, groups: ArrayLike, *, seed: int = 0) -> "Estimate":
        """The mean over rows. Booleans make it a share."""
        if not len(rows := np.asarray(values)):
            return UNMEASURED
        return cls(float(rows.mean()), *map(float, mean_interval(rows, groups, seed=seed)))

    def __format__(self, spec: str) -> str:
        """One group gives no interval, and none is shown."""
        interval = "" if np.isnan(self.low) else f" ({self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{interval}"


UNMEASURED = Estimate(np.nan, np.nan, np.nan)


def bootstrap_weights(groups: ArrayLike, *, draws: int = DRAWS, seed: int = 0) -> np.ndarray:
    """`[draw, row]`: how often each row is in each resample of the groups."""
    codes = group_codes(groups)
    blocks = _resamples(codes.max() + 1, draws, seed)
    return np.concatenate([block[:, codes] for block in blocks], dtype=float)


def _resamples(count: int, draws: int, seed: int) -> Iterator[np.ndarray]:
    """`[draw, group]`: how often each group is drawn, a few draws at a time to bound the memory."""
    rng, step = np.random.default_rng(seed), max(1, NUMBERS_AT_ONCE // count)
    for start in range(0, draws, step):
        picks = rng.integers(count, size=(min(step, draws - start), count))
        picks += count * np.arange(len(picks))[:, None]
        yield np.bincount(picks.ravel(), minlength=picks.size).reshape(-1, count)


def bootstrap_interval(
    resampled: np.ndarray, n_groups: int, *, level: float = 0.05
) -> tuple[Any, Any]:
    """The interval of any statistic from its values `[draw, ...]` on resamples of the groups.

    Plain percentiles are too narrow when groups are few, so the tails are moved out to where
    Student's t would put them. Resamples on which the statistic is NaN are left out.
    One group says nothing about the spread between groups, and gives NaN.
    """
    if n_groups < 2 or np.isnan(resampled).all():
        unknown = np.full(resampled.shape[1:], np.nan)[()]
        return unknown, unknown
    tail = ndtr(stdtrit(n_groups - 1, level / 2) * np.sqrt(n_groups / (n_groups - 1)))
    quantile = np.nanquantile if np.isnan(resampled).any() else np.quantile
    low, high = quantile(resampled, [tail, 1 - tail], axis=0)
    return low, high


def mean_interval(
    values: ArrayLike, groups: ArrayLike, *, level: float = 0.05, seed: int = 0
) -> tuple[Any, Any]:
    """The interval of the mean over rows of `values[row, ...]`; of booleans, that of a share.

    A mean has the studentized bootstrap of groups, which follows a skew. It is never narrower than
    Student's interval, nor over four times as wide; under five groups, it is Student's. A share has
    Wilson's, for as many independent rows as would vary as the groups do.

    Args:
        values: A number or a truth value for each row.
        groups: Each row's source item.
        level: 0.05 gives a 95% interval.
        seed: Of the resamples.

    Example:
        >>> low, high = mk.stats.mean_interval([1.0, 2.0, 3.0], groups=["a", "b", "c"])
        >>> print(f"{low:.2f} to {high:.2f}")
        -0.48 to 4.48
    """
    rows = np.asarray(values)
    if rows.dtype == bool:
        return share_interval(rows, groups, level=level)
    sizes = np.bincount(group_codes(groups)).reshape(-1, *(1,) * (rows.ndim - 1))
    return ratio_interval(group_sums(rows, groups), sizes, level=level, seed=seed)


def ratio_interval(
    above: np.ndarray, below: np.ndarray, *, level: float = 0.05, seed: int = 0
) -> tuple[Any, Any]:
    """The interval of the sum of `above[group, ...]` over that of `below`.

    It is the studentized bootstrap, which follows a skew where percentiles do not, and it is
    never narrower than Student's interval. A group whose `below` is 0 does not count, and fewer
    than two groups give NaN.
    """
    estimate, error, count, resampled = studentized(above, below, seed=seed)
    with np.errstate(invalid="ignore"):
        usual = _students_t(count, level)
        tails = np.abs(np.quantile(resampled, [1 - level / 2, level / 2], axis=0))
        down, up = np.where(count < FEWEST_RESAMPLED, usual, np.clip(tails, usual, WIDEST * usual))
    return (estimate - down * error)[()], (estimate + up * error)[()]


def student_interval(
    above: np.ndarray, below: np.ndarray, *, level: float = 0.05
) -> tuple[Any, Any]:
    """`ratio_interval` with no resampling: far quicker, and too narrow on the side of a skew."""
    estimate, error, count = ratio_and_error(above, below)
    reach = _students_t(count, level) * error
    return estimate - reach, estimate + reach


def _students_t(count: np.ndarray, level: float) -> np.ndarray:
    distinct, which = np.unique(count, return_inverse=True)  # each quantile is a search
    return np.where(count > 1, stdtrit(np.maximum(distinct - 1, 1), 1 - level / 2)[which], np.nan)


def ratio_and_error(
    above: np.ndarray, below: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A ratio of sums over groups, its standard error, and how many groups it rests on."""
    count = (below != 0).sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        estimate = above.sum(axis=0) / below.sum(axis=0)
        spread = count / (count - 1) * ((above - estimate * below) ** 2).sum(axis=0)
        return estimate, np.sqrt(spread) / np.abs(below.sum(axis=0)), count


def studentized(
    above: np.ndarray, below: np.ndarray, *, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A ratio of sums over groups, its standard error, its groups, and t on resamples `[draw]`."""
    above, below = np.broadcast_arrays(np.asarray(above, float), np.asarray(below, float))
    estimate, error, count = ratio_and_error(above, below)
    with np.errstate(invalid="ignore", divide="ignore"):
        rest = above - estimate * below
        widen = count / (count - 1)
        moments = np.stack([rest, below, rest**2, rest * below, below**2], axis=1)
        parts = []
        for weights in _resamples(len(above), DRAWS, seed):
            r, b, rr, rb, bb = weighted_sums(weights, moments).swapaxes(0, 1)
            shift = r / b
            spread = np.maximum(rr - 2 * shift * rb + shift**2 * bb, 0)
            # One group drawn every time has no spread, and says nothing about the tails.
            parts.append(np.where(spread > 1e-12 * rr, r * np.sign(b) / np.sqrt(widen * spread), 0))
    return estimate, error, count, np.concatenate(parts)
