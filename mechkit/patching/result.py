"""The result of `mk.patch`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from mechkit.interchange.effects import largest_first
from mechkit.messages import MechkitError
from mechkit.patching.cell_effects import CellEffects
from mechkit.results import Axis, Chart

SHOWN = 20  # bars, of a map that has too many cells to draw


@dataclass(frozen=True, kw_only=True, eq=False)
class PatchMap(CellEffects):
    """The effect of patching each cell. A cell is named by its labels, as in `(9, 14)`.

    Beside the effect and its inference, `table` has `pairs` (how many have such a token) and, for
    the cells where they were run, `mismatched` (other groups' donors) and `exact` (for estimates).
    Where clean is not clearly above corrupt these are NaN, beside `raw_effect` and its like.
    """

    kind: ClassVar[str] = "patch_map"

    def explore(self) -> Any:
        """A widget for Jupyter: hover, click, and patch a selection live."""
        from mechkit.patching.widget import Explorer

        return Explorer(self)


@dataclass(frozen=True, kw_only=True, eq=False)
class UnitMap(PatchMap):
    """The effect of patching each neuron, or each dimension of another site."""

    kind: ClassVar[str] = "unit_map"
    resampled: ClassVar[int | None] = 512  # the rest have Student's interval

    def explore(self) -> Any:
        """There is none for units."""
        raise MechkitError("The explorer shows tokens and heads. Use .plot() for units.")

    def chart(self) -> Chart:
        top = largest_first(self.table).head(SHOWN)
        names = [f"{row.layer}.{row.unit}" for row in top.itertuples()]
        return self._bars(top, Axis(f"layer.unit: the largest of {len(self.table):,}", ticks=names))
