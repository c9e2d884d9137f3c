"""A study and the files that it names, read and checked against one another. No model is needed."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechkit.data import (
    cell_texts,
    find_column,
    has_column,
    is_ragged,
    label_key,
    labels,
    parse_positions,
    read_table,
    row_words,
    text_or_file,
)
from mechkit.data.neutral import NEUTRAL_TEXT
from mechkit.data.task import Task
from mechkit.data.texts import followed_by
from mechkit.grading.grade import grade
from mechkit.grading.judge import Judge
from mechkit.grading.rubric import Rubric, scorer_name
from mechkit.grading.scorers import Scorer, parse_scorer
from mechkit.hooks.sites import parse_sites
from mechkit.ladder.rungs.subject import Subject
from mechkit.ladder.study.file import IN_MEMORY, blame
from mechkit.ladder.study.schema import BATTERIES, PLACEHOLDER, Study
from mechkit.messages import MechkitError, choose, suggest
from mechkit.options import Framing

BUILT_IN = Path(__file__).parents[1] / "batteries"
MAX_ITEMS = 20_000
ASKED = "prompt as asked"


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedStudy:
    """`table` holds the items that have a right answer; `unclear`, those of the third outcome."""

    path: Path
    study: Study
    table: pd.DataFrame
    unclear: pd.DataFrame
    sides: tuple[str, ...] | None
    framings: dict[str, Framing]
    scorers: dict[str, Scorer]
    subject: Subject
    batteries: dict[str, pd.DataFrame]
    neutral: list[str]
    files: dict[str, str]  # the SHA-256 of each file that was read

    @property
    def verbalizers(self) -> list[str]:
        """A name for each verbalizer, or one empty name where the items bring their answers."""
        both = (" / ".join(v[side] for side in self.sides or ()) for v in self.study.verbalizers)
        return list(both) or [""]

    @property
    def has_answers(self) -> bool:
        """Whether the items are forced choices."""
        return self.subject.behaves and not self.subject.outcome

    @property
    def on_first(self) -> np.ndarray:
        """Which items are on the first side, or have a concept's first label."""
        key = label_key((self.sides or ("",))[0])
        return np.array([label_key(side) == key for side in labels(self.table, "side")])

    def rubric(self, judge: Any = None) -> Rubric:
        """How the outcome is scored. `judge` is the judge's model, if it is one of its criteria."""
        study = self.study
        assert study.outcome
        name = scorer_name(study.outcome.name)
        grader = self.scorers.get(name) or Judge(judge, {name: self.criteria[name]})
        return Rubric(study.outcome.name, grader, study.outcome.threshold, study.max_new_tokens)

    @property
    def criteria(self) -> dict[str, str]:
        return self.study.judge.criteria if self.study.judge else {}

    @property
    def text(self) -> str:
        """The column or template of the prompts in what `asking` gives."""
        return ASKED if self.study.ask else self.study.text

    @property
    def columns(self) -> dict[str, Any]:
        """The keywords that say which of its columns is which."""
        named = {key: getattr(self.study, key) for key in ("answer", "wrong", "group")}
        return {"text": self.text, **named}

    def asking(self, rows: pd.DataFrame, phrases: Mapping[str, str] | None) -> pd.DataFrame:
        """Rows whose prompts end by offering one verbalizer's phrases, if the study has `ask`."""
        if not (self.study.ask and phrases):
            return rows
        offer = PLACEHOLDER.sub(lambda side: phrases[side[1]].strip(), self.study.ask)
        asked = [followed_by(words, offer) for words in row_words(rows, self.study.text)]
        merged = [find_column(rows, name) for name in ("system", "tools") if has_column(rows, name)]
        return rows.drop(columns=merged).assign(**{ASKED: asked})

    def answered(self, *, ask: bool = True) -> pd.DataFrame:
        """The items with their answer columns, under the first verbalizer if there is one."""
        study = self.study
        if not study.verbalizers:
            return self.table
        first, second = (study.verbalizers[0][side] for side in self.sides or ())
        on_first = self.on_first
        return self.asking(self.table, study.verbalizers[0] if ask else None).assign(
            **{
                study.answer: np.where(on_first, first, second),
                study.wrong: np.where(on_first, second, first),
            }
        )


def load_study(path: Path, study: Study) -> LoadedStudy:
    """Read everything that the study names."""
    with blame(path, "items"):
        table = read_table(study.items)
        if len(table) > MAX_ITEMS:
            raise MechkitError(f"A study takes at most {MAX_ITEMS:,} items, not {len(table):,}.")
    behaves = (
        not study.label or bool(study.verbalizers) or Task(table, answer=study.answer).has_answers
    )
    outcome = study.outcome.name if study.outcome else ""
    subject = Subject(study.contrast, study.label or "", outcome, study.disrupts, behaves)
    _check_columns(path, study, table, answers=behaves and not outcome)
    if study.label:
        table = _with_label_as_side(path, study, table)
    if not behaves:
        study = study.model_copy(update={"rungs": tuple({3, 4} & set(study.rungs))})
    sides, unclear = _sides(path, study, table)
    batteries = {name: BUILT_IN / f"{name}.csv" for name in BATTERIES} | study.specificity.batteries
    batteries = {
        name: file for name, file in batteries.items() if name not in study.specificity.skip
    }
    neutral = study.specificity.neutral_file or NEUTRAL_TEXT
    prompts = [f for c in study.conditions.values() for f in (c.prefix_file, c.system_file) if f]
    loaded = LoadedStudy(
        path=path,
        study=study,
        table=table[~unclear].reset_index(drop=True),
        unclear=table[unclear].reset_index(drop=True),
        sides=sides,
        subject=subject,
        framings={name: _framing(path, study, name) for name in study.conditions},
        scorers={name: _scorer(path, name, spec) for name, spec in study.scorers.items()},
        batteries={name: _battery(path, name, file) for name, file in batteries.items()},
        neutral=_lines(path, neutral),
        files=_checksums(path, study.items, *prompts, *batteries.values(), neutral),
    )
    _try_scorers(loaded)
    return loaded


def _checksums(*sources: Path | pd.DataFrame) -> dict[str, str]:
    contents = {}
    for source in sources:
        if isinstance(source, pd.DataFrame):
            contents["items"] = source.to_csv(index=False).encode(errors="replace")
        elif source != IN_MEMORY:
            contents[str(source)] = source.read_bytes()
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def _check_columns(path: Path, study: Study, table: pd.DataFrame, *, answers: bool) -> None:
    with blame(path, "text"):
        row_words(table, study.text)
    for key in ("answer", "wrong") if answers and not study.verbalizers else ():
        with blame(path, key):
            cell_texts(table, getattr(study, key))
    named = {
        "group": [study.group] if study.group else [],
        "families": study.families,
        "probe.transfer": study.probe.transfer,
    }
    for key, columns in named.items():
        with blame(path, key):
            for column in columns:
                if len(set(labels(table, column))) < 2:
                    raise MechkitError(f'The column "{column}" holds one value. It needs two.')
    with blame(path, "probe.site"):
        parse_sites(study.probe.site)
    with blame(path, "probe.at"):
        for name in parse_positions(study.probe.at):
            if is_ragged(name):
                raise MechkitError(f'"{name}" is many vectors for each item. A probe needs one.')
            if name.startswith("span:"):
                find_column(table, name.removeprefix("span:"))


def _with_label_as_side(path: Path, study: Study, table: pd.DataFrame) -> pd.DataFrame:
    """A concept's two labels have opposite answers, as sides do."""
    with blame(path, "label"):
        column = find_column(table, str(study.label))
        values = labels(table, column)
        if len(found := sorted(set(values))) != 2 + bool(study.third_outcome):
            raise MechkitError(
                f'A concept has two labels, and the column "{column}" holds {len(found)}: '
                f"{', '.join(found[:6])}. Keep the items of two."
            )
        if label_key(column) in map(label_key, study.families):
            raise MechkitError("It is one of the families too, which would give it away.")
        if has_column(table, "side") and find_column(table, "side") != column:
            raise MechkitError('The labels take the place of the column "side". Rename that one.')
    return table if has_column(table, "side") else table.assign(side=values)


def _sides(
    path: Path, study: Study, table: pd.DataFrame
) -> tuple[tuple[str, ...] | None, np.ndarray]:
    """The two sides, if the study names them, and which rows are of the third outcome."""
    sides: tuple[str, ...] | None = study.sides
    if study.verbalizers and not sides:
        sides = tuple(name for name in study.verbalizers[0] if name != study.third_outcome)
    if study.label and not sides:
        sides = tuple(sorted(set(labels(table, "side")), reverse=True))
    if not sides:
        return None, np.zeros(len(table), dtype=bool)
    with blame(path, "sides" if study.sides else "verbalizers"):
        column = labels(table, "side")
        keys = np.array([label_key(side) for side in column])
        known = [*sides, *filter(None, [study.third_outcome])]
        for side in sorted(set(column)):
            if label_key(side) not in map(label_key, known):
                raise MechkitError(f'The items have the side "{side}". {suggest(side, known)}')
        for side in sides:
            if label_key(side) not in keys:
                raise MechkitError(f'No item has the side "{side}". Add some.')
    return sides, ~np.isin(keys, [label_key(side) for side in sides])


def _framing(path: Path, study: Study, name: str) -> Framing:
    condition = study.conditions[name]
    # A bare baseline left as raw text would differ from the rest by the whole chat template.
    others_chat = any(other.is_chat for other in study.conditions.values())
    with blame(path, f"conditions.{name}"):
        return Framing(
            system=text_or_file(condition.system_file or condition.system),
            prefix=text_or_file(condition.prefix_file or condition.prefix),
            chat=others_chat if condition.chat is None else condition.chat,
            template_args=condition.template_args,
            bos=study.bos,
            answer_sep=study.answer_sep,
        )


def _scorer(path: Path, name: str, spec: str) -> Scorer:
    with blame(path, f"scorers.{name}"):
        return parse_scorer(spec, folder=path.parent)


def _try_scorers(loaded: LoadedStudy) -> None:
    """Grade a right answer, so that a missing column or a taken name shows before the work."""
    study = loaded.study
    row = loaded.answered().head(1)
    row = row.assign(response=cell_texts(row, study.answer) if loaded.has_answers else "Hello.")
    tried: list[tuple[str, str, Any]] = [("scorers", *entry) for entry in loaded.scorers.items()]
    tried += [("judge.criteria", name, "regex:.") for name in loaded.criteria]
    if study.outcome:
        with blame(loaded.path, "outcome"):
            if not tried:
                raise MechkitError(
                    "It names a scorer. Add one, as in scorers: {sorry: contains:sorry}"
                )
            choose(
                scorer_name(study.outcome.name),
                [entry[1] for entry in tried],
                "scorer or criterion",
            )
    taken = {"said"} if loaded.has_answers else {"margin", "correct"}
    for key, name, scorer in tried:
        with blame(loaded.path, f"{key}.{name}"):
            if name in taken:
                raise MechkitError(f'The name "{name}" is taken. Choose another.')
            grade(row, {name: scorer}, text=loaded.text)
        taken.add(name)


def _battery(path: Path, name: str, file: Path) -> pd.DataFrame:
    with blame(path, f"specificity.batteries.{name}"):
        table = read_table(file)
        row_words(table, "prompt")
        answers = {column: cell_texts(table, column) for column in ("answer", "wrong")}
        more = {name: labels(table, name) for name in ("group", "side") if has_column(table, name)}
        return pd.DataFrame({"prompt": table[find_column(table, "prompt")], **answers, **more})


def _lines(path: Path, file: Path) -> list[str]:
    with blame(path, "specificity.neutral_file"):
        lines = [line for line in (text_or_file(file) or "").splitlines() if line.strip()]
        if not lines:
            raise MechkitError(f"{file} is empty. Write a sentence on each line.")
        return lines
