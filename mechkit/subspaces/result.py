"""The result of `mk.subspace`."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.data.splits import nothing_seen
from mechkit.interchange import captions
from mechkit.interchange.effects import RAW, as_shown, without_blanks
from mechkit.messages import MechkitError
from mechkit.results import Axis, Bars, Chart, Direction, Lines, Result, Series, text_table
from mechkit.stats import Judged, Verdict
from mechkit.subspaces.evidence import SubspaceEvidence


@dataclass(frozen=True, kw_only=True, eq=False)
class Subspace(Result, Judged):
    """A learned subspace and the verdict on it.

    `table` has a row for each layer, position and rank that was tried: the effect by which it was
    compared (`tune`), and on the test pairs its `effect` and that of the `whole` site.
    """

    kind: ClassVar[str] = "subspace"
    headline: ClassVar[tuple[str, ...]] = ("effect",)
    site: str
    layer: int
    position: str
    basis: np.ndarray  # [rank, width], orthonormal
    lengths: np.ndarray  # [rank]: how far the pairs typically lie apart along each
    evidence: SubspaceEvidence
    comparisons: pd.DataFrame  # swap, effect, low, high, accuracy; the first row is the subspace
    test: np.ndarray  # the rows of the test pairs
    model: dict[str, Any]
    seen: np.ndarray = field(
        default_factory=nothing_seen
    )  # digests of the pairs that it was fitted on

    @property
    def effect(self) -> float:
        """The share of the gap that swapping these coordinates restores, on the test pairs."""
        return self.evidence.effect

    @property
    def accuracy(self) -> float:
        """Interchange accuracy: the share of test pairs whose answer follows the swap."""
        return float(self.comparisons["accuracy"].iloc[0])

    @property
    def verdict(self) -> Verdict:
        return self.evidence.verdict

    def direction(self, index: int = 0) -> Direction:
        """One row of the basis, for any edit. It is as long as a typical swap along it."""
        if not -len(self.basis) <= index < len(self.basis):
            raise MechkitError(f"The directions are 0 to {len(self.basis) - 1}, not {index}.")
        named = self.position in ("last", "all") or self.position.lstrip("-").isdigit()
        direction = Direction.of(
            self.basis[index] * self.lengths[index],
            site=self.site,
            layer=self.layer,
            position=self.position if named else f"span:{self.position}",
            model=self.model,
            method="learned subspace",
        )
        return replace(direction, seen=self.seen)

    def _summary(self) -> str:
        lines = [self._verdict(), self._caption(), text_table(without_blanks(self.comparisons))]
        if len(self.table) > 1:
            best = without_blanks(self.table).drop(columns="site").nlargest(8, "tune")
            lines += ["", text_table(best.sort_index())]
        return "\n".join(lines)

    def chart(self) -> Chart:
        swaps, table = as_shown(self.comparisons), as_shown(self.table)
        y = Axis(f"{self._unit} on test pairs")
        bars = Series(y=swaps["effect"], low=swaps["low"], high=swaps["high"])
        panels: list[Any] = [
            Bars([bars], x=Axis(ticks=list(swaps["swap"])), y=y, title="The chosen place")
        ]
        if self.table["layer"].nunique() > 1:
            lines = [
                Series(
                    name=f"rank {rank} at {at}",
                    x=t["layer"],
                    y=t["effect"],
                    low=t["low"],
                    high=t["high"],
                )
                for (at, rank), t in table.groupby(["position", "rank"], sort=False)
            ]
            lines += [
                Series(name="the whole site", x=t["layer"], y=t["whole"], muted=True)
                for _, t in table.drop_duplicates(["layer", "position"]).groupby("position")
            ]
            panels.insert(0, Lines(lines, x=Axis("layer"), y=y, title="Every layer"))
        return Chart(panels, "A learned subspace", f"{self._verdict()} {self._caption()}")

    @property
    def _unit(self) -> str:
        return "raw effect" if self.evidence.no_gap else "effect"

    def _upgraded(self, stored_format: int) -> "Subspace":
        """Format 1 kept less evidence, and raw effects as shares."""
        if stored_format >= 2:
            return self
        if not self.evidence.no_gap:
            first, whole = self.comparisons.iloc[0], self.comparisons["effect"][1]
            evidence = replace(self.evidence, low=first["low"], high=first["high"], whole=whole)
            return replace(self, evidence=evidence)

        def moved(table: pd.DataFrame) -> pd.DataFrame:
            names = table.columns.intersection(["effect", "low", "high", "whole"])
            return table.join(table[names].add_prefix(RAW)).assign(**dict.fromkeys(names, np.nan))

        tables = {"table": moved(self.table), "comparisons": moved(self.comparisons)}
        return replace(self, **tables, evidence=replace(self.evidence, effect=np.nan))

    def _verdict(self) -> str:
        first = as_shown(self.comparisons).iloc[0]
        return (
            f"Rank {len(self.basis)} at {self.site}, layer {self.layer}, position {self.position}: "
            f"{self._unit} {first['effect']:z.2f} ({first['low']:z.2f} to {first['high']:z.2f}), "
            f"and the answer follows in {self.accuracy:.0%} of test pairs. {self.verdict}"
        )

    def _caption(self) -> str:
        settings = self.manifest
        scale = (
            "With no gap to share, there are only raw effects, in the metric's own units."
            if self.evidence.no_gap
            else "An effect of 1 is the whole gap."
        )
        best = " Of each control, the best is shown." if len(self.evidence.random) else ""
        return (
            f"{captions.measured(settings, settings['metric'][0])} It was fitted and chosen on "
            f"{settings['pairs'] - len(self.test)} pairs, and tested on the other "
            f"{len(self.test)}. Coordinates go from the clean run into "
            f"{captions.corrupted_by(settings)}. {scale}{best}"
        )
