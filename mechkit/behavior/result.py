"""Which answer a model prefers, and by how much."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.behavior.items import Items
from mechkit.behavior.log_probs import RULES, Measured
from mechkit.behavior.terms import Terms, by_pair, side_weights, terms_of
from mechkit.data.tables import with_columns
from mechkit.messages import counted
from mechkit.results import Axis, Bars, Chart, Reference, Result, Series, text_table
from mechkit.results.result import Paired

LITTLE_MASS = 0.01
NO_MASS = "The answers hold almost no probability: the model would say neither."
COLUMNS = ("margin", "correct", "top1", "mass", "s", "choice", "accuracy", "D", "M", "both_right")


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores(Result):
    """`table` is the items with `margin`, `correct`, `top1`, `mass`, and `s` if there are sides."""

    kind: ClassVar[str] = "scores"
    headline: ClassVar[tuple[str, ...]] = ("accuracy", "top1", "D", "M")
    metrics: pd.DataFrame  # metric, score, low, high
    by_pair: pd.DataFrame  # group, D, M, both_right; empty unless the sides are matched
    groups: np.ndarray
    sides: tuple[str, ...]
    rule: str
    sign: np.ndarray | None = None  # with `pairs`, as in `Items`
    pairs: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        items: Items,
        measured: Measured | None,
        manifest: dict[str, Any],
        rule: str,
        seed: int = 0,
        values: Mapping[str, np.ndarray] | None = None,
    ) -> "Scores":
        """The scores of `items` under one set of edits, such as `measure(...)[0]`, and any more."""
        columns, margin = dict[str, np.ndarray](), np.full(len(items), np.nan)
        if measured:
            margin = measured.margin(rule)
            columns = {"margin": margin, "correct": margin > 0, "top1": measured.top1}
            columns |= {"mass": measured.mass, **{f"margin_{r}": measured.margin(r) for r in RULES}}
        if items.sides:
            columns["s"] = items.sign * margin
        if measured and items.others:
            best = measured.scores(rule).argmax(axis=-1)
            chosen = zip(items.sign, best, strict=True)
            columns["choice"] = np.array(
                [(*items.sides[::way], *items.others)[i] for way, i in chosen]
            )
        columns |= values or {}
        table = with_columns(items.table, columns)
        pairs = by_pair(items, margin)
        terms = terms_of(items, table, pairs)
        terms |= {name: Terms.known(x, items.groups) for name, x in (values or {}).items()}
        metrics = pd.DataFrame(
            [(name, *term.estimate(seed)) for name, term in terms.items()],
            columns=["metric", "score", "low", "high"],
        )
        masses = metrics["metric"] == "mass"
        metrics.loc[masses, ["low", "high"]] = metrics.loc[masses, ["low", "high"]].clip(0, 1)
        return cls(
            table=table,
            manifest=manifest,
            metrics=metrics,
            by_pair=pairs,
            groups=items.groups,
            sides=items.sides,
            rule=rule,
            sign=items.sign,
            pairs=items.pairs,
        )

    @property
    def accuracy(self) -> float:
        """The share of items whose margin is positive."""
        return self._metric("accuracy")

    @property
    def top1(self) -> float:
        """The share of items where the answer's token is the likeliest of the whole vocabulary."""
        return self._metric("top1")

    @property
    def D(self) -> float:
        """s on the first side minus s on the second: does it tell them apart? NaN without sides."""
        return self._metric("D")

    @property
    def M(self) -> float:
        """The mean of s on the two sides: how far it leans to the first side's answer."""
        return self._metric("M")

    def _metric(self, name: str) -> float:
        return float(self.metrics.set_index("metric")["score"].get(name, np.nan))

    def _summary(self) -> str:
        return f"{self._caption()}\n{text_table(self.metrics)}"

    def paired(self) -> Paired:
        measured = [*COLUMNS, "margin_mean", "margin_sum", *self.metrics["metric"]]
        values = {name: self.table[name] for name in self.metrics["metric"] if name in self.table}
        if "correct" in self.table:
            values = {"accuracy": self.table["correct"], **values}
        if self.sides and self.sign is not None and self.pairs is not None:
            for name, by_row in side_weights(self.sign, self.pairs).items():
                values[name] = self.table["margin"] * by_row
        return Paired(
            self.table.drop(columns=measured, errors="ignore"),
            self.groups,
            pd.DataFrame({"metric": list(values)}),
            np.column_stack([*values.values()]).astype(float),
            np.ones(len(self.table)),
            of_all_items=tuple(at for at, name in enumerate(values) if name in ("D", "M")),
        )

    @property
    def warnings(self) -> list[str]:
        lines = []
        if self.sides and (self.table["s"] > 0).nunique() == 1 and len(self.table) > 1:
            favourite = self.sides[0 if self.table["s"].iloc[0] > 0 else 1]
            lines.append(f'The model gives the answer of the side "{favourite}" on every item.')
        # Any whole sentence is unlikely, so with no prompt that says nothing.
        if self._metric("mass") < LITTLE_MASS and self.manifest.get("text", True):
            lines.append(NO_MASS)
        return lines

    def chart(self) -> Chart:
        chosen = not np.isnan(self.accuracy)
        shown = "margin" if chosen else self.metrics["metric"][0]
        margin = self.table[shown].to_numpy()
        edges = np.histogram_bin_edges(np.append(margin, 0), bins=24)
        step = edges[1] - edges[0]
        edges = step * np.arange(np.floor(edges[0] / step), np.ceil(edges[-1] / step) + 1)
        parts = {"": np.ones(len(margin), dtype=bool)}
        if self.sides:
            first = self.table["s"].to_numpy() == margin
            parts = dict(zip(self.sides, (first, ~first), strict=True))
        series = [
            Series(x=edges[:-1] + step / 2, y=np.histogram(margin[part], edges)[0], name=name)
            for name, part in parts.items()
        ]
        x = Axis("margin: answer minus wrong (nats)" if chosen else shown)
        panel = Bars(series, x=x, y=Axis("items"), references=[Reference(0, axis="x")])
        return Chart([panel], f"Accuracy {self.accuracy:.2f}" if chosen else shown, self._caption())

    def _caption(self) -> str:
        lean = f' A positive M leans to "{self.sides[0]}".' if self.sides else ""
        by = "" if np.isnan(self.accuracy) else f", by {self.rule} token log-probability"
        return (
            f"{self.manifest['model']['name']}: {counted(len(self.table), 'item')} in "
            f"{counted(len(set(self.groups)), 'group')}{by}.{lean}"
        )
