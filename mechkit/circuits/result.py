"""The result of `mk.circuit`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from mechkit.circuits.diagram import diagram
from mechkit.circuits.evidence import CircuitEvidence
from mechkit.circuits.faithfulness import SCALE
from mechkit.circuits.patch_edges import EdgeMap, scored_by
from mechkit.data.splits import nothing_seen
from mechkit.interchange import captions
from mechkit.results import Axis, Chart, Lines, Reference, Result, Series, text_table
from mechkit.stats import Estimate, Judged, Verdict


@dataclass(frozen=True, kw_only=True, eq=False)
class Circuit(Result, Judged):
    """A set of edges and the verdict on it.

    `table` has each edge's effect on the pairs that chose it, and how often it `recurs` when
    those are resampled. All else is measured on the other pairs, whose rows are `test`.
    """

    kind: ClassVar[str] = "circuit"
    headline: ClassVar[tuple[str, ...]] = ("faithfulness", "cpr", "cmd")
    evidence: CircuitEvidence
    without: Estimate  # the faithfulness of all other edges
    curve: pd.DataFrame  # ranking, share, edges, faithfulness, low, high
    scores: EdgeMap  # of every edge
    test: np.ndarray
    no_areas_because: str = ""  # why `curve` is empty, and `cpr` and `cmd` are NaN
    seen: np.ndarray = field(default_factory=nothing_seen)  # digests of the pairs that chose it

    @property
    def edges(self) -> list[str]:
        """Their names, the largest effect first."""
        return self.table["edge"].tolist()

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The layer and number of each head that writes to an edge of the circuit."""
        writers = self.scores.graph.parse(self.edges)[:, 0]
        count = self.scores.graph.n_heads
        places = {divmod(int(writer) - 1, count + 1) for writer in writers if writer}
        return sorted(place for place in places if place[1] < count)

    @property
    def faithfulness(self) -> float:
        """On the held-out pairs."""
        return self.evidence.faithfulness

    @property
    def verdict(self) -> Verdict:
        return self.evidence.verdict

    @property
    def cpr(self) -> float:
        """MIB's area under faithfulness, with edges ranked by signed effect. Higher is better."""
        return self._area("signed", self.curve["faithfulness"])

    @property
    def cmd(self) -> float:
        """MIB's area between faithfulness and 1, with edges ranked by size. Lower is better."""
        return self._area("size", abs(1 - self.curve["faithfulness"]))

    def write_graph(self, file: str | Path) -> Path:
        """Write the JSON of EAP-IG and MIB: every edge's score, and whether it is kept."""
        return self.scores.write_graph(file, edges=self.edges)

    def _summary(self) -> str:
        steady = (self.table["recurs"] >= 0.9).sum()
        areas = f"MIB's areas: CPR {self.cpr:.3f}, CMD {self.cmd:.3f}."
        if self.no_areas_because:
            areas = f"There is no CPR or CMD: {self.no_areas_because}."
        return (
            f"{self._verdict()}\nWith the circuit removed and all else kept, faithfulness is "
            f"{self.without:z.2f}.\n{steady:,} of its edges recur in at least "
            f"90% of resamples. {areas}\n"
            f"{self._caption()}\nThe largest effects:\n{text_table(self.table.head(10))}"
        )

    def chart(self) -> Chart:
        picture, how = diagram(self.scores.graph, self.table, "The circuit")
        series = [
            Series(
                name=name,
                x=100 * rows["share"],
                y=rows["faithfulness"],
                low=rows["low"],
                high=rows["high"],
            )
            for name, ranking in (("ranked by size", "size"), ("by signed effect", "signed"))
            for rows in [self.curve[self.curve["ranking"] == ranking]]
        ]
        curve = Lines(
            series,
            x=Axis("% of all edges, before pruning", log=True),
            y=Axis("faithfulness"),
            title="Circuits of other sizes, on held-out pairs",
            references=[Reference(1.0)],
        )
        panels = [picture] if self.no_areas_because else [picture, curve]
        return Chart(panels, caption=f"{self._verdict()} {self._caption()} {how}")

    def _area(self, ranking: str, heights: pd.Series) -> float:
        if self.no_areas_because:
            return np.nan
        rows = self.curve["ranking"] == ranking
        return float(np.trapezoid(heights[rows], self.curve["share"][rows]))

    def _verdict(self) -> str:
        return (
            f"A circuit of {len(self.table):,} of {len(self.scores.table):,} edges, with "
            f"{len(self.heads)} heads. {self.verdict}"
        )

    def _caption(self) -> str:
        settings, tuned = self.manifest, self.manifest["pairs"] - len(self.test)
        chosen = f"Edges were chosen on {tuned} pairs, by {scored_by(settings)}"
        if settings["given"] or settings.get("given_scores"):
            how = "were given" if settings["given"] else "are ranked by the scores that were given"
            chosen = f"The edges {how}. Effects are {scored_by(settings)}, on {tuned} pairs"
        return (
            f"{captions.measured(settings, self.scores.metric)} {chosen}; the other "
            f"{len(self.test)} were held out. Edges outside a circuit take their values from "
            f"{captions.corrupted_by(settings)}. {SCALE}"
        )
