"""The evidence for a concept's rung 5: each item is moved to the other label, along the probe."""

from typing import Any

import numpy as np

from mechkit.behavior.items import Items, interleaved
from mechkit.data import GENERATED, is_mean
from mechkit.hooks.directed_edits import Exchange
from mechkit.ladder.climb.study_run import StudyRun
from mechkit.ladder.rungs.concept import check_flippable
from mechkit.probes.shuffled_probes import probe_and_shuffled
from mechkit.probes.target import NotTestable
from mechkit.results import Direction
from mechkit.steering.intervention import intervene
from mechkit.steering.result import Candidate, Outcome


def asked(run: StudyRun) -> tuple[Items, np.ndarray]:
    """Each item under each verbalizer, and which of those choose the layer."""
    versions = run.plan.items[run.study.target]
    return interleaved(versions), np.repeat(run.plan.tune, len(versions))


def check(run: StudyRun) -> None:
    items, tune = asked(run)
    each = range(len(run.loaded.verbalizers))
    correct = np.column_stack(
        [run.scores(run.study.target, verbalizer).table["correct"] for verbalizer in each]
    )
    check_flippable(correct.ravel(), items.groups, tune, _parts(run, items))


def exchanged(run: StudyRun) -> Outcome:
    """The layer is chosen on tune. Each placebo chooses among probes of permuted labels."""
    study, (items, tune) = run.study, asked(run)
    names, pools = _candidates(run)
    for version in run.plan.items[study.target]:
        version.join.run(run.model)
    real, *placebos = ([(edit,) for edit in pool] for pool in pools)
    return intervene(
        run.model,
        items,
        [Candidate(name, edits) for name, edits in zip(names, real, strict=True)],
        tune=tune,
        placebos=placebos,
        rule=study.rules[0],
        expect="disrupts",
        parts=_parts(run, items),
        break_ties=True,  # moved as far as a strong concept is, some shams flip every answer too
        seed=study.seed,
    )


def _parts(run: StudyRun, items: Items) -> dict[str, np.ndarray]:
    """One way alone could be a push toward an answer, and one verbalizer toward its word."""
    verbalizers = run.loaded.verbalizers
    which = np.arange(len(items)) % len(verbalizers)
    return {
        f'"{side}" items' + (f' under "{words}"' if words else ""): (items.sign == way)
        & (which == index)
        for side, way in zip(items.sides, (1, -1), strict=True)
        for index, words in enumerate(verbalizers)
    }


def _candidates(run: StudyRun) -> tuple[list[str], list[list[Exchange]]]:
    """The names of the real edits; and a pool of those, followed by each placebo's."""
    study, plan, tune = run.study, run.plan, run.plan.tune
    labelled, acts = run.successes(study.target), run.activations(study.target)
    first, count = labelled.correct, study.intervention.placebos
    tokens = [at for at in plan.positions[study.target] if at not in GENERATED and not is_mean(at)]
    cells: Any = {"site": study.probe.site, "layers": plan.edit_layers, "at": tokens or ["last"]}
    sweep = labelled.subset(tune).sweep(
        acts.select(tune), permutations=0, surface=False, seed=study.seed, **cells
    )
    names, pools = [], [list[Exchange]() for _ in range(1 + count)]
    for cell in sweep.table.itertuples():
        x = acts.get(cell.site, cell.layer, cell.position)[tune]
        vectors = probe_and_shuffled(
            x,
            first[tune],
            labelled.groups[tune],
            penalty=cell.penalty,
            count=count,
            seed=study.seed,
        )
        if not (length := np.linalg.norm(vectors[0])):
            continue
        place: dict[str, Any] = {"site": cell.site, "layer": cell.layer, "position": cell.position}
        units = [
            Direction.of(v / length, model=acts.model, method="probe", **place) for v in vectors
        ]
        ours, theirs = x[first[tune]].mean(axis=0), x[~first[tune]].mean(axis=0)
        for strength in study.strengths:
            goal = "to" if strength == 1 else f"{strength:g} times as far as"
            names.append(
                f"move along the probe {goal} the other label's mean, at "
                f"{cell.site} {cell.layer}, {cell.position}"
            )
            step = strength * (theirs - ours)
            for pool, unit in zip(pools, units, strict=True):
                # Every pool reads the real probe, so a sham moves each item exactly as far.
                pool.append(Exchange(unit, units[0].vector, ours + step, theirs - step, first))
    if not names:
        raise NotTestable("The labels have the same activations at every layer that may be edited.")
    return names, pools
