"""Intervals from resampling whole groups."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

from mechkit.stats.groups import group_codes, group_sums

DRAWS = 2000
NUMBERS_AT_ONCE = 2**18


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
    means = [
        np.tensordot(weights / (weights @ sizes)[:, None], sums, axes=1)
        for weights in _resamples(len(sizes), DRAWS, seed)
    ]
    return bootstrap_interval(np.concatenate(means), len(sizes), level=level)
