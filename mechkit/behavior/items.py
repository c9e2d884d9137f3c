"""The one way from a task's rows to prompts, with their answers and how they belong together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.answers import JoinCheck, check_vocabulary
from mechkit.data import (
    Answer,
    Content,
    Prompt,
    Prompter,
    has_column,
    label_key,
    labels,
    shared_start,
)
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import Edit, HookedModel, check_edits, edit_positions
from mechkit.messages import MechkitError, notice, suggest
from mechkit.metrics.built_in import UserMetric
from mechkit.metrics.metric import Example, Metric
from mechkit.options import TaskOptions
from mechkit.sae.dictionary import Dictionary
from mechkit.sae.framing import as_trained

_BY_ROW = ("groups", "rows", "sign", "pairs", "rights")


@dataclass(frozen=True, kw_only=True, eq=False)
class Items:
    """Rows ready to run. A prompt's answers are the right ones, the wrong ones, and `others`."""

    task: Task  # of all the rows that were prepared
    prompter: Prompter
    table: pd.DataFrame
    contents: list[Content]
    prompts: list[Prompt]
    groups: np.ndarray
    rows: np.ndarray  # each row's index in the table that was prepared; `Replace.rows` goes by it
    sides: tuple[str, ...]  # none, or two
    sign: np.ndarray  # +1 on the first side and -1 on the second, so that s = sign * margin
    pairs: np.ndarray  # rows with the same number are matched; -1 where the sides are not paired
    shared_answers: bool  # every row chooses between the same two answers
    others: tuple[str, ...]  # further outcomes of a verbalizer, such as asking to clarify
    rights: np.ndarray  # how many of each row's answers are right ones
    wrongs: int  # the most wrong answers that a row has; 0 where there is no forced choice
    join: JoinCheck = field(default_factory=JoinCheck)  # `measure` runs it; subsets share it

    def __len__(self) -> int:
        return len(self.prompts)

    def subset(self, mask: np.ndarray) -> "Items":
        """Some of the rows, by a boolean mask or by their indices."""
        chosen = np.arange(len(self))[mask]
        return replace(
            self,
            table=self.table.iloc[chosen].reset_index(drop=True),
            contents=[self.contents[row] for row in chosen],
            prompts=[self.prompts[row] for row in chosen],
            **{name: getattr(self, name)[chosen] for name in _BY_ROW},
        )

    @property
    def settings(self) -> dict[str, Any]:
        """How the table was read, for a manifest."""
        task = self.task
        answers: dict[str, Any] = {"answer": task.answer, "wrong": task.wrong}
        if task.verbalizer:
            answers = {"verbalizer": dict(task.verbalizer)}
        framing = self.prompter.describe()
        columns = {"text": task.text, "group": task.group, "sides": self.sides}
        return {**columns, "framing": framing, **answers}

    def examples(self, metrics: Iterable[Metric]) -> list[Example]:
        """The rows as these metrics see them."""
        metrics = list(metrics)
        reads_rows = any(isinstance(metric, UserMetric) for metric in metrics)
        cells = self.table.to_dict("records") if reads_rows else [{}] * len(self)
        first = 1 if all(metric.at_decision for metric in metrics) else self._first_of_text()
        return [
            Example(
                prompt,
                index,
                rights,
                len(prompt.answers) - rights - len(self.others),
                row,
                None,
                first,
            )
            for prompt, index, rights, row in zip(
                self.prompts, self.rows.tolist(), self.rights.tolist(), cells, strict=True
            )
        ]

    def _first_of_text(self) -> int:
        """The first token that is a row's own, and that another precedes."""
        prompter = self.prompter
        if any(map(prompter.makes_chat_of, self.contents)):
            raise MechkitError(
                "The loss is for plain text. To score a reply in a chat, make it the answer."
            )
        if not prompter.prefix:
            return 1
        return max(1, len(shared_start([prompter.encode(word).tokens for word in ("a", "?")])))


def interleaved(versions: Sequence[Items]) -> Items:
    """The same rows asked in several ways, a row's versions together: they share its run."""
    rows = range(len(versions[0]))
    prompts = [version.prompts[row] for row in rows for version in versions]
    contents = [version.contents[row] for row in rows for version in versions]
    repeated = versions[0].subset(np.repeat(np.arange(len(versions[0])), len(versions)))
    return replace(repeated, prompts=prompts, contents=contents)


def prepare(
    model: HookedModel,
    items: TaskLike,
    *,
    answers: Sequence[tuple[Sequence[Answer], Sequence[Answer]]] | None = None,
    at: Sequence[str | int] = (),
    edits: Sequence[Edit] = (),
    dictionary: Dictionary | None = None,
    **options: Unpack[TaskOptions],
) -> Items:
    """Check and tokenize a task's rows, and find the positions `at` and those of the `edits`.

    By default each row is a forced choice between its answers; with `answer=None` it has none.
    `answers` gives each row's right and wrong ones where they are no such choice, as sets are.
    """
    task = Task.of(items, options).drawn(model.tokenizer)
    table, contents = task.table, task.contents
    sides, others, sign = tuple[str, ...](), tuple[str, ...](), np.ones(len(table), int)
    forced = answers is None and task.answer is not None
    if forced:
        sides, sign = _sides(table, task.sides, task.verbalizer)
        answers, others = _forced_choices(task, sides, sign)
    answers = answers or [((), ())] * len(table)
    listed = [(*right, *wrong) for right, wrong in answers]
    wrongs = max(map(len, listed)) - 1 - len(others) if forced else 0
    shared = bool(wrongs) and len(set(map(frozenset, listed))) == 1
    groups = task.groups()
    pairs = _pairs(table, groups, sign) if sides else np.full(len(table), -1)
    if shared and not sides and wrongs == 1 and len({right for right, _ in listed}) == 2:
        # A model can lean toward one of two fixed answers, so each is a side, named or not.
        sides = tuple(sorted(map(str, listed[0])))
        sign = np.array([1 if str(right) == sides[0] else -1 for right, _ in listed])

    if edits:
        check_edits(model, edits)
    framing = as_trained(
        task.framing, model.tokenizer, contents, dictionary=dictionary, edits=edits
    )
    prompter = Prompter(model.tokenizer, **framing)
    at = [*at, *edit_positions(edits)]
    prompts = prompter.encode_rows(table, contents, answers=listed, at=at)
    model.check_fits(prompts)
    check_vocabulary(model, prompts)
    return Items(
        task=task.changed(**framing),
        prompter=prompter,
        table=table,
        contents=contents,
        prompts=prompts,
        groups=groups,
        rows=np.arange(len(table)),
        sides=sides,
        sign=sign,
        pairs=pairs,
        shared_answers=shared,
        others=others,
        rights=np.array([len(right) for right, _ in answers]),
        wrongs=wrongs,
        join=JoinCheck.of(prompter, contents, listed) if any(listed) else JoinCheck(),
    )


def prepare_for(model: HookedModel, task: Task, metrics: Iterable[Metric], **more: Any) -> Items:
    """As forced choices where the rows are such, and else with the answers that `metrics` need."""
    needed = {metric.name: metric.answers for metric in metrics}
    if not any(needed.values()) and needed and not task.has_answers:
        return prepare(model, task, answer=None, **more)
    lacks_wrong = needed and max(needed.values()) < 2 and not task.has_wrong
    if not task.verbalizer and (lacks_wrong or "token_sets" in needed):
        answers = task.answers(lists_are_sets=True, token_sets="token_sets" in needed)
        return prepare(model, task, answers=answers, **more)
    return prepare(model, task, **more)


def _forced_choices(
    task: Task, sides: tuple[str, ...], sign: np.ndarray
) -> tuple[Sequence[tuple[Sequence[Answer], Sequence[Answer]]], tuple[str, ...]]:
    """Each row's right answer and the rest; and the names of a verbalizer's further outcomes."""
    if verbalizer := task.verbalizer:
        phrases = {label_key(name): phrase for name, phrase in verbalizer.items()}
        both = [phrases[label_key(side)] for side in sides]
        others = tuple(name for name in verbalizer if label_key(name) not in map(label_key, sides))
        ordered = ([*both[::way], *(verbalizer[name] for name in others)] for way in sign)
        return [(row[:1], row[1:]) for row in ordered], others
    if not task.wrong:
        raise MechkitError(
            "A margin needs a wrong answer: name its column. For an answer's own logit, give "
            "logits= or a metric, and no answer columns."
        )
    task.check(task.answer, task.wrong)
    answers = task.answers()
    if any(len(right) > 1 for right, _ in answers):
        raise MechkitError("Each row needs one right answer, and one or more wrong ones.")
    return answers, ()


def check_columns(task: Task, metrics: Iterable[Metric] = ()) -> None:
    """Name a column that these metrics, or else a forced choice, lack, before any model loads."""
    needed = max((metric.answers for metric in metrics), default=2)
    task.check(*([] if task.verbalizer else [task.answer, task.wrong][:needed]))


def _sides(
    table: pd.DataFrame, sides: str | Sequence[str] | None, verbalizer: Mapping[str, str] | None
) -> tuple[tuple[str, ...], np.ndarray]:
    """The two sides in order, and each row's sign."""
    none = (), np.ones(len(table), dtype=int)
    if not (sides or verbalizer or has_column(table, "side")):
        return none
    column = labels(table, "side")
    present = {label_key(side): str(side) for side in sorted(set(column))}
    if isinstance(sides, str):
        sides = [side.strip() for side in sides.split(",")]
    if not sides and verbalizer:
        sides = [name for name in verbalizer if label_key(name) in present or len(verbalizer) == 2]
    if not sides and verbalizer:
        raise MechkitError(
            f"The verbalizer has phrases for {', '.join(map(str, verbalizer))}, and the column "
            f'"side" holds {", ".join(present.values())}. Give a phrase for each of two sides.'
        )
    if not sides and len(present) != 2:
        notice(
            f'D and M need two sides, and the column "side" has {len(present)}, so it is unused.'
        )
        return none
    sides = tuple(sides or present.values())
    keys = [label_key(side) for side in sides]
    if len(set(keys)) != 2 or len(keys) != 2:
        raise MechkitError(
            f'Name two sides. The column "side" holds {", ".join(present.values())}.'
        )
    for key, side in present.items():
        if key not in keys:
            raise MechkitError(f'"{side}" is not one of the sides. {suggest(side, sides)}')
    for side in sides:
        if verbalizer and label_key(side) not in map(label_key, verbalizer):
            raise MechkitError(f'The verbalizer has no phrase for the side "{side}". Add one.')
    return sides, np.array([1 if label_key(side) == keys[0] else -1 for side in column])


def _pairs(table: pd.DataFrame, groups: np.ndarray, sign: np.ndarray) -> np.ndarray:
    """Number the matched pairs: the groups, or the values of `pair` inside them."""
    inner = labels(table, "pair") if has_column(table, "pair") else np.zeros(len(table))
    by_pair = pd.Series(sign).groupby([groups, inner])
    if (by_pair.nunique() == 2).all():
        return by_pair.ngroup().to_numpy()
    notice(
        "Not every group (or pair) holds both sides, so D and M compare the sides' means "
        "rather than matched pairs."
    )
    return np.full(len(table), -1)
