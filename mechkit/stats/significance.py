"""P-values by flipping signs and by rank, and their correction for many looks."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from mechkit.stats.groups import group_sums

LEVEL = 0.05  # of every verdict
FLIPS = 4095


def rank_p(observed: ArrayLike, null: ArrayLike) -> Any:
    """(1 + k) / (1 + n), where k of the n values along `null`'s first axis reach `observed`.

    `null` is `[draw]` or `[draw, ...]`, and is broadcast against `observed[...]`.
    """
    seen, drawn = np.asarray(observed, dtype=float), np.asarray(null, dtype=float)
    drawn = drawn.reshape(drawn.shape + (1,) * (seen.ndim + 1 - drawn.ndim))
    # A tie that rounding broke, or a draw that could not be scored, counts against the claim.
    below = (drawn < seen - 1e-9 * np.abs(seen)).sum(axis=0)
    p = np.where(np.isnan(seen), np.nan, 1 - below / (1 + len(drawn)))
    p = np.round(p, 12)  # so that 1 of 20 is 0.05 to the last digit
    return p if p.ndim else float(p)


def sign_flip(
    values: ArrayLike,
    groups: ArrayLike,
    *,
    alternative: Literal["two-sided", "greater"] = "two-sided",
    draws: int = FLIPS,
    inflation: float = 1.0,
    seed: int = 0,
) -> float:
    """Test paired differences `values[row]` against zero by flipping the sign of whole groups.

    Exact when the groups whose sum is not zero have at most `draws` other patterns of signs.
    Where groups are not independent, `inflation` is how many times their total's variance grows.
    """
    fold = {"two-sided": np.abs, "greater": np.positive}[alternative]
    sums = group_sums(values, groups)
    sums = sums[sums != 0]
    totals = fold(_flipped_totals(sums, draws, seed))
    totals[1:] *= np.sqrt(inflation)
    # The offset puts rank_p's allowance for rounding on the scale of the terms, not of their sum.
    totals += np.abs(sums).sum()
    return rank_p(totals[0], totals[1:])


def sign_flip_map(
    values: ArrayLike, groups: ArrayLike, *, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Two-sided p for each cell of `values[row, cell]`, plain and corrected by the maximum.

    The cells share a unit, and size is what a reader looks for, so none is scaled by its spread.
    The correction steps down (Westfall and Young): a cell is held against the maximum of those
    that are no larger, or the largest would set the bar for every other.
    """
    sums = group_sums(values, groups)
    seen = np.abs(sums.sum(axis=0)) - 1e-9 * np.abs(sums).sum(axis=0)  # less any rounding
    rising = np.argsort(seen, kind="stable")
    p, adjusted, largest = np.empty_like(seen), np.empty_like(seen), np.zeros((1, 1))
    for cells in np.array_split(rising, 1 + len(rising) // 2048):
        null = np.abs(_flipped_totals(sums[:, cells], FLIPS, seed)[1:])
        largest = np.maximum(largest[:, -1:], np.maximum.accumulate(null, axis=1))
        p[cells], adjusted[cells] = rank_p(seen[cells], null), rank_p(seen[cells], largest)
    adjusted[rising[::-1]] = np.maximum.accumulate(adjusted[rising[::-1]])
    return p, adjusted


def holm(ps: ArrayLike) -> np.ndarray:
    """Holm's step-down correction, in the order given. A NaN stays NaN, and counts as a test."""
    raw = np.asarray(ps, dtype=float)
    order = np.argsort(raw)
    adjusted = np.empty_like(raw)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return np.minimum(adjusted, 1)


def _flipped_totals(sums: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """`sums[group, ...]` added up under the observed signs, then all others if few, or a sample."""
    count = len(sums)
    if 2**count <= draws + 1:
        bits = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
    else:
        bits = np.random.default_rng(seed).integers(2, size=(draws + 1, count), dtype=np.int8)
        bits[0] = 0
    # All the patterns at once, as floats, would take 32 kB for each group.
    blocks = np.array_split(bits, 1 + bits.size // 2**20)
    return np.concatenate([(1 - 2 * block) @ sums for block in blocks])
