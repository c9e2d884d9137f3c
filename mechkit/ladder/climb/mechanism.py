"""The evidence for rung 5: one edit, chosen on tune and tried on test; and the probe's own."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mechkit.behavior.items import Items
from mechkit.data import GENERATED, as_text
from mechkit.hooks import Add
from mechkit.ladder.climb import concept, pictures
from mechkit.ladder.climb.candidates import candidates, reach
from mechkit.ladder.climb.representation import sweeps
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.rungs import mechanism as rules
from mechkit.ladder.rungs.concept import flipped
from mechkit.ladder.rungs.representation import attempt
from mechkit.ladder.rungs.rung import Rung
from mechkit.ladder.rungs.subject import Subject
from mechkit.ladder.rungs.wording import place
from mechkit.messages import told_apart
from mechkit.probes.result import Sweep
from mechkit.probes.shuffled_probes import probe_and_shuffled
from mechkit.probes.target import NotTestable
from mechkit.results import Direction
from mechkit.stats import LEVEL, Verdict
from mechkit.steering.evidence import PLACEBOS
from mechkit.steering.intervention import intervene
from mechkit.steering.result import Candidate, Outcome

CANDIDATES_SHOWN = 10
CHANGES = ("corrected", "disrupted", "uncorrected", "preserved")

ENDS = {"mean": "mean", "low": "worst", "high": "best"}


def intervention(run: StudyRun) -> Rung:
    """Rung 5, beside the confusion table, the metrics before and after, and the link."""
    outcome, subject = attempt(chosen_on_tune, run), run.loaded.subject
    if isinstance(outcome, NotTestable):
        return Rung(5, Verdict.not_testable(str(outcome)))
    unused = ["top1", "top1_change"] if subject.outcome else []
    if len(best := outcome.candidates.drop(columns=unused, errors="ignore")):
        best = best.sort_values(["chosen", "rows", "net"], ascending=False, kind="stable")
    tried = {f"The best of {len(best)} candidates, on the half that chose": best[:CANDIDATES_SHOWN]}
    if outcome.chosen is None or outcome.evidence is None:
        return replace(rules.no_intervention(), link=_link(run, outcome)).beside(tried)
    found = outcome.chosen.name, outcome.evidence, outcome.confusion
    if subject.label:
        rung, (items, tune) = flipped(*found), concept.asked(run)
    else:
        rung = replace(rules.intervention(*found, subject.outcome), link=_link(run, outcome))
        items, tune = run.hosted, run.plan.tune
    if outcome.evidence.expect == "corrects" and not subject.outcome:
        before, after = (outcome.table[f"top1_{when}"].mean() for when in ("before", "after"))
        harm = "top-1 accuracy falls from {} to {}".format(*told_apart(before, after))
        rung = replace(rung, harms=(harm,) if after < before else ())
    counts = {"all": outcome.confusion, **outcome.by_side}
    # The verdict quotes all the placebos, and only a few are run at other doses.
    few = f"of the first {outcome.manifest.get('dose_placebos', 8)} placebos"
    doses = outcome.dose.drop(columns=unused, errors="ignore").rename(
        columns={f"placebo_{end}": f"{word} {few}" for end, word in ENDS.items()}
    )
    tables = {
        "The confusion table": pd.DataFrame(
            {"items": name, **asdict(confusion)} for name, confusion in counts.items()
        ),
        "Before and after": outcome.metrics,
        "Dose and response, where a dose of 1 is the edit above and -1 its negation": doses,
    }
    rows = before_and_after(items.subset(~tune), run, outcome.table)
    titles = zip(CHANGES, _titles(subject), strict=True)
    lists = {title: rows[outcome.table["change"] == key] for key, title in titles}
    rung = rules.looked_at(rung, run.steps.look(outcome)).beside(
        tables | tried, charts=pictures.doses(outcome), warnings=outcome.warnings, lists=lists
    )
    return rung.pictured(pictures.against_placebos(outcome, subject))


def chosen_on_tune(run: StudyRun) -> Outcome:
    """The study's edit and its evidence. Raises `NotTestable` where there can be none."""
    study, plan = run.study, run.plan
    if study.label:
        concept.check(run)
    else:
        correct = run.scores(run.host_condition).table["correct"].to_numpy()
        rules.check_failures(correct, plan.target.groups, plan.tune, disrupts=study.disrupts)
    inputs = [
        [(name, condition.role, run.inputs(name)) for name, condition in study.conditions.items()],
        [study.intervention.model_dump(), study.candidates, study.strengths],
        [plan.edit_layers, plan.tune],
        study.label and [study.probe.site, study.probe.at, study.verbalizers],
    ]
    compute = concept.exchanged if study.label else _searched
    return run.step("intervention", inputs, partial(compute, run))


def before_and_after(items: Items, run: StudyRun, found: pd.DataFrame) -> pd.DataFrame:
    """The items as a reader checks a count against them."""
    table = pd.DataFrame({"item": [as_text(content) for content in items.contents]})
    for index, name in enumerate(["answer", "wrong"] if items.wrongs else []):
        answers = (prompt.answers[index] for prompt in items.prompts)
        table[name] = [run.host.tokenizer.decode(answer).strip() for answer in answers]
    shown = "margin" if items.wrongs else "response"
    for when in ("before", "after"):
        table[f"{shown} {when}"] = found[f"{shown}_{when}"].to_numpy()
    return table


def _searched(run: StudyRun) -> Outcome:
    if not (pool := candidates(run)):
        raise NotTestable(
            "None of the study's candidates can be fitted on the half that chooses. Allow "
            "more in intervention.candidates, or add groups."
        )
    placebos, tune = run.study.intervention.placebos, run.plan.tune
    # One candidate needs no choosing, and is then judged against the larger number of placebos.
    alone = len(pool) == 1 and placebos >= PLACEBOS
    given = pool[0] if alone else pool
    return intervene(run.host, run.hosted, given, tune=tune, placebos=placebos, **_judged(run))


def _judged(run: StudyRun) -> dict[str, Any]:
    study = run.study
    expect = study.intervention.expect
    return {"rule": study.rules[0], "outcome": run.rubric, "expect": expect, "seed": study.seed}


def _titles(subject: Subject) -> Sequence[str]:
    if subject.outcome:
        ways = ("only with the edit", "only without it", "neither way", "both ways")
        return [f'"{subject.outcome}" {way}' for way in ways]
    if subject.label:
        return (
            "flipped to the right answer",
            "flipped to the wrong one",
            "still wrong",
            "still right",
        )
    return "corrected", "disrupted", "still wrong", "still right"


def _link(run: StudyRun, outcome: Outcome) -> Verdict:
    """Rung 5's edit may work by another direction than the one that rung 3's probe reads."""
    if 3 not in run.study.rungs:
        return Verdict.not_run("Rung 3 was not run, so there is no probe to try.")
    found = sweeps(run)
    if isinstance(found, NotTestable) or not found[0].best.p_adjusted <= LEVEL:
        return Verdict.not_testable("Rung 3 found no probe that predicts success.")
    sweep, best = found[0], found[0].best
    if best.position in GENERATED:
        return Verdict.not_testable("The probe reads the reply, where an edit comes too late.")
    successes, tune = run.successes(run.study.target), run.plan.tune
    sides = np.zeros(len(tune)) if successes.sides is None else successes.sides
    outcomes = [
        run.step(
            f"link.{number}",
            [run.steps.key_of(sweep), run.study.strengths, run.study.disrupts, tune],
            partial(_along_probe, run, sweep, rows),
        )
        for number, rows in enumerate((sides == side for side in np.unique(sides)), start=1)
        if len(set(successes.correct[rows & tune])) > 1
        and len(set(successes.groups[rows & ~tune])) > 1
    ]
    if not outcomes:
        return Verdict.not_testable("The half that chooses has too few failures to fit the probe.")
    where = place(best.site, best.layer, best.position)
    link = rules.link([side.evidence for side in outcomes if side.evidence], where)
    return link.saying(after=_angle(sweep, outcome))


def _along_probe(run: StudyRun, sweep: Sweep, rows: np.ndarray) -> Outcome:
    """The probe, fitted again on tune, and pushed along at the middle of the study's strengths."""
    study, best, tune = run.study, sweep.best, run.plan.tune
    successes, fitted = run.successes(study.target), rows & tune
    vectors = probe_and_shuffled(
        run.activations(study.target).get(best.site, best.layer, best.position)[fitted],
        successes.correct[fitted],
        successes.groups[fitted],
        penalty=sweep.table["penalty"][sweep.table["score"].idxmax()],
        count=PLACEBOS,
        seed=study.seed,
    )
    strength = float(np.median(np.abs(study.strengths))) * (-1 if study.disrupts else 1)
    cell: dict[str, Any] = {"site": best.site, "layer": best.layer, "position": best.position}
    cell |= {"model": run.model.describe(), "method": "probe"}
    real, *shuffled = ((Add(Direction.of(v, **cell), strength, on=reach(run)),) for v in vectors)
    name = f"add {strength:g} of the success probe at {best.site} {best.layer}, {best.position}"
    return intervene(
        run.model,
        run.plan.target.subset(rows),
        Candidate(name, real),
        tune=tune[rows],
        placebos=[[edits] for edits in shuffled],
        doses=(),
        stop_early=False,  # the sides' nets are summed, placebo by placebo
        **_judged(run),
    )


def _angle(sweep: Sweep, outcome: Outcome) -> str:
    """How the edit lies to the probe, where one was fitted at the edit's own place."""
    if not (edit := outcome.direction) or len(sweep.levels) > 1:
        return ""
    cell: dict[str, Any] = {"site": edit.site, "layer": edit.layer, "position": edit.position}
    if (
        not isinstance(outcome.edits[0], Add)
        or not (sweep.table[list(cell)] == cell).all(axis=1).any()
    ):
        return ""
    cosine = sweep.direction(**cell).unit @ edit.unit
    return f"Rung 5's own edit has cosine {cosine:.2f} with the probe at its layer."
