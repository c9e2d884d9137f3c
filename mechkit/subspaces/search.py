"""Choosing among places and ranks on the tune pairs. Each control has the very same search."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from mechkit.interchange.trial import Cell
from mechkit.runtime.checkpoint import Arrays, Checkpoint
from mechkit.runtime.shards import run_shards
from mechkit.stats import split_half
from mechkit.stats.groups import group_codes
from mechkit.subspaces.optimizer import Schedule, fit, orthonormal
from mechkit.subspaces.swaps import Bases, Swaps

Candidate = tuple[Cell, int]  # a place and a rank
Winner = tuple[Candidate, Tensor]
Make = Callable[[Candidate, np.ndarray, np.ndarray], Bases]  # on these pairs, for these searches


@dataclass(frozen=True, eq=False)
class SearchResult:
    """What the real search found, and the effects on the test pairs of what the controls found."""

    winner: Candidate
    bases: dict[Candidate, Tensor]
    scores: dict[Candidate, float]  # by which they were compared
    shuffled: np.ndarray
    random: np.ndarray


@dataclass(frozen=True, eq=False)
class Search:
    swaps: Swaps
    candidates: list[Candidate]
    tune: np.ndarray
    test: np.ndarray
    checkpoint: Checkpoint | None = None

    def run(self, schedule: Schedule, shams: int) -> SearchResult:
        swaps, seed = self.swaps, schedule.seed
        # Row 0 is the real search. In each other, answer and rival trade places in half the groups.
        signs = np.ones((1 + shams, len(swaps.groups)))
        for (nth, sham), rows in product(enumerate(signs[1:]), (self.tune, self.test)):
            sham[rows] = np.where(split_half(swaps.groups[rows], seed=seed + 1 + nth), -1, 1)
        wanted, unshuffled = (
            torch.tensor(signs * swaps.goals.gaps, device="cpu").float(),
            abs(signs[1:]),
        )

        def learned(candidate: Candidate, rows: np.ndarray, which: np.ndarray) -> Bases:
            return fit(swaps, *candidate, rows, wanted[which], schedule)

        def drawn(candidate: Candidate, _: np.ndarray, which: np.ndarray) -> Bases:
            random = np.random.default_rng([seed, self.candidates.index(candidate)])
            shape = (
                shams,
                candidate[1],
                swaps.patcher.model.site_width(candidate[0].site, candidate[0].layer),
            )
            return orthonormal(torch.tensor(random.normal(size=shape)[which], device="cpu").float())

        ((winner, basis), *others), bases, scores = self._choose(learned, signs)
        lucky = self._choose(drawn, unshuffled)[0] if shams else []
        return SearchResult(
            winner=winner,
            bases=bases | {winner: basis},
            scores=dict(zip(self.candidates, scores, strict=True)),
            shuffled=self._on_test(others, signs[1:]),
            random=self._on_test(lucky, unshuffled),
        )

    def _choose(
        self, make: Make, signs: np.ndarray
    ) -> tuple[list[Winner], dict[Candidate, Tensor], np.ndarray]:
        """Each search's winner; and of the first search, every candidate's basis and score.

        A larger rank always fits its own pairs better, so candidates are compared on a third of
        the tune pairs that they were not fitted to. The winner is then fitted to all of them.
        """
        swaps, candidates, every = self.swaps, self.candidates, np.arange(len(signs))
        third = group_codes(swaps.groups[self.tune]) % 3 == 2
        fitted, held = self.tune[~third], self.tune[third] if third.any() else self.tune

        def tried(_: None, candidate: Candidate) -> Arrays:
            bases = make(candidate, fitted, every)
            effects = swaps.effects(swaps.run(candidate[0], bases, held), held)
            toward = (effects.moved * signs[:, held].T).sum(0)
            return {"scores": toward / (effects.gaps.sum() or np.nan), "basis": bases[0].numpy()}

        def refitted(_: None, index: int) -> Arrays:
            return {"bases": make(candidates[index], self.tune, every[best == index]).numpy()}

        fit_each = partial(run_shards, label="Fitting subspaces", checkpoint=self.checkpoint)
        trials = fit_each(tried, candidates if len(candidates) > 1 else [])
        scores = np.array([trial["scores"] for trial in trials] or [np.full(len(signs), np.nan)])
        best = np.nan_to_num(abs(1 - scores), nan=np.inf).argmin(0)
        winners: dict[int, Winner] = {}
        for index, fits in zip(
            won := np.unique(best).tolist(), fit_each(refitted, won), strict=True
        ):
            for search, basis in zip(every[best == index], fits["bases"], strict=True):
                winners[int(search)] = candidates[index], torch.from_numpy(basis)
        bases = {c: torch.from_numpy(t["basis"]) for c, t in zip(candidates, trials, strict=False)}
        return [winners[search] for search in every.tolist()], bases, scores[:, 0]

    def _on_test(self, winners: list[Winner], signs: np.ndarray) -> np.ndarray:
        """A control counts by the better of its own targets and the true ones."""
        swaps, test, found = self.swaps, self.test, np.zeros(len(winners))
        for candidate in {candidate for candidate, _ in winners}:
            which = [nth for nth, (own, _) in enumerate(winners) if own == candidate]
            raw = swaps.run(candidate[0], torch.stack([winners[nth][1] for nth in which]), test)
            shares = swaps.effects(raw, test).by_pair
            found[which] = np.maximum(shares.mean(0), (shares * signs[which][:, test].T).mean(0))
        return found
