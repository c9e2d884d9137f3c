"""The result of `mk.monitor`."""

import heapq
from dataclasses import dataclass, field
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.items import Items
from mechkit.data import Prompter
from mechkit.data.spelling import Speller
from mechkit.data.task import corpus_of
from mechkit.figures.chart import Passage
from mechkit.hooks import HookedModel, load
from mechkit.messages import MechkitError
from mechkit.monitors.alarms import Alarms
from mechkit.monitors.live import Live
from mechkit.monitors.scores import PlacedProbe, reframed, scores, texts_of
from mechkit.monitors.threshold import at_length, longest_covered, note_uncovered
from mechkit.options import InheritedFraming
from mechkit.probes.readings import check_model
from mechkit.probes.token_reader import reader_of
from mechkit.results import (
    Axis,
    Chart,
    Lines,
    Reference,
    Result,
    Scatter,
    Series,
    new_manifest,
    text_table,
)
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress
from mechkit.stats import Check, Estimate, Judged, Verdict

SHOWN, EXCERPT = 20, 5  # texts that are kept token by token; tokens on each side of the highest
MOST_FLAGGED = 1000  # that are kept so too


@dataclass(frozen=True, kw_only=True, eq=False)
class Monitor(Result, Judged):
    """A probe and its threshold. `table` has each control's score."""

    kind: ClassVar[str] = "monitor"
    probe: PlacedProbe
    threshold: float  # for the whole controls; no text that scores under it is flagged
    thresholds: np.ndarray  # for each length in tokens; NaN where too few controls are as long
    running_threshold: float  # for the highest score that a text has on its way, in generation
    bound: float  # on the rate of false alarms, with 95% confidence
    recall: Estimate  # NaN where there were no positive texts
    curves: pd.DataFrame  # false_alarms, recall, precision
    by_length: pd.DataFrame  # shortest, longest, controls, mean_score, alarms, low, high
    false_positives: float  # the rate that was asked for
    target: str
    # How the controls were read, which is how the threshold holds.
    model: dict[str, Any]
    framing: dict[str, Any]
    response: str | None
    chats: tuple[bool, ...] = (False, True)  # whether they were chats, plain texts or both
    unjudged: int = 0  # positive texts that were too long to be flagged
    probe_verdict: Verdict = field(default_factory=lambda: Verdict((Check.unmeasured(),)))

    @property
    def verdict(self) -> Verdict:
        """That of its probe. Recall means little from one that does not beat a bag of words."""
        return self.probe_verdict

    @verb()
    def apply(
        self,
        model: HookedModel | str,
        texts: Any,
        *,
        text: str | None = None,
        response: str | None = None,
        **framing: Unpack[InheritedFraming],
    ) -> Alarms:
        """Score new texts or chats as they stream by. No activation is kept.

        Args:
            model: The model that the probe was fitted on.
            texts: A table, a list, a `.txt` file with a text on each line, or a stream of rows.
            response: The column of replies, if there are any.
        """
        self._check(model := load(model))
        texts, text, framing = corpus_of(texts, text, framing, model.tokenizer)
        prompter = Prompter(model.tokenizer, **{**self.framing, **framing})
        spell, rows, highest = Speller(model.tokenizer), [], list[tuple[Any, ...]]()
        response = response or self.response
        alike = self._framed_alike(prompter) and bool(response) == bool(self.response)
        with progress("Reading texts", None) as advance:
            for some in texts_of(texts, prompter, [self.probe], text, response):
                for one, (found,) in zip(some, scores(model, [self.probe], some), strict=True):
                    (at,), peak = one.positions, int(np.nanargmax(found.by_token))
                    length, limit = self.probe.length_of(one, at), np.nan
                    if alike and one.chat in self.chats:
                        limit = at_length(self.thresholds, length)
                    flagged, tokens = found.score > limit, spell(one.tokens)
                    excerpt = "".join(tokens[max(0, at[peak] - EXCERPT) : at[peak] + EXCERPT + 1])
                    rows.append((one.row, found.score, flagged, at[peak], length, excerpt, limit))
                    note = f"row {one.row}: {found.score:.2f}{', flagged' if flagged else ''}"
                    passage = Passage([tokens[p] for p in at], found.by_token, note, peak)
                    heapq.heappush(highest, (flagged, found.score, -one.row, limit, passage))
                    if len(highest) > (MOST_FLAGGED if highest[0][0] else SHOWN):
                        heapq.heappop(highest)
                    advance(1)
        if not rows:
            raise MechkitError("There is no text to score. Give some that is not blank.")
        table = pd.DataFrame(
            rows, columns=["row", "score", "flagged", "position", "tokens", "excerpt", "threshold"]
        )
        table["covered"] = table["threshold"].notna()
        note_uncovered(table["covered"].tolist())
        made: dict[str, Any] = {"pool": self.probe.readout.pool, "target": self.target}
        made |= {"threshold": self.threshold, "bound": self.bound}
        return Alarms(
            table=table,
            manifest=new_manifest(
                "apply", model=model.describe(), framing=prompter.describe(), **made
            ),
            shown=tuple(passage for *_, passage in sorted(highest, reverse=True)),
            limits=tuple(limit for *_, limit, _ in sorted(highest, reverse=True)),
            notices=tuple(self.warnings),
        )

    def live(self, model: HookedModel, items: Items, rows: np.ndarray, stop: bool) -> Live:
        """What `mk.generate` shows its tokens to, as it continues these `rows` of the items."""
        self._check(model)
        if self.probe.position not in ("all", "response") or not self.probe.readout.pool:
            raise MechkitError(
                f'A probe of the position "{self.probe.position}" cannot follow a reply. Fit one '
                'with pool=, at "all" or "response".'
            )
        alike = self._framed_alike(items.prompter)
        chats = (items.prompter.makes_chat_of(items.contents[row]) for row in rows)
        reach = [self._longest if alike and chat in self.chats else 0 for chat in chats]
        prompts = [items.prompts[row] for row in rows]
        return Live(self.probe, self.running_threshold, prompts, stop, reach)

    def token_reader(self, model: HookedModel) -> Any:
        """The probe, as `mk.highlight` applies it to each token."""
        check_model(model.describe(), self.model)
        probe = self.probe
        return reader_of(probe.site, probe.layer, probe.readout, self.target, self.framing)

    @property
    def warnings(self) -> list[str]:
        if self.supported:
            return []
        return [
            f"The probe is not shown to read {self.target}, so its recall means little. "
            f"{self.reason}"
        ]

    def _summary(self) -> str:
        return (
            f"{self._caption()}\n\nThe controls, by length in tokens:\n{text_table(self.by_length)}"
        )

    def chart(self) -> Chart:
        bins, asked, whole = self.by_length, self.false_positives, (0.0, 1.02)
        ticks = bins["shortest"].astype(str) + "\N{EN DASH}" + bins["longest"].astype(str)
        ticks += [
            f": {round(a * n)} of {n}"
            for a, n in zip(bins["alarms"], bins["controls"], strict=True)
        ]
        panels: list[Any] = [
            Scatter(
                [Series(y=bins["alarms"], low=bins["low"], high=bins["high"])],
                x=Axis("tokens: controls flagged", ticks=list(ticks)),
                y=Axis("share of controls flagged"),
                title="False alarms by length, with 95% intervals",
                references=[Reference(asked, "asked rate")],
            )
        ]
        if len(curves := self.curves):
            roc = Series(x=curves["false_alarms"], y=curves["recall"])
            line = [Reference(asked, "asked rate", axis="x")]
            precision = Series(x=curves["recall"], y=curves["precision"])
            panels[:0] = [
                Lines(
                    [roc],
                    x=Axis("false alarms", log=True),
                    y=Axis("recall", limits=whole),
                    title="ROC",
                    references=line,
                ),
                Lines(
                    [precision],
                    x=Axis("recall", limits=whole),
                    y=Axis("precision", limits=whole),
                    title="Precision and recall",
                ),
            ]
        share = self.manifest["positives"] / (self.manifest["positives"] + len(self.table))
        mix = f" Precision is for text of which {share:.0%} is positive, as here." if share else ""
        return Chart(
            panels, f"Monitor for {self.target}", " ".join([self._caption() + mix, *self.warnings])
        )

    def _caption(self) -> str:
        made, probe = self.manifest, self.probe
        pooled = f", {made['pool']} pooling" if made["pool"] else ""
        found = "Recall is not known: give positives."
        if made["positives"]:
            whose = "of the sweep's positive texts, each scored by a probe that never saw it"
            whose = "positive texts that were given" if made["given"] else whose
            found = f"Recall is {self.recall:.1%}, on {made['positives']:,} {whose}."
        if self.unjudged:
            found += (
                f" {self.unjudged:,} of those count as missed, as too few controls are as long."
            )
        return (
            f"A probe of {probe.site}, layer {probe.layer} of {made['model']['name']}{pooled}. A "
            f"text is flagged if it scores above {self.threshold:.3g}, and above the controls at "
            f"its own length. With 95% confidence, at most {self.bound:.2%} of texts like the "
            f"{self.table['group'].nunique():,} independent controls are flagged. They can judge "
            f"texts of up to {self._longest:,} tokens. {found}"
        )

    @property
    def _longest(self) -> int:
        return longest_covered(self.thresholds)

    def _framed_alike(self, prompter: Prompter) -> bool:
        # `literal` changes no text but one that holds a control token, which it disarms.
        return set(reframed(self.framing, prompter)) <= {"literal"}

    def _check(self, model: HookedModel) -> None:
        check_model(model.describe(), self.model)
        if (given := model.describe()["dtype"]) != (dtype := self.model["dtype"]):
            raise MechkitError(
                f"The threshold was set in {dtype}, and rounding in {given} moves scores across "
                f'it. Load the model with dtype="{dtype}", or set the threshold again in {given}.'
            )
