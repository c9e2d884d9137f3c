"""`mk.probe`: sweep a probe over cells, test it, and judge the best cell fairly."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechkit.cache import Activations, CellKey
from mechkit.messages import progress
from mechkit.parallel import open_pool
from mechkit.probes.design import Design, Question, plan
from mechkit.probes.learner import Learner, report_unconverged
from mechkit.probes.metrics import balanced_accuracy
from mechkit.probes.permutations import hardest
from mechkit.probes.sources import (
    Baselines,
    Column,
    Layers,
    Positions,
    as_activations,
    choose_cells,
)
from mechkit.probes.sweep import Best, Kept, Sweep
from mechkit.results import new_manifest
from mechkit.stats import rank_p

# Opening a saved sweep imports this file, so whatever needs torch waits until it is used.
if TYPE_CHECKING:
    from mechkit.probes.crossval import CellScores


def probe(
    acts: Activations | ArrayLike,
    label: Column | None = None,
    *,
    group: Column | None = None,
    kind: str = "ridge",
    site: str | Sequence[str] | None = None,
    layers: Layers = "all",
    at: Positions | None = None,
    within: Column | None = None,
    holdout: Column | None = None,
    where: str | Sequence[str] = (),
    baselines: Baselines = (),
    surface: bool = True,
    positive: object = None,
    continuous: bool | None = None,
    penalties: float | Sequence[float] | None = None,
    folds: int = 5,
    permutations: int | None = None,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Sweep:
    """Predict `label` on held-out groups from each captured cell, or from an array [row, width].

    `label`, `group`, `within` and `holdout` each name a column or give a value for each row.
    `kind` is ridge, logistic, mean_difference or mlp. `within` fits and scores a probe inside each
    level of a column; `holdout` scores only on families, and groups, that the probe never saw.
    The probe is compared with each of `baselines` (columns, or a mapping from names to columns
    or arrays) and, unless `surface` is off, with length and a bag of words.

    Raises `NotTestable`, a `MechkitError`, where the rows allow no score at all.
    """
    from mechkit.probes.baselines import baseline_features, compare, cue_words

    acts = as_activations(acts)
    cells = choose_cells(acts, site, layers, at)
    learner = Learner.of(
        kind, penalties=penalties, permutations=permutations, seed=seed, device=device
    )
    question = Question(
        label=label,
        group=group,
        within=within,
        holdout=holdout,
        where=where,
        positive=positive,
        continuous=continuous,
        folds=folds,
    ).with_default_group([acts])
    rows = question.rows(acts)
    design = plan({"acts": acts}, [rows], question, learner)
    features = baseline_features(acts, rows, baselines, surface=surface)
    acts = acts.select(rows)

    scored = []
    # Workers read a cache file themselves; activations in memory travel one cell at a time.
    shards = ((acts, cell) if acts.path else (acts.get(*cell), None) for cell in cells)
    task = partial(_score_cell, design=design, learner=learner)
    with (
        open_pool(dict, workers=workers, scheduler=scheduler) as pool,
        progress("Probing cells", len(cells)) as advance,
    ):
        for scores in pool.map(task, shards):
            scored.append(scores)
            advance(1)

    # Each fold takes the cell that did best on its own inner folds, and is scored on fresh rows.
    picks = np.argmax([cell.inner for cell in scored], axis=0)[design.folds]
    nested = np.stack([cell.predictions for cell in scored])[picks, :, np.arange(len(acts))].T
    headline = design.row_scores(nested)
    table = _table(cells, scored, design, seed)
    top = int(np.argmax([cell.scores[0, 0] for cell in scored]))
    score, low, high = map(float, design.estimate(headline, seed).values())
    best = Best(
        *cells[top],
        metric=design.target.metric,
        score=score,
        low=low,
        high=high,
        p=float(table["p"].iloc[top]),
        p_adjusted=float(table["p_adjusted"].iloc[top]),
    )
    return Sweep(
        table=table,
        manifest=new_manifest(
            "probe",
            **question.describe(),
            **learner.describe(),
            model=acts.model,
            capture=acts.manifest,
        ),
        best=best,
        target=design.target,
        predictions=_predictions(acts, design, nested, [cells[pick] for pick in picks]),
        baselines=compare(features, headline, design, learner),
        breakdown=_breakdown(nested, design, seed),
        cue_words=cue_words(acts.texts, design),
        null=hardest(np.max([cell.scores[:, 1:] for cell in scored], axis=0)),
        untestable=design.untestable(),
        unconverged=report_unconverged(sum(cell.unconverged for cell in scored)),
        levels=design.level_names if within is not None else (),
        probes=tuple(Kept(cell.probes, cell.gaps) for cell in scored),
    )


def _score_cell(
    _: object, shard: tuple[Any, CellKey | None], *, design: Design, learner: Learner
) -> "CellScores":
    from mechkit.probes.crossval import cross_validate

    source, cell = shard
    return cross_validate(source.get(*cell) if cell else source, design, learner)


def _table(
    cells: list[CellKey], scored: "list[CellScores]", design: Design, seed: int
) -> pd.DataFrame:
    runs = np.stack([cell.scores for cell in scored], axis=-1)
    nulls = runs[:, 1:]
    observed = np.where(not nulls.size or design.too_alike(), np.nan, runs[0, 0])
    by_row = np.stack([design.row_scores(cell.predictions) for cell in scored], axis=1)
    table = pd.DataFrame(cells, columns=["site", "layer", "position"]).assign(
        metric=design.target.metric,
        **design.estimate(by_row, seed),
        p=rank_p(observed, hardest(nulls)),
        p_adjusted=rank_p(observed, hardest(nulls.max(-1))),
    )
    if design.target.classes:
        truth, levels = design.labelings[0], design.levels
        # In a level of one class any probe is always right.
        mixed = pd.Series(truth).groupby(levels).transform("nunique").to_numpy() > 1
        guesses = (design.target.decide(cell.predictions)[mixed] for cell in scored)
        table["balanced_accuracy"] = [
            balanced_accuracy(g, truth[mixed], levels[mixed]) for g in guesses
        ]
    return table.assign(penalty=[cell.penalty for cell in scored])


def _predictions(
    acts: Activations, design: Design, nested: np.ndarray, cells: list[CellKey]
) -> pd.DataFrame:
    values, classes = design.labelings[0], np.array(design.target.classes)
    table = pd.DataFrame(cells, columns=["site", "layer", "position"])
    rows = {
        "row": design.kept[0],
        "text": acts.texts,
        "group": design.groups,
        "level": np.array(design.level_names)[design.levels],
        "fold": design.folds,
        "label": classes[values] if len(classes) else values,
    }
    return pd.DataFrame({**rows, **design.target.columns(nested), **table})


def _breakdown(nested: np.ndarray, design: Design, seed: int) -> pd.DataFrame:
    """The headline again inside each `within` level and each `holdout` family."""
    names = np.array(design.level_names)[design.levels]
    parts = {"within": names if any(design.level_names) else None, "holdout": design.families}
    table = []
    for option, column in parts.items():
        for name in np.unique(column) if column is not None else ():
            rows = column == name
            estimate = design.estimate(design.row_scores(nested[:, rows], rows), seed, rows)
            table.append([option, str(name), int(rows.sum()), *estimate.values()])
    return pd.DataFrame(table, columns=["by", "level", "rows", "score", "low", "high"])
