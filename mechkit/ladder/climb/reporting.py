"""From a climbed ladder to its report: the criteria, the items and the manifest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mechkit.data import as_text, cell_texts, labels
from mechkit.grading.scorers import describe_scorer
from mechkit.ladder.climb.study_run import Lab
from mechkit.ladder.report.claims import claim
from mechkit.ladder.report.result import PAGE, VERDICTS, Report
from mechkit.ladder.rungs import wording
from mechkit.ladder.rungs.verdict import Rung, height
from mechkit.ladder.study.schema import Criterion
from mechkit.results import new_manifest
from mechkit.results.folder import FILES
from mechkit.stats import RULES

OUTCOMES = {"supported": "not met", "not_supported": "met"}


def make_report(lab: Lab, rungs: Sequence[Rung], replica: Lab | None = None) -> Report:
    """Put together what the rungs found."""
    table = pd.DataFrame(
        {
            "rung": rung.number,
            "name": rung.name,
            "verdict": rung.verdict,
            "reason": rung.reason,
            "borderline": bool(rung.borderline),
            "exploratory": rung.number > height(rungs) + 1 and rung.verdict != "not_run",
        }
        for rung in rungs
    )
    criteria = [(own.says, *_decide(own, rungs, lab)) for own in lab.study.falsified_if]
    return Report(
        table=table,
        claim=claim(rungs, lab.study.target, lab.model.name),
        rungs=tuple(rungs),
        criteria=pd.DataFrame(criteria, columns=["says", "outcome", "detail"]),
        items=_items(lab),
        looks=len(lab.steps.looks()),
        manifest=_manifest(lab, replica),
    )


def _decide(criterion: Criterion, rungs: Sequence[Rung], lab: Lab) -> tuple[str, str]:
    """Whether a criterion is met, and by what. One verbalizer is enough to meet it."""
    if criterion.rung is not None:
        verdict = rungs[criterion.rung - 1].verdict
        detail = f"Rung {criterion.rung} is {verdict.replace('_', ' ')}."
        return OUTCOMES.get(verdict, "undecided"), detail
    metrics = lab.metrics()
    scores = metrics[metrics["metric"] == criterion.metric].groupby("condition")["score"]
    condition = criterion.condition or lab.study.target
    values, what = scores.get_group(condition).to_numpy(), f'"{condition}"'
    if criterion.minus:
        values = values - scores.get_group(criterion.minus).to_numpy()
        what += f' minus "{criterion.minus}"'
    met = values > criterion.above if criterion.below is None else values < criterion.below
    listed = ", ".join(f"{value:.3g}" for value in values) + " (by answer words)" * (
        len(values) > 1
    )
    return (
        "met" if met.any() else "not met",
        f"For {what}, {wording.name(str(criterion.metric))} is {listed}.",
    )


def _items(lab: Lab) -> pd.DataFrame:
    """Under the first verbalizer and rule. The steps hold the others."""
    study, items, answered = lab.study, lab.plan.target, lab.material.answered()
    columns: dict[str, Any] = {
        "text": [as_text(content) for content in items.contents],
        "answer": cell_texts(answered, study.answer),
        "wrong": cell_texts(answered, study.wrong),
        "group": labels(answered, group) if (group := items.settings["group"]) else items.groups,
    }
    for name in study.conditions if {1, 2} & set(study.rungs) else [study.target]:
        columns[f"margin, {name}"] = lab.scores(name).table["margin"].to_numpy()
    outcome: Any = lab.steps.used.get("intervention")
    if outcome is not None and outcome.chosen:
        columns["intervention"] = np.full(len(items), "(tune)", dtype=object)
        columns["intervention"][~lab.plan.tune] = outcome.table["change"]
    return pd.DataFrame(columns)


def _manifest(lab: Lab, replica: Lab | None) -> dict[str, Any]:
    study, material, steps = lab.study, lab.material, lab.steps
    framings = {name: own[0].settings["framing"] for name, own in lab.plan.items.items()}
    grades = steps.used.get("grades")
    return new_manifest(
        "run",
        study=study.model_dump(mode="json"),
        files=material.files,
        model=lab.model.describe(),
        replicate=replica and replica.model.describe(),
        chat_template=lab.model.tokenizer.chat_template,
        conditions={
            name: {"role": own.role, "tokens": lab.plan.lengths[name], **framings[name]}
            for name, own in study.conditions.items()
        },
        items=len(lab.plan.target),
        groups=len(set(lab.plan.target.groups)),
        scorers={name: describe_scorer(scorer) for name, scorer in material.scorers.items()},
        judge=grades and grades.manifest["judge"],
        activations=lab.captured(),
        seed=study.seed,
        rules=RULES,
        steps={name: result.manifest["step"] for name, result in steps.used.items()},
        redone=steps.redone,
        folder=str(steps.folder),
        expected=[PAGE, VERDICTS, *FILES, *(f"{name}/" for name in steps.used)],
    )
