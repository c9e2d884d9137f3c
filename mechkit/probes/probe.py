"""`mk.probe`: sweep a probe over cells, test it, and judge the best cell fairly."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechkit.cache.activations import Activations
from mechkit.cache.layout import CellKey
from mechkit.data import is_mean, is_ragged, labels, parse_positions
from mechkit.probes import tokens
from mechkit.probes.design import Design, Question, plan
from mechkit.probes.fitted import CellProbes
from mechkit.probes.learner import Learner
from mechkit.probes.metrics import balanced_accuracy
from mechkit.probes.permutations import hardest
from mechkit.probes.result import Best, Sweep
from mechkit.probes.sources import (
    Baselines,
    Column,
    Layers,
    Positions,
    as_activations,
    choose_cells,
)
from mechkit.probes.visible_text import seen_at
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.pool import open_pool
from mechkit.runtime.shards import run_shards
from mechkit.stats import rank_p

# Opening a saved sweep imports this file, so whatever needs torch waits until it is used.
if TYPE_CHECKING:
    from mechkit.probes.crossval import CellScores


@verb()
def probe(
    acts: Activations | ArrayLike,
    label: Column | None = None,
    *,
    group: Column | None = None,
    kind: str = "ridge",
    site: str | Sequence[str] | None = None,
    layers: Layers = "all",
    at: Positions | None = None,
    pool: str | None = None,
    features: int | None = None,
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
    """Predict a label on held-out groups from each site, layer and position, and test that.

    Args:
        acts: From `mk.capture` or `mk.open`; or an array [row, width].
        label: A column, or a value for each row. At "all", it may be a list, for the row's tokens.
        group: The source items, which never cross a split. Like `within` and `holdout`, it is a
            column or a value for each row.
        kind: ridge, logistic, mean_difference or mlp.
        site: Only these of the captured sites.
        layers: Only these layers.
        at: Only these positions.
        pool: mean, max or attention: one score for all the tokens at "all", a span or a response.
        features: Use only this many dimensions or dictionary features, chosen inside each fold.
        within: Fit and score a probe inside each level of this.
        holdout: Score only on families, and groups, that the probe never saw.
        where: Rules for the rows to keep, such as "language=en".
        baselines: Columns, or a mapping from names to columns or arrays, that it should beat.
        surface: Also compare it with the length and the words of the text that it has seen.
        positive: Which of two classes is the positive one.
        continuous: Read the label as a quantity, or as classes. By default its values decide.
        penalties: The regularization strengths to choose among.
        folds: Of cross-validation.
        permutations: How many relabelings make the null. 0 gives no test.
        seed: Of the folds and the permutations.
        device: Where the probes are fitted.

    Notes:
        Ridge tries penalties from 100 to 0.01, logistic from 1 to 0.001, and the MLP, of 16 hidden
        units, 0.03 and 0.003. A penalty is per row: on n rows it is scikit-learn's
        `Ridge(alpha=penalty * n)` or `LogisticRegression(C=1 / (penalty * n),
        class_weight="balanced")`. It is chosen inside the folds, for each permutation too.
        Activations are standardized on the training rows, but for `mean_difference`. There are 200
        permutations, or 39 where each is a new fit, and at most 10,000; 3 to 20 folds; and up to
        100 classes. Fractions, or over ten whole numbers, are read as a quantity.

        An AUC compares only rows that one probe scored, and with several classes is the mean of
        each against the rest. Its interval resamples groups, is widened by a factor of 1.41 since
        folds share training rows, and is no narrower than Wilson's for the rarer class's groups.
        The probe must beat each baseline and chance, since on counterbalanced items a baseline can
        score far below chance. With `holdout`, it must also beat probes of permuted labels that are
        scored on the true ones, since a direction can point the right way by luck; `cue_words`
        lists words that give a class away on both sides of the split.

        Baselines read the text that a position has seen, tool calls included. Of a reply, each fold
        takes the words of the reply, the prompt or both, whichever do best in training.

        Rows that differ only by float32 rounding count as equal, since rounding follows a row's
        place in its batch and so can follow the label. Half precision rounds more coarsely: there,
        do not probe a position before the texts of a pair part.

        A pool leaves out a first token of over three times the others' norm, and a reply's stop
        token. "max" and "attention" take 60 steps of gradient descent at a penalty of 0.1. Their
        loss has many minima, so on few texts a fit can miss a faint signal. A cell of over 1 GiB is
        read again at each step. For a label on each token, give lists with None where there is
        none. The baselines are then the token and its position, and under the null a text takes
        another's labels whole, since neighbouring tokens resemble each other.

    Raises:
        MechkitError: Of the kind `NotTestable`, where the rows allow no score at all.

    Example:
        >>> rows = [{"prompt": f"The {n}{s}", "many": bool(s), "noun": n}
        ...         for n in "dog cat bird king farmer pilot".split() for s in ("", "s")]
        >>> mk.probe(mk.capture(model, rows, layers=4), "many", group="noun").best.score
        1.0
    """
    from mechkit.probes.baselines import (
        compare,
        cue_words,
        given_baselines,
        named,
        surface_baselines,
    )

    acts = as_activations(acts)
    settings: Any = {"seed": seed, "device": device, "pool": pool, "features": features}
    learner = Learner.of(kind, penalties=penalties, permutations=permutations, **settings)
    ragged = [
        position for position in dict.fromkeys(c[2] for c in acts.cells) if is_ragged(position)
    ]
    ragged = [position for position in ragged if at is None or position in parse_positions(at)]
    labelled = None if pool or len(ragged) != 1 else tokens.token_labels(acts, label, ragged[0])
    cells = choose_cells(acts, site, layers, at, ragged=bool(pool) or labelled is not None)
    if labelled is not None:
        label = label if isinstance(label, str) else tokens.LABEL
        so_far = tokens.tokens_so_far(acts, labelled, ragged[0]) if surface else None
        acts = tokens.by_token(acts, labelled, ragged[0], label)
        columns = {"the token": tokens.TOKEN, "its position": tokens.POSITION} if surface else {}
        rivals: dict[str, Column] = {n: c for n, c in columns.items() if c in acts.rows}
        if so_far is not None:
            rivals["the text so far"] = so_far
        baselines, surface = {**rivals, **named(baselines)}, False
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
    others = given_baselines(acts, rows, baselines)
    acts = acts.select(rows)
    if labelled is not None:
        design = tokens.with_traded_labels(design, acts.rows[tokens.TEXT].to_numpy(), seed)

    # Workers read a cache file themselves; activations in memory travel one cell at a time.
    here = workers is None and scheduler is None
    by_name = pool or (acts.path and not here)
    threads = _threads(acts, cells, learner) if here else 1
    with open_pool(dict, workers=workers, scheduler=scheduler, threads=threads) as shared:
        scored = run_shards(
            partial(_score_cell, design=design, learner=learner),
            cells,
            label="Probing cells",
            pool=shared,
            send=lambda cell: (acts, cell) if by_name else (acts.get(*cell), None),
        )

    # Each fold takes the cell that did best on its own inner folds, and is scored on fresh rows.
    by_fold = np.argmax([cell.inner for cell in scored], axis=0)
    picks = by_fold[design.folds]
    nested = np.stack([cell.predictions for cell in scored])[picks, :, np.arange(len(acts))].T
    headline = design.row_scores(nested)
    table = _table(cells, scored, design, seed)
    top = int(np.argmax([cell.scores[0, 0] for cell in scored]))
    positions = np.array([cell[2] for cell in cells])[picks]
    seen = {at: seen_at(acts, at) for at in dict.fromkeys(positions.tolist())}
    lengths = {at: _lengths(acts, at) for at in seen}
    from_text = surface_baselines(seen) if surface else {}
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
        seed=seed,
        manifest=new_manifest(
            "probe",
            **question.describe(),
            **learner.describe(),
            model=acts.model,
            capture=acts.manifest,
            by_token=labelled is not None,
        ),
        model=acts.model,
        capture=acts.manifest,
        by_token=labelled is not None,
        seen=acts.seen,
        best=best,
        lengths=np.array([lengths[at][row] for row, at in enumerate(positions)]),
        target=design.target,
        predictions=_predictions(acts, design, nested, [cells[pick] for pick in picks]),
        baselines=compare(from_text, others, positions, headline, design, learner),
        breakdown=_breakdown(nested, design, seed),
        cue_words=cue_words(seen.get(best.position) or seen_at(acts, best.position), design),
        null=hardest(np.max([cell.scores[:, 1:] for cell in scored], axis=0)),
        untestable=design.untestable(),
        unconverged=sum(cell.unconverged for cell in scored),
        group_names=tuple(
            np.unique(labels(acts.rows, question.group)).tolist()
            if isinstance(question.group, str)
            else ()
        ),
        levels=design.level_names if within is not None else (),
        probes=tuple(CellProbes(cell.probes, cell.gaps) for cell in scored),
        fold_probes=tuple(
            scored[pick].fold_probes[n] for n, pick in enumerate(by_fold[:-1]) if within is None
        ),
    )


def _threads(acts: Activations, cells: list[CellKey], learner: Learner) -> int:
    """How many of the cells this process fits at once."""
    from mechkit.probes.crossval import cells_at_once

    one_of_each_site = {cell[0]: cell for cell in cells}.values()
    width = max(acts.rows_of([0], cell).shape[1] for cell in one_of_each_site)
    return min(len(cells), cells_at_once(len(acts), width, learner))


def _score_cell(
    _: object, shard: tuple[Any, CellKey | None], *, design: Design, learner: Learner
) -> "CellScores":
    from mechkit.probes.crossval import cross_validate
    from mechkit.probes.rows import device_of
    from mechkit.probes.texts import Texts

    source, cell = shard
    if learner.pool and cell:
        texts = Texts(source, cell, device_of(learner))
        return cross_validate(
            texts if learner.reads_tokens else texts.x.cpu().numpy(), design, learner
        )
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


def _lengths(acts: Activations, at: str) -> np.ndarray:
    """How many tokens a probe pools in each row; for one that reads one, how many the row has.

    It is 0 where that was not kept.
    """
    if is_ragged(at):
        return np.diff(acts.offsets(at))
    prompts, replies = (
        np.array([*map(len, part or ())] or [0] * len(acts))
        for part in (acts.tokens, acts.responses)
    )
    if is_mean(at):
        return {"mean": prompts - 1, "full_mean": prompts, "response_mean": replies}.get(
            at, 0 * prompts
        )
    return prompts + replies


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
