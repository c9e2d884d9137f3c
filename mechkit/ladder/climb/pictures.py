"""The one picture of each rung, and the charts among its details."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mechkit.behavior import Items
from mechkit.ladder.rungs import wording
from mechkit.ladder.rungs.specificity import Answered
from mechkit.probes import NotTestable, Sweep, Transfer
from mechkit.results import Axis, Bars, Chart, Heatmap, Lines, Reference, Scatter, Series
from mechkit.steering import Outcome
from mechkit.steering.outcome import dose_panel, placebo_panel

CHANCE = [Reference(0.5, "chance")]
WHISKERS = "Whiskers are 95% intervals."


def accuracy(metrics: pd.DataFrame, items: Items) -> Chart:
    """Rung 1."""
    caption = f"Accuracy on {len(items):,} items under each condition. {WHISKERS}"
    return Chart([_by_condition(metrics, "accuracy", "accuracy")], "Accuracy", caption)


def conditions(metrics: pd.DataFrame, items: Items) -> Chart:
    """Beside rung 1: what it tests, which is finer than accuracy."""
    shown = {"margin": "mean margin (nats)", "top1": "top-1 accuracy"}
    if items.sides:
        shown = {"D": "D (nats)", "M": f"M (nats), toward {items.sides[0]}"}
    panels = [_by_condition(metrics, metric, title) for metric, title in shown.items()]
    return Chart(panels, "Behaviour under each condition", WHISKERS)


def leads(comparisons: pd.DataFrame) -> Chart:
    """Rung 2: each prompt over each control, by the way of scoring that is least sure."""
    weakest = comparisons.sort_values(["p", "difference"], ascending=[False, True], kind="stable")
    rows = weakest.drop_duplicates(["condition", "control"]).sort_index()
    x = Axis(ticks=list(rows["condition"] + " over " + rows["control"]))
    y = Axis(f"lead in {rows['metric'].iloc[0]} (nats)")
    caption = (
        "How much more each prompt favours the right answer than each control does, under the way "
        f"of scoring where that is least sure. {WHISKERS}"
    )
    panel = Bars([_series(rows, "difference")], x=x, y=y, references=[Reference(0)])
    return Chart([panel], "Lead over the controls", caption)


def by_layer(sweep: Sweep) -> Chart:
    """Rung 3."""
    table, top = sweep.table, sweep.table["score"].max()
    sites = table["site"].map(lambda site: f"{wording.SITES.get(site, site)}, ")
    names = sites * int(table["site"].nunique() > 1) + table["position"].map(wording.position)
    tracks = table.groupby(names, sort=False)
    panel: Any = sweep.chart().panels[0]
    if isinstance(panel, Heatmap):
        panel = replace(panel, y=Axis(ticks=list(dict.fromkeys(names))))
    elif isinstance(panel, Lines):
        lines = [
            _series(rows, x=rows["layer"], name=str(name) * (len(tracks) > 1))
            for name, rows in tracks
        ]
        panel = Lines(lines, x=Axis("layer"), y=Axis("AUC on held-out items"), references=CHANCE)
    caption = "How well a probe at each layer tells successes from failures, with 95% intervals."
    if f"{top:.2f}" != f"{sweep.best.score:.2f}":
        caption += (
            f" The peak, {top:.2f}, is picked after the fact. The verdict's {sweep.best.score:.2f} "
            "comes from picking a layer without the items that it is scored on."
        )
    return Chart([panel], "The probe at each layer", caption)


def unseen(
    families: Mapping[str, Sweep | NotTestable],
    paraphrases: Mapping[str, Transfer | NotTestable],
    replications: Mapping[str, list[Sweep] | NotTestable],
) -> Chart | None:
    """Rung 4, unless no probe could be scored."""
    rows: list[dict[str, Any]] = []
    for sweep in families.values():
        if isinstance(sweep, Sweep):
            rows += sweep.breakdown.query("by == 'holdout'").to_dict("records")
    for name, found in paraphrases.items():
        if isinstance(found, Transfer):
            seen, there = found.table.to_dict("records")
            if not any(row["level"] == "as fitted" for row in rows):
                rows.append(seen | {"level": "as fitted"})
            rows.append(there | {"level": name})
    for sweeps in replications.values():
        if isinstance(sweeps, list):
            rows.append(vars(sweeps[0].best) | {"level": "second model"})
    if not rows:
        return None
    table = pd.DataFrame(rows)
    x, y = Axis(ticks=list(table["level"])), Axis("AUC on held-out items", limits=(0, 1))
    caption = f"The probe on each kind of material that it was not fitted on. {WHISKERS}"
    return Chart([Bars([_series(table)], x=x, y=y, references=CHANCE)], "Unseen material", caption)


def against_placebos(outcome: Outcome) -> Chart:
    """Rung 5."""
    assert outcome.evidence
    caption = (
        f"Failures corrected, less successes disrupted. The edit is the best of "
        f"{len(outcome.candidates)} candidates. Each of the {len(outcome.evidence.placebo_nets)} "
        "placebos is the best of as many random edits of the same sizes."
    )
    panel = replace(placebo_panel(outcome.evidence), title="")
    return Chart([panel], "The edit against its placebos", caption)


def doses(outcome: Outcome) -> list[Chart]:
    """Beside rung 5, for an edit that has a strength."""
    caption = wording.places(outcome.dose_caption)
    return [Chart([dose_panel(outcome.dose)], "Other doses", caption)] if caption else []


def skills(parts: list[Answered]) -> Chart:
    """Rung 6."""
    rows = np.arange(len(parts))
    dots = [
        Series(x=[own.before.mean() for own in parts], y=rows, name="before", muted=True),
        Series(x=[own.after.mean() for own in parts], y=rows, name="with the edit"),
    ]
    y = Axis(ticks=[own.battery + f": {own.side}" * bool(own.side) for own in parts])
    panel = Scatter(dots, x=Axis("accuracy"), y=y, references=[Reference(0.5, "chance", axis="x")])
    caption = "Accuracy on each other skill. Where one has two kinds of item, each counts apart."
    return Chart([panel], "Other skills", caption)


def _by_condition(metrics: pd.DataFrame, metric: str, title: str) -> Bars:
    rows = metrics[metrics["metric"] == metric]
    bars = [_series(own, name=str(name)) for name, own in rows.groupby("verbalizer", sort=False)]
    x, chance = Axis(ticks=list(rows["condition"].unique())), CHANCE * (metric == "accuracy")
    return Bars(bars, x=x, y=Axis(title), references=chance)


def _series(rows: pd.DataFrame, column: str = "score", **more: Any) -> Series:
    return Series(y=rows[column], low=rows["low"], high=rows["high"], **more)
