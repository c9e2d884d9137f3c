"""How a rung ends, and what stands beside it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from mechkit.results import Chart
from mechkit.stats.verdicts import Status, Verdict

NAMES = ("effect", "controls", "correlation", "generalization", "intervention", "specificity")
# A rung's own picture can be read on a phone. The charts among its details are wider.
PICTURE_SIZE, CHART_WIDTH = ("4in", "2.5in"), "7.5in"


@dataclass(frozen=True, eq=False)
class Picture:
    title: str
    svg: str
    caption: str


@dataclass(frozen=True, eq=False)
class Rung:
    """A verdict, whose reason gives its tests in numbers. `answer` says it in plain words."""

    number: int
    verdict: Verdict
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    figures: dict[str, str] = field(default_factory=dict)  # SVG, by title
    answer: str = ""
    warnings: tuple[str, ...] = ()
    harms: tuple[str, ...] = ()  # clauses for the claim, such as "accuracy on X falls from..."
    link: Verdict | None = None  # that the probe of rung 3 matters; no part of rung 5's verdict
    picture: Picture | None = None
    lists: dict[str, pd.DataFrame] = field(default_factory=dict)  # the items behind each count
    margin_only: bool = False  # the margin grows, and accuracy is not shown to
    setbacks: tuple[str, ...] = ()  # clauses for the claim, where the target clearly does worse

    @property
    def name(self) -> str:
        return NAMES[self.number - 1]

    @property
    def status(self) -> Status:
        return self.verdict.status

    @property
    def reason(self) -> str:
        return self.verdict.reason

    @property
    def borderline(self) -> bool:
        return self.verdict.borderline

    def warning(self, *warnings: str) -> "Rung":
        """The same verdict, with warnings that its reason gives too."""
        told = replace(self, verdict=self.verdict.saying(after=" ".join(warnings)))
        return told.beside(warnings=warnings)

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


def height(rungs: Sequence[Rung], first: int = 1) -> int:
    """The highest rung with every rung below it supported, from the `first` on."""
    unsupported = (rung.number for rung in rungs[first - 1 :] if not rung.verdict.supported)
    return next(unsupported, len(rungs) + 1) - 1
