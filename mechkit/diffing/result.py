"""The result of `mk.diff`."""

from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.data.splits import nothing_seen
from mechkit.data.task import TaskLike
from mechkit.diffing.mean_difference import Restoration
from mechkit.diffing.study import write_study
from mechkit.figures.chart import Panel, Passage, Passages
from mechkit.figures.text import visible_token
from mechkit.figures.text_page import document, framed
from mechkit.geometry.presence import said
from mechkit.messages import MechkitError, counted
from mechkit.results import Axis, Bars, Chart, Direction, Result, Series, text_table
from mechkit.results.export import thumbnail
from mechkit.results.models import model_name
from mechkit.results.text import html_table
from mechkit.stats import Judged, Verdict

TEXTS_DRAWN, TEXTS_ON_A_PAGE = 5, 25
BEFORE, AFTER = 24, 8  # tokens around a text's largest difference
PARTS = {"attn_out": "attention", "mlp_out": "MLP", "embedding": "embedding"}


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelDiff(Result, Judged):
    """`table` has KL(tuned || base) after each token, largest first, with what each model expects.

    `layers` has the share of the KL that is `restored` when the base takes one part's output from
    the tuned model, on the texts that differ most. `matrices` has each weight's change. `promoted`
    is each layer's mean difference, read through a lens, and `presence` tests the chosen tokens.
    """

    kind: ClassVar[str] = "model_diff"
    base: dict[str, Any]
    tuned: dict[str, Any]
    layers: pd.DataFrame = field(default_factory=pd.DataFrame)
    covered: float = np.nan  # the share of the whole KL that lies in the swapped texts
    matrices: pd.DataFrame = field(default_factory=pd.DataFrame)
    means: np.ndarray | None = None  # [layer, width]
    layer: int | None = None  # of the direction that is judged
    seen: np.ndarray = field(default_factory=nothing_seen)
    restoration: Restoration | None = None
    promoted: pd.DataFrame = field(default_factory=pd.DataFrame)
    presence: pd.DataFrame = field(default_factory=pd.DataFrame)
    _models: Any = None

    @property
    def verdict(self) -> Verdict:
        """Whether one direction accounts for more of this change than of a random one."""
        return (
            self.restoration.verdict if self.restoration else Verdict.not_run("The sample was 0.")
        )

    def direction(self, layer: int | None = None) -> Direction:
        """Tuned minus base, to add at every token. By default at the layer that was judged."""
        if self.means is None or self.layer is None:
            raise MechkitError(f"There is no direction. {self.reason}")
        layer = self.layer if layer is None else layer
        if not -len(self.means) <= layer < len(self.means):
            raise MechkitError(f"There is no layer {layer}: they are 0 to {len(self.means) - 1}.")
        place: dict[str, Any] = {
            "layer": layer % len(self.means),
            "position": "mean",
            "model": self.base,
        }
        found = Direction.of(self.means[layer], method="tuned minus base", **place)
        return replace(found, seen=self.seen, toward_model=self.tuned)

    def study(self, folder: str | Path, items: TaskLike | None = None) -> Path:
        """Write a study of the two models for `mk.run`, and return its file.

        `items` say what the fine-tune should have taught. By default they are the next words of
        these texts.
        """
        return write_study(self, Path(folder).expanduser(), items)

    def _summary(self) -> str:
        top = self.table.head(6)
        shown = top.assign(**{c: top[c].map(visible_token) for c in ("token", "base", "tuned")})
        return (
            f"{self._caption()}\nThe largest differences, in what follows a "
            f"token:\n{text_table(shown)}"
        )

    def chart(self) -> Chart:
        return Chart([self._passages(TEXTS_DRAWN), *self._swaps()], self._title(), self._caption())

    def page(self, chart: Chart) -> str:
        """More of the texts, in which a token gives both predictions; and the tables."""
        parts = [thumbnail(Chart(panels, "Where it lives")) for panels in [self._swaps()] if panels]
        tables = {
            "The mean difference, through the lens": self._read(),
            "The weights that changed": self.matrices,
        }
        parts += [
            f'<h2>{escape(title)}</h2><div class="scrolls">{html_table(table, rows=500)}</div>'
            for title, table in tables.items()
            if len(table)
        ]
        texts = Chart([self._passages(TEXTS_ON_A_PAGE)], chart.title, chart.caption)
        return document(texts, after="".join(parts))

    def _repr_html_(self) -> str:
        return framed(self.page(self.chart()), "Model diff")

    def _read(self) -> pd.DataFrame:
        if self.promoted.empty:
            return self.promoted
        tokens = self.promoted["token"].map(visible_token)
        joined = tokens.groupby([self.promoted["layer"], self.promoted["way"]]).agg(" ".join)
        return joined.unstack()[["raises", "lowers"]].rename_axis(columns=None).reset_index()

    def _passages(self, count: int) -> Passages:
        passages = []
        for peak in self.table.drop_duplicates("row").head(count).itertuples():
            near = self.table["position"].between(peak.position - BEFORE, peak.position + AFTER)
            own = self.table[(self.table["row"] == peak.row) & near].sort_values("position")
            hover = [
                f'Next, the base expects "{row.base}" ({row.base_probability:.2f}) and the tuned '
                f'model "{row.tuned}" ({row.tuned_probability:.2f})'
                for row in own.itertuples()
            ]
            marked = peak.position - int(own["position"].iloc[0])
            passages.append(
                Passage(list(own["token"]), own["kl"], f"row {peak.row}", marked, hover)
            )
        first = self.table.iloc[0]
        title = (
            f'After "{first.token}", "{first.base}" becomes "{first.tuned}"'
            if first.base != first.tuned
            else ""
        )
        return Passages.of(passages, label="KL of the next token", scale="sequential", title=title)

    def _swaps(self) -> list[Panel]:
        series = [
            Series(x=rows["layer"], y=rows["restored"], name=PARTS[site])
            for site, rows in (self.layers.groupby("site") if len(self.layers) else ())
            if site != "embedding" or rows["restored"].any()
        ]
        return [Bars(series, x=Axis("layer"), y=Axis("share of the KL restored"))] if series else []

    def _title(self) -> str:
        return f"From {model_name(self.base)} to {model_name(self.tuned)}"

    def _caption(self) -> str:
        table = self.table
        parts = [
            f"KL(tuned || base) is {table['kl'].mean():.3g} nats a token, over "
            f"{counted(len(table), 'token')} of {counted(table['row'].nunique(), 'text')}."
        ]
        if len(self.layers):
            best = self.layers.loc[self.layers["restored"].idxmax()]
            parts.append(
                f"On the texts that differ most, which hold {self.covered:.0%} of it, layer "
                f"{best.layer}'s {PARTS[best.site]} restores most: {best.restored:.0%}."
            )
        if len(self.promoted):
            read = self._read().set_index("layer")["raises"]
            layer = min(read.index, key=lambda own: abs(own - self.layer))
            parts.append(f"The mean difference at layer {layer} reads as {read[layer]}.")
        if len(self.presence):
            parts.append(said(self.presence))
        at = "" if self.layer is None else f"The direction at layer {self.layer}: "
        return " ".join([*parts, f"{at}{self.verdict}"])
