"""The evidence for rung 6: rung 5's edit, carried to other tasks and to neutral text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import tee

import numpy as np
import pandas as pd

from mechkit.behavior.evaluation import evaluate
from mechkit.behavior.items import Items
from mechkit.data import Prompt
from mechkit.hooks import Edit, HookedModel, Replace, bind
from mechkit.hooks.directed_edits import Exchange
from mechkit.hooks.request import Activation, Distribution, Divergence, Request
from mechkit.ladder.climb import pictures
from mechkit.ladder.climb.candidates import donor_of
from mechkit.ladder.climb.mechanism import before_and_after, chosen_on_tune
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.report.side_effect import SideEffect
from mechkit.ladder.rungs import specificity as rules
from mechkit.ladder.rungs.representation import attempt
from mechkit.ladder.rungs.rung import Rung
from mechkit.ladder.rungs.wording import quoted
from mechkit.ladder.study.plan import contents_of
from mechkit.metrics.built_in import Margin
from mechkit.probes.target import NotTestable
from mechkit.results import new_manifest
from mechkit.stats import LEVEL, Verdict


def specificity(run: StudyRun) -> Rung:
    """Rung 6, beside the items that each battery lost."""
    outcome = attempt(chosen_on_tune, run)
    if isinstance(outcome, NotTestable) or outcome.evidence is None:
        return Rung(6, Verdict.not_testable("Rung 5 chose no edit, so there is none to test."))
    study, edits = run.study, _for_other_tasks(run, outcome.edits[0])
    donor = donor_of(outcome.edits[0]) or run.host_condition
    parts, gained, lists = [], [], {}
    for name in run.plan.batteries:
        items = run.battery(name, run.host_condition)
        described = [edit.describe() for edit in edits.values()]
        inputs = [contents_of(items), described, run.loaded.framings[donor], study.rules[0]]
        measured = cache(partial(_side_effects, run, name, items, list(edits.values())))
        for index, way in enumerate(edits):
            step = f"battery.{name}" + (f".{index + 1}" if way else "")
            found = run.step(step, inputs, lambda: measured()[index])  # noqa: B023 - called at once
            before, after = (found.table[f"correct_{t}"].to_numpy() for t in ("before", "after"))
            shown = before_and_after(items, run, found.table)
            for side, rows in run.plan.battery_sides(name).items():
                part = rules.Answered(
                    name + way, side, before[rows], after[rows], items.groups[rows]
                )
                parts.append(part)
                if (lost := rows & before & ~after).any():
                    lists[f"lost on {part.name}"] = shown[lost]
            gained.append(shown[~before & after].assign(skill=name + way))
    lists["gained, over all these skills"] = pd.concat(gained)
    prompts, donors = run.plan.neutral[run.host_condition], run.plan.neutral[donor]
    unanswered = (replace(edit, at="last") if edit.at != "all" else edit for edit in edits.values())
    moved = [divergence(run.host, prompts, _carried(run, edit, donors)) for edit in unanswered]
    kl = max(moved, key=np.mean)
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
        effective=outcome.evidence.p <= LEVEL,
        seed=study.seed,
    )
    if skipped := study.specificity.skip:
        rung = rung.beside(warnings=[f"The study leaves out the skills {quoted(skipped)}."])
    return rung.beside(notes=[note], lists=lists).pictured(pictures.skills(parts))


def divergence(model: HookedModel, prompts: Sequence[Prompt], edit: Edit) -> np.ndarray:
    """KL(unedited || edited) of the token that follows each prompt, in nats."""
    plain, edited = tee(enumerate(prompts))
    before = model.run(
        Request(prompt.tokens, reads=(Distribution(prompt.positions("last")),))
        for _, prompt in plain
    )
    after = model.run(
        Request(
            p.tokens, bind(model, [edit], p, row), (Divergence(p.positions("last"), unedited[0]),)
        )
        for (row, p), unedited in zip(edited, before, strict=True)
    )
    return np.array([float(reads[0]) for reads in after])


def _for_other_tasks(run: StudyRun, edit: Edit) -> dict[str, Edit]:
    """Other tasks have none of a concept's labels, so they are moved to each in turn."""
    if not isinstance(edit, Exchange):
        return {"": edit}
    goals = zip(reversed(run.plan.target.sides), edit.ways, strict=True)
    return {f', set to "{label}"': replace(way, at="last") for label, way in goals}


def _side_effects(run: StudyRun, name: str, items: Items, edits: list[Edit]) -> list[SideEffect]:
    if donor := donor_of(edits[0]):
        edits = [_carried(run, edits[0], run.battery(name, donor).prompts)]
    rule, found = run.study.rules[0], []
    edit_sets = [(), *((edit,) for edit in edits)]
    before, *afters = evaluate(run.host, items, [Margin(rule)], edit_sets)[Margin.name]
    for edit, after in zip(edits, afters, strict=True):
        columns = {"margin_before": before, "margin_after": after}
        columns |= {"correct_before": before > 0, "correct_after": after > 0}
        settings = {**items.settings, "edits": [edit.describe()], "rule": rule}
        manifest = new_manifest("side_effect", battery=name, model=run.host.describe(), **settings)
        found.append(SideEffect(table=items.table.assign(**columns), manifest=manifest))
    return found


def _carried(run: StudyRun, edit: Edit, donors: Sequence[Prompt]) -> Edit:
    """The edit, for other prompts. A patch needs what those prompts hold under its donor."""
    if not isinstance(edit, Replace):
        return edit
    site, layers, (at,) = edit.direction.site, (edit.direction.layer,), edit.positions
    answers = run.models[str(donor_of(edit))].run(
        Request(prompt.stem, reads=(Activation(site, layers, prompt.positions(at)),))
        for prompt in donors
    )
    return replace(edit, rows=np.array([answer[0][0, 0].numpy() for answer in answers]))
