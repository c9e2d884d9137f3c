"""The result of `mk.trace`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from mechkit.explaining.explanation import PAGES
from mechkit.explaining.tracer_file import tracer_graph
from mechkit.figures.chart import Box, Diagram, Link
from mechkit.figures.text import shorten, visible, visible_token
from mechkit.figures.text_page import document, framed
from mechkit.messages import counted
from mechkit.results import Axis, Chart, Result, Scatter, Series, plain, replace_file, text_table
from mechkit.results.models import model_name
from mechkit.stats import Check, Judged, Verdict, rank_p
from mechkit.stats.significance import beyond_p

NODES_DRAWN, EDGES_DRAWN = 16, 40
ROWS = {"head": 1, "neuron": 2, "feature": 3}  # within a layer
METRIC_NAMES = {"log_probability": "log-probability", "logit_diff": "logit difference"}


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptGraph(Result, Judged):
    """`table` has the nodes, and `edges` what joins them: each with its `estimate` from gradients,
    and the `effect` on the metric of ablating it alone.

    A node such as n3.120@5 is neuron 120 of layer 3 at token 5; h is a head and f a feature.
    `checked` has every node that was ablated, those that work against the answer too. In `sets`,
    set 0 is the graph and the others are random.
    """

    kind: ClassVar[str] = "prompt_graph"
    checked: pd.DataFrame
    edges: pd.DataFrame
    sets: pd.DataFrame
    paraphrases: int
    searched: bool  # whether its nodes were chosen on this prompt
    tokens: list[str]
    ids: list[int]  # of the prompt, and then of the answer
    positions: list[int]  # where nodes may lie
    answer: str
    wrong: str | None
    value: float  # of the metric
    probability: float  # of the answer
    noise_floor: float
    promoted: pd.DataFrame  # the tokens whose logits each node raises and lowers directly
    examples: pd.DataFrame  # of each node, if there was a corpus

    @property
    def verdict(self) -> Verdict:
        """Whether the nodes matter more than random ones of their layers, tokens and sizes."""
        moved = self._moved
        if len(moved) == 1:
            return Verdict.not_testable(
                "Fewer than 39 other sets match these nodes in layer, token and size. Take more "
                "nodes."
            )

        def check(name: str, words: str) -> Check:
            own, others = moved[name][0], moved[name][1:]
            text = (
                f"{words} {own:.2f}, and the best of {len(others)} random sets {others.max():.2f}."
            )
            p = rank_p(own, others)
            holds = own > self.noise_floor and p <= 1 / len(moved)
            return Check.that(name, holds, yes=text, no=text, p=p, closeness=beyond_p(own, others))

        gap = (self.sets["clean"] - self.sets["blank"]).mean()
        verdict = Verdict(
            (
                check("ablated", f"Ablating the {counted(len(self.table), 'node')} costs"),
                check("restored", f"Of the {gap:.2f} that a blank input costs, they bring back"),
            )
        )
        if self.paraphrases:
            return verdict.saying(f"On {counted(self.paraphrases, 'paraphrase')}:")
        chosen = (
            "The nodes were chosen for this effect, so it says only that the effect is "
            "concentrated in them, on this prompt."
        )
        return verdict.saying(after=chosen if self.searched and verdict.supported else "")

    def write_graph(self, file: str | Path) -> Path:
        """Write circuit-tracer's JSON, for its viewer. A link's weight is the exact effect."""
        path = Path(file).expanduser()
        replace_file(path, json.dumps(plain(tracer_graph(self, path.stem))).encode())
        return path

    @property
    def _moved(self) -> pd.DataFrame:
        means = self.sets.groupby("set").mean()
        lost, regained = means["clean"] - means["ablated"], means["restored"] - means["blank"]
        return pd.DataFrame({"ablated": lost, "restored": regained})

    def _summary(self) -> str:
        top = self.table.head(8)[["node", "token", "activation", "estimate", "effect"]]
        top = top.assign(token=top["token"].map(visible_token))
        return f"{self._title()}\n{self._caption()}\nThe largest effects:\n{text_table(top)}"

    def chart(self) -> Chart:
        moved, unit = self._moved, METRIC_NAMES[self.manifest["metric"]]
        rest = self.checked[len(self.table) :]
        checks = Scatter(
            [
                Series(
                    x=rows["estimate"],
                    y=rows["effect"],
                    hover=rows["node"],
                    name=name,
                    muted=rows is rest,
                )
                for name, rows in (("in the graph", self.table), ("also checked", rest))
                if len(rows)
            ],
            x=Axis("estimate"),
            y=Axis(f"{unit} lost, exactly"),
            title="Each node",
        )
        sets = Scatter(
            [
                Series(
                    x=rows["ablated"], y=rows["restored"], name=name, muted=name == "random sets"
                )
                for name, rows in (("in the graph", moved[:1]), ("random sets", moved[1:]))
                if len(rows)
            ],
            x=Axis("lost by ablating"),
            y=Axis("brought back by restoring"),
            title="All together",
        )
        return Chart([self._diagram(), checks, sets], self._title(), self._caption())

    def _diagram(self) -> Diagram:
        top, last = self.table.head(NODES_DRAWN), 4 * self.manifest["model"]["layers"]
        boxes = [Box(n.node, n.node, 4 * n.layer + ROWS[n.site]) for n in top.itertuples()]
        ends = [
            Box(f"token@{p}", f"{self._shown(self.tokens[p])} {p}", 0, True) for p in self.positions
        ]
        ends.append(Box("output", self._shown(self.answer), last, True))
        names = {box.name for box in (*boxes, *ends)}
        edges = self.edges[self.edges["source"].isin(names) & self.edges["target"].isin(names)]
        links = [
            Link(e.source, e.target, e.effect, hover=f"{e.source} to {e.target}: {e.effect:.3g}")
            for e in edges.head(EDGES_DRAWN).itertuples()
        ]
        joined = {name for link in links for name in (link.source, link.target)}
        boxes += [box for box in ends if box.name in joined]
        return Diagram([], boxes=boxes, links=links, title="The strongest nodes")

    def page(self, chart: Chart) -> str:
        """The nodes by layer and token, any of which opens."""
        data: dict[str, Any] = {
            name: getattr(self, name)
            .map(lambda x: visible(x) if isinstance(x, str) else x)
            .to_dict("records")
            for name in ("table", "edges", "promoted", "examples")
        }
        data |= {"tokens": list(map(self._shown, self.tokens)), "answer": self._shown(self.answer)}
        return document(Chart([], chart.title, chart.caption), PAGES / "graph", data=plain(data))

    def _repr_html_(self) -> str:
        return framed(self.page(self.chart()), "Graph")

    @staticmethod
    def _shown(token: str) -> str:
        return shorten(visible_token(token), 14)

    def _title(self) -> str:
        against = "" if self.wrong is None else f' and not "{visible(self.wrong)}"'
        return (
            f'"{shorten(visible("".join(self.tokens)), 60)}": why "{visible(self.answer)}"{against}'
        )

    def _caption(self) -> str:
        kinds = " and ".join(f"{site}s" for site in self.manifest["sites"])
        parts = [
            f"{model_name(self.manifest['model'])} gives the answer a probability of "
            f"{self.probability:.2g}. Of its {kinds}, {len(self.checked):,} were set to zero in "
            f"turn, and an effect is the {METRIC_NAMES[self.manifest['metric']]} that this costs. "
            "n3.120@5 is neuron 120 of layer 3 at token 5, and h is a head."
        ]
        if left_out := len(self.tokens) - len(self.positions):
            only_first = left_out == 1 and self.positions[0] == 1
            which = (
                f'The first token, "{visible(self.tokens[0])}",'
                if only_first
                else f"{left_out:,} tokens"
            )
            parts.append(f"{which} {'was' if only_first else 'were'} left alone.")
        if self.noise_floor:
            parts.append(f"Rounding alone moves the metric by up to {self.noise_floor:.2g}.")
        return " ".join([*parts, str(self.verdict)])
