"""P-values by flipping signs and by rank, and their correction for many looks."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr

from mechkit.stats.bootstrap import studentized
from mechkit.stats.groups import group_sums
from mechkit.stats.products import weighted_sums

LEVEL = 0.05  # of every verdict
RULES = 5  # the edition of the rules behind verdicts. Results that name none were judged by 1.
BORDERLINE = (0.01, 0.2)  # another seed may reverse a verdict whose deciding p lies between these
FLIPS = 4095
# The bootstrap, too, understates a strong skew in few groups. This holds the level down to
# lognormal values in 8 groups.
SKEW_ALLOWANCE = 5


def is_borderline(p: float) -> bool:
    """Whether a verdict that this p decides might come out otherwise with another seed."""
    return bool(BORDERLINE[0] < p < BORDERLINE[1])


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


def beyond_p(observed: float, null: ArrayLike) -> float:
    """`rank_p` or, where `observed` tops every draw and a rank can go no lower, how far it does.

    The latter takes the draws for normal, so it may say whether a verdict is close, and never
    what the verdict is.
    """
    drawn, p = np.asarray(null, dtype=float), rank_p(observed, null)
    if not observed > drawn.max() or len(drawn) < 2:
        return p
    spread = drawn.std(ddof=1) * np.sqrt(1 + 1 / len(drawn))
    return min(p, stdtr(len(drawn) - 1, (drawn.mean() - observed) / spread)) if spread else 0.0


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

    Args:
        values: One difference for each row.
        groups: Each row's source item.
        alternative: "greater" asks only whether they are positive.
        draws: Random patterns of signs. Where there are no more than that, the test is exact.
        inflation: Where groups are not independent, how many times their total's variance grows.
        seed: Of the draws.

    Example:
        >>> mk.stats.sign_flip([0.4, 0.1, 0.3, 0.2, 0.5, 0.1], groups=range(6))
        0.03125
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

    Flipping signs assumes that a cell with no effect is symmetric about zero, and the maximum
    hardly corrects the loudest cell. So each must pass a studentized bootstrap as well.
    """
    sums = group_sums(values, groups)
    seen = np.abs(sums.sum(axis=0)) - 1e-9 * np.abs(sums).sum(axis=0)  # less any rounding
    rising = np.argsort(seen, kind="stable")
    (p, adjusted, skewed), largest = np.zeros((3, len(seen))), np.zeros((1, 1))
    for cells in np.array_split(rising, 1 + len(rising) // 2048):
        null = np.abs(_flipped_totals(sums[:, cells], FLIPS, seed)[1:])
        largest = np.maximum(largest[:, -1:], np.maximum.accumulate(null, axis=1))
        p[cells], adjusted[cells] = rank_p(seen[cells], null), rank_p(seen[cells], largest)
        if len(close := cells[p[cells] < BORDERLINE[1]]):
            skewed[close] = _bootstrap_p(sums[:, close], seed)
    adjusted[rising[::-1]] = np.maximum.accumulate(adjusted[rising[::-1]])
    return np.maximum(p, skewed), np.maximum(adjusted, np.minimum(SKEW_ALLOWANCE * skewed, 1))


def _bootstrap_p(sums: np.ndarray, seed: int) -> np.ndarray:
    """Two-sided, that each cell of `sums[group, cell]` has a mean of zero."""
    mean, error, _, resampled = studentized(sums, np.ones((len(sums), 1)), seed=seed)
    with np.errstate(divide="ignore", invalid="ignore"):
        beyond = np.sign(mean) * resampled >= np.abs(mean) / error
    return np.minimum(2 * (1 + beyond.sum(axis=0)) / (1 + len(beyond)), 1)


def holm(ps: ArrayLike) -> np.ndarray:
    """Holm's step-down correction, in the order given. A NaN stays NaN, and counts as a test.

    Args:
        ps: The p-values of one family of tests.

    Example:
        >>> mk.stats.holm([0.01, 0.04]).tolist()
        [0.02, 0.04]
    """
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
    return np.concatenate([weighted_sums(1 - 2 * block, sums) for block in blocks])
