"""What an intervention did, and how it stands against its controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from mechkit.behavior import Confusion
from mechkit.hooks import Edit
from mechkit.results import (
    Axis,
    Bars,
    Chart,
    Direction,
    Lines,
    Reference,
    Result,
    Scatter,
    Series,
    text_table,
)
from mechkit.results.chart import Panel
from mechkit.steering.evidence import Evidence


@dataclass(frozen=True, eq=False)
class Candidate:
    """Edits that are made together, under a name for tables and figures."""

    name: str
    edits: Sequence[Edit]


@dataclass(frozen=True, kw_only=True, eq=False)
class Outcome(Result):
    """`table` is the judged items, with `margin`, `correct` and `top1` before and after.

    `chosen` and `evidence` are None where every candidate lowered top-1 accuracy on tune.
    """

    kind: ClassVar[str] = "outcome"
    chosen: Candidate | None
    evidence: Evidence | None
    confusion: Confusion
    by_side: dict[str, Confusion]
    metrics: pd.DataFrame  # metric, then before and after, each with _low and _high
    dose: pd.DataFrame  # a row for each multiple of the edit; -1 is the negated direction
    candidates: pd.DataFrame  # how each did on tune; empty if nothing was chosen there

    @property
    def edits(self) -> list[Edit]:
        """The edits that were judged, ready for `mk.generate`, `mk.score` or `mk.capture`."""
        return list(self.chosen.edits) if self.chosen else []

    @property
    def direction(self) -> Direction | None:
        """The direction of the first of them."""
        return self.edits[0].direction if self.chosen else None

    def summary(self) -> str:
        if self.evidence is None:
            best = self.candidates.sort_values("top1", ascending=False, kind="stable")
            return f"{self._caption()}\n{text_table(best, rows=10)}"
        lines = [self._caption(), f"It {self.confusion}."]
        lines += [f'  Side "{side}": {confusion}.' for side, confusion in self.by_side.items()]
        lines += [text_table(self.metrics[["metric", "before", "after"]]), self._verdict()]
        for negated in self.dose[self.dose["dose"] == -1].itertuples():
            lines.append(f"Negated, it gives {negated.net:+d}.")
        top1 = self.metrics.set_index("metric").loc["top1"]
        if top1["after"] < top1["before"]:
            lines.append("Top-1 accuracy fell: the forced choice hides damage.")
        return "\n".join(lines)

    def chart(self) -> Chart:
        panels: list[Panel] = []
        if self.evidence is not None:
            panels += [self.confusion.panel("Confusion table"), _placebo_panel(self.evidence)]
        if len(self.dose):
            panels.append(_dose_panel(self.dose))
        if len(self.candidates):
            panels.append(_tune_panel(self.candidates))
        band = "The grey band spans the placebos tried at every dose." * (len(self.dose) > 0)
        caption = " ".join(filter(None, [self._caption(), self._verdict(), band]))
        return Chart(panels, "Intervention", caption)

    def _verdict(self) -> str:
        if self.evidence is None:
            return ""
        if 0.5 ** (groups := self.manifest["judged_groups"]) > self.evidence.level:
            return f"Cannot be tested: no outcome on {groups} groups would pass. Add items."
        return f"{'S' if self.evidence.supported else 'Not s'}upported. {self.evidence.reason}"

    def _caption(self) -> str:
        model, tuned = self.manifest["model"]["name"], self.manifest["tune_rows"]
        if self.chosen is None:
            return (
                f"{model}: all {len(self.candidates)} settings lower top-1 accuracy on {tuned:,} "
                "tune items, so none was judged. Try smaller strengths or other layers."
            )
        how = f"chosen of {len(self.candidates)}" if len(self.candidates) else "fitted"
        split = f"{how} on {tuned:,} tune items and " if tuned else ""
        return (
            f"{model}: {self.chosen.name}, {split}judged on {len(self.table):,} "
            f"{'test ' * bool(tuned)}items in {self.manifest['judged_groups']:,} groups."
        )


def _placebo_panel(evidence: Evidence) -> Bars:
    nets = np.sort(evidence.placebo_nets)[::-1]
    bars = [
        Series(x=np.arange(len(nets)) + 1, y=nets, name="placebos", muted=True),
        Series(x=[0], y=[evidence.net], name="the edit"),
    ]
    offset = [] if evidence.offset_net is None else [Reference(evidence.offset_net, "offset")]
    x, y = Axis("placebos, best first"), Axis("net corrections")
    return Bars(bars, x=x, y=y, title="Against placebos", references=offset)


def _dose_panel(dose: pd.DataFrame) -> Lines:
    band = {"low": dose["placebo_low"], "high": dose["placebo_high"]}
    lines = [
        Series(x=dose["dose"], y=dose["placebo_mean"], name="placebos", muted=True, **band),
        Series(x=dose["dose"], y=dose["net"], name="the edit"),
    ]
    x, y = Axis("multiple of the edit"), Axis("net corrections")
    return Lines(lines, x=x, y=y, title="Dose and response")


def _tune_panel(candidates: pd.DataFrame) -> Scatter:
    clouds = [
        Series(
            x=rows["top1_change"],
            y=rows["net"],
            hover=rows["name"],
            name="the edit" if chosen else "other settings",
        )
        for chosen, rows in candidates.groupby("chosen")
    ]
    x, y = Axis("change in top-1 accuracy"), Axis("net corrections")
    return Scatter(clouds, x=x, y=y, title="Settings on tune", references=[Reference(0, axis="x")])
