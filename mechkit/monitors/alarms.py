"""What a monitor makes of new texts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from mechkit.figures.chart import Passage, Passages
from mechkit.figures.text import visible_token
from mechkit.figures.text_page import document, fragment
from mechkit.messages import counted
from mechkit.results import Chart, Result, text_table

IN_A_NOTEBOOK = 20
DRAWN, AROUND = 6, 45  # texts in a figure, and tokens on each side of their highest


@dataclass(frozen=True, kw_only=True, eq=False)
class Alarms(Result):
    """`table` has each text's `score` and whether it is `flagged`.

    Only a text that is `covered` has a `threshold`: enough controls are as long, in its format.
    `position` is that of the token which counted most, and `excerpt` the text around it.
    """

    kind: ClassVar[str] = "alarms"
    shown: tuple[Passage, ...]  # the flagged texts and the highest others, token by token
    limits: tuple[float, ...] = ()  # the threshold of each; without them, the monitor's own

    def _summary(self) -> str:
        flagged = self.table[self.table["flagged"]].nlargest(10, "score")
        listed = flagged.assign(excerpt=flagged["excerpt"].map(visible_token).str.replace("␣", " "))
        shown = text_table(listed.drop(columns=["flagged", "covered"], errors="ignore"))
        return f"{self._caption()}\n{shown}" if len(flagged) else self._caption()

    def chart(self) -> Chart:
        return self._chart(DRAWN, _shortened)

    def page(self, chart: Chart) -> str:
        """The flagged texts whole, as text."""
        whole = self._chart(len(self.shown))
        own = chart.caption != self.chart().caption
        return document(Chart(whole.panels, chart.title, chart.caption if own else whole.caption))

    def _repr_html_(self) -> str:
        return fragment(self._chart(IN_A_NOTEBOOK))

    def _chart(self, count: int, cut: Callable[[Passage], Passage] = lambda whole: whole) -> Chart:
        passages, limits = list(map(cut, self.shown[:count])), iter(self.limits)
        if self.manifest["pool"] == "attention":  # a text's score is the sum of its tokens'
            label, how = "attention times score", "Colour is a token's part of the text's score."
            values = np.concatenate([np.asarray(one.values, dtype=float) for one in passages])
            ends = np.nanmedian(values), np.nanmax(values)
        else:
            label, how = "score above the threshold", "Only tokens above the threshold have colour."
            passages = [_above(one, next(limits, self.manifest["threshold"])) for one in passages]
            top = max(np.nan_to_num(one.values).max() for one in passages) or 1.0
            ends = -top / 3, top  # so that a token which barely passes still shows
        panel = Passages.of(passages, label=label, scale="sequential", limits=ends)
        shown = f"This shows {counted(len(passages), 'text')}, the flagged first."
        title = f"Monitor for {self.manifest['target']}"
        return Chart([panel], title, f"{self._caption()} {shown} {how}")

    def _caption(self) -> str:
        flagged, covered = self.table["flagged"], self.table.get("covered")
        if covered is None:  # format 1
            covered = self.table["tokens"] <= self.manifest["longest_control"]
        sentences = [f"{flagged.sum():,} of {len(flagged):,} texts are flagged."]
        if covered.any():
            bound = self.manifest["bound"]
            sentences.append(f"On text like the controls, at most {bound:.2%} are false alarms.")
        if not covered.all():
            sentences.append(
                f"No bound holds for the {(~covered).sum():,} that are not covered by the controls."
            )
        return " ".join(sentences)


def _above(passage: Passage, threshold: float) -> Passage:
    scores = np.asarray(passage.values, dtype=float)
    said = ["left out" if np.isnan(score) else f"score {score:.4g}" for score in scores]
    over = np.where(scores > threshold, scores - threshold, np.nan)
    return replace(passage, values=over, hover=said)


def _shortened(passage: Passage) -> Passage:
    first = max(0, (passage.marked or 0) - AROUND)
    part = slice(first, first + 2 * AROUND)
    return Passage(
        passage.tokens[part],
        np.asarray(passage.values)[part],
        passage.note,
        (passage.marked or 0) - first,
    )
