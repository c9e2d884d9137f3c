"""One table, and how every verb is to read it."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias, Unpack

import numpy as np
import pandas as pd

from mechkit.data.answers import Answers, find_columns, read_answers
from mechkit.data.built_in import IOI_SPANS, ioi, is_built_in, repeated
from mechkit.data.corpus import text_column
from mechkit.data.formats import TableLike, read_table
from mechkit.data.ids import TokenIds
from mechkit.data.splits import Split, digests, seen_in
from mechkit.data.tables import group_column, group_ids, has_column, labels
from mechkit.data.texts import Content, as_text, corrupt_texts, row_texts
from mechkit.messages import MechkitError, choose, collecting_notices, notice, suggest
from mechkit.options import Framing, TaskOptions

BUILT_IN_ROWS = 16


class Task:
    """A table, with the columns that hold its texts and answers and the way they become prompts.

    Every verb takes one, and then agrees with every other on its groups and its halves. A verb's
    own keywords, such as `text=` and `chat=`, are the short form, and overrule a task's.

    Args:
        table: A file, a DataFrame or rows; or "ioi" or "repeated", which are built in.
        options: text, answer, wrong, group, sides and verbalizer, as in `mk.score`; corrupt and
            spans, as in `mk.patch`; and system, prefix, chat, bos and the rest of the framing.

    Example:
        >>> rows = [{"question": f"{n}, {n + 1},", "good": n + 2, "bad": n} for n in range(6)]
        >>> task = mk.Task(rows, text="question", answer="good", wrong="bad")
        >>> len(mk.score(model, task).table), int(task.split(seed=0).test.sum())
        (6, 3)
    """

    def __init__(self, table: TableLike, **options: Unpack[TaskOptions]) -> None:
        for name in options:
            choose(name, TaskOptions.__annotations__, "option")
        self._options: dict[str, Any] = dict(options)
        self.source = table if isinstance(table, str | os.PathLike) else None
        self._built_in = str(table) if is_built_in(table) else None
        with collecting_notices() as self.notices:
            self.table = ioi(BUILT_IN_ROWS) if self._built_in else read_table(table)
        if self.needs_tokenizer:
            self.table = pd.DataFrame(columns=["clean", "corrupt", "answer", "wrong"])

    @classmethod
    def of(cls, source: "TaskLike", options: Mapping[str, Any]) -> "Task":
        """What a verb was given: a task or a table, and keywords of which some may be a task's."""
        task = source if isinstance(source, Task) else cls(source)
        for message in task.notices:
            notice(message)
        return task.changed(
            **{k: v for k, v in options.items() if k in TaskOptions.__annotations__}
        )

    def changed(self, table: pd.DataFrame | None = None, **options: Any) -> "Task":
        """The same task with other rows or other keywords."""
        task = copy.copy(self)
        vars(task).pop("contents", None)
        task._options = self._options | options
        if table is not None:
            task.table, task._built_in = table, None
        return task

    @property
    def needs_tokenizer(self) -> bool:
        """Whether it has no rows until it is `drawn`."""
        return self._built_in == "repeated"

    def drawn(self, tokenizer: Any, seed: int = 0, count: int = BUILT_IN_ROWS) -> "Task":
        """A built-in task with `count` rows. Any other is as it was."""
        if self._built_in == "ioi":
            return self.changed(ioi(count, seed=seed), spans=self.spans)
        if self.needs_tokenizer:
            return self.changed(repeated(tokenizer, count, seed=seed))
        return self

    def __repr__(self) -> str:
        source = self._built_in or f"{len(self.table):,} rows"
        return f"Task({', '.join([source, *(f'{k}={v!r}' for k, v in self._options.items())])})"

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these keywords that were set."""
        return {name: self._options[name] for name in names if name in self._options}

    @property
    def framing(self) -> dict[str, Any]:
        """The keywords that say how a text becomes a prompt."""
        return self.given(*Framing.__annotations__)

    @property
    def text(self) -> str:
        """The column or template of the prompts. It is empty where the answers stand alone."""
        named = self._options.get("text")
        return text_column(self.table, None) if named is None else named

    @property
    def corrupt(self) -> str:
        """The column or template of the corrupted prompts, for a table of pairs."""
        return self._options.get("corrupt", "corrupt")

    @property
    def answer(self) -> str | None:
        """The column of right answers."""
        return self._options.get("answer", "answer")

    @property
    def wrong(self) -> str | Sequence[str] | None:
        """The column of wrong answers, or several."""
        return self._options.get("wrong", "wrong")

    @property
    def group(self) -> str | None:
        """The column of source items, if there is one."""
        return group_column(self.table, self._options.get("group"))

    @property
    def sides(self) -> str | Sequence[str] | None:
        """The two values of the column `side`, if they were named."""
        return self._options.get("sides")

    @property
    def verbalizer(self) -> Mapping[str, str] | None:
        """A phrase for each side, in place of the answer columns."""
        return self._options.get("verbalizer")

    @property
    def spans(self) -> list[str]:
        """The columns whose text marks a stretch of the prompt."""
        given = self._options.get("spans") or (IOI_SPANS if self._built_in == "ioi" else ())
        names = given.split(",") if isinstance(given, str) else given
        return [name.strip().removeprefix("span:") for name in names if name.strip()]

    @property
    def has_answers(self) -> bool:
        """Whether any were given, for a verb that can do without."""
        named = self.answer not in (None, "answer")
        return bool(self.verbalizer) or named or has_column(self.table, self.answer or "")

    @property
    def has_wrong(self) -> bool:
        """Whether wrong answers were given, for a verb that can do without."""
        return bool(self.wrong) and (self.wrong != "wrong" or has_column(self.table, "wrong"))

    @cached_property
    def contents(self) -> list[Content]:
        """Each row's text, messages or token ids."""
        if self.text == "prompt" and self.has_answers and not has_column(self.table, "prompt"):
            raise MechkitError(
                f'{self.table.attrs.get("source", "The table")} has no column "prompt". Name the '
                f"column of prompts with text=. {suggest('prompt', list(self.table.columns))} For "
                'whole sentences with no prompt, give text="".'
            )
        return row_texts(self.table, self.text) if self.text else [""] * len(self.table)

    def answers(self, *, lists_are_sets: bool = False, token_sets: bool = False) -> Answers:
        """Each row's right answers and its wrong ones; see `read_answers`."""
        wrong = self.wrong if self.has_wrong else None
        sets = lists_are_sets and not isinstance(self.contents[0], TokenIds)
        return read_answers(self.table, self.answer, wrong, sets, token_sets)

    def check(self, *columns: str | Sequence[str] | None) -> None:
        """Name a misspelt column before any model is loaded."""
        _ = self.contents
        for names in filter(None, [self.group, *columns]):
            find_columns(self.table, names)

    def groups(self) -> np.ndarray:
        """Each row's group, as a number. The group is the unit of every split, interval and test.

        Rows are one group if they share a value of `group`, a text or a `source_row`, or if one is
        the other's mirror image, with `clean` and `corrupt` exchanged.
        """
        return group_ids(self.table, self.group, self._texts, self._corrupt_texts)

    def split(self, *, seed: int | None = 0, seen: np.ndarray | None = None) -> Split:
        """The rows to choose on and those to judge on. No group is in both.

        A column `split` decides, and otherwise `seed` halves the groups; with None it does not.
        No group is judged on that is among the `seen` of a direction, a circuit or a subspace.
        """
        groups, used = self.groups(), self.were_seen(seen)
        if used.any() and not used.all():
            notice(
                f"{len(set(groups[used])):,} of the {len(set(groups)):,} groups had a part in "
                "making what is judged, and are left out of judging it."
            )
        return Split.of(self.table, groups, used, seed)

    def were_seen(self, seen: np.ndarray | None) -> np.ndarray:
        """Whether each row's group is among the `seen` of something that was fitted."""
        if seen is None or not len(seen):
            return np.zeros(len(self.table), dtype=bool)
        groups = self.groups()
        used = np.isin(digests(self._texts, self._group_names), seen).reshape(-1, len(groups))
        return np.isin(groups, groups[used.any(axis=0)])

    def seen(self, rows: np.ndarray) -> np.ndarray:
        """What a result keeps as `seen`, once it has been fitted or chosen on these `rows`."""
        chosen = np.arange(len(self.table))[rows]
        known = [self._texts, *filter(None, [self._corrupt_texts])]
        names = [self._group_names[row] for row in chosen] if self.group else []
        return seen_in((texts[row] for texts in known for row in chosen), names)

    @property
    def _texts(self) -> list[str]:
        if not self.text:
            return [as_text(right[0]) for right, _ in self.answers()]
        return list(map(as_text, self.contents))

    @property
    def _corrupt_texts(self) -> list[str] | None:
        return corrupt_texts(self.table, self.corrupt)

    @property
    def _group_names(self) -> list[str]:
        return labels(self.table, self.group).tolist() if self.group else []


TaskLike: TypeAlias = Task | TableLike


def corpus_of(
    source: Any, text: str | None, framing: Mapping[str, Any], tokenizer: Any
) -> tuple[Any, Any, Any]:
    """For a verb that streams texts: the source, its column and its framing. A task has its own."""
    if not isinstance(source, Task) and not is_built_in(source):
        return source, text, framing
    task = Task.of(source, framing).drawn(tokenizer)
    return task.table, text or task.text, task.framing
