"""Intervals from resampling whole groups."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

from mechkit.stats.groups import group_codes, group_sums

DRAWS = 2000


def bootstrap_weights(groups: ArrayLike, *, draws: int = DRAWS, seed: int = 0) -> np.ndarray:
    """`[draw, row]`: how often each row is in each resample of the groups."""
    codes = group_codes(groups)
    count = codes.max() + 1
    rng = np.random.default_rng(seed)
    weights = np.empty((draws, len(codes)))
    for block in np.array_split(weights, 1 + weights.size // 2**20):
        picks = (
            rng.integers(count, size=(len(block), count)) + count * np.arange(len(block))[:, None]
        )
        block[:] = np.bincount(picks.ravel(), minlength=picks.size).reshape(-1, count)[:, codes]
    return weights


def bootstrap_interval(
    resampled: np.ndarray, n_groups: int, *, level: float = 0.05
) -> tuple[Any, Any]:
    """The interval of a statistic from its values `[draw, ...]` on resamples of `n_groups` groups.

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
    """The interval of the mean over rows of `values[row, ...]`."""
    sums, sizes = group_sums(values, groups), np.bincount(group_codes(groups))
    weights = bootstrap_weights(np.arange(len(sizes)), seed=seed)
    weights /= (weights @ sizes)[:, None]
    return bootstrap_interval(np.tensordot(weights, sums, axes=1), len(sizes), level=level)
