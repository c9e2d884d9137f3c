"""The result of `mk.top_examples`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from mechkit.figures.chart import Panel, Passage, Passages
from mechkit.figures.text import shorten, visible, visible_token
from mechkit.figures.text_page import document, fragment
from mechkit.inspection.readers import unit_name
from mechkit.messages import MechkitError, counted
from mechkit.results import Axis, Bars, Chart, Result, Series
from mechkit.results.models import model_name

UNITS_DRAWN, UNITS_ON_A_PAGE, UNITS_LISTED = 2, 24, 4
EXAMPLES_DRAWN = 20


@dataclass(frozen=True, eq=False)
class Contexts:
    """The tokens around each example, and its unit's `values` on them: `[example, token]`."""

    pieces: list[str]
    codes: np.ndarray  # of the pieces; -1 past either end of the text
    values: np.ndarray
    middle: int  # where the example itself is

    def passage(self, example: int, note: str) -> Passage:
        inside = self.codes[example] >= 0
        tokens = [self.pieces[code] for code in self.codes[example][inside]]
        return Passage(tokens, self.values[example][inside], note, int(inside[: self.middle].sum()))


@dataclass(frozen=True, kw_only=True, eq=False)
class TopExamples(Result):
    """`table` has each `unit`'s largest values by `rank`: the text's `row`, the token's `position`
    in it, its `value`, and the `token` with the text `before` and `after` it.
    """

    kind: ClassVar[str] = "top_examples"
    lower: pd.DataFrame  # the same, at lower values of `quantile` in a random sample of tokens
    promoted: pd.DataFrame  # the tokens whose logits each unit directly raises and lowers
    counts: np.ndarray  # [unit, bin]: a histogram of every token's value
    edges: np.ndarray  # [unit, bin + 1]
    contexts: tuple[Contexts, Contexts]  # of `table` and of `lower`

    def select(self, *units: int) -> "TopExamples":
        """The same result for some of its units. Figures show only the first few."""
        if unknown := [unit for unit in units if unit not in self._units] or not units:
            raise MechkitError(f"Name some of the units that were read; {unknown} is not one.")
        tables = self.table, self.lower, self.promoted
        rows = [table["unit"].isin(units).to_numpy() for table in tables]
        top, lower, promoted = (
            table[on].reset_index(drop=True) for table, on in zip(tables, rows, strict=True)
        )
        first, second = (
            replace(contexts, codes=contexts.codes[on], values=contexts.values[on])
            for contexts, on in zip(self.contexts, rows, strict=False)
        )
        on = np.isin(self._units, units)
        parts = {"table": top, "lower": lower, "promoted": promoted, "contexts": (first, second)}
        return replace(self, **parts, counts=self.counts[on], edges=self.edges[on])

    def _summary(self) -> str:
        lines = [self._caption(UNITS_LISTED)]
        for unit in self._units[:UNITS_LISTED]:
            lines.append(f"\n{self._title(unit)}")
            top, lower = (table[table["unit"] == unit] for table in (self.table, self.lower))
            for row in pd.concat([top.head(5), lower.drop_duplicates("quantile")]).itertuples():
                place = f"#{row.rank:.0f}" if row.rank > 0 else f"{row.quantile:.0%}"
                text = visible(f"{row.before[-50:]}[[{row.token}]]{row.after[:20]}")
                lines.append(f"  {place:>4} {row.value:8.3g}  {text}")
        return "\n".join(lines)

    def chart(self) -> Chart:
        return self._chart(UNITS_DRAWN)

    def page(self, chart: Chart) -> str:
        """Text as text, with room for more units than a figure has."""
        fuller = self._chart(UNITS_ON_A_PAGE)
        reworded = chart.caption != self._caption(UNITS_DRAWN)
        return document(Chart(fuller.panels, chart.title, (chart if reworded else fuller).caption))

    def _repr_html_(self) -> str:
        return fragment(self._chart(UNITS_LISTED))

    @property
    def _units(self) -> list[int]:
        return self.table["unit"].unique().tolist()

    def _chart(self, most: int) -> Chart:
        panels: list[Panel] = []
        for index, unit in enumerate(self._units[:most]):
            top, lower = (table[table["unit"] == unit] for table in (self.table, self.lower))
            digits = int(np.clip(2 - np.floor(np.log10(top["value"].abs().max() or 1)), 0, 6))
            passages = [
                self.contexts[0].passage(row.Index, f"#{row.rank}: {row.value:.{digits}f}")
                for row in top.head(EXAMPLES_DRAWN).itertuples()
            ] + [
                self.contexts[1].passage(row.Index, f"{row.quantile:.0%}: {row.value:.{digits}f}")
                for row in lower.itertuples()
            ]
            filled, edges = np.flatnonzero(self.counts[index]), self.edges[index]
            bins = np.arange(filled[0], filled[-1] + 1)
            # A neuron rests near zero. A norm or a projection rests wherever its median is.
            rest = 0.0 if self.manifest["what"] == "neuron" else float(lower["value"].iloc[-1])
            reach = float(np.abs([top["value"].max() - rest, lower["value"].min() - rest]).max())
            measure = self.manifest["measure"]
            panels.append(
                Passages.of(
                    passages,
                    title=self._title(unit),
                    label=f"{measure}, unit {unit}" if len(self._units) > 1 else measure,
                    center=rest,
                    limits=(rest - reach, rest + reach),
                )
            )
            bars = Series(x=(edges[bins] + edges[bins + 1]) / 2, y=self.counts[index, bins])
            panels.append(Bars([bars], x=Axis(measure), y=Axis("tokens", log=True)))
        return Chart(panels, "Top examples", self._caption(most))

    def _title(self, unit: int) -> str:
        promoted = self.promoted[self.promoted["unit"] == unit]
        lists = (
            f"\n{way.capitalize()}: {'  '.join(shorten(visible_token(t), 14) for t in tokens)}"
            for way, tokens in promoted.groupby("way", sort=False)["token"]
        )
        return unit_name(self.manifest, unit) + "".join(lists)

    def _caption(self, most: int) -> str:
        made, count = self.manifest, len(self._units)
        return (
            f"{model_name(made['model'])}, {counted(made['tokens'], 'token')} of "
            f"{counted(made['texts'], 'text')}"
            f"{'' if made['first'] else ', without the first of each'}. The largest values are "
            "numbered; a percentage marks a token at that quantile, since the top alone misleads."
            + (
                " What it raises and lowers are logits, by its direct effect alone."
                if len(self.promoted)
                else ""
            )
            + (
                f" The first {most} of {count:,} units; .select() picks others."
                if count > most
                else ""
            )
        )
