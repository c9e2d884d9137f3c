"""The result of `mk.run`."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, get_args

import pandas as pd

from mechkit.ladder.page import render_page
from mechkit.ladder.verdict import Rung, Verdict, height
from mechkit.results import Axis, Chart, Result, Scatter, Series
from mechkit.results.files import replace_file
from mechkit.results.text import plain, visible

PAGE, VERDICTS = "report.html", "verdicts.json"
LINE = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class Report(Result):
    """How far a study's claim is supported.

    `table` has a row for each rung: `rung`, `name`, `verdict`, `reason`, and whether it is
    `exploratory`, which it is above the first rung that is not supported.
    """

    kind: ClassVar[str] = "report"
    claim: str
    rungs: tuple[Rung, ...]  # with the tables, notes and figures that stand beside each
    criteria: pd.DataFrame  # what would falsify the hypothesis: says, outcome, detail
    items: pd.DataFrame  # each item's margin under each condition
    looks: int  # how many interventions have been judged on the test split

    @property
    def height(self) -> int:
        """The highest rung with every rung below it supported; 0 if there is none."""
        return height(self.rungs)

    @property
    def verdicts(self) -> list[dict[str, object]]:
        """What verdicts.json holds."""
        return plain(self.table[["rung", "name", "verdict", "reason"]])

    def save(self, folder: str | Path) -> Path:
        """As for any result, with report.html and verdicts.json."""
        views = {PAGE: render_page(self), VERDICTS: json.dumps(self.verdicts, indent=2) + "\n"}
        folder = super().save(folder)
        # Stopped here, the folder may lack a view, but never shows that of another report.
        for name in views:
            (folder / name).unlink(missing_ok=True)
        for name, text in views.items():
            replace_file(folder / name, text.encode(errors="backslashreplace"))
        return folder

    def to_json(self) -> str:
        """The claim, the verdicts and the manifest. The steps hold the rest."""
        fields = ("kind", "claim", "height", "looks", "table", "criteria", "manifest")
        return json.dumps(plain({name: getattr(self, name) for name in fields}))

    def summary(self) -> str:
        lines = [_wrapped(self.claim), ""]
        for row in self.table.itertuples():
            verdict = row.verdict.replace("_", " ") + " (exploratory)" * row.exploratory
            lines += [f"{row.rung} {row.name}: {verdict}", _wrapped(row.reason, "  ")]
        lines += ["", "Falsification criteria:"] * bool(len(self.criteria))
        lines += [
            _wrapped(f"{row.outcome}: {row.says} {row.detail}", "  ")
            for row in self.criteria.itertuples()
        ]
        return "\n".join(lines)

    def chart(self) -> Chart:
        verdicts = list(reversed(get_args(Verdict)))
        dots = [
            Series(
                x=rows["verdict"].map(verdicts.index),
                y=rows["rung"] - 1,
                hover=rows["reason"],
                muted=bool(exploratory),
            )
            for exploratory, rows in self.table.groupby("exploratory")
        ]
        x = Axis(ticks=[verdict.replace("_", " ") for verdict in verdicts])
        y = Axis(ticks=[f"{rung.number} {rung.name}" for rung in self.rungs])
        grey = " Grey rungs are exploratory." * (len(dots) > 1)
        return Chart([Scatter(dots, x=x, y=y)], "The evidence ladder", self.claim + grey)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        visible(text), LINE, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
