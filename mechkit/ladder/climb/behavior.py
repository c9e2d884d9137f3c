"""The evidence for rungs 1 and 2: every condition's scores under every verbalizer."""

import pandas as pd

from mechkit.ladder.climb.audit import audit
from mechkit.ladder.lab import Lab
from mechkit.ladder.rungs import behavior as rules
from mechkit.ladder.verdict import Rung
from mechkit.results import Axis, Bars, Chart, Reference, Series


def effect(lab: Lab) -> Rung:
    """Rung 1, beside each condition's metrics."""
    rung = rules.effect(lab.margins(), lab.study.target, lab.study.reference)
    metrics = lab.metrics()
    tables = {}
    for verbalizer, rows in metrics.groupby("verbalizer", sort=False):
        wide = rows.pivot_table("score", "condition", "metric", sort=False)
        title = f'Each condition under "{verbalizer}"' if verbalizer else "Each condition"
        tables[title] = wide.rename_axis(columns=None).reset_index()
    return rung.beside(tables, charts=[_chart(lab, metrics)])


def controls(lab: Lab) -> Rung:
    """Rung 2, beside the checks that a forced choice between phrases needs."""
    study = lab.study
    rivals, paraphrases = study.named("control"), study.named("paraphrase")
    rung = rules.controls(lab.margins(), study.target, paraphrases, rivals, lab.plan.lengths)
    return audit(lab, rung)


def _chart(lab: Lab, metrics: pd.DataFrame) -> Chart:
    items = lab.plan.target
    shown = {"accuracy": "accuracy", "margin": "mean margin (nats)", "top1": "top-1 accuracy"}
    if items.sides:
        shown = {"D": "D (nats)", "M": f"M (nats), toward {items.sides[0]}", "accuracy": "accuracy"}
    panels = [
        Bars(
            [
                Series(name=str(name), y=rows["score"], low=rows["low"], high=rows["high"])
                for name, rows in metrics[metrics["metric"] == metric].groupby(
                    "verbalizer", sort=False
                )
            ],
            x=Axis(ticks=list(lab.study.conditions)),
            y=Axis(title),
            references=[Reference(0.5, "chance")] if metric == "accuracy" else [],
        )
        for metric, title in shown.items()
    ]
    caption = (
        f"{lab.model.name}: {len(items):,} items in {len(set(items.groups)):,} groups. "
        "Whiskers are 95% intervals over groups."
    )
    return Chart(panels, "Behaviour under each condition", caption)
