"""The verdict on a circuit, as a pure function of what was measured on the test pairs."""

from dataclasses import dataclass

import numpy as np

from mechkit.stats import rank_p

RANDOM_CIRCUITS = 39
FEWEST_GROUPS = 5  # fewer cannot show how far faithfulness varies
MARGIN = 0.2  # how far from 1 the interval of faithfulness may reach


@dataclass(frozen=True, kw_only=True, eq=False)
class CircuitEvidence:
    """A circuit's faithfulness on pairs that did not choose it, and that of random circuits."""

    faithfulness: float
    low: float
    high: float
    random: np.ndarray
    groups: int  # of the test pairs

    @property
    def p(self) -> float:
        """Its rank among the random circuits, by closeness to 1. A tie counts against it."""
        return rank_p(-abs(1 - self.faithfulness) - 1e-4, -abs(1 - self.random))

    @property
    def supported(self) -> bool:
        """Whether its interval lies within 0.2 of 1, and it is closer than every random circuit."""
        return self.groups >= FEWEST_GROUPS and self._close and not self._as_good

    @property
    def reason(self) -> str:
        """The verdict in a sentence."""
        if self.groups < FEWEST_GROUPS:
            return (
                f"It cannot be tested on {self.groups} held-out groups, where its faithfulness is "
                f"{self.faithfulness:z.2f}. Give at least {2 * FEWEST_GROUPS} independent pairs."
            )
        count, best = len(self.random), min(self.random, key=lambda value: abs(1 - value))
        beaten = f"{self._as_good} of {count} random circuits of its size do as well"
        if not self._as_good:
            beaten = f"it beats all {count} random circuits of its size, whose best is {best:z.2f}"
        wide = abs(1 - self.faithfulness) < MARGIN and not self._close
        return (
            f"On held-out pairs its faithfulness is {self.faithfulness:z.2f} ({self.low:z.2f} to "
            f"{self.high:z.2f}), {'not shown to be ' * (not self._close)}within {MARGIN} of 1, and "
            f"{beaten}.{' More pairs would narrow the interval.' * wide}"
        )

    @property
    def _close(self) -> bool:
        return bool(self.low >= 1 - MARGIN and self.high <= 1 + MARGIN)

    @property
    def _as_good(self) -> int:
        return round(self.p * (1 + len(self.random))) - 1
