"""What makes an item a success: its margin, or the user's metric, is above zero."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mechkit.behavior import Items, Scores, measure
from mechkit.behavior.measuring import margins_only
from mechkit.behavior.readouts import Readouts
from mechkit.hooks import Edit, HookedModel
from mechkit.steering.search import Marks

EditSets = Sequence[Sequence[Edit]]


@dataclass(frozen=True)
class Yardstick:
    model: HookedModel
    rule: str
    metric: Readouts = field(default_factory=Readouts)  # of one metric at most

    def values(self, items: Items, sets: EditSets) -> np.ndarray:
        """`[set, row]`, at the least cost."""
        own = self.metric.read(self.model, items, sets)
        return next(iter(own.values())) if own else margins_only(self.model, items, sets, self.rule)

    def marks(self, items: Items, sets: EditSets) -> Marks:
        return self.scored(items, sets, 0, {}, 0)[0]

    def scored(
        self, items: Items, sets: EditSets, count: int, manifest: dict[str, Any], seed: int
    ) -> tuple[Marks, list[Scores]]:
        """The marks of all the sets, and the full scores of the first `count`."""
        own = self.metric.read(self.model, items, sets)
        measured = measure(self.model, items, sets) if items.wrongs else None
        values = measured.margin(self.rule) if measured and not own else next(iter(own.values()))
        scores = [
            Scores.of(
                items,
                measured and measured[index],
                manifest,
                self.rule,
                seed,
                {name: column[index] for name, column in own.items()},
            )
            for index in range(count)
        ]
        return Marks(values, measured.top1 if measured else np.zeros(values.shape, bool)), scores
