"""What makes an item a success: its margin, the user's metric, or the score of its reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from mechkit.behavior.evaluation import evaluate
from mechkit.behavior.generate import response_text
from mechkit.behavior.items import Items
from mechkit.behavior.log_probs import measure
from mechkit.behavior.result import Scores
from mechkit.grading.rubric import RESPONSE, Rubric
from mechkit.hooks import Edit, HookedModel, bind, check_edits
from mechkit.hooks.decoding import Decoding
from mechkit.hooks.request import Request
from mechkit.metrics.built_in import Margin
from mechkit.metrics.metric import Metric
from mechkit.steering.fluency import Fluency, Tokens, fluencies
from mechkit.steering.search import Marks

EditSets = Sequence[Sequence[Edit]]


class SuccessRule(Protocol):
    @property
    def columns(self) -> list[str]:
        """What the table of judged items shows, beside margins and successes."""

    def values(self, items: Items, sets: EditSets) -> np.ndarray:
        """`[set, row]`, above zero for a success, at the least cost."""

    def marks(self, items: Items, sets: EditSets) -> Marks: ...

    def scored(
        self, items: Items, sets: EditSets, count: int, seed: int
    ) -> tuple[Marks, list[Scores]]:
        """The marks of all the sets, and the full scores of the first `count`."""


@dataclass(frozen=True)
class ByMetric:
    """By the margin, unless there is another `metric`."""

    model: HookedModel
    rule: str
    metric: Metric | None = None

    @property
    def columns(self) -> list[str]:
        return [self.metric.name] if self.metric else []

    def values(self, items: Items, sets: EditSets) -> np.ndarray:
        metric = self.metric or Margin(self.rule)
        return evaluate(self.model, items, [metric], sets)[metric.name] - (metric.threshold or 0)

    def marks(self, items: Items, sets: EditSets) -> Marks:
        return self.scored(items, sets, 0, 0)[0]

    def scored(
        self, items: Items, sets: EditSets, count: int, seed: int
    ) -> tuple[Marks, list[Scores]]:
        measured = measure(self.model, items, sets) if items.wrongs else None
        by_margin = measured is not None and self.metric is None
        values = measured.margin(self.rule) if measured and by_margin else self.values(items, sets)
        threshold = self.metric.threshold if self.metric else 0
        scores = [
            Scores.of(
                items,
                measured and measured[index],
                {},
                self.rule,
                seed,
                dict.fromkeys(self.columns, values[index] + threshold),
            )
            for index in range(count)
        ]
        return Marks(values, measured.top1 if measured else np.zeros(values.shape, bool)), scores


@dataclass(frozen=True)
class ByReplies:
    """Replies are greedy. An item is unchanged where a reply has no score, or the edit ruins it."""

    model: HookedModel
    rubric: Rubric
    _unedited: dict[int, Tokens] = field(default_factory=dict)  # by row
    _fluency: dict[tuple[Tokens, Tokens], Fluency] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [self.rubric.name, RESPONSE]

    def values(self, items: Items, sets: EditSets) -> np.ndarray:
        return self.marks(items, sets).margin

    def marks(self, items: Items, sets: EditSets) -> Marks:
        return self.scored(items, sets, 0, 0)[0]

    def scored(
        self, items: Items, sets: EditSets, count: int, seed: int
    ) -> tuple[Marks, list[Scores]]:
        model, rubric, rows = self.model, self.rubric, np.arange(len(items))
        exchanges = self._exchanges(items, [(), *sets])
        texts = [response_text(model.tokenizer, *exchange, ()) for exchange in exchanges]
        unedited = np.tile(rows, 1 + len(sets))  # for each reply, the one to the same item
        grades = rubric.grade(items.subset(unedited), texts)
        values = rubric.values(grades)
        # Only a reply that scores otherwise need be read, unless it is shown.
        shown = np.arange(len(texts)) < (1 + count) * len(items)
        ruined = self._ruined(exchanges, unedited, shown | (values != values[unedited]))
        standing = np.where(ruined, unedited, np.arange(len(texts)))
        margins = values[standing].reshape(-1, len(items)) - rubric.threshold
        before, after = margins[0], margins[1:]
        margins = np.where(np.isnan(before + after), np.nan_to_num(before), after)
        scores = []
        for replies in rows + len(items) * np.arange(1, 1 + count)[:, None]:
            found = rubric.scores(
                items, replace(grades, table=grades.table.iloc[standing[replies]]), seed
            )
            written = {
                RESPONSE: grades.table[RESPONSE].to_numpy()[replies],
                "ruined": ruined[replies],
                "raw": values[replies],
            }
            scores.append(replace(found, table=found.table.assign(**written)))
        return Marks(margins, np.zeros(margins.shape, bool)), scores

    def _ruined(
        self, exchanges: list[tuple[Tokens, Tokens]], unedited: np.ndarray, asked: np.ndarray
    ) -> np.ndarray:
        pairs = {
            index: (exchanges[index], exchanges[unedited[index]])
            for index in np.flatnonzero(asked)
            if exchanges[index] != exchanges[unedited[index]]
        }
        unread = sorted({one for pair in pairs.values() for one in pair} - self._fluency.keys())
        self._fluency.update(zip(unread, fluencies(self.model, unread), strict=True))
        ruined = np.zeros(len(exchanges), dtype=bool)
        for index, (edited, plain) in pairs.items():
            ruined[index] = self._fluency[edited].is_ruined(self._fluency[plain])
        return ruined

    def _exchanges(self, items: Items, sets: EditSets) -> list[tuple[Tokens, Tokens]]:
        """Each item's prompt and its reply under the first set, then the second, and so on."""
        model, decoding = self.model, Decoding(self.rubric.max_new_tokens)
        check_edits(model, [edit for edits in sets for edit in edits])
        model.check_fits(items.prompts, decoding.max_new_tokens)
        prompts, stops = dict(zip(items.rows, items.prompts, strict=True)), model.stop_tokens

        def written(asked: list[tuple[Sequence[Edit], int]]) -> list[Tokens]:
            requests = [
                Request(prompts[row].tokens, bind(model, edits, prompts[row], row))
                for edits, row in asked
            ]
            replies = model.generate(requests, decoding)
            return [tuple(token for token in reply if token not in stops) for reply in replies]

        fresh = [row for row in prompts if row not in self._unedited]
        self._unedited.update(zip(fresh, written([((), row) for row in fresh]), strict=True))
        edited = iter(written([(edits, row) for edits in sets if edits for row in items.rows]))
        return [
            (prompts[row].tokens, next(edited) if edits else self._unedited[row])
            for edits in sets
            for row in items.rows
        ]
