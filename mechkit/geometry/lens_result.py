"""The result of `geometry.lens`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.figures.chart import Panel
from mechkit.figures.text import shorten, visible, visible_token
from mechkit.figures.text_page import document, framed
from mechkit.geometry.fitted_lens import token_direction
from mechkit.geometry.presence import said
from mechkit.geometry.profiles import by_layer
from mechkit.messages import MechkitError
from mechkit.results import Axis, Chart, Direction, Heatmap, Lines, Result, Series, text_table
from mechkit.results.models import model_name

PAGE = Path(__file__).parent / "pages" / "lens"
TOKENS_ON_A_PAGE = 120_000  # over all its cells, at about 14 bytes each


@dataclass(frozen=True, kw_only=True, eq=False)
class Lens(Result):
    """`table` has a row for each layer and vector, with its likeliest next token.

    `final_probability` is that of the token which the last layer that was read finds likeliest.
    `tokens` has each chosen token's `rank` and `probability` there. `presence` has its best rank in
    each prompt, with a `p` against tokens like it, and whether it is `present`.
    """

    kind: ClassVar[str] = "lens"
    columns: list[str]  # a name for each of the first few vectors, which the figure shows
    caption: str
    method: str = "Logit lens"
    labels: list[str] = field(default_factory=list)  # of each vector
    top_ids: np.ndarray | None = None  # [row of `table`, k]
    top_probabilities: np.ndarray | None = None
    names: dict[int, str] = field(default_factory=dict)
    tokens: pd.DataFrame = field(default_factory=pd.DataFrame)
    presence: pd.DataFrame = field(default_factory=pd.DataFrame)
    others: "tuple[Lens, ...]" = ()
    _source: Any = (None, None)  # the model and the fitted lens

    @property
    def means(self) -> pd.DataFrame:
        """The mean over vectors at each layer."""
        measures = ["probability", "final_probability", "entropy"]
        return self.table.groupby("layer")[measures].mean().reset_index()

    @property
    def top(self) -> pd.DataFrame:
        """The k likeliest tokens of each layer and vector."""
        if self.top_ids is None or self.top_probabilities is None:
            raise MechkitError(
                "This result kept only the likeliest token. Run geometry.lens again."
            )
        place, k = self.table.filter(["layer", "row", "token"]), self.top_ids.shape[1]
        return (
            place.loc[place.index.repeat(k)]
            .reset_index(drop=True)
            .assign(
                rank=np.tile(np.arange(k) + 1, len(place)),
                text=[self.names[token] for token in self.top_ids.ravel().tolist()],
                probability=self.top_probabilities.ravel(),
            )
        )

    def direction(self, token: str | int, layer: int) -> Direction:
        """The direction of a layer's residual that this lens reads as the token, for `mk.steer`."""
        model, fitted = self._source
        if model is None:
            raise MechkitError("A saved result has no model. Run geometry.lens again.")
        return token_direction(model, fitted, token, layer)

    def beside(self, *others: "Lens") -> "Lens":
        """The same result, shown next to other lenses or models on the same prompts."""
        return replace(
            self,
            others=(
                *self.others,
                *(one for other in others for one in (replace(other, others=()), *other.others)),
            ),
        )

    def _summary(self) -> str:
        first = self.table.groupby("layer")["top_token"].first().map(repr).to_numpy()
        table = self.means.assign(first_top_token=first)
        return f"{self.method}\n{text_table(table, rows=len(table))}\n{self._caption()}"

    def _caption(self) -> str:
        if self.presence.empty:
            return self.caption
        first = "In the first prompt: " if self.presence["row"].nunique() > 1 else ""
        return f"{self.caption} {first}{said(self.presence[self.presence['row'] == 0])}"

    def chart(self) -> Chart:
        if self.others:
            every = self, *self.others
            captions = dict.fromkeys(one._caption() for one in every)
            return Chart([one._grid(one._name) for one in every], "Lenses", " ".join(captions))
        second = (
            by_layer(self.means, "mean entropy (nats)", ["entropy"])
            if self.tokens.empty
            else self._ranks()
        )
        return Chart([self._grid("Likeliest next token"), second], self.method, self._caption())

    @property
    def _name(self) -> str:
        return f"{self.method}, {model_name(self.manifest['model'])}"

    def _grid(self, title: str) -> Panel:
        width = len(self.columns)
        shown = self.table.groupby("layer").head(width)
        x = Axis(ticks=self.columns, tokens=True)
        if self.labels and "token" in self.table:  # the end of the first prompt, where it predicts
            shown = self.table[self.table["row"] == 0].groupby("layer").tail(width)
            positions = shown["token"][:width].tolist()
            x = Axis(ticks=[self.labels[p] for p in positions], tokens=True, positions=positions)
        return Heatmap(
            shown["probability"].to_numpy().reshape(-1, width),
            text=shown["top_token"].to_numpy().reshape(-1, width),
            x=x,
            y=Axis("layer", ticks=shown["layer"].unique().tolist()),
            title=title,
            label="probability",
            scale="sequential",
            limits=(0, 1),
            tokens=True,
        )

    def _ranks(self) -> Panel:
        last = self.tokens[self.tokens["row"] == 0].groupby(["text", "layer"], sort=False).tail(1)
        series = [
            Series(x=rows["layer"], y=rows["rank"], name=visible_token(text))
            for text, rows in last.groupby("text", sort=False)
        ]
        return Lines(series, x=Axis("layer"), y=Axis("rank", log=True), title="At the last token")

    def page(self, chart: Chart) -> str | None:
        """Layers by tokens, in which a cell opens. It holds as many prompts as stay small."""
        every = self, *self.others
        if any(one.top_ids is None for one in every):
            return None
        room = TOKENS_ON_A_PAGE // len(every)
        data = [one._on_a_page(room) for one in every]
        left_out = any(
            len(shown["labels"]) < len(one.labels) for shown, one in zip(data, every, strict=True)
        )
        note = (
            f" To stay small, this page holds the first {len(data[0]['labels']):,} vectors."
            if left_out
            else ""
        )
        return document(Chart([], chart.title, chart.caption + note), PAGE, data=data)

    def _on_a_page(self, room: int) -> dict[str, Any]:
        assert self.top_ids is not None and self.top_probabilities is not None
        layers, chosen = self.table["layer"].unique().tolist(), len(self.tokens) // len(self.table)
        count = max(1, room // (len(layers) * (self.top_ids.shape[1] + chosen)))

        def cells(values: Any) -> np.ndarray:
            return np.asarray(values).reshape(len(layers), len(self.labels), -1)[:, :count]

        def rounded(values: Any) -> Any:
            return np.vectorize(lambda p: float(f"{p:.3g}"), otypes=[float])(cells(values)).tolist()

        ragged, ids = "token" in self.table, cells(self.top_ids)
        rows = cells(self.table["row"] * ragged)[0, :, 0].tolist()
        data = {
            "name": visible(self._name),
            "layers": layers,
            "rows": rows,
            "labels": [shorten(visible_token(label), 24) for label in self.labels[:count]],
            "names": {token: visible_token(self.names[token]) for token in np.unique(ids).tolist()},
            "ids": ids.tolist(),
            "probabilities": rounded(self.top_probabilities),
            "chosen": [visible_token(text) for text in self.tokens.get("text", ())[:chosen]],
        }
        if not chosen:
            return data
        presence = {
            row: visible(said(own)) for row, own in self.presence.groupby("row") if row in rows
        }
        ranks, chances = cells(self.tokens["rank"]).tolist(), rounded(self.tokens["probability"])
        return data | {"ranks": ranks, "chances": chances, "presence": presence if ragged else {}}

    def _repr_html_(self) -> str:
        page = self.page(self.chart())
        return framed(page, self.method) if page else super()._repr_html_()
