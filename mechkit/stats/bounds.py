"""How much accuracy an intervention can have cost."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from mechkit.stats.groups import group_codes


def loss_bounds(
    before: ArrayLike, after: ArrayLike, groups: ArrayLike, *, level: float = 0.05
) -> tuple[float, float]:
    """Bounds on accuracy before minus after, each one-sided at `level`.

    They invert Tango's score test for paired proportions, which stays open when nothing flips,
    where a bootstrap gives [0, 0]. Rows of a group are counted as if they always moved together.
    """
    from scipy.optimize import brentq

    was, now = np.asarray(before, dtype=bool), np.asarray(after, dtype=bool)
    sizes = np.bincount(group_codes(groups))
    units = sizes.sum() ** 2 / (sizes**2).sum()
    lost, gained = np.mean(was & ~now), np.mean(~was & now)
    observed = float(lost - gained)

    def excess(loss: float) -> float:
        """Positive where the test rejects `loss`."""
        slope = (2 - observed) * loss - lost - gained
        # The likeliest share of gains, were the true loss this.
        gain = (np.sqrt(max(slope**2 + 8 * gained * loss * (1 - loss), 0)) - slope) / 4
        variance = max(2 * gain + loss * (1 - loss), 0) / units
        return abs(observed - loss) - ndtri(1 - level) * np.sqrt(variance)

    def bound(limit: float) -> float:
        # The variance can vanish at the observed loss itself, so start just beside it.
        return limit if observed == limit else brentq(excess, observed + 1e-12 * limit, limit)

    return bound(-1.0), bound(1.0)
