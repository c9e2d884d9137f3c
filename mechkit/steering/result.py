"""What an intervention did, and how it stands against its controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.behavior.confusion import Confusion
from mechkit.figures.chart import Panel
from mechkit.hooks import Edit
from mechkit.hooks.binding import Together
from mechkit.messages import counted, told_apart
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
from mechkit.stats import Check, Judged, Verdict
from mechkit.steering.baseline import PromptBaseline
from mechkit.steering.evidence import COUNTED, Evidence


@dataclass(frozen=True, eq=False)
class Candidate:
    """Edits that are made together, under a name for tables and figures."""

    name: str
    edits: Sequence[Edit]


@dataclass(frozen=True, kw_only=True, eq=False)
class Outcome(Result, Judged):
    """`table` is the judged items, with `margin`, `correct` and `top1` before and after.

    Where generated text is judged, it has the `response` and its score in their place.
    `chosen` and `evidence` are None where every candidate lowered top-1 accuracy on tune.
    """

    kind: ClassVar[str] = "outcome"
    chosen: Candidate | None
    evidence: Evidence | None
    confusion: Confusion
    by_side: dict[str, Confusion]
    metrics: pd.DataFrame  # metric, then before and after, each with _low and _high
    dose: pd.DataFrame  # a row for each multiple of the edit; -1 is the negated direction
    candidates: pd.DataFrame  # how each did on the tune `rows` that it saw; empty without a search
    baseline: PromptBaseline | None = None  # against a prompt; no part of the verdict

    @property
    def verdict(self) -> Verdict:
        if self.evidence is None:
            text = "The best settings all lower top-1 accuracy on the tune rows."
            return Verdict((Check("top-1", "failed", text),))
        return self.evidence.verdict

    @property
    def edits(self) -> list[Edit]:
        """The edits that were judged, ready for `mk.generate`, `mk.score` or `mk.capture`."""
        return Together(self.chosen.edits if self.chosen else ())

    @property
    def direction(self) -> Direction | None:
        """The direction of the first of them, if it has one."""
        return getattr(self.edits[0], "direction", None) if self.chosen else None

    @property
    def warnings(self) -> list[str]:
        if self.evidence is None:
            return []
        found = []
        if outcome := self.manifest.get("outcome"):
            found += self._of_replies(outcome)
        if (name := self.manifest.get("metric")) and self.table["correct_before"].nunique() == 1:
            found.append(
                f'An item is a success where "{name}" is above '
                f"{self.manifest.get('success_above', 0):g}, and unedited they all lie on one "
                "side of that. If success begins elsewhere, give a function that subtracts your "
                "threshold."
            )
        fallen = self.metrics.query("metric == 'top1' and after < before")
        for top1 in fallen.to_dict("records") if self.evidence.expect == "corrects" else ():
            before, after = told_apart(top1["before"], top1["after"])
            found.append(
                f"Top-1 accuracy fell from {before} to {after}"
                + (": the forced choice hides damage." if self.confusion.net >= 0 else ".")
            )
        last = self.manifest["model"]["layers"] - 1
        places = {(edit["site"], edit["layer"]) for edit in self.manifest["edits"]}
        if all(site == "final_norm" or layer in (last, -1) for site, layer in places):
            found.append("The edit sits at the last layer, where it acts as a bias on the logits.")
        if len(self.candidates) > 1 and "rules" not in self.manifest:
            found.append(
                "Rules 1 judged this: the edit was chosen among several and its placebos were "
                "not, so luck can pass. Run it again."
            )
        return found

    def _of_replies(self, outcome: dict[str, Any]) -> list[str]:
        name, found = outcome["name"], []
        values = self.table[[f"{name}_before", f"{name}_after"]]
        if self.table["correct_before"].nunique() == 1 and not values.isin([0, 1]).all(axis=None):
            found.append(
                f'A reply is a success where "{name}" is above {outcome["threshold"]:g}, and '
                "unedited they all lie on one side of that. Set threshold to where success begins."
            )
        if ruined := int(np.sum(self.table.get("ruined", 0))):
            found.append(
                f"The edit ruins {ruined:,} of the {len(self.table):,} replies: they are empty, "
                "repeat themselves, or read as noise to the unedited model. They count as "
                "unchanged."
            )
        if unknown := int(values.isna().any(axis=1).sum()):
            found.append(
                f'"{name}" has no value for {counted(unknown, "item")}, before the edit or after '
                "it. They "
                "count as unchanged."
            )
        return found

    def _summary(self) -> str:
        if self.evidence is None:
            best = self.candidates.sort_values("top1", ascending=False, kind="stable")
            return f"{self._caption()}\n{text_table(best, rows=10)}"
        lines = [self._caption(), f"It {self.confusion}."]
        lines += [f'  Side "{side}": {confusion}.' for side, confusion in self.by_side.items()]
        lines += [text_table(self.metrics[["metric", "before", "after"]]), str(self.verdict)]
        for negated in self.dose[self.dose["dose"] == -1].itertuples():
            lines.append(f"Negated, it gives {negated.net:+d}.")
        return "\n".join([*lines, *self._against_prompt])

    @property
    def _against_prompt(self) -> list[str]:
        return [f"Against a prompt: {self.baseline.reason}"] if self.baseline else []

    def chart(self) -> Chart:
        panels: list[Panel] = []
        counted = COUNTED[self.manifest.get("expect", "corrects")]
        if self.evidence is not None:
            panels += [self.confusion.panel("Confusion table"), placebo_panel(self.evidence)]
        if len(self.dose):
            panels.append(dose_panel(self.dose, counted))
        if len(self.candidates):
            panels.append(_tune_panel(self.candidates, self.manifest["tune_rows"], counted))
        parts = [
            self._caption(),
            str(self.verdict),
            *self._against_prompt,
            *self.warnings,
            self.dose_caption,
        ]
        return Chart(panels, "Intervention", " ".join(filter(None, parts)))

    @property
    def dose_caption(self) -> str:
        """What the plot of doses shows, since its numbers differ from the verdict's."""
        if self.chosen is None or not len(self.dose):
            return ""
        return (
            f'A dose of 1 is the edit that was judged, "{self.chosen.name}". The grey band spans '
            f"only {self.manifest.get('dose_placebos', 8)} of the {self.manifest['placebos']} "
            "placebos, since each is run again at every dose."
        )

    def _caption(self) -> str:
        model, tuned = self.manifest["model"]["name"], self.manifest["tune_rows"]
        if self.chosen is None:
            return (
                f"{model}: the best of {len(self.candidates)} settings all lower top-1 accuracy on "
                f"{tuned:,} tune items, so none was judged. Try smaller strengths or other layers."
            )
        how = f"chosen of {len(self.candidates)}" if len(self.candidates) else "fitted"
        split = f"{how} on {tuned:,} tune items and " if tuned else ""
        return (
            f"{model}: {self.chosen.name}, {split}judged on "
            f"{counted(len(self.table), 'test item' if tuned else 'item')} in "
            f"{counted(self.manifest['judged_groups'], 'group')}."
        )


def placebo_panel(evidence: Evidence) -> Bars:
    nets = np.sort(evidence.placebo_nets)[::-1]
    bars = [
        Series(x=np.arange(len(nets)) + 1, y=nets, name="placebos", muted=True),
        Series(x=[0], y=[evidence.net], name="the edit"),
    ]
    offset = [] if evidence.offset_net is None else [Reference(evidence.offset_net, "offset")]
    x, y = Axis("placebos, best first"), Axis(f"net {COUNTED[evidence.expect]}")
    return Bars(bars, x=x, y=y, title="Against placebos", references=offset)


def dose_panel(dose: pd.DataFrame, counted: str) -> Lines:
    band = {"low": dose["placebo_low"], "high": dose["placebo_high"]}
    lines = [
        Series(x=dose["dose"], y=dose["placebo_mean"], name="placebos", muted=True, **band),
        Series(x=dose["dose"], y=dose["net"], name="the edit"),
    ]
    x, y = Axis("dose: multiple of the edit"), Axis(f"net {counted}")
    return Lines(lines, x=x, y=y, title="Dose and response")


def _tune_panel(candidates: pd.DataFrame, tuned: int, counted: str) -> Scatter:
    seen = candidates.get("rows", pd.Series(tuned, candidates.index))
    fates = np.select([candidates["chosen"], seen < tuned], ["the edit", "dropped early"], "others")
    clouds = [
        Series(
            x=rows["top1_change"],
            y=rows["net"] / seen[rows.index],
            hover=rows["name"],
            name=str(fate),
            muted=fate == "dropped early",
        )
        for fate, rows in candidates.groupby(fates)
    ]
    x, y = Axis("change in top-1 accuracy"), Axis(f"net {counted} an item")
    return Scatter(clouds, x=x, y=y, title="Settings on tune", references=[Reference(0, axis="x")])
