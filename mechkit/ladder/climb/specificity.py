"""The evidence for rung 6: rung 5's edit, carried to other tasks and to neutral text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import tee

import numpy as np
import pandas as pd

from mechkit.behavior import Items, measure
from mechkit.data import Prompt
from mechkit.hooks import Edit, HookedModel, Replace, bind
from mechkit.hooks.request import Activation, Distribution, Divergence, Request
from mechkit.ladder.climb import pictures
from mechkit.ladder.climb.candidates import donor_of
from mechkit.ladder.climb.mechanism import before_and_after, chosen_on_tune
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.report.side_effect import SideEffect
from mechkit.ladder.rungs import specificity as rules
from mechkit.ladder.rungs.representation import attempt
from mechkit.ladder.rungs.verdict import Rung
from mechkit.ladder.study.plan import contents_of, side_items
from mechkit.probes import NotTestable
from mechkit.results import new_manifest


def specificity(run: StudyRun) -> Rung:
    """Rung 6, beside the items that each battery lost."""
    outcome = attempt(chosen_on_tune, run)
    if isinstance(outcome, NotTestable) or outcome.evidence is None:
        return Rung(6, "not_testable", "Rung 5 chose no edit, so there is none to test.")
    study, (edit,) = run.study, outcome.edits
    donor, parts, gained, lists = donor_of(edit) or study.target, [], [], {}
    framing = run.loaded.framings[donor]
    for name, items in run.plan.batteries.items():
        inputs = [contents_of(items), edit.describe(), framing, study.rules[0]]
        found = run.step(f"battery.{name}", inputs, partial(_side_effect, run, name, items, edit))
        before, after = (found.table[f"correct_{when}"].to_numpy() for when in ("before", "after"))
        shown = before_and_after(items, run, found.table)
        for side, rows in run.plan.battery_sides(name).items():
            parts.append(rules.Answered(name, side, before[rows], after[rows], items.groups[rows]))
            if (lost := rows & before & ~after).any():
                lists[f"lost on {parts[-1].name}"] = shown[lost]
        gained.append(shown[~before & after].assign(skill=name))
    lists["gained, over all these skills"] = pd.concat(gained)
    prompts, donors = run.plan.neutral[study.target], run.plan.neutral[donor]
    kl = divergence(run.model, prompts, _carried(run, replace(edit, at="last"), donors))
    lists["lines of neutral text"] = pd.DataFrame({"line": run.loaded.neutral, "KL": kl})
    note = (
        f"On {len(kl)} lines of neutral text, the edit moves the next token by a mean KL of "
        f"{kl.mean():.2g} nats, and at most {kl.max():.2g}."
    )
    rung = rules.specificity(
        parts,
        study.specificity.margin,
        kl=float(kl.mean()),
        most_kl=study.specificity.kl,
        effective=outcome.evidence.checks["effect"][0],
        seed=study.seed,
    )
    return rung.beside(notes=[note], lists=lists).pictured(pictures.skills(parts))


def divergence(model: HookedModel, prompts: Sequence[Prompt], edit: Edit) -> np.ndarray:
    """KL(unedited || edited) of the token that follows each prompt, in nats."""
    plain, edited = tee(enumerate(prompts))
    before = model.run(
        Request(prompt.tokens, reads=(Distribution(prompt.positions("last")),))
        for _, prompt in plain
    )
    after = model.run(
        Request(p.tokens, bind(model, [edit], p, row), (Divergence(p.positions("last"), own[0]),))
        for (row, p), own in zip(edited, before, strict=True)
    )
    return np.array([float(own[0]) for own in after])


def _side_effect(run: StudyRun, name: str, items: Items, edit: Edit) -> SideEffect:
    if donor := donor_of(edit):
        edit = _carried(run, edit, side_items(run.loaded, run.model, name, donor).prompts)
    rule = run.study.rules[0]
    before, after = measure(run.model, items, [(), (edit,)]).margin(rule)
    columns = {"margin_before": before, "margin_after": after}
    columns |= {"correct_before": before > 0, "correct_after": after > 0}
    manifest = new_manifest(
        "side_effect",
        battery=name,
        model=run.model.describe(),
        **items.settings,
        edits=[edit.describe()],
        rule=rule,
    )
    return SideEffect(table=items.table.assign(**columns), manifest=manifest)


def _carried(run: StudyRun, edit: Edit, donors: Sequence[Prompt]) -> Edit:
    """The edit, for other prompts. A patch needs what those prompts hold under its donor."""
    if not isinstance(edit, Replace):
        return edit
    site, layers, (at,) = edit.direction.site, (edit.direction.layer,), edit.positions
    answers = run.model.run(
        Request(prompt.stem, reads=(Activation(site, layers, prompt.positions(at)),))
        for prompt in donors
    )
    return replace(edit, rows=np.array([own[0][0, 0].numpy() for own in answers]))
