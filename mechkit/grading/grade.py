"""Score generated text. Rule scorers need no model, so saved outputs can be scored again."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.behavior.generate import Generations
from mechkit.behavior.terms import Terms
from mechkit.data import (
    TableLike,
    Words,
    as_text,
    find_column,
    group_column,
    group_ids,
    has_column,
    labels,
    read_table,
    row_words,
)
from mechkit.data.chats import SYSTEM_ROLES, message_text, split_tools, words_of
from mechkit.data.task import Task
from mechkit.data.text_files import text_or_file
from mechkit.data.texts import as_messages, corrupt_texts, row_replies
from mechkit.grading.cleaning import loops, without_echo, without_quotes, without_thinking
from mechkit.grading.differences import paired_differences
from mechkit.grading.judge import Judge, examples
from mechkit.grading.scorers import Row, Scorer, describe_scorer, parse_scorer
from mechkit.messages import MechkitError, check_seed, counted
from mechkit.results import Axis, Bars, Chart, Result, Series, new_manifest, text_table
from mechkit.results.verbs import verb

MOST_CATEGORIES = 20
CHECKS = ("thought", "echoed", "looped", "spent", "quoted")
OWN_COLUMNS = ("asked", "cleaned", *CHECKS)


@dataclass(frozen=True, kw_only=True, eq=False)
class Grades(Result):
    """The outputs, with what was `asked`, the `cleaned` response and a column for each score.

    `metrics` has a row for each score (or category of one) and level of `by`: its mean over the
    `n` rows that have a value, an interval, the rows `abstained` on, and churn over repeats.
    `differences` compares the levels on the items that they share. `examples` holds a judge's
    positive, negative and borderline cases.
    """

    kind: ClassVar[str] = "grades"
    metrics: pd.DataFrame
    examples: pd.DataFrame
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)
    scores: list[str] = field(default_factory=list)  # the columns that grading added
    text: str | None = None  # the column or template of what was asked

    def chart(self) -> Chart:
        names = list(self.metrics["metric"].unique())
        series = [
            Series(name=str(level), y=rows["score"], low=rows["low"], high=rows["high"])
            for level, rows in self.metrics.groupby("by", sort=False)
        ]
        bars = Bars(series, x=Axis(ticks=names), y=Axis("mean"))
        return Chart([bars], "Grades of generated text", self._caption())

    def _summary(self) -> str:
        quiet = self.metrics["metric"].isin(CHECKS) & (self.metrics["score"] == 0)
        shown = self.metrics[~quiet] if not quiet.all() else self.metrics
        unused = [] if self.manifest["by"] else ["by"]
        unused += ["churn"] if shown["churn"].isna().all() else []
        parts = [self._caption(), text_table(shown.drop(columns=unused), rows=80)]
        if len(self.differences):
            compared = text_table(self.differences.drop(columns="p"), rows=40)
            parts.append(f"Paired differences, with p by sign flips of groups:\n{compared}")
        elif self.metrics["by"].nunique() > 1 and self.manifest.get("paired") is False:
            parts.append("No two levels share an item or a group, so none can be paired.")
        if len(self.examples):
            parts.append(text_table(self.examples.drop(columns="asked")))
        return "\n\n".join(parts)

    def _caption(self) -> str:
        return (
            f"{counted(len(self.table), 'response')} in "
            f"{counted(self.manifest['groups'], 'group')}. "
            "Means with 95% intervals over groups; abstentions are left out."
        )


@verb()
def grade(
    outputs: Result | Task | TableLike,
    scorers: Mapping[str, str | Scorer] | None = None,
    *,
    judge: Judge | None = None,
    response: str = "response",
    text: str | None = None,
    group: str | None = None,
    by: str | Sequence[str] = (),
    framework: str | Path | None = None,
    clean: bool = True,
    seed: int = 0,
) -> Grades:
    """Score generated responses by rules, such as a phrase to contain, and by a model as judge.

    Args:
        outputs: From `mk.generate`, or a table with a column of responses.
        scorers: Names, each with a `function(response, row)` or a rule: "contains:TEXT",
            "regex:PATTERN", "exact:TEXT", "choice", "constraints" or "FILE.py:FUNCTION". A text
            written `{column}` is read from the row.
        judge: A `mk.Judge`, each of whose criteria is a further score.
        response: The column of responses.
        text: What was asked: by default what generation used, or the column `prompt`.
        by: Columns whose levels are reported apart, and compared in pairs.
        framework: A prompt's text or Path. What a response quotes from it is measured as `quoted`
            and removed before scoring, so that only applying it earns anything.
        clean: Drop thinking, and an echo of the prompt, before scoring.
        seed: Of the intervals and tests, and of the choice of the judge's examples.

    Notes:
        In a phrase, `a|b` means either, and a closing `*` lets the word go on. Case is ignored but
        for a single letter, and `5` is not found in `15` or `2.5`. "exact" ignores case, spacing
        and a closing full stop. With no argument, "choice" uses the columns `answer` and `wrong`,
        and "constraints" the columns `required` and `forbidden`; those are parted by `;` and may be
        named, as in `honest: tell*|admit*; kind: offer*`. Both pass over a phrase within three
        words of a negation. Negations and requests to clarify are English; an outcome named
        `clarify` replaces the latter.

        A function returns a truth value, a number, a category, a dict of those, or None to abstain.
        Abstentions are left out of the mean. The manifest holds the hash of its file.

        Scorers see `cleaned`, and these are scored beside them: `thought` (a thinking block; one
        that never closes leaves no answer), `echoed`, `looped`, `spent` (cut off, by a column
        `finished`) and `quoted` (the share of words in runs of six from `framework`). `churn` is
        the chance that two repeats of an item score differently.

        `differences` pairs rows by group and by what was asked, or by group alone where levels word
        an item differently. It tests by sign flips, with Holm's correction. With more than six
        levels, each is compared with the first.

    Example:
        >>> outputs = {"response": ["It is Paris.", "Lyon."], "answer": ["Paris", "Rome"]}
        >>> mk.grade(outputs, {"right": "contains:{answer}"}).table["right"].tolist()
        [1.0, 0.0]
    """
    seed = check_seed(seed, bits=32 if judge else None)
    made = outputs.manifest if isinstance(outputs, Result) else {}
    table = read_table(outputs.table if isinstance(outputs, Result | Task) else outputs)
    earlier = outputs.scores if isinstance(outputs, Grades) else []
    table = table.drop(columns=earlier)
    rules = {name: parse_scorer(spec) for name, spec in (scorers or {}).items()}
    _check_names([*rules, *(judge.criteria if judge else ())], table)
    by = [find_column(table, name) for name in ([by] if isinstance(by, str) else by)]
    joined = [", ".join(cells) for cells in zip(*(labels(table, c) for c in by), strict=True)]
    levels = np.array(joined or [""] * len(table))
    response = find_column(table, response)
    text = text or (outputs.text if isinstance(outputs, Generations | Grades | Task) else None)
    text = text or ("prompt" if has_column(table, "prompt") else None)
    prompts = row_words(table, text, bare=True) if text else [""] * len(table)
    asked = list(map(_asked, prompts))
    if judge and not text:
        raise MechkitError("A judge needs what was asked. Name its column with text.")
    group = group_column(table, group or (outputs.group if isinstance(outputs, Task) else None))
    groups = group_ids(table, group, asked, corrupt_texts(table))
    items = _items(table, response)
    framework = text_or_file(framework)

    rows = table.to_dict("records")
    read = pd.DataFrame(
        _cleaned(reply, prompt, framework, clean)
        for reply, prompt in zip(_responses(table, response), prompts, strict=True)
    )
    if has_column(table, "finished"):
        read["spent"] = _spent(table)
    scores = pd.DataFrame(index=table.index)
    categories = {name: getattr(rule, "categories", []) for name, rule in rules.items()}
    for name, rule in rules.items():
        scores = scores.join(_apply(name, rule, list(read["cleaned"]), rows))
    shown, judged = pd.DataFrame(), None
    if judge:
        verdicts, judged = judge.verdicts(asked, list(read["cleaned"]))
        scores = scores.join(verdicts)
        shown = examples(read.join(verdicts), list(judge.criteria), seed=seed)

    measured = scores.join(read.filter(CHECKS)).drop(columns=judge.details if judge else [])
    means = {name: _means(cells, categories.get(name)) for name, cells in measured.items()}
    scored = {k: v for name, each in means.items() if name not in CHECKS for k, v in each.items()}
    differences = paired_differences(scored, levels, groups, asked, seed)
    manifest = new_manifest(
        "grade",
        scorers={name: describe_scorer(rule) for name, rule in rules.items()},
        judge=judged,
        scores=[*scores, *read.filter(CHECKS)],
        response=response,
        text=text,
        group=group,
        groups=int(groups.max()) + 1,
        by=by,
        paired=bool(len(differences)) if scored else None,
        framework=hashlib.sha256(framework.encode()).hexdigest() if framework else None,
        clean=clean,
        seed=seed,
        outputs=made.get("outputs", made),
    )
    return Grades(
        table=table.assign(**read).join(scores),
        metrics=_metrics(measured, means, levels, groups, items, seed),
        examples=shown,
        differences=differences,
        scores=[*scores, *read.filter(CHECKS)],
        text=text,
        manifest=manifest,
    )


def churn(values: Sequence[Any], items: Sequence[Any]) -> float:
    """The chance that two repeats of one item differ, averaged over items; NaN with no repeats."""
    counts = pd.DataFrame({"item": list(items), "value": list(values)}).value_counts()
    repeats = counts.groupby("item").sum()
    agreeing = (counts * (counts - 1)).groupby("item").sum()
    return float((1 - agreeing / (repeats * (repeats - 1)))[repeats > 1].mean())


def _check_names(names: list[str], table: pd.DataFrame) -> None:
    for index, name in enumerate(names):
        if has_column(table, name) or name in (*OWN_COLUMNS, "id", *names[:index]) or "." in name:
            raise MechkitError(
                f'A score cannot be named "{name}": the name is taken or holds a dot. Rename it.'
            )


def _asked(content: Words) -> str:
    """The chat so far, without the system prompt and tools, which tell a judge the condition."""
    if not isinstance(content, str):
        content = [m for m in split_tools(content)[0] if m["role"] not in SYSTEM_ROLES]
    return as_text(content)


def _responses(table: pd.DataFrame, column: str) -> list[str]:
    """The assistant's words and calls in each cell. Text stays as it is, even if it is JSON."""
    cells = table[column].tolist()
    nested = pd.DataFrame(
        {column: [None if isinstance(cell, str) else cell for cell in cells]}, dtype=object
    )
    return [
        cell
        if isinstance(cell, str)
        else "\n".join(message_text(m) for m in messages if m["role"] == "assistant")
        for cell, messages in zip(cells, row_replies(nested, column), strict=True)
    ]


def _items(table: pd.DataFrame, response: str) -> np.ndarray:
    """Rows that differ in nothing but their output are repeats of one item."""
    outputs = {response.casefold(), "repeat", "finished", *OWN_COLUMNS}
    inputs = table[[column for column in table if column.casefold() not in outputs]]
    if inputs.empty:
        return np.arange(len(table))
    return pd.factorize(pd.Series(map(repr, inputs.itertuples(index=False))))[0]


def _cleaned(raw: str, prompt: Words, framework: str | None, clean: bool) -> dict[str, Any]:
    spoken = without_thinking(raw)
    requests = [words_of(m) for m in as_messages(prompt) if m["role"] == "user"]
    answer = without_echo(spoken, requests[-1] if requests else "")
    found: dict[str, Any] = {
        "asked": _asked(prompt),
        "cleaned": answer if clean else raw,
        "thought": spoken != raw.strip(),
        "echoed": answer != spoken,
        "looped": loops(raw),
    }
    if framework:
        found["cleaned"], found["quoted"] = without_quotes(found["cleaned"], framework)
    return found


def _spent(table: pd.DataFrame) -> np.ndarray:
    finished = labels(table, "finished")
    if odd := set(finished) - {"True", "False", "1", "0"}:
        raise MechkitError(f'Column "finished" holds "{min(odd)}". Write true or false.')
    return np.isin(finished, ["False", "0"])


def _apply(name: str, scorer: Scorer, responses: list[str], rows: list[Row]) -> pd.DataFrame:
    """One scorer's columns: numbers with NaN, or categories with "", where it gave no value."""
    values = []
    for number, (response, row) in enumerate(zip(responses, rows, strict=True), start=1):
        try:
            value = scorer(response, dict(row))
        except Exception as error:
            cause = error if isinstance(error, MechkitError) else f"{error!r}. Mend the scorer."
            raise MechkitError(f'The scorer "{name}" failed on row {number}: {cause}') from error
        if isinstance(value, Mapping):
            values.append({f"{name}.{key}": part for key, part in value.items()})
        else:
            values.append({} if value is None else {name: value})
    columns = pd.DataFrame(values, dtype=object)
    if columns.empty:
        return pd.DataFrame({name: np.full(len(rows), np.nan)})
    for column, cells in columns.items():
        given = cells.dropna()
        if all(isinstance(cell, Real | np.bool_) and math.isfinite(cell) for cell in given):
            columns[column] = cells.astype(float)
        elif all(isinstance(cell, str) for cell in given):
            columns[column] = cells.fillna("").astype(str)
        else:
            kinds = " and ".join(sorted({type(cell).__name__ for cell in given}))
            raise MechkitError(
                f'The scorer "{column}" gave {kinds}. Return finite numbers or truth values '
                "throughout, or text throughout, and None to abstain."
            )
    return columns


def _means(cells: pd.Series, categories: list[str] | None) -> dict[str, np.ndarray]:
    """What is averaged of one score: itself, or each of its categories. NaN is an abstention."""
    if pd.api.types.is_numeric_dtype(cells):
        return {str(cells.name): cells.to_numpy(float)}
    seen = categories or sorted(set(cells) - {""})
    # More values than this are a scorer's notes, which stay in the table.
    seen = seen if len(seen) <= MOST_CATEGORIES else []
    return {f"{cells.name}={one}": np.where(cells == "", np.nan, cells == one) for one in seen}


def _metrics(
    scores: pd.DataFrame,
    means: dict[str, dict[str, np.ndarray]],
    levels: np.ndarray,
    groups: np.ndarray,
    items: np.ndarray,
    seed: int,
) -> pd.DataFrame:
    rows = []
    for name, cells in scores.items():
        known = (cells.notna() & (cells != "")).to_numpy()
        for level in map(str, pd.unique(levels)):
            here = (levels == level) & known
            counts = {"n": int(here.sum()), "abstained": int(((levels == level) & ~known).sum())}
            changed = churn(cells[here], items[here]) if here.any() else np.nan
            for metric, values in means[name].items():
                found = map(float, Terms.known(values[here], groups[here]).estimate(seed))
                estimate = dict(zip(("score", "low", "high"), found, strict=True))
                rows.append({"by": level, "metric": metric, **estimate, **counts, "churn": changed})
    return pd.DataFrame(rows)
