"""The edits that rung 5 chooses among. Whatever is fitted here sees the tune rows only."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from mechkit.cache import Activations
from mechkit.hooks import Add, Clamp, Edit, Replace
from mechkit.ladder.climb.study_run import EDIT_SITE, StudyRun
from mechkit.ladder.rungs.representation import attempt
from mechkit.probes import NotTestable
from mechkit.results import Direction
from mechkit.steering import Candidate

DONOR = "donor: "


def candidates(run: StudyRun) -> list[Candidate]:
    """Each kind of edit that the study allows, at each of its layers and strengths."""
    wanted, strengths = run.study.intervention.candidates, run.study.intervention.strengths
    found: dict[str, Edit] = {}
    for kind, along in {"steer_condition": _conditions, "steer_probe": _probes}.items():
        for name, direction, rest in along(run) if {kind, "ablate"} & set(wanted) else ():
            if not direction.norm:
                continue
            for strength in strengths if kind in wanted else ():
                edit = Add(direction, strength)
                found[f"add {strength:g} of {name} at {_place(direction)}"] = edit
            if "ablate" in wanted:
                level = float(rest.mean(axis=0) @ direction.unit)
                found[f"ablate {name} at {_place(direction)}"] = Clamp(direction, level)
    if "patch" in wanted:
        # The last layer's residual would hand over the donor's answer, not how it was reached.
        layers = [layer for layer in run.plan.edit_layers if layer < run.model.n_layers - 1]
        for donor, layer in product(run.study.conditions, layers):
            if donor != run.study.target:
                rows = run.activations(donor).get(EDIT_SITE, layer, run.study.intervention.at)
                mean = _direction(run, rows[run.plan.tune].mean(axis=0), layer, DONOR + donor)
                found[f'patch from "{donor}" at {_place(mean)}'] = Replace(mean, rows=rows)
    return [Candidate(name, (edit,)) for name, edit in found.items()]


def donor_of(edit: Edit) -> str | None:
    """The condition under which a patch finds each row's activation."""
    return edit.direction.method.removeprefix(DONOR) if isinstance(edit, Replace) else None


# A name, a direction, and the activations whose mean along it is where ablation leaves a row.
Found = Iterator[tuple[str, Direction, np.ndarray]]


def _conditions(run: StudyRun) -> Found:
    study = run.study
    for rival, layer in product(study.named("control") or [study.reference], run.plan.edit_layers):
        cell = EDIT_SITE, layer, study.intervention.at
        own, other = (_on_tune(run, name).get(*cell) for name in (study.target, rival))
        name = f'"{study.target}" minus "{rival}"'
        yield name, _direction(run, (own - other).mean(axis=0, dtype=float), layer, name), other


def _probes(run: StudyRun) -> Found:
    """Each side's own probe is tried on all rows, since an edit must not know the side."""
    study, tune = run.study, run.plan.tune
    every, acts = run.successes(study.target), _on_tune(run, study.target)
    sides = None if every.sides is None else every.sides[tune]
    own = replace(
        every, correct=every.correct[tune], groups=every.groups[tune], sides=sides, surface={}
    )
    cells = {"site": EDIT_SITE, "layers": run.plan.edit_layers, "at": study.intervention.at}
    sweep = attempt(own.sweep, acts, permutations=0, surface=False, seed=study.seed, **cells)
    if isinstance(sweep, NotTestable):
        return
    for level, layer in product(sweep.levels or [None], run.plan.edit_layers):
        name = "the success probe" + (f' for "{level}"' if level else "")
        direction = sweep.direction(layer=layer, level=level)
        yield name, direction, acts.get(EDIT_SITE, layer, study.intervention.at)


def _on_tune(run: StudyRun, condition: str) -> Activations:
    return run.activations(condition).select(run.plan.tune)


def _direction(run: StudyRun, vector: np.ndarray, layer: int, method: str) -> Direction:
    at, model = run.study.intervention.at, run.model.describe()
    return Direction.of(
        vector, site=EDIT_SITE, layer=layer, position=at, model=model, method=method
    )


def _place(direction: Direction) -> str:
    return f"{direction.site} {direction.layer}, {direction.position}"
