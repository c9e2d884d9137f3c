"""The evidence for rungs 1 and 2: every condition's scores under every verbalizer."""

from dataclasses import replace

import numpy as np

from mechkit.behavior.generate import response_text
from mechkit.ladder.climb import pictures
from mechkit.ladder.climb.audit import audit
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.rungs import behavior as rules
from mechkit.ladder.rungs import concept
from mechkit.ladder.rungs.behavior import Margins
from mechkit.ladder.rungs.rung import Rung
from mechkit.steering.offsets import answer_signs


def effect(run: StudyRun) -> Rung:
    """Rung 1, beside each condition's metrics."""
    study, items, metrics = run.study, run.plan.target, run.metrics()
    if study.label:
        rung = concept.told_apart(run.margins(), study.target, study.label)
    else:
        rung = rules.effect(run.margins(), study.target, study.reference)
    tables = {}
    for verbalizer, rows in metrics.groupby("verbalizer", sort=False):
        wide = rows.pivot_table("score", "condition", "metric", sort=False)
        title = f'Each condition under "{verbalizer}"' if verbalizer else "Each condition"
        tables[title] = wide.rename_axis(columns=None).reset_index()
    if study.outcome:
        return rung.beside(tables).pictured(pictures.outcome(metrics, items, study.outcome.name))
    rung = rung.beside(tables, charts=[pictures.conditions(metrics, items)])
    return rung.pictured(
        (pictures.separation if study.label else pictures.accuracy)(metrics, items)
    )


def controls(run: StudyRun) -> Rung:
    """Rung 2, beside the checks that its way of measuring needs."""
    study, margins = run.study, run.margins()
    rivals, ours = study.named("control"), [study.target, *study.named("paraphrase")]
    if study.outcome:
        margins = _also_cut(run, margins)
    if study.contrast == "concept":
        rung = concept.however_asked(margins, ours)
    elif study.contrast == "model":
        items, signs = run.plan.target, np.empty(0)
        if items.wrongs:
            signs = answer_signs([prompt.answers for prompt in items.prompts], items.groups)
        rung = rules.control_models(margins, ours, study.control_models, study.reference, signs)
    else:
        baseline = next(iter(study.named("baseline")), None)
        rung = rules.controls(margins, ours[0], ours[1:], rivals, run.plan.lengths, baseline)
    for table in rung.tables.values():
        rung = rung.pictured(pictures.leads(table, run.loaded.subject))
    return audit(run, rung)


def _also_cut(run: StudyRun, margins: Margins) -> Margins:
    """A longer reply has more chances to score. So each item's are cut to its shortest's tokens."""
    names = list(run.study.conditions)
    if run.study.contrast == "prompt":  # a baseline takes no part in rung 2
        names = [name for name in names if name not in run.study.named("baseline")]
    said = {}
    for name in names:
        stops = run.models[name].stop_tokens
        said[name] = [[t for t in reply if t not in stops] for reply in run.replies(name).tokens]
    shortest = np.min([list(map(len, replies)) for replies in said.values()], axis=0)
    values = {}
    for name in names:
        tokenizer, prompts = run.models[name].tokenizer, run.plan.items[name][0].prompts
        replies = [
            response_text(tokenizer, prompt.tokens, tokens[:length], ())
            for prompt, tokens, length in zip(prompts, said[name], shortest, strict=True)
        ]
        cut = whole = run.scores(name).table
        if replies != list(whole["response"]):
            cut = run.graded(f"outcome_cut.{name}", name, replies).table
        values[name] = np.array([[whole["margin"], cut["margin"]]])
    return replace(margins, values=values, rules=[rules.WHOLE, rules.CUT])
