"""One score of generated text, as the outcome that a claim is about."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mechkit.behavior.items import Items
from mechkit.behavior.result import Scores
from mechkit.behavior.terms import Terms
from mechkit.data import has_column
from mechkit.data.tables import with_columns
from mechkit.data.task import Task
from mechkit.grading.grade import Grades, grade
from mechkit.grading.judge import Judge
from mechkit.grading.scorers import Scorer, describe_scorer, parse_scorer
from mechkit.messages import MechkitError, suggest

THRESHOLD = 0.5  # between no and yes
RESPONSE = "response"


@dataclass(frozen=True)
class Rubric:
    """A reply is a success where its score is above `threshold`.

    `name` is the score's. Where a scorer gives several, it may go on to name a part, as in
    `met.score`, or a category, as in `said=refuse`. By default the first is taken.
    """

    name: str
    grader: Scorer | Judge
    threshold: float = THRESHOLD
    max_new_tokens: int = 32

    @classmethod
    def of(cls, outcome: str | Scorer | Judge, threshold: float, max_new_tokens: int) -> "Rubric":
        """From a scorer, its spec, or a judge with one criterion."""
        if not isinstance(threshold, Real) or not np.isfinite(threshold):
            raise MechkitError(f"threshold must be a number, not {threshold!r}.")
        if not isinstance(outcome, Judge):
            if not isinstance(outcome, str) and not callable(outcome):
                raise MechkitError(
                    'The outcome is a scorer such as "contains:sorry", a function of the reply and '
                    f"the row, or an mk.Judge; this is a {type(outcome).__name__}."
                )
            return cls("outcome", parse_scorer(outcome), threshold, max_new_tokens)
        if len(outcome.criteria) > 1:
            raise MechkitError("An outcome is one score. Give the judge a single criterion.")
        return cls(next(iter(outcome.criteria)), outcome, threshold, max_new_tokens)

    @property
    def scorer_name(self) -> str:
        return scorer_name(self.name)

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        grader: Any = self.grader
        how = dict(grader.criteria) if isinstance(grader, Judge) else describe_scorer(grader)
        return {**vars(self), "grader": how}

    def check(self, items: Items) -> None:
        """Try a scorer on one row, so that a missing column is named before any work."""
        if not isinstance(self.grader, Judge):
            self.values(self.grade(items.subset(np.array([0])), ["Hello."]))

    def grade(self, items: Items, replies: Sequence[str], seed: int = 0) -> Grades:
        """Grade a reply to each item."""
        return self.grade_rows(items.task.changed(items.table), replies, seed)

    def grade_rows(self, task: Task, replies: Sequence[str], seed: int = 0) -> Grades:
        """The same for each row of a task, which needs no tokens."""
        taken = (RESPONSE, "finished", self.scorer_name.lower())
        table = task.table.rename(columns=lambda c: f"{c}_given" if c.lower() in taken else c)
        text = task.text
        judge = self.grader if isinstance(self.grader, Judge) else None
        scorers: Any = {} if judge else {self.scorer_name: self.grader}
        return grade(
            table.assign(**{RESPONSE: list(replies)}),
            scorers,
            judge=judge,
            text=f"{text}_given" if text.lower() in taken else text,
            group=task.group,
            seed=seed,
        )

    def values(self, grades: Grades) -> np.ndarray:
        """Each reply's score, with NaN where the scorer or the judge abstained."""
        offered = [m for m in grades.metrics["metric"] if scorer_name(m) == self.scorer_name]
        name = offered[0] if offered and self.name == self.scorer_name else self.name
        column, _, category = name.partition("=")
        # A scorer's own categories are known only once they are seen.
        unseen = category and not hasattr(self.grader, "categories")
        if name not in offered and not (
            unseen and column not in offered and has_column(grades.table, column)
        ):
            raise MechkitError(f'The scorer gives no number for "{name}". {suggest(name, offered)}')
        if not category:
            return grades.table[column].to_numpy(float)
        if self.name == self.scorer_name and unseen:
            raise MechkitError(
                f'The scorer "{column}" gives categories, such as "{category}". Let it return true '
                "for a success, or a number."
            )
        cells = grades.table[column]
        return np.where(cells.isna() | (cells == ""), np.nan, cells == category)

    def scores(self, items: Items, grades: Grades, seed: int) -> Scores:
        """As forced choices are scored, with the score less the threshold as the margin."""
        values = self.values(grades)
        margin = values - self.threshold
        columns = {RESPONSE: grades.table[RESPONSE].to_numpy(), self.name: values}
        columns |= {"margin": margin, "correct": margin > 0}
        terms = {self.name: values}
        if not np.isin(values[~np.isnan(values)], (0, 1)).all():
            terms["successes"] = np.where(np.isnan(values), np.nan, margin > 0)
        metrics = [
            (n, *Terms.known(term, items.groups).estimate(seed)) for n, term in terms.items()
        ]
        return Scores(
            table=with_columns(items.table, columns),
            manifest=grades.manifest,
            metrics=pd.DataFrame(metrics, columns=["metric", "score", "low", "high"]),
            by_pair=pd.DataFrame(),
            groups=items.groups,
            sides=(),
            rule="",
        )


def scorer_name(name: str) -> str:
    """`said` of `said=refuse`, and `met` of `met.score`."""
    return re.split(r"[.=]", name)[0]
