"""What an intervention did to each item's success."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mechkit.results import Axis, Heatmap


@dataclass(frozen=True)
class Confusion:
    """How an intervention moved items between failure and success."""

    corrected: int
    disrupted: int
    uncorrected: int
    preserved: int

    @classmethod
    def of(cls, before: ArrayLike, after: ArrayLike) -> "Confusion":
        """Count from each item's success without the intervention and with it."""
        was, now = np.asarray(before, dtype=bool), np.asarray(after, dtype=bool)
        return cls(*(int(cell.sum()) for cell in (~was & now, was & ~now, ~was & ~now, was & now)))

    @property
    def net(self) -> int:
        """Corrected minus disrupted."""
        return self.corrected - self.disrupted

    def __str__(self) -> str:
        return (
            f"corrected {self.corrected} of {self.corrected + self.uncorrected} failures, "
            f"disrupted {self.disrupted} of {self.disrupted + self.preserved} successes"
        )

    def panel(self, title: str = "") -> Heatmap:
        """The two-by-two table as a panel of a chart."""
        names = [["uncorrected", "corrected"], ["disrupted", "preserved"]]
        return Heatmap(
            np.array([[getattr(self, name) for name in row] for row in names], dtype=float),
            x=Axis("after", ticks=["failure", "success"]),
            y=Axis("before", ticks=["failure", "success"]),
            title=title,
            label="items",
            scale="sequential",
            text=[[f"{getattr(self, name)}\n{name}" for name in row] for row in names],
        )
