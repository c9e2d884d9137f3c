"""The evidence for rungs 5 and 6: one edit, chosen on tune, tried on test and on other tasks."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import tee

import numpy as np
import pandas as pd

from mechkit.behavior import Items, measure
from mechkit.data import Prompt
from mechkit.hooks import Edit, HookedModel, bind
from mechkit.hooks.request import Activation, Distribution, Divergence, Request
from mechkit.ladder.climb.candidates import candidates, donor_of
from mechkit.ladder.lab import Lab
from mechkit.ladder.plan import contents_of, side_items
from mechkit.ladder.rungs import mechanism as rules
from mechkit.ladder.rungs.representation import attempt
from mechkit.ladder.side_effect import SideEffect
from mechkit.ladder.verdict import Rung
from mechkit.probes import NotTestable
from mechkit.results import new_manifest
from mechkit.steering import Outcome, intervene

CANDIDATES_SHOWN = 10


def intervention(lab: Lab) -> Rung:
    """Rung 5, beside the confusion table and the metrics before and after."""
    outcome = attempt(_outcome, lab)
    if isinstance(outcome, NotTestable):
        return Rung(5, "not_testable", str(outcome))
    best = outcome.candidates.sort_values(["chosen", "net"], ascending=False, kind="stable")
    tried = {f"The best of {len(best)} candidates on tune": best.head(CANDIDATES_SHOWN)}
    if outcome.chosen is None:
        return rules.intervention(None, None).beside(tried)
    rung = rules.intervention(outcome.chosen.name, outcome.evidence, lab.steps.look(outcome))
    counts = {"all": outcome.confusion, **outcome.by_side}
    tables = {
        "The confusion table, on test": pd.DataFrame(
            {"items": name, **asdict(confusion)} for name, confusion in counts.items()
        ),
        "Before and after, on test": outcome.metrics,
        "Dose and response; -1 is the negated edit": outcome.dose,
    }
    return rung.beside(tables | tried, charts=[outcome.chart()])


def specificity(lab: Lab) -> Rung:
    """Rung 6, beside how far the edit moves the next token on neutral text."""
    outcome = attempt(_outcome, lab)
    if isinstance(outcome, NotTestable) or outcome.chosen is None:
        return Rung(6, "not_testable", "Rung 5 chose no intervention, so there is none to test.")
    study, (edit,) = lab.study, outcome.edits
    donor, answered = donor_of(edit) or study.target, {}
    framing = lab.material.framings[donor]
    for name, items in lab.plan.batteries.items():
        inputs = [contents_of(items), edit.describe(), framing, study.rules[0]]
        found = lab.step(f"battery.{name}", inputs, partial(_side_effect, lab, name, items, edit))
        before, after = (found.table[f"correct_{when}"].to_numpy() for when in ("before", "after"))
        answered[name] = before, after, items.groups
    prompts, donors = lab.plan.neutral[study.target], lab.plan.neutral[donor]
    kl = divergence(lab.model, prompts, _carried(lab, replace(edit, at="last"), donors))
    note = (
        f"On {len(kl)} lines of neutral text, the edit moves the next token by a mean KL of "
        f"{kl.mean():.3g} nats, and at most {kl.max():.3g}."
    )
    rung = rules.specificity(answered, study.specificity.margin, study.seed)
    if rung.verdict == "supported" and not (outcome.evidence and outcome.evidence.supported):
        rung = replace(rung, reason=f"{rung.reason} An edit that does nothing would pass too.")
    return rung.beside(notes=[note])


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


def _outcome(lab: Lab) -> Outcome:
    study, plan = lab.study, lab.plan
    rules.check_failures(lab.successes(study.target).correct, plan.target.groups, plan.tune)

    def compute() -> Outcome:
        if not (pool := candidates(lab)):
            raise NotTestable(
                "None of the study's candidates can be fitted on tune. Allow more in "
                "intervention.candidates, or add groups."
            )
        settings = {"placebos": study.intervention.placebos, "seed": study.seed}
        return intervene(
            lab.model, plan.target, pool, tune=plan.tune, rule=study.rules[0], **settings
        )

    conditions = [(name, c.role, lab.inputs(name)) for name, c in study.conditions.items()]
    inputs = [conditions, study.intervention.model_dump(), plan.edit_layers, plan.tune]
    return lab.step("intervention", inputs, compute)


def _side_effect(lab: Lab, name: str, items: Items, edit: Edit) -> SideEffect:
    if donor := donor_of(edit):
        edit = _carried(lab, edit, side_items(lab.material, lab.model, name, donor).prompts)
    rule = lab.study.rules[0]
    before, after = measure(lab.model, items, [(), (edit,)]).margin(rule)
    columns = {"margin_before": before, "margin_after": after}
    columns |= {"correct_before": before > 0, "correct_after": after > 0}
    manifest = new_manifest(
        "side_effect",
        battery=name,
        model=lab.model.describe(),
        **items.settings,
        edits=[edit.describe()],
        rule=rule,
    )
    return SideEffect(table=items.table.assign(**columns), manifest=manifest)


def _carried(lab: Lab, edit: Edit, donors: Sequence[Prompt]) -> Edit:
    """The edit, for other prompts. A patch needs what those prompts hold under its donor."""
    if not donor_of(edit):
        return edit
    site, layers, (at,) = edit.direction.site, (edit.direction.layer,), edit.positions
    answers = lab.model.run(
        Request(prompt.stem, reads=(Activation(site, layers, prompt.positions(at)),))
        for prompt in donors
    )
    return replace(edit, rows=np.array([own[0][0, 0].numpy() for own in answers]))  # type: ignore[call-arg]
