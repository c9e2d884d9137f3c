"""From a score for each token to one for the text. This is the definition; fitting mirrors it."""

import numpy as np

POOLS = ("mean", "max", "attention")
OUTSIZED = 3.0  # times the mean norm of the other tokens


def first_counted(norms: np.ndarray) -> int:
    """1 where a text's first token is so large that it would be all that is pooled, and else 0."""
    return int(len(norms) > 1 and norms[0] > OUTSIZED * norms[1:].mean())


def running(units: np.ndarray, pool: str) -> np.ndarray:
    """`[unit, token]` pooled over each text so far, so that the last column is the whole text's.

    Under attention, the second half of the units are the logits of the first half's weights.
    """
    units = units.astype(float)
    if pool == "max":
        return np.maximum.accumulate(units, axis=1)
    if pool == "mean":
        return units.cumsum(1) / np.arange(1, units.shape[1] + 1)
    values, logits = np.split(units, 2)
    floor = values.min(1, keepdims=True) - 1  # so that every term has a logarithm
    above, total = (
        np.logaddexp.accumulate(x, axis=1) for x in (logits + np.log(values - floor), logits)
    )
    return floor + np.exp(above - total)


def contributions(units: np.ndarray, pool: str) -> np.ndarray:
    """`[token]`, of a probe with one output: each token's score, times any attention on it."""
    if pool != "attention":
        return units[0]
    weights = np.exp(units[1] - units[1].max())
    return units[0] * weights / weights.sum()
