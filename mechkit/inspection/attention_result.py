"""The result of `mk.attention`."""

import base64
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.figures.chart import Panel, Passage, Passages
from mechkit.figures.text import shorten, token_labels, visible
from mechkit.figures.text_page import document, framed
from mechkit.inspection.head_scores import SCORES
from mechkit.messages import MechkitError, choose, counted
from mechkit.results import Axis, Chart, Heatmap, Result, text_table
from mechkit.results.models import model_name

PAGE = Path(__file__).parent / "pages"
WEIGHTS_ON_A_PAGE = 3_000_000  # of two bytes each, which makes 8 MB of text
WEIGHTS_IN_A_NOTEBOOK = 1_250_000  # enough for 144 heads on 128 tokens


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionBetween(Result):
    """`table` has each head's `attention` from one span to another, with its interval."""

    kind: ClassVar[str] = "attention_between"

    def _summary(self) -> str:
        top = self.table.nlargest(8, "attention").drop(columns=["query", "key"])
        return f"{self._title()}. {self._caption()}\n{text_table(top)}"

    def chart(self) -> Chart:
        grid = self.table.pivot(index="layer", columns="head")
        values, low, high = (grid[name].to_numpy() for name in ("attention", "low", "high"))
        y = Axis("layer", ticks=list(grid.index))
        panel = Heatmap(
            values,
            x=Axis("head"),
            y=y,
            scale="sequential",
            low=low,
            high=high,
            label="attention",
            limits=(0, 1),
        )
        return Chart([panel], self._title(), self._caption())

    def _title(self) -> str:
        return "Attention from {query} to {key}".format(**self.table.iloc[0])

    def _caption(self) -> str:
        return (
            f"{model_name(self.manifest['model'])}, {counted(self.manifest['prompts'], 'prompt')}. "
            "The mean over the query's tokens of the sum over the key's, with 95% intervals by "
            "group."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention(Result):
    """`table` scores each head: its mean attention on the `previous` token, on earlier copies of
    the query's token (`duplicate`), on what followed those (`induction`) and on the `first` token;
    and its mean `entropy`, in nats. `spans` has each head's attention from a `query` span to a
    `key` span, with its interval.
    """

    kind: ClassVar[str] = "attention"
    tokens: list[list[str]]  # of each prompt whose patterns were kept
    weights: np.ndarray  # their patterns, end to end
    opened: tuple[int, int, int] | None = None  # the row, layer and head that figures show
    spans: pd.DataFrame = field(default_factory=pd.DataFrame)

    def between(self, query: str, key: str) -> "AttentionBetween":
        """Each head's attention from one span, or "last", to another."""
        if self.spans.empty:
            raise MechkitError("No spans were named. Give mk.attention their columns, as spans=.")
        rows = self.spans[self.spans["query"] == choose(query, set(self.spans["query"]), "span")]
        rows = rows[
            rows["key"] == choose(key, set(rows["key"]), f"span that {query} can see, named")
        ]
        return AttentionBetween(
            table=rows.reset_index(drop=True), manifest=self.manifest, notices=self.notices
        )

    def get(self, row: int, layer: int) -> np.ndarray:
        """`[head, query, key]`, of the prompt's own length."""
        return self._patterns(row)[self._layers.index(self._layer(layer))].copy()

    def head(self, layer: int, head: int, *, row: int = 0) -> "Attention":
        """The same result, whose figure is one head's pattern on one prompt."""
        if not 0 <= head < (heads := len(self.get(row, layer))):
            raise MechkitError(f"There is no head {head}: they are 0 to {heads - 1}.")
        return replace(self, opened=(row % len(self.tokens), self._layer(layer), head))

    def _summary(self) -> str:
        best = {
            score: [f"{row['layer']}.{row['head']} ({row[score]:.2f})" for row in top]
            for score in list(SCORES)[:-1]
            if (top := self.table.dropna(subset=score).nlargest(5, score).to_dict("records"))
        }
        listed = text_table(pd.DataFrame(best)) if best else ""
        if len(self.spans):
            apart = self.spans[self.spans["query"] != self.spans["key"]]
            most = apart.loc[apart.groupby(["query", "key"], sort=False)["attention"].idxmax()]
            listed += f"\nThe head that attends most from each span to another:\n{text_table(most)}"
        return f"{self._caption()}\nThe heads that score highest, as layer.head:\n{listed}"

    def chart(self) -> Chart:
        if self.opened:
            return self._one_head(*self.opened)
        x, y, panels = Axis("head"), Axis("layer", ticks=self._layers), list[Panel]()
        for score, title in SCORES.items():
            values = self.table[score].to_numpy().reshape(len(self._layers), -1)
            scale: Any = {"label": "nats"} if score == "entropy" else {"limits": (0, 1)}
            if not np.isnan(values).all():
                scale = {"label": "attention", "scale": "sequential"} | scale
                panels.append(Heatmap(values, x=x, y=y, title=title.capitalize(), **scale))
        return Chart(panels, "Attention heads", self._caption())

    def page(self, chart: Chart, room: int = WEIGHTS_ON_A_PAGE) -> str | None:
        """A grid of all heads, any of which opens. It holds as many prompts as fit in `room`."""
        if not self.tokens:
            return None
        row, layer, head = self.opened or (0, *self._most_particular())
        prompts: list[dict[str, Any]] = []
        layers = self._layers
        for index in dict.fromkeys([row, *range(len(self.tokens))]):
            patterns, length = self._patterns(index), len(self.tokens[index])
            causal = not np.triu(patterns, 1).any()
            shown = np.tri(length, dtype=bool) | (not causal)
            if (
                not prompts and patterns[..., shown].size > room
            ):  # one layer, if not even one prompt
                layers = [layer]
            kept = patterns[[self._layers.index(layer) for layer in layers]][..., shown]
            if (room := room - kept.size) < 0 and prompts:
                break
            packed = np.rint(kept.clip(0, 1) * 65535).astype("<u2").tobytes()
            prompts.append(
                {
                    "name": f"{index}: {shorten(visible(''.join(self.tokens[index])), 60)}",
                    "tokens": list(map(visible, self.tokens[index])),
                    "labels": [shorten(label, 14) for label in token_labels(self.tokens[index])],
                    "causal": causal,
                    "weights": base64.b64encode(packed).decode(),
                }
            )
        table = self.table[self.table["layer"].isin(layers)]
        scores = {s: table[s].round(3).tolist() for s in SCORES if table[s].notna().all()}
        data = {"layers": layers, "heads": len(table) // len(layers), "prompts": prompts}
        data |= {"scores": scores, "opened": [layers.index(layer), head]}
        # The page moves on from the head that a figure shows, so that one's words would go stale.
        own, whole = self.chart(), replace(self, opened=None).chart()
        title = whole.title if chart.title == own.title else chart.title
        caption = whole.caption if chart.caption == own.caption else chart.caption
        if len(prompts) < len(self.tokens) or layers != self._layers:
            some = f"only layer {layer} of " if layers != self._layers else ""
            caption += (
                f" To stay small, this page holds {some}{len(prompts)} of the {len(self.tokens):,} "
                "prompts. Open another with .head(layer, head, row=)."
            )
        return document(Chart([], title, caption), PAGE / "attention", data=data)

    def _repr_html_(self) -> str:
        page = self.page(self.chart(), WEIGHTS_IN_A_NOTEBOOK)
        return framed(page, "Attention") if page else super()._repr_html_()

    @property
    def _layers(self) -> list[int]:
        return self.table["layer"].unique().tolist()

    def _layer(self, layer: int) -> int:
        number = layer + self.manifest["model"]["layers"] * (layer < 0)
        if number not in self._layers:
            listed = ", ".join(map(str, self._layers))
            raise MechkitError(f"Layer {layer} was not read. These were: {listed}.")
        return number

    def _patterns(self, row: int) -> np.ndarray:
        if not -len(self.tokens) <= row < len(self.tokens):
            raise MechkitError(
                f"There is no row {row}: the patterns of {len(self.tokens):,} prompts were kept."
            )
        row, sizes = (
            row % len(self.tokens),
            [len(self.table) * len(token) ** 2 for token in self.tokens],
        )
        flat = self.weights[sum(sizes[:row]) :][: sizes[row]]
        return flat.reshape(len(self._layers), -1, *[len(self.tokens[row])] * 2)

    def _most_particular(self) -> tuple[int, int]:
        """The head that is most clearly of a known kind, other than resting on the first token."""
        best = self.table[["previous", "duplicate", "induction"]].fillna(0).max(axis=1).idxmax()
        return int(self.table["layer"][best]), int(self.table["head"][best])

    def _one_head(self, row: int, layer: int, head: int) -> Chart:
        pattern, tokens = self.get(row, layer)[head], self.tokens[row]
        scale: Any = {"label": "attention", "scale": "sequential", "limits": (0, 1)}
        x, y = (Axis(title, ticks=tokens, tokens=True) for title in ("key", "query"))
        last = Passages.of([Passage(tokens, pattern[-1])], title="From the last token", **scale)
        caption = (
            f"{model_name(self.manifest['model'])}, prompt {row}. Each row is a token's attention "
            "over the tokens that it can see. Where a head looks is not what it does with it."
        )
        return Chart([Heatmap(pattern, x=x, y=y, **scale), last], f"Head {layer}.{head}", caption)

    def _caption(self) -> str:
        count, unrepeated = self.manifest["prompts"], self.table["induction"].isna().all()
        return (
            f"{model_name(self.manifest['model'])}, {count:,} prompt{'s' if count > 1 else ''}. A "
            "score is a head's mean attention over the tokens after the first."
            + (
                " No token repeats, so there is no duplicate or induction score."
                if unrepeated
                else ""
            )
        )
