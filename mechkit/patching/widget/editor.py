"""The explorer's table of prompts: what the page may edit, and the pairs that come back."""

from typing import Any
from uuid import uuid4

import pandas as pd

from mechkit.data import as_text, find_column, row_texts
from mechkit.data.task import Task
from mechkit.interchange.patcher import Patcher
from mechkit.messages import MechkitError

ROWS_SHOWN = 200
SOURCE = "_source"  # in a row from the page: which of the first map's rows it began as, if any


class Editor:
    """It keeps the first map's table, so that a row that is set aside can come back."""

    def __init__(self, live: Patcher) -> None:
        self._task, self._table = live.pairs.task, live.pairs.task.table
        self.spans = live.setup.spans

    def rows(self) -> list[dict[str, str]]:
        """The cells of the text columns that the prompts, answers and spans come from."""
        task, table = self._task, self._table
        spans = [prefix + name for name in self.spans for prefix in ("", f"{task.corrupt}_")]
        used = [
            str(t).casefold() for t in (task.text, task.corrupt, task.answer, task.wrong, *spans)
        ]
        names = [
            name
            for text in used
            for name in table.columns
            if (name.casefold() == text or f"{{{name.casefold()}}}" in text)
            and all(isinstance(cell, str) for cell in table[name])
        ]
        return table[list(dict.fromkeys(names))].head(ROWS_SHOWN).to_dict("records")

    def table_of(self, rows: list[dict[str, Any]], rest: bool) -> tuple[pd.DataFrame, list[str]]:
        """The pairs to patch, and the spans, if they all still have them.

        With `rest`, those that the page had no room to show come too.
        """
        if not rows:
            raise MechkitError("No pair is ticked. Tick one, or add one.")
        old, group = self._table.to_dict("records"), self._task.group
        records = []
        for index, row in enumerate(rows):
            source = row.pop(SOURCE, index)
            before = {} if source is None else old[source]
            for name, cell in row.items():
                if cell.isspace() and cell != before.get(name):
                    raise MechkitError(
                        f'Row {index + 1}: "{name}" is only white space. Type in it.'
                    )
            blank = {find_column(self._table, group): uuid4().hex} if group else {}
            records.append((blank if source is None else old[source]) | row)
        table = pd.DataFrame(records + old[ROWS_SHOWN:] * rest)
        texts = list(map(as_text, row_texts(table, self._task.text)))
        held = all(
            isinstance(cell, str) and cell.strip() and cell.strip() in text
            for name in self.spans
            for cell, text in zip(table[find_column(table, name)], texts, strict=True)
        )
        # Another column of corrupted prompts belongs to the clean one that it was written for.
        before = set(map(as_text, self._task.contents))
        if not before >= set(texts):
            stale = [name for name in other_prompts(self._task) if name not in rows[0]]
            table = table.drop(columns=stale, errors="ignore")  # a pair that was added has none
        return table, list(self.spans) if held else []


def other_prompts(task: Task) -> list[str]:
    """The columns that could be the corrupted prompts: text about as long as the clean ones."""
    usual = pd.Series(map(as_text, task.contents)).str.len()
    return [
        name
        for name, cells in task.table.items()
        if name.casefold() != task.text.casefold()
        and all(isinstance(cell, str) for cell in cells)
        and (cells.str.len() / usual).between(2 / 3, 3 / 2).all()
    ]
