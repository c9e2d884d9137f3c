"""Choose an intervention on some items, and judge it once on the others."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import product

import numpy as np
import pandas as pd

from mechkit._messages import MechkitError
from mechkit.behavior import Confusion, Items, Measured, Scores, measure
from mechkit.data import cell_texts
from mechkit.hooks import HookedModel
from mechkit.results import new_manifest
from mechkit.stats import LEVEL
from mechkit.steering.controls import dosed, has_dose, placebo
from mechkit.steering.evidence import PLACEBOS, choose, fit_offset, judge, net_corrections
from mechkit.steering.outcome import Candidate, Outcome

MOST_PLACEBOS = 10_000
OTHER_DOSES = (-1.0, 0.5, 2.0)
PLACEBOS_AT_EACH_DOSE = 8  # these only draw a band; the test, at dose 1, uses them all
CHANGES = np.array([["uncorrected", "corrected"], ["disrupted", "preserved"]])


def intervene(
    model: HookedModel,
    items: Items,
    candidates: Candidate | Sequence[Candidate],
    *,
    tune: np.ndarray | None = None,
    placebos: int = PLACEBOS,
    rule: str = "mean",
    level: float = LEVEL,
    seed: int = 0,
) -> Outcome:
    """Judge one candidate, or the best of a list, on the rows that `tune` does not mark.

    Of a list, the best has the most net corrections on the tune rows without lowering top-1
    accuracy there. Fit the candidates' edits to those rows only.
    """
    tune = np.zeros(len(items), dtype=bool) if tune is None else np.asarray(tune, dtype=bool)
    given = candidates if isinstance(candidates, Candidate) else None
    pool = [] if isinstance(candidates, Candidate) else list(candidates)
    check_design(items, tune, placebos)
    if not given and not (pool and tune.any()):
        raise MechkitError("Choosing needs candidates, and tune rows to choose on. Give both.")
    test, chosen, sweep = items.subset(~tune), given, pd.DataFrame()
    if tune.any():
        tried = measure(model, items.subset(tune), [(), *(own.edits for own in pool)])
    if pool:
        chosen, sweep = _choice(pool, tried, rule)

    edits = tuple(chosen.edits) if chosen else ()
    rng = np.random.default_rng(seed)
    shams = [placebo(edits, test.rows, test.groups, rng) for _ in range(placebos * bool(chosen))]
    few = [edits, *shams[:PLACEBOS_AT_EACH_DOSE]]
    doses = [dosed(own, dose) for dose, own in product(OTHER_DOSES, few) if has_dose(edits)]
    measured = measure(model, test, [(), edits, *shams, *doses])
    before, after, *others = measured.margin(rule)

    evidence = offset = None
    if items.shared_answers:
        # With no tune rows the offset is fitted where it is scored, which only favours it.
        signs = _answer_signs(items)
        fitted = (tried[0].margin(rule), signs[tune]) if tune.any() else (before, signs)
        offset = signs[~tune] * fit_offset(*fitted)
    if chosen:
        nulls = np.array(others[:placebos])
        evidence = judge(before, after, nulls, test.groups, offset=offset, level=level, seed=seed)

    manifest = new_manifest(
        "steer",
        model=model.describe(),
        **items.settings,
        edits=[edit.describe() for edit in edits],
        tune_rows=int(tune.sum()),
        judged_groups=len(set(test.groups)),
        placebos=placebos,
        rule=rule,
        level=level,
        seed=seed,
    )
    on_side = {side: test.sign == way for side, way in zip(test.sides, (1, -1), strict=False)}
    return Outcome(
        table=_rows(test, measured, rule),
        manifest=manifest,
        chosen=chosen,
        evidence=evidence,
        confusion=Confusion.of(before > 0, after > 0),
        by_side={side: Confusion.of(before[on] > 0, after[on] > 0) for side, on in on_side.items()},
        metrics=_metrics(*(Scores.of(test, measured[i], manifest, rule, seed) for i in (0, 1))),
        dose=_dose_response(measured, 2 + placebos, rule) if doses else pd.DataFrame({"dose": []}),
        candidates=sweep,
    )


def check_design(items: Items, tune: np.ndarray, placebos: int) -> None:
    """Refuse, before any work, a design whose verdict could not be trusted."""
    if placebos < PLACEBOS:
        raise MechkitError(
            f"{placebos} placebos are too few to test against. Use at least {PLACEBOS}, or score "
            "an edit without controls: mk.score(model, items, edits=[...])."
        )
    if placebos > MOST_PLACEBOS:
        raise MechkitError(f"Each placebo runs every test item. Use at most {MOST_PLACEBOS:,}.")
    if (crossing := np.isin(items.groups, items.groups[tune]) & ~tune).any():
        raise MechkitError(
            f"Row {items.rows[crossing][0] + 1} is for test, but shares its group or its text with "
            "a row for tune. Put each group wholly on one side of the split."
        )
    if (count := len(set(items.groups[~tune]))) < 2:
        raise MechkitError(f"Judging an edit needs at least 2 groups, not {count}. Add items.")


def _choice(
    pool: list[Candidate], tried: Measured, rule: str
) -> tuple[Candidate | None, pd.DataFrame]:
    margins, top1 = tried.margin(rule), tried.top1
    best = choose(margins[0], margins[1:], top1_before=top1[0], top1_after=top1[1:])
    table = _effects(tried, range(1, len(margins)), rule)
    table.insert(0, "name", [candidate.name for candidate in pool])
    return None if best is None else pool[best], table.assign(chosen=table.index == best)


def _effects(measured: Measured, sets: Sequence[int], rule: str) -> pd.DataFrame:
    """A row for each of `sets`, compared with set 0, which has no edit."""
    margins, top1 = measured.margin(rule), measured.top1.mean(axis=1)
    confusions = [Confusion.of(margins[0] > 0, margins[i] > 0) for i in sets]
    return pd.DataFrame(map(asdict, confusions))[["corrected", "disrupted"]].assign(
        net=[confusion.net for confusion in confusions],
        margin=margins[sets].mean(axis=1),
        top1=top1[sets],
        top1_change=top1[sets] - top1[0],
    )


def _dose_response(measured: Measured, start: int, rule: str) -> pd.DataFrame:
    """From `start` on, each of the other doses has a block of sets: the edit, then placebos."""
    block = np.arange(1 + PLACEBOS_AT_EACH_DOSE)
    blocks = {0.0: 0 * block, 1.0: 1 + block}
    blocks |= {dose: start + i * len(block) + block for i, dose in enumerate(OTHER_DOSES)}
    doses = sorted(blocks)
    sets, margins = np.array([blocks[dose] for dose in doses]), measured.margin(rule)
    nets = net_corrections(margins[0], margins[sets[:, 1:]])
    table = _effects(measured, sets[:, 0].tolist(), rule)
    table.insert(0, "dose", doses)
    return table.assign(
        placebo_mean=nets.mean(axis=1), placebo_low=nets.min(axis=1), placebo_high=nets.max(axis=1)
    )


def _answer_signs(items: Items) -> np.ndarray:
    """Which of the two shared answers is right. A `side` column need not say that."""
    if "verbalizer" in items.settings:
        return items.sign
    answers = np.array(cell_texts(items.table, items.settings["answer"]))
    return np.where(answers == min(answers), 1, -1)


def _rows(items: Items, measured: Measured, rule: str) -> pd.DataFrame:
    margins = measured.margin(rule)[:2]
    columns = {"row": items.rows, "change": CHANGES[tuple((margins > 0).astype(int))]}
    for name, values in {"margin": margins, "correct": margins > 0, "top1": measured.top1}.items():
        columns |= {f"{name}_before": values[0], f"{name}_after": values[1]}
    taken = {name: f"{name}_given" for name in items.table if str(name).lower() in columns}
    return items.table.rename(columns=taken).assign(**columns)


def _metrics(before: Scores, after: Scores) -> pd.DataFrame:
    first, second = (
        scores.metrics.set_axis(["metric", when, f"{when}_low", f"{when}_high"], axis=1)
        for when, scores in {"before": before, "after": after}.items()
    )
    return first.merge(second, on="metric")
