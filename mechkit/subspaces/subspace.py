"""`mk.subspace`: fit and choose on half of the pairs, and judge one choice on the other half."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from mechkit.data import cell_texts, find_column
from mechkit.data.splits import Split
from mechkit.data.task import TaskLike
from mechkit.hooks import HookedModel
from mechkit.hooks.sites import Layers, parse_layers
from mechkit.interchange.attribution import AttributionPatching
from mechkit.interchange.competence import does_the_task
from mechkit.interchange.experiment import PAIRS_TO_SPLIT, Experiment, pairs_checkpoint
from mechkit.interchange.grid import Where, make_grid
from mechkit.interchange.pairs import build_pairs
from mechkit.interchange.patcher import Patcher
from mechkit.interchange.trial import Cell
from mechkit.messages import MechkitError, announce
from mechkit.metrics.built_in import MetricLike
from mechkit.options import SwapOptions
from mechkit.results.verbs import verb
from mechkit.stats import Estimate, sign_flip
from mechkit.stats.bounds import share_at_least
from mechkit.subspaces.comparisons import READ, compared, position_of, tabulated
from mechkit.subspaces.evidence import SubspaceEvidence
from mechkit.subspaces.optimizer import Schedule
from mechkit.subspaces.result import Subspace
from mechkit.subspaces.search import Candidate, Search
from mechkit.subspaces.swaps import Swaps

CONTROLS = 19  # of each kind. The subspace must beat them all.
MANY_RUNS = 50_000


@verb("Patching and circuits")
def subspace(
    model: HookedModel | str,
    pairs: TaskLike,
    *,
    site: str = "resid_post",
    layers: Layers = "all",
    at: Where = "last",
    rank: int | str | Sequence[int] = 1,
    target: str | None = None,
    share: float = 0.1,
    steps: int = 30,
    batch: int = 16,
    learning_rate: float = 0.3,
    control: bool = True,
    corruption: str = "pair",
    metric: MetricLike = "logit_diff",
    checkpoint: str | Path | None = None,
    **options: Unpack[SwapOptions],
) -> Subspace:
    """Learn directions such that swapping only those coordinates between prompts swaps the answer.

    Args:
        site: Where to look.
        layers: The layers to try.
        at: The positions or spans to try, as in `mk.patch`. "all" swaps every token at once.
        rank: How many directions. Give several numbers to try each.
        target: A column with the answer that each swap should give, if that is not `answer`.
        share: How much of the gap the low end of the effect's interval must reach.
        steps: Of gradient descent, in each fit.
        batch: How many pairs a step sees.
        learning_rate: The angle of the first step, in radians.
        control: Without the controls it is many times quicker, and is never supported.
        corruption: pair, resample or noise, as in `mk.patch`.

    Notes:
        Every layer, position and rank is fitted on two thirds of the tune pairs and compared on the
        rest, since a larger rank always fits its own pairs better. The one nearest an effect of 1
        is fitted again on all of them. A fit starts from the best subspace under a linear
        approximation, and lowers the squared distance of the swapped metric from the clean one. For
        a shuffled control, answer and rival trade places in half of the groups; it counts by the
        better of its own targets and the true ones.

        A swap should favour its `target` over `wrong` as much as the clean prompt favours its own
        answer. A row whose target is its wrong answer should not move, which stops a subspace from
        learning whatever else the pairs differ in. A metric of your own finds the target in the
        answer column.

    Example:
        >>> fitted = mk.subspace(model, "ioi", layers=8, steps=5, control=False)
        >>> fitted.basis.shape
        (1, 768)
    """
    if steps < 0 or batch < 1 or not learning_rate > 0 or not 0 <= share <= 1:
        raise MechkitError(
            "Give steps of 0 or more, a positive batch and learning_rate, and a share from 0 to 1."
        )
    setup = {**options, "corruption": corruption}
    experiment = Experiment.of(model, pairs, metric, setup, PAIRS_TO_SPLIT)
    metrics, seed = list(experiment.setup.metrics.values()), experiment.setup.seed
    if not experiment.setup.denoises or len(metrics) > 1:
        raise MechkitError("A swap goes from the clean run into a corrupted one, under one metric.")
    if target is not None and metrics[0].name in ("kl", "loss"):
        raise MechkitError(f'"{metric}" reads no answer, so it takes no target. Use "logit_diff".')
    split = experiment.task.split(seed=seed)
    patcher, tune, test = experiment.patcher(split), *map(np.flatnonzero, (split.tune, split.test))
    AttributionPatching().check(patcher, site, 1)
    candidates = _candidates(patcher, site, layers, at, rank)
    shams = CONTROLS * control
    if (runs := len(candidates) * (1 + shams) * steps * min(batch, len(tune))) >= MANY_RUNS:
        announce(
            f"This takes {len(candidates) * (1 + shams):,} fits, "
            f"and {runs:,} partial runs with a gradient."
        )
    patcher.pairs.items.join.run(patcher.model)
    swaps = _swaps(patcher, list(dict.fromkeys(cell for cell, _ in candidates)), target, split)

    schedule = Schedule(steps, batch, learning_rate, seed)
    identity = [candidates, schedule, shams, swaps.goals.stays.tolist(), tune.tolist(), target]
    saved = pairs_checkpoint(checkpoint, swaps.patcher, candidates[0][0], settings=identity)
    found = Search(swaps, candidates, tune, test, saved).run(schedule, shams)
    cell, basis = found.winner[0], found.bases[found.winner]
    comparisons = compared(swaps, found, tune, test)
    effects = swaps.effects(swapped := swaps.run(cell, basis[None], test), test)
    follows = share_at_least(swaps.follows(swapped, test)[:, 0], effects.groups)
    # The whole site brings a pair's own answer, and no other target.
    plain = swaps if target is None else Swaps(patcher, [cell], None, np.zeros_like(split.tune))
    whole = plain.run(cell, None, test)
    along = swaps.differences(cell, tune) @ basis.T
    settings = {"site": cell.site, "at": at, "rank": rank, "target": target}
    return Subspace(
        table=tabulated(swaps, found, test),
        manifest=patcher.describe("subspace", **settings),
        site=cell.site,
        layer=cell.layer,
        position=position_of(cell),
        basis=(basis * torch.where(along.sum(0) < 0, -1, 1)[:, None]).numpy(),
        lengths=along.square().mean(0).sqrt().nan_to_num().numpy(),
        evidence=SubspaceEvidence(
            effect=float(effects.values[0]),
            p=sign_flip(
                effects.shown.by_pair[:, 0], effects.groups, alternative="greater", seed=seed
            ),
            share=share,
            random=found.random,
            shuffled=found.shuffled,
            inside=comparisons.set_index("swap")["effect"].get(READ),
            no_gap=bool(effects.raw_because),
            groups=len(set(effects.groups)),
            low=float(comparisons["low"][0]),
            high=float(comparisons["high"][0]),
            whole=float(plain.effects(whole, test).values[0]),
            follows=Estimate(*follows, 1.0),
            p_task=does_the_task(whole, metrics[0], effects.groups, seed),
        ),
        comparisons=comparisons,
        test=test,
        model=patcher.models[0].describe(),
        seen=experiment.task.seen(tune),
    )


def _candidates(
    patcher: Patcher, site: str, layers: Layers, at: Where, rank: Any
) -> list[Candidate]:
    model, together = patcher.model, at is None or str(at) == "all"
    settings: Any = {"by": "layer" if together else "position", "at": None if together else at}
    grid = make_grid(
        model, patcher.pairs.pairs, site=site, layers=layers, heads="all", window=1, **settings
    )
    if grid.site == "pattern":
        raise MechkitError("An attention pattern has no directions. Choose another site.")
    ranks = parse_layers(rank, model.site_width(grid.site, grid.axes["layer"]) + 1, "rank")
    if ranks[0] < 1:
        raise MechkitError("A rank is 1 or more.")
    return list(product((grid.cells(entry)[0] for entry in grid.entries()), ranks))


def _swaps(patcher: Patcher, cells: list[Cell], target: str | None, split: Split) -> Swaps:
    """A swap should favour its `target` as much as the clean prompt favours its own answer."""
    task, setup = patcher.pairs.task, patcher.setup
    table = task.table
    if target is None:
        return Swaps(patcher, cells, None, np.zeros(len(table), dtype=bool))
    aimed, answers, rivals = (
        np.array(cell_texts(table, str(c)), dtype=object) for c in (target, task.answer, task.wrong)
    )
    stays = np.array(
        [aim.strip() == rival.strip() for aim, rival in zip(aimed, rivals, strict=True)]
    )
    if stays.all():
        raise MechkitError(f'Every "{target}" is the wrong answer, so no swap should do anything.')
    aims = Swaps(patcher, cells[:1], None, stays & False).goals.after
    table = table.assign(**{find_column(table, str(task.answer)): np.where(stays, answers, aimed)})
    pairs = build_pairs(patcher.model, task.changed(table), setup, split)
    return Swaps(Patcher(patcher.models[0], pairs, setup), cells, aims, stays)
