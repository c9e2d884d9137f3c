"""How a rung ends, and what stands beside it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pandas as pd

from mechkit.results import Chart
from mechkit.stats import LEVEL

NAMES = ("effect", "controls", "correlation", "generalization", "intervention", "specificity")
# A rung's own picture can be read on a phone. The charts among its details are wider.
PICTURE_SIZE, CHART_WIDTH = ("4in", "2.5in"), "7.5in"

Verdict = Literal["supported", "not_supported", "not_testable", "not_run"]


@dataclass(frozen=True, eq=False)
class Picture:
    title: str
    svg: str
    caption: str


@dataclass(frozen=True, eq=False)
class Link:
    """Whether the probe of rung 3 matters to the answers. It is no part of rung 5's verdict."""

    verdict: Verdict
    reason: str


@dataclass(frozen=True, eq=False)
class Rung:
    """A verdict. `reason` gives its tests in numbers, and `answer` says it in plain words."""

    number: int
    verdict: Verdict
    reason: str
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    figures: dict[str, str] = field(default_factory=dict)  # SVG, by title
    answer: str = ""
    borderline: bool = False  # another seed may reverse the verdict
    warnings: tuple[str, ...] = ()
    harms: tuple[str, ...] = ()  # clauses for the claim, such as "accuracy on X falls from..."
    link: Link | None = None
    picture: Picture | None = None
    lists: dict[str, pd.DataFrame] = field(default_factory=dict)  # the items behind each count

    @property
    def name(self) -> str:
        return NAMES[self.number - 1]

    def beside(
        self,
        tables: Mapping[str, pd.DataFrame] | None = None,
        notes: Iterable[str] = (),
        charts: Iterable[Chart] = (),
        *,
        warnings: Iterable[str] = (),
        lists: Mapping[str, pd.DataFrame] | None = None,
    ) -> "Rung":
        """The same verdict, with more to look at."""
        return replace(
            self,
            tables=self.tables | {k: table for k, table in (tables or {}).items() if len(table)},
            notes=(*self.notes, *notes),
            figures=self.figures | {chart.title: _drawn(chart, CHART_WIDTH) for chart in charts},
            warnings=tuple(dict.fromkeys([*self.warnings, *warnings])),
            lists={**self.lists, **(lists or {})},
        )

    def pictured(self, chart: Chart) -> "Rung":
        """The same verdict, with the one picture that shows it."""
        svg = _drawn(Chart(chart.panels), *PICTURE_SIZE)
        return replace(self, picture=Picture(chart.title, svg, chart.caption))


def _drawn(chart: Chart, width: str, height: str | None = None) -> str:
    from mechkit.figures.paper import print_chart
    from mechkit.figures.sizes import Size

    return print_chart(chart, "svg", Size.of(width, height), tell=lambda _: None).decode()


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    """Of tests that must all pass, one failure decides, even where another cannot be made."""
    found = set(verdicts)
    worst_first: tuple[Verdict, ...] = ("not_supported", "not_testable", "supported")
    return next(verdict for verdict in worst_first if verdict in found)


def too_few_groups(count: int, *, tests: int = 1) -> bool:
    """Whether even groups that all agree could not pass a sign-flip test shared `tests` ways."""
    return tests * 0.5**count > LEVEL


def height(rungs: Sequence[Rung], first: int = 1) -> int:
    """The highest rung with every rung below it supported, from the `first` on."""
    unsupported = (own.number for own in rungs[first - 1 :] if own.verdict != "supported")
    return next(unsupported, len(rungs) + 1) - 1
