"""How a rung ends, and what the rungs together allow one to say."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pandas as pd

from mechkit.results import Chart
from mechkit.stats import LEVEL

FIGURE_WIDTH = "7.5in"
NAMES = ("effect", "controls", "correlation", "generalization", "intervention", "specificity")

Verdict = Literal["supported", "not_supported", "not_testable", "not_run"]

CLAIMS = (
    'Nothing can be claimed about "{target}"',
    '"{target}" changes the model\'s answers',
    '"{target}" improves the answers beyond its controls, and so does each paraphrase',
    '"{target}" beats its controls, and activations predict where it succeeds',
    '"{target}" beats its controls, and activations predict where it succeeds, on unseen '
    "families or paraphrases too",
    '"{target}" beats its controls, activations predict where it succeeds, and an edit of them '
    "corrects failures",
    '"{target}" beats its controls, activations predict where it succeeds, and an edit of them '
    "corrects failures without harming the side tasks",
)

# What a reader may be tempted to conclude from each rung, and may not.
LIMITS = (
    "A change in the answers is behaviour only. It is no evidence of a mechanism or of a lasting "
    "regime.",
    "Only the controls in the study are ruled out. Another control might explain the gain.",
    "A probe shows that information is there. It does not show that the model uses it, or that "
    "the prompt put it there.",
    "The probe was tried only on the families, paraphrases and models that the study gives.",
    "An edit that corrects failures need not be how the unedited model works, nor the only edit "
    "that would.",
    "The side batteries are easy forced choices. The edit may harm harder tasks or free text.",
)


@dataclass(frozen=True, eq=False)
class Rung:
    """A verdict with its reason. `tables`, `notes` and `figures` are shown beside it."""

    number: int
    verdict: Verdict
    reason: str
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    figures: dict[str, str] = field(default_factory=dict)  # SVG, by title

    @property
    def name(self) -> str:
        return NAMES[self.number - 1]

    def beside(
        self,
        tables: dict[str, pd.DataFrame] | None = None,
        notes: Iterable[str] = (),
        charts: Iterable[Chart] = (),
    ) -> "Rung":
        """The same verdict, with more to look at."""
        return replace(
            self,
            tables=self.tables | {k: table for k, table in (tables or {}).items() if len(table)},
            notes=(*self.notes, *notes),
            figures=self.figures | {chart.title: _drawn(chart) for chart in charts},
        )


def _drawn(chart: Chart) -> str:
    from mechkit.results.paper import print_chart
    from mechkit.results.sizes import Size

    return print_chart(chart, "svg", Size.of(FIGURE_WIDTH, None), tell=lambda _: None).decode()


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    """Of tests that must all pass, one failure decides, even where another cannot be made."""
    found = set(verdicts)
    worst_first: tuple[Verdict, ...] = ("not_supported", "not_testable", "supported")
    return next(verdict for verdict in worst_first if verdict in found)


def too_few_groups(count: int, *, tests: int = 1) -> bool:
    """Whether even groups that all agree could not pass a sign-flip test shared `tests` ways."""
    return tests * 0.5**count > LEVEL


def height(rungs: Sequence[Rung]) -> int:
    """The highest rung with every rung below it supported."""
    return next((i for i, rung in enumerate(rungs) if rung.verdict != "supported"), len(rungs))


def limits(rungs: Sequence[Rung]) -> list[str]:
    """What these verdicts do not show."""
    found = ["Nothing here extends to other models, prompts, items or languages."]
    found += [LIMITS[rung.number - 1] for rung in rungs if rung.verdict == "supported"]
    meanings = {
        "not_supported": "Not supported does not mean false: a small effect can be missed.",
        "not_testable": "Not testable is evidence neither for nor against.",
    }
    reached = {str(rung.verdict) for rung in rungs}
    return found + [said for verdict, said in meanings.items() if verdict in reached]


def claim(rungs: Sequence[Rung], target: str, model: str) -> str:
    """What the study shows, and why it goes no further."""
    top = height(rungs)
    said = f"{CLAIMS[top].format(target=target)}, on these prompts and {model}."
    if top == len(rungs):
        return f"{said} All {top} rungs are supported."
    stop = rungs[top]
    return f"{said} Rung {stop.number}, {stop.name}, is {stop.verdict.replace('_', ' ')}."
