"""The evidence for rungs 1 and 2: every condition's scores under every verbalizer."""

from mechkit.ladder.climb import pictures
from mechkit.ladder.climb.audit import audit
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.rungs import behavior as rules
from mechkit.ladder.rungs.verdict import Rung


def effect(run: StudyRun) -> Rung:
    """Rung 1, beside each condition's metrics."""
    rung = rules.effect(run.margins(), run.study.target, run.study.reference)
    metrics = run.metrics()
    tables = {}
    for verbalizer, rows in metrics.groupby("verbalizer", sort=False):
        wide = rows.pivot_table("score", "condition", "metric", sort=False)
        title = f'Each condition under "{verbalizer}"' if verbalizer else "Each condition"
        tables[title] = wide.rename_axis(columns=None).reset_index()
    items = run.plan.target
    rung = rung.beside(tables, charts=[pictures.conditions(metrics, items)])
    return rung.pictured(pictures.accuracy(metrics, items))


def controls(run: StudyRun) -> Rung:
    """Rung 2, beside the checks that a forced choice between phrases needs."""
    study = run.study
    rivals, paraphrases = study.named("control"), study.named("paraphrase")
    rung = rules.controls(run.margins(), study.target, paraphrases, rivals, run.plan.lengths)
    for table in rung.tables.values():
        rung = rung.pictured(pictures.leads(table))
    return audit(run, rung)
