"""Choose an intervention on some items, and judge it once on the others."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import pandas as pd

from mechkit.behavior.confusion import Confusion
from mechkit.behavior.items import Items
from mechkit.grading.rubric import Rubric
from mechkit.hooks import HookedModel
from mechkit.hooks.workers import model_checkpoint
from mechkit.messages import MechkitError, announce, choose, notice
from mechkit.metrics.metric import Metric
from mechkit.results import new_manifest
from mechkit.runtime.checkpoint import Arrays, Checkpoint
from mechkit.runtime.shards import run_shards
from mechkit.stats import LEVEL, RULES
from mechkit.steering import tables
from mechkit.steering.doses import dosed, has_dose
from mechkit.steering.edit_inputs import EditInputs
from mechkit.steering.evidence import COUNTED, FEWEST_PLACEBOS, PLACEBOS, is_lost, judge, looks
from mechkit.steering.offsets import answer_signs, fit_offsets
from mechkit.steering.placebos import Edits, mismatched, shams
from mechkit.steering.result import Candidate, Outcome
from mechkit.steering.search import Marks, runs_of, select
from mechkit.steering.success import ByMetric, ByReplies, SuccessRule

MOST_PLACEBOS = 10_000
FEWEST_ROWS, RUNS_IN_A_SHARD = 4, 2048
OTHER_DOSES = (-1.0, 0.5, 2.0)
PLACEBOS_AT_EACH_DOSE = 8  # these only draw a band; the test, at dose 1, uses them all
LONG = 20_000  # runs of an item, or generated tokens, past which the cost is told first


def intervene(
    model: HookedModel,
    items: Items,
    candidates: Candidate | Sequence[Candidate],
    *,
    tune: np.ndarray | None = None,
    placebos: int | Sequence[Sequence[Edits]] = PLACEBOS,
    doses: Sequence[float] = OTHER_DOSES,
    rule: str = "mean",
    metric: Metric | None = None,
    outcome: Rubric | None = None,
    expect: str = "corrects",
    parts: Mapping[str, np.ndarray] | None = None,
    break_ties: bool = False,
    stop_early: bool = True,
    seed: int = 0,
    checkpoint: str | Path | None = None,
) -> Outcome:
    """Judge one candidate, or the best of a list, on the rows that `tune` does not mark.

    Of a list, the best has the most net corrections on the tune rows without lowering top-1
    accuracy there, or the most net disruptions if that is what to `expect`. Fit the candidates'
    edits to those rows only. Each placebo is the winner of the same search among sham candidates:
    random ones, unless `placebos` lists them. The edit must also pass on each of `parts` alone.
    With `stop_early`, no more placebos are run once the edit cannot outrank enough of them.
    """
    tune = np.zeros(len(items), dtype=bool) if tune is None else np.asarray(tune, dtype=bool)
    searched = not isinstance(candidates, Candidate)
    pool = [candidates] if isinstance(candidates, Candidate) else list(candidates)
    count = len(placebos) if isinstance(placebos, Sequence) else placebos
    choose(expect, COUNTED, 'value of "expect"')
    check_design(items, tune, count, searched=searched)
    if searched and not (pool and tune.any()):
        raise MechkitError("Choosing needs candidates, and tune rows to choose on. Give both.")
    doses = doses if any(has_dose(model, candidate.edits) for candidate in pool) else ()
    runs = runs_needed(len(pool) * searched, tune, count, len(doses))
    _announce(runs, len(pool), count, outcome.max_new_tokens if outcome else 0)

    success: SuccessRule = ByMetric(model, rule, metric)
    if outcome:
        success = ByReplies(model, outcome)

    real, saved = [tuple(candidate.edits) for candidate in pool], None
    if checkpoint is not None:
        how = [
            rule,
            metric and metric.name,
            outcome and outcome.describe(),
            expect,
            looks(count),
            seed,
        ]
        rows = [items.prompts, items.groups.tolist(), tune.tolist(), items.table.to_dict("split")]
        every, first = [edit for edits in real for edit in edits], [(), real[0]]
        fresh = success.values(items, first).T
        saved = model_checkpoint(checkpoint, model, every, fresh, items=rows, settings=how)

    def trial(rows: np.ndarray, sets: Sequence[Edits]) -> Marks:
        return Marks(
            **_in_shards(
                lambda some: vars(success.marks(some, sets)), items.subset(rows), len(sets), saved
            )
        )

    chosen: Candidate | None = pool[0]
    sweep = pd.DataFrame()
    search = partial(select, trial, rows=np.flatnonzero(tune), seed=seed, expect=expect)
    if searched:
        (won,) = search([real])
        sweep = tables.candidates(pool, won, expect)
        chosen = None if won.winner is None else pool[won.winner]
    test, edits = items.subset(~tune), tuple(chosen.edits) if chosen else ()
    doses = doses if has_dose(model, edits) else ()
    sets = [(), edits, *(dosed(edits, dose) for dose in doses)]
    marks, scores = success.scored(test, sets, 2, seed)
    before, after = marks.margin[:2]

    def margins(sets: Sequence[Edits]) -> np.ndarray:
        work = lambda some: {"margin": success.values(some, sets)}  # noqa: E731
        return _in_shards(work, test, len(sets), saved)["margin"] if sets else marks.margin[:0]

    rivals: list[Edits] = []
    evidence, nulls = None, marks.margin[:0]
    if chosen:
        if not isinstance(placebos, Sequence):
            placebos = random_pools(model, items, real, tune, count, seed)
        judged = partial(
            judge,
            before,
            after,
            groups=test.groups,
            expect=expect,
            break_ties=break_ties,
            seed=seed,
        )
        for end in looks(count) if stop_early else [count]:
            pools = placebos[len(rivals) : end]
            winners = [found.winner for found in search(pools)] if searched else [0] * len(pools)
            # A sham search that finds nothing harmless does what the real one would: nothing.
            fresh_rivals = [
                () if i is None else own[i] for own, i in zip(pools, winners, strict=True)
            ]
            rivals, nulls = rivals + fresh_rivals, np.vstack([nulls, margins(fresh_rivals)])
            if end < count and is_lost(judged(nulls), count):
                notice(
                    f"Only {end} of {count} placebos were run, since so many did as well as the "
                    "edit."
                )
                break
        evidence = judged(
            nulls,
            offset=_offsets(success, items, tune, edits, marks, expect),
            parts={name: rows[~tune] for name, rows in (parts or {}).items()},
        )
    banded = [i for i, rival in enumerate(rivals) if not rival or has_dose(model, rival)]
    del banded[PLACEBOS_AT_EACH_DOSE:]
    at_doses = margins([dosed(rivals[index], dose) for dose, index in product(doses, banded)])
    manifest = new_manifest(
        "steer",
        model=model.describe(),
        **items.settings,
        edits=[part.describe() for edit in edits for part in edit.apart(model)],
        **({"metric": metric.name, "success_above": metric.threshold} if metric else {}),
        **({"outcome": outcome.describe()} if outcome else {}),
        expect=expect,
        tune_rows=int(tune.sum()),
        judged_groups=len(set(test.groups)),
        placebos=len(rivals) or count,
        dose_placebos=len(banded),
        rule=rule,
        level=LEVEL,
        seed=seed,
        rules=RULES,
    )
    on_side = {side: test.sign == way for side, way in zip(test.sides, (1, -1), strict=False)}
    band = np.vstack([nulls[banded], at_doses])
    return Outcome(
        table=tables.rows(test, marks, scores, success.columns),
        manifest=manifest,
        chosen=chosen,
        evidence=evidence,
        confusion=Confusion.of(before > 0, after > 0),
        by_side={side: Confusion.of(before[on] > 0, after[on] > 0) for side, on in on_side.items()},
        metrics=tables.metrics(*scores),
        dose=tables.dose_response(marks, doses, band, expect),
        candidates=sweep,
    )


def _in_shards(
    work: Callable[[Items], Arrays], items: Items, sets: int, checkpoint: Checkpoint | None
) -> Arrays:
    """Arrays `[set, row]`, a few rows at a time, so that a bar moves and a kill loses little."""
    step = max(FEWEST_ROWS, RUNS_IN_A_SHARD // sets)
    shards = np.split(np.arange(len(items)), range(step, len(items), step))
    parts = run_shards(
        lambda _, rows: work(items.subset(rows)),
        shards,
        label="Trying edits",
        sizes=[sets * len(rows) for rows in shards],
        checkpoint=checkpoint,
    )
    return {name: np.hstack([part[name] for part in parts]) for name in parts[0]}


def runs_needed(candidates: int, tune: np.ndarray, placebos: int, doses: int) -> tuple[int, int]:
    """How many times an item is run to choose among so many candidates, and then to judge."""
    judged = 2 + placebos + doses * (1 + PLACEBOS_AT_EACH_DOSE)
    chosen = (1 + placebos) * runs_of(candidates, int(tune.sum())) if candidates else 0
    return chosen, judged * int((~tune).sum())


def check_design(items: Items, tune: np.ndarray, placebos: int, *, searched: bool) -> None:
    """Refuse, before any work, a design whose verdict could not be trusted."""
    if placebos < (FEWEST_PLACEBOS if searched else PLACEBOS):
        raise MechkitError(
            f"{placebos} placebos are too few to test against. Use at least {PLACEBOS}, or "
            f"{FEWEST_PLACEBOS} where a setting is chosen among several. To score an edit without "
            "controls, use mk.score(model, items, edits=[...])."
        )
    if items.wrongs > 1:
        raise MechkitError(
            "An edit is judged on one answer against one wrong one. Name a single wrong answer, or "
            "score the edit without controls by mk.score(model, items, edits=[...])."
        )
    if placebos > MOST_PLACEBOS:
        raise MechkitError(f"Each placebo runs every test item. Use at most {MOST_PLACEBOS:,}.")
    if (count := len(set(items.groups[~tune]))) < 2:
        raise MechkitError(f"Judging an edit needs at least 2 groups, not {count}. Add items.")


def _announce(runs: tuple[int, int], candidates: int, placebos: int, new_tokens: int) -> None:
    if sum(runs) * max(new_tokens, 1) <= LONG:
        return
    each = "runs of an item from the edited layer on"
    if new_tokens:
        each = f"replies of up to {new_tokens} tokens"
    search = ""
    if runs[0]:
        search = f"{runs[0]:,} to choose among {candidates} settings, for the edit and again for "
        search += f"each of {placebos} placebos, and "
    announce(f"This takes up to {sum(runs):,} {each}: {search}{runs[1]:,} to judge.")


def _offsets(
    success: SuccessRule, items: Items, tune: np.ndarray, edits: Edits, marks: Marks, expect: str
) -> np.ndarray | None:
    """What a constant for each recurring answer adds to the test rows' margins, if any recurs."""
    answers = [prompt.answers for prompt in items.prompts]
    if not items.wrongs or not (signs := answer_signs(answers, items.groups)).size:
        return None
    # With no tune rows the offsets are fitted where they are scored, which only favours them.
    fitted = success.values(items.subset(tune), [(), edits]) if tune.any() else marks.margin
    best, mean_shift = fit_offsets(fitted[0], fitted[1], signs[tune if tune.any() else ~tune])
    # A large enough constant disrupts half of anything, as much as erasing the skill does. So an
    # edit that is meant to disrupt has only to be more than its own constant part.
    return np.array([best, mean_shift] if expect == "corrects" else [mean_shift]) @ signs[~tune].T


def random_pools(
    model: HookedModel, items: Items, pool: list[Edits], tune: np.ndarray, count: int, seed: int
) -> list[list[Edits]]:
    """Shams follow the activations of all rows, or they would move the test rows too little."""
    rng = np.random.default_rng(seed)
    pool = [tuple(part for edit in edits for part in edit.apart(model)) for edits in pool]
    inputs = EditInputs(model, items.prompts, [edit for edits in pool for edit in edits])

    def donors() -> np.ndarray:
        """By a row's place in the table that was prepared, as a patch finds its vectors."""
        by_row = np.arange(items.rows.max() + 1)
        by_row[items.rows] = items.rows[mismatched(items.groups, tune, rng)]
        return by_row

    return list(islice(shams(pool, inputs, donors, rng), count))
