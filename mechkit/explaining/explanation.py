"""The result of `mk.explain`."""

import re
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.data import TokenIds
from mechkit.data.task import Task
from mechkit.explaining.sources import SMALLEST, Removals, clearance
from mechkit.figures.chart import Passage, Passages
from mechkit.figures.text import shorten, visible, visible_lines
from mechkit.figures.text_page import document, framed
from mechkit.messages import MechkitError, counted
from mechkit.results import Axis, Bars, Chart, Reference, Result, Series, text_table
from mechkit.results.models import model_name

PAGES = Path(__file__).parent / "pages"
WORDS_DRAWN, BARS_DRAWN = 600, 12


@dataclass(frozen=True)
class Corruption:
    """Other `tokens` for the prompt's from `start` to `stop`, and what that does to the reply."""

    start: int
    stop: int
    tokens: list[int]
    position: int  # the reply's token that loses most
    wrong: int  # the likeliest other token there


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation(Result):
    """`table` has a row for each span: the nats that the reply loses when it is removed (`effect`)
    or replaced (`filler`), and those that it gives `alone`.

    A `source` passes `threshold` both ways. A `redundant` one is covered for by another, and
    `without_others` is its effect once those that might be are gone too.
    """

    kind: ClassVar[str] = "explanation"
    headline: ClassVar[tuple[str, ...]] = ("response",)
    reply: list[str]  # the text of each token
    about: tuple[int, int]  # those that are explained
    log_probs: np.ndarray  # of each
    removals: Removals
    threshold: float
    roles: list[str]
    fields: list[tuple[int, str, int, str]]  # of free text: its message, label, start and text
    tokens: np.ndarray  # of the prompt and the reply
    corruptions: list[Corruption]

    @property
    def response(self) -> str:
        """The reply, as text."""
        return "".join(self.reply)

    @property
    def sources(self) -> pd.DataFrame:
        """The rows that are marked as sources, the strongest first."""
        return self._ranked[self._ranked["source"]]

    def pair(self, span: int | str | None = None) -> Task:
        """A clean and a corrupted prompt for `mk.patch` or `mk.trace`, as token ids.

        `span` is a row's number or a part of its text, by default the strongest source. The
        corrupted prompt has its filler, and those of all that are redundant with it. Both end
        before the token of the reply that this costs most, which is the answer. The wrong answer
        is what the model then prefers.
        """
        change = self.corruptions[row := self._row(span)]
        end = len(self.tokens) - len(self.reply) + change.position
        clean = self.tokens[:end].tolist()
        ids = {
            "clean": clean,
            "corrupt": [*clean[: change.start], *change.tokens, *clean[change.stop :]],
            "answer": [int(self.tokens[end])],
            "wrong": [change.wrong],
        }
        words = {"span": self.table["text"][row], "filler": self.table["filler_text"][row]}
        return Task([{name: TokenIds(tokens) for name, tokens in ids.items()} | words])

    def _row(self, span: int | str | None) -> int:
        if span is None:
            if self.sources.empty:
                raise MechkitError("No span is marked as a source. Name one, by its row or text.")
            return int(self.sources.index[0])
        if isinstance(span, Integral | int):
            if span not in self.table.index:
                raise MechkitError(f"There is no span {span}: they are 0 to {len(self.table) - 1}.")
            return int(span)
        rows = self.table.index[self.table["text"].str.contains(span.strip(), regex=False)].tolist()
        if len(rows) != 1:
            raise MechkitError(
                f'{counted(len(rows), "span")} hold "{span}". Give its row\'s number.'
            )
        return rows[0]

    @property
    def _strength(self) -> pd.Series:
        table = self.table
        return table["without_others"].where(
            table["redundant"], table[["effect", "filler"]].min(axis=1)
        )

    @property
    def _ranked(self) -> pd.DataFrame:
        return self.table.loc[self._strength.sort_values(ascending=False, kind="stable").index]

    def _summary(self) -> str:
        top = self._ranked.head(max(5, min(20, len(self.sources))))
        joint = ["without_others", "redundant"] if top["redundant"].any() else []
        shown = top[["message", "text", "effect", "filler", *joint, "source"]].reset_index(
            names="span"
        )
        return f"{self._title()}\n{self._caption()}\n{text_table(shown)}"

    def chart(self) -> Chart:
        top = self._ranked.head(BARS_DRAWN).sort_index()
        columns = {"removed": top["effect"], "replaced": top["filler"]}
        if top["redundant"].any():
            columns["once its copies are gone"] = top["without_others"].where(top["redundant"])
        bars = Bars(
            [Series(y=values, name=name) for name, values in columns.items()],
            x=Axis("span", ticks=list(top.index)),
            y=Axis("nats lost"),
            references=[Reference(self.threshold, "threshold")],
        )
        lengths = self._ranked["text"].str.split().str.len().clip(upper=WORDS_DRAWN // 4)
        shown = self.table.loc[sorted(lengths.index[lengths.cumsum() <= WORDS_DRAWN])]
        passages = []
        for _, rows in shown.groupby("message"):
            words = [
                (word, self._strength[row])
                for row, text in rows["text"].items()
                for word in re.findall(
                    r"\S+ ?", f"{f'[{row}] ' if row in top.index else ''}{text} "
                )[: WORDS_DRAWN // 4]
            ]
            passages.append(
                Passage([w for w, _ in words], [v for _, v in words], rows["role"].iloc[0])
            )
        some = f" The {len(shown)} strongest are drawn." if len(shown) < len(self.table) else ""
        text = Passages.of(passages, label="nats lost")
        return Chart([text, bars], self._title(), self._caption() + some)

    def page(self, chart: Chart) -> str:
        """The transcript in colour, for any part of the reply that the reader chooses."""
        spans = self.table[["message", "start", "end", "redundant"]].assign(strength=self._strength)
        data: dict[str, Any] = {
            name: x.round(4).tolist() for name, x in vars(self.removals).items()
        }
        data |= {
            "spans": spans.to_dict("records"),
            "parts": [self._shown(*field) for field in self.fields],
            "reply": list(map(visible_lines, self.reply)),
            "about": self.about,
            "clearance": clearance(len(self.table)),
            "smallest": SMALLEST,
        }
        # The reader moves on from the part that a figure shows, so its words would go stale.
        title = chart.title.replace(self._title(), "What caused this reply")
        own = chart.caption.startswith(self._caption())
        caption = self._method() if own else chart.caption
        return document(Chart([], title, caption), PAGES / "explanation", data=data)

    def _shown(self, message: int, label: str, start: int, text: str) -> dict[str, Any]:
        """A field as pieces of text, each with its span's row if it lies in one."""
        rows, pieces, end = self.table[self.table["message"] == message], list[Any](), 0
        for row, first, last in zip(
            rows.index, rows["start"] - start, rows["end"] - start, strict=True
        ):
            if last > 0 and first < len(text):
                pieces += [(text[end : max(first, 0)], None), (text[max(first, 0) : last], row)]
                end = last
        pieces.append((text[end:], None))
        return {
            "label": visible(" ".join(filter(None, [self.roles[message], label]))),
            "pieces": [(visible_lines(piece), row) for piece, row in pieces if piece],
        }

    def _repr_html_(self) -> str:
        return framed(self.page(self.chart()), "Explanation")

    def _title(self) -> str:
        return (
            f'What caused "{shorten(visible("".join(self.reply[slice(*self.about)]).strip()), 70)}"'
        )

    def _caption(self) -> str:
        count, copies = len(self.sources), int(self.table["redundant"].sum())
        found = f"{counted(count, 'source')} among {counted(len(self.table), self.manifest['by'])}"
        found += f", of which {copies} cover for one another" if copies else ""
        return (
            f"Its log-probability is {self.log_probs[slice(*self.about)].sum():.2f}. {found}, at a "
            f"threshold of {self.threshold:.2f} nats. {self._method()}"
        )

    def _method(self) -> str:
        return (
            f"The nats are those that {model_name(self.manifest['model'])} loses when a span is "
            "removed, and when it is replaced by as much neutral text. A source passes both ways "
            "what inserting neutral text does, corrected for the number of spans."
        )
