"""What stands beside rung 2. A forced choice is one instrument, so others are tried as well."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.behavior.generate import generate
from mechkit.data import label_key
from mechkit.grading.cleaning import without_quotes
from mechkit.grading.grade import CHECKS, Grades, grade
from mechkit.grading.judge import Judge
from mechkit.grading.scorers import NONE, SEVERAL, Choice, Row, Scorer, describe_scorer
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.rungs.behavior import agreement, label_swap
from mechkit.ladder.rungs.rung import Rung
from mechkit.ladder.rungs.wording import quoted
from mechkit.ladder.study.plan import contents_of

CONDITION = "study_condition"


def audit(run: StudyRun, rung: Rung) -> Rung:
    """`rung` with the third outcome, the label swap, free responses and their churn beside it."""
    study, plan = run.study, run.plan
    if study.third_outcome:
        rung = rung.beside({f'How often "{study.third_outcome}" is chosen': _third_outcome(run)})
    if study.outcome:
        return _beside_outcome(run, rung)
    if not plan.audited.any():
        return rung.beside(notes=["No label swap or free response: audit.groups is 0."])
    swaps: list[dict[str, Any]] = [
        {"condition": name, **label_swap(run.score(f"swap.{name}", name, items).table["correct"])}
        for name, items in plan.swapped.items()
    ]
    grades = _grades(run, "", {}, judged=True)
    tables = {
        "The same choice as labels A and B, in both orders": pd.DataFrame(swaps),
        "Free responses against the forced choice": _against_forced_choice(run, grades),
        "Scores of free responses": _scores(grades).drop(columns="churn"),
        "The judge's examples": grades.examples,
    }
    notes = [
        f"The label swap and the free responses use {plan.audited.sum():,} items in "
        f"{len(set(plan.target.groups[plan.audited]))} groups. What a response quotes from the "
        "target's prompt is counted as `quoted`, and removed before it is scored."
    ]
    if lettered := [swap["condition"] for swap in swaps if swap["consistency"] < 0.5]:
        warning = (
            f"Offered the same choice as A or B under {quoted(lettered)}, the model follows the "
            "letter more often than its meaning, so a score of letters would not measure it. "
            "The verdict is not affected."
        )
        rung = rung.beside(warnings=[warning])
    return _with_churn(run, rung.beside(tables, notes))


def _beside_outcome(run: StudyRun, rung: Rung) -> Rung:
    """The other scores of some replies, and whether the outcome's only repeat the prompt."""
    framing = run.loaded.framings[run.study.target]
    source = "\n".join(str(framing[key] or "") for key in ("system", "prefix"))
    replies = run.scores(run.study.target).table.query("correct")["response"]
    if quoting := sum(without_quotes(reply, source)[1] > 0 for reply in replies):
        warning = f"{quoting} of the target's {len(replies)} successes quote its prompt."
        rung = rung.beside(warnings=[warning])
    if not run.plan.audited.any():
        return rung
    if len(run.loaded.scorers) > 1 or run.study.judge:
        grades = _grades(run, "", {}, judged=True)
        title = f"Every score, on {run.plan.audited.sum():,} items, without what they quote"
        scores = _scores(grades).drop(columns="churn")
        rung = rung.beside({title: scores, "The judge's examples": grades.examples})
    return _with_churn(run, rung)


def _with_churn(run: StudyRun, rung: Rung) -> Rung:
    repeats, temperature = run.study.audit.repeats, run.study.audit.temperature
    if repeats == 1:
        note = "Each item was answered once, greedily. Set audit.repeats to see how samples vary."
        return rung.beside(notes=[note])
    sampling, judged = {"repeats": repeats, "temperature": temperature}, bool(run.study.outcome)
    sampled = _scores(_grades(run, "sampled_", sampling, judged=judged))
    return rung.beside({f"Churn over {repeats} samples at temperature {temperature:g}": sampled})


@dataclass(frozen=True)
class NamedAnswer:
    """Whether a response names its item's answer or its wrong one, in any verbalizer's words."""

    categories: ClassVar[list[str]] = ["answer", "wrong", "clarify", SEVERAL, NONE]
    answer: str
    wrong: str
    synonyms: Mapping[str, list[str]]  # for each phrase of the first verbalizer

    def __call__(self, response: str, row: Row) -> str:
        cells = {label_key(header): str(cell) for header, cell in row.items()}
        phrases = {}
        for outcome, column in {"answer": self.answer, "wrong": self.wrong}.items():
            phrase = cells[label_key(column)]
            # A choice reads | and * as marks of its own.
            literal = (
                re.sub(r"[|*]", " ", text).strip() for text in self.synonyms.get(phrase, [phrase])
            )
            phrases[outcome] = "|".join(filter(None, literal))
        return Choice({key: f"{{{key}}}" for key in phrases if phrases[key]})(response, phrases)


def _grades(run: StudyRun, prefix: str, sampling: dict[str, Any], *, judged: bool) -> Grades:
    """Generate under every condition, and grade the responses together."""
    study, loaded, rows = run.study, run.loaded, run.plan.audited
    settings = {"text": loaded.text, "max_new_tokens": study.max_new_tokens, **sampling}
    asked = loaded.answered()[rows].reset_index(drop=True)
    written = {
        name: run.step(
            f"{prefix}responses.{name}",
            [
                contents_of(run.plan.items[name][0].subset(rows)),
                study.conditions[name].weights,
                settings,
            ],
            partial(generate, run.models[name], asked, seed=study.seed, **settings, **framing),
        )
        for name, framing in loaded.framings.items()
    }
    synonyms = {
        study.verbalizers[0][side]: [phrases[side] for phrases in study.verbalizers]
        for side in (loaded.sides or () if study.verbalizers else ())
    }
    said = {"said": NamedAnswer(study.answer, study.wrong, synonyms)} if loaded.has_answers else {}
    scorers: dict[str, Scorer] = {**said, **loaded.scorers}
    judge = study.judge if judged else None

    def compute() -> Grades:
        target_framing = loaded.framings[study.target]
        return grade(
            pd.concat(
                [found.table.assign(**{CONDITION: name}) for name, found in written.items()],
                ignore_index=True,
            ),
            scorers,
            judge=Judge(run.judge, judge.criteria) if judge else None,
            text=written[study.target].text,
            group=study.group,
            by=CONDITION,
            framework="\n".join(str(target_framing[key] or "") for key in ("system", "prefix")),
            seed=study.seed,
        )

    inputs = [
        {name: run.steps.key_of(found) for name, found in written.items()},
        {name: describe_scorer(scorer) for name, scorer in scorers.items()},
        judge and judge.model_dump(),
        study.target,
    ]
    return run.step(f"{prefix}grades", inputs, compute)


def _against_forced_choice(run: StudyRun, grades: Grades) -> pd.DataFrame:
    said = grades.table.groupby(CONDITION)["said"]
    return pd.DataFrame(
        {"condition": name}
        | agreement(said.get_group(name), run.scores(name).table["correct"][run.plan.audited])
        for name in run.study.conditions
    )


def _scores(grades: Grades) -> pd.DataFrame:
    """The grades' metrics, without the checks and categories that no response met."""
    metrics = grades.metrics.rename(columns={"by": "condition"})
    names = metrics["metric"]
    optional = (names.isin(CHECKS) & (names != "quoted")) | names.str.contains("=")
    return metrics[~optional | (metrics["score"].groupby(names).transform("max") > 0)]


def _third_outcome(run: StudyRun) -> pd.DataFrame:
    """Caution is right on the unclear items, and is evasion on the others."""
    rows = []
    for name in run.study.conditions:
        for index, verbalizer in enumerate(run.loaded.verbalizers):
            clear = (run.scores(name, index).table["choice"] == run.study.third_outcome).mean()
            unclear = np.nan
            if name in run.plan.unclear:
                scores = run.score(
                    f"unclear.{name}.{index + 1}", name, run.plan.unclear[name][index]
                )
                unclear = scores.table["correct"].to_numpy().reshape(-1, 2).all(axis=1).mean()
            rows.append([name, verbalizer, unclear, clear])
    return pd.DataFrame(rows, columns=["condition", "verbalizer", "where right", "where wrong"])
