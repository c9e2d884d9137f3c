"""`mk.subspace`: fit and choose on half of the pairs, and judge one choice on the other half."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechkit.data import TableLike, cell_texts, find_column
from mechkit.data.keywords import spelled_out
from mechkit.hooks import HookedModel, linear
from mechkit.hooks.sites import Layers, parse_layers
from mechkit.messages import MechkitError, notice, progress
from mechkit.patching import single
from mechkit.patching.attribution import Attribution
from mechkit.patching.grid import Where, make_grid
from mechkit.patching.pairs import build_pairs
from mechkit.patching.patcher import Patcher
from mechkit.patching.setup import OPTIONS, Metric, Options
from mechkit.patching.trial import Cell
from mechkit.patching.verbs import make_patcher
from mechkit.stats import sign_flip, split_half
from mechkit.stats.groups import group_codes
from mechkit.subspaces.evidence import SubspaceEvidence
from mechkit.subspaces.fitted import Subspace
from mechkit.subspaces.fitting import Schedule, fit, orthonormal
from mechkit.subspaces.swaps import Bases, Swaps

CONTROLS = 19  # of each kind. The subspace must beat them all.
MANY_RUNS = 50_000

Candidate = tuple[Cell, int]  # a place and a rank


@spelled_out(OPTIONS)
def subspace(
    model: HookedModel | str,
    pairs: TableLike,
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
    metric: Metric = "logit_diff",
    **options: Unpack[Options],
) -> Subspace:
    """Learn directions such that swapping only those coordinates between prompts swaps the answer.

    Args:
        model: A model from `mk.load`, or its name.
        pairs: A table with the columns clean, corrupt, answer and wrong; "ioi"; or "repeated".
        site: Where to look.
        layers: The layers to try.
        at: The positions or spans to try, as in `mk.patch`. "all" swaps every token at once.
        rank: How many directions. Give several numbers to try each.
        target: A column with the answer that each swap should give, if that is not `answer`.
        share: How much of the gap the effect must reach to be supported.
        steps: Of gradient descent, in each fit.
        batch: How many pairs a step sees.
        learning_rate: The angle of the first step, in radians.
        control: Without the controls it is many times quicker, and is never supported.
        corruption: pair, resample or noise, as in `mk.patch`.
        metric: One of `mk.patch`'s metrics, but for "margin".
        options: The columns, alignment, edits and framing, as in `mk.patch`.

    Example:
        >>> fitted = mk.subspace(model, "ioi", layers=8, steps=5, control=False)
        >>> fitted.basis.shape
        (1, 768)
    """
    if steps < 0 or batch < 1 or not learning_rate > 0 or not 0 <= share <= 1:
        raise MechkitError(
            "Give steps of 0 or more, a positive batch and learning_rate, and a share from 0 to 1."
        )
    patcher = make_patcher(model, pairs, False, 64, corruption=corruption, metric=metric, **options)
    if not patcher.setup.denoises or len(patcher.setup.metrics) > 1:
        raise MechkitError("A swap goes from the clean run into a corrupted one, under one metric.")
    Attribution().check(patcher.setup, site, 1)
    patcher.pairs, seed = patcher.pairs.unmirrored(), patcher.setup.seed
    candidates = _candidates(patcher, site, layers, at, rank)
    tune, test = patcher.pairs.halves(seed, fewest=10)  # sign flips of 5 groups can reach 0.05
    shams = CONTROLS * control
    if (runs := len(candidates) * (1 + shams) * steps * min(batch, len(tune))) >= MANY_RUNS:
        notice(
            f"This takes {len(candidates) * (1 + shams):,} fits, "
            f"and {runs:,} partial runs with a gradient."
        )
    patcher.pairs.join.run(patcher.model)
    swaps = _swaps(patcher, list(dict.fromkeys(cell for cell, _ in candidates)), target)

    # Row 0 is the real fit. For each other, answer and rival trade places in half of the groups.
    signs = np.ones((1 + shams, len(swaps.groups)))
    for (nth, own), rows in product(enumerate(signs[1:]), (tune, test)):
        own[rows] = np.where(split_half(swaps.groups[rows], seed=seed + 1 + nth), -1, 1)
    schedule, wanted = (
        Schedule(steps, batch, learning_rate, seed),
        torch.tensor(signs * swaps.goals.gaps).float(),
    )

    def learned(candidate: Candidate, rows: np.ndarray, which: np.ndarray) -> Bases:
        return fit(swaps, *candidate, rows, wanted[which], schedule)

    def drawn(candidate: Candidate, _: np.ndarray, which: np.ndarray) -> Bases:
        random = np.random.default_rng([seed, candidates.index(candidate)])
        shape = shams, candidate[1], patcher.model.site_width(candidate[0].site)
        return orthonormal(torch.tensor(random.normal(size=shape)[which]).float())

    winners, tried, scores = _search(swaps, candidates, tune, learned, signs)
    (cell, _), basis = winners[0]
    controls = {"shuffled": _on_test(swaps, winners[1:], test, signs[1:]), "random": np.zeros(0)}
    if control:
        lucky = _search(swaps, candidates, tune, drawn, np.ones_like(signs[1:]))[0]
        controls["random"] = _on_test(swaps, lucky, test, np.ones_like(signs[1:]))
    tried[winners[0][0]] = basis
    table = [
        (
            own.site,
            own.layer,
            _named(own),
            size,
            score,
            *_judged(swaps, own, tried[own, size], test)[:3],
            _judged(swaps, own, None, test)[0],
        )
        for (own, size), score in zip(candidates, scores, strict=True)
    ]
    comparisons = {
        name: _judged(swaps, cell, own, test)
        for name, own in _rivals(swaps, cell, basis, tune).items()
    }
    for name, own in zip(("shuffled targets", "random subspace"), controls.values(), strict=True):
        comparisons |= {name: (own.max(), np.nan, np.nan, np.nan)} if control else {}
    effects = swaps.effects(swaps.run(cell, basis[None], test), test)
    along = swaps.differences(cell, tune) @ basis.T
    settings = {"site": cell.site, "at": at, "rank": rank, "target": target, **vars(schedule)}
    return Subspace(
        table=pd.DataFrame(
            table,
            columns=["site", "layer", "position", "rank", "tune", "effect", "low", "high", "whole"],
        ),
        manifest=single.describe(patcher, "subspace", **settings, control=control),
        site=cell.site,
        layer=cell.layer,
        position=_named(cell),
        basis=(basis * torch.where(along.sum(0) < 0, -1, 1)[:, None]).numpy(),
        lengths=along.square().mean(0).sqrt().nan_to_num().numpy(),
        evidence=SubspaceEvidence(
            effect=float(effects.values[0]),
            p=sign_flip(effects.by_pair[:, 0], effects.groups, alternative="greater", seed=seed),
            share=share,
            inside=comparisons.get("part that is read", [None])[0],
            no_gap=bool(effects.raw_because),
            **controls,
        ),
        comparisons=pd.DataFrame(
            [(n, *own) for n, own in comparisons.items()],
            columns=["swap", "effect", "low", "high", "accuracy"],
        ),
        test=test,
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
    ranks = parse_layers(rank, model.site_width(grid.site) + 1, "rank")
    if ranks[0] < 1:
        raise MechkitError("A rank is 1 or more.")
    return list(product((grid.cells(entry)[0] for entry in grid.entries()), ranks))


def _swaps(patcher: Patcher, cells: list[Cell], target: str | None) -> Swaps:
    """A swap should favour its `target` as much as the clean prompt favours its own answer."""
    table, setup = patcher.pairs.table, patcher.setup
    if target is None:
        return Swaps(patcher, cells, None, np.zeros(len(table), dtype=bool))
    aimed, answers, rivals = (
        np.array(cell_texts(table, c), dtype=object) for c in (target, setup.answer, setup.wrong)
    )
    stays = np.array(
        [own.strip() == rival.strip() for own, rival in zip(aimed, rivals, strict=True)]
    )
    if stays.all():
        raise MechkitError(f'Every "{target}" is the wrong answer, so no swap should do anything.')
    aims = Swaps(patcher, cells[:1], None, stays & False).goals.after
    table = table.assign(**{find_column(table, setup.answer): np.where(stays, answers, aimed)})
    pairs = replace(build_pairs(patcher.model, table, setup), groups=patcher.pairs.groups)
    return Swaps(Patcher(patcher.models[0], pairs, setup), cells, aims, stays)


def _search(
    swaps: Swaps,
    candidates: list[Candidate],
    tune: np.ndarray,
    make: Callable[[Candidate, np.ndarray, np.ndarray], Bases],
    signs: np.ndarray,
) -> tuple[list[tuple[Candidate, Tensor]], dict[Candidate, Tensor], np.ndarray]:
    """Each fit's winner; and of the first fit, every candidate's basis and score.

    A larger rank always fits its own pairs better, so candidates are compared on a third of the
    tune pairs that they were not fitted to. The winner is then fitted to all of them.
    """
    every, scores, tried = np.arange(len(signs)), np.full((len(candidates), len(signs)), np.nan), {}
    third = group_codes(swaps.groups[tune]) % 3 == 2
    with progress("Fitting subspaces", len(candidates)) as advance:
        for own, candidate in zip(scores, candidates * (len(candidates) > 1), strict=False):
            bases = make(candidate, tune[~third], every)
            own[:] = _signed(swaps, candidate[0], bases, tune[third], signs)
            tried[candidate] = bases[0]
            advance(1)
    best = np.nan_to_num(abs(1 - scores), nan=np.inf).argmin(0)
    winners: dict[int, tuple[Candidate, Tensor]] = {}
    for index in np.unique(best):
        fits = every[best == index]
        bases = make(candidates[index], tune, fits)
        winners |= {own: (candidates[index], basis) for own, basis in zip(fits, bases, strict=True)}
    return [winners[own] for own in range(len(signs))], tried, scores[:, 0]


def _signed(
    swaps: Swaps, cell: Cell, bases: Bases, rows: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """Each basis's effect toward its own targets."""
    effects = swaps.effects(swaps.run(cell, bases, rows), rows)
    return (effects.moved * signs[:, rows].T).sum(0) / (effects.gaps.sum() or np.nan)


def _on_test(
    swaps: Swaps, winners: list[tuple[Candidate, Tensor]], test: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """A control counts by the better of its own targets and the true ones."""
    found = np.zeros(len(winners))
    for candidate in {own for own, _ in winners}:
        which = [nth for nth, (own, _) in enumerate(winners) if own == candidate]
        raw = swaps.run(candidate[0], torch.stack([winners[nth][1] for nth in which]), test)
        shares = swaps.effects(raw, test).by_pair
        found[which] = np.maximum(shares.mean(0), (shares * signs[which][:, test].T).mean(0))
    return found


def _judged(swaps: Swaps, cell: Cell, basis: Tensor | None, test: np.ndarray) -> tuple[float, ...]:
    """The effect, its interval and the interchange accuracy."""
    raw = swaps.run(cell, None if basis is None else basis[None], test)
    columns = swaps.effects(raw, test).intervals(swaps.patcher.setup.seed).values()
    return *(float(own[0]) for own in columns), float(swaps.follows(raw, test).mean())


def _rivals(swaps: Swaps, cell: Cell, basis: Tensor, tune: np.ndarray) -> dict[str, Tensor | None]:
    axes = torch.linalg.svd(swaps.differences(cell, tune), full_matrices=False).Vh[: len(basis)]
    rivals = {"the subspace": basis, "the whole site": None, "principal axes": axes}
    if cell.site in linear.OUTPUT:
        with swaps.patcher.model.weights() as anatomy:
            matrix = linear.Projection(anatomy, cell.site, cell.layer).push(
                torch.eye(basis.shape[1])
            )
        read = _span(matrix.T, 1e-4 * float(matrix.norm(dim=0).max()))
        inside = basis @ read.T @ read
        rivals |= {"part that is read": _span(inside), "part that is not": _span(basis - inside)}
    return rivals


def _span(vectors: Tensor, least: float = 1e-3) -> Tensor:
    """An orthonormal basis of the rows, without the directions that only rounding gives."""
    _, lengths, axes = torch.linalg.svd(vectors, full_matrices=False)
    return axes[lengths > least]


def _named(cell: Cell) -> str:
    return "all" if cell.position is None else str(cell.position)
