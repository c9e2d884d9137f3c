"""Attribution patching: a first-order estimate of every patch from a few gradients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mechkit.hooks.request import Put, Request, Shift, Write
from mechkit.messages import MechkitError
from mechkit.patching.metrics import Values
from mechkit.patching.patcher import Patcher, Patches, Spot
from mechkit.patching.setup import Setup
from mechkit.patching.trial import Cell, Trial

EMBEDDINGS = ("resid_pre", 0)


@dataclass(frozen=True)
class Attribution:
    """A patch is taken to move the metric by (donor - base) . gradient.

    With one step the gradient is the base run's. With more it is integrated: the mean over runs
    whose embeddings lie evenly on the line from the base's to the donor's.
    """

    steps: int = 1

    def check(self, setup: Setup, site: str, window: int) -> None:
        if self.steps < 1:
            raise MechkitError("steps must be 1, or more for integrated gradients.")
        if self.steps > 1 and setup.ablates:
            raise MechkitError("An ablation has no prompt to integrate toward. Leave out steps.")
        if window > 1 and site.startswith("resid"):
            raise MechkitError(
                "Each layer of the residual holds the one before, so an estimate over a window "
                'would count one change several times. Leave out window, or use method="exact".'
            )
        if "margin" in setup.metrics:
            raise MechkitError('Attribution reads one position. Use "logit_diff" for "margin".')
        if "kl" in setup.metrics and not setup.denoises and self.steps == 1:
            raise MechkitError("KL has no gradient at the clean run. Give steps of 5 or more.")

    def __call__(self, patcher: Patcher, trials: list[Trial], patches: Patches) -> list[Values]:
        spots = sorted({(cell.site, cell.layer) for cells in patches for cell in cells})
        patcher.fetch(trials, [EMBEDDINGS] if self.steps > 1 else [])
        requests = [self._request(t, spots, step) for t in trials for step in range(self.steps)]
        found: list[Values] = [{} for _ in trials]
        for name in patcher.setup.metrics:
            gradients = patcher.model.gradient(requests, partial(self._objective, trials, name))
            for trial, values in zip(trials, found, strict=True):
                sums = [
                    sum(g) for g in zip(*(next(gradients) for _ in range(self.steps)), strict=True)
                ]
                products = {
                    spot: (trial.given[spot] - trial.own[spot]) * total / self.steps
                    for spot, total in zip(spots, sums[-len(spots) :], strict=True)
                }
                moved = [_total(patcher, trial, products, cells) for cells in patches]
                values[name] = trial.baselines[name][int(patcher.setup.denoises)] + torch.tensor(
                    moved
                )
        return found

    def _request(self, trial: Trial, spots: list[Spot], step: int) -> Request:
        places, writes = trial.places(0), list(trial.base.writes)
        if self.steps > 1:
            between = trial.own[EMBEDDINGS].lerp(trial.given[EMBEDDINGS], (step + 0.5) / self.steps)
            writes.append(Write(*EMBEDDINGS, places, Put(between)))
        writes += [Write(*spot, places, Shift(torch.zeros_like(trial.own[spot]))) for spot in spots]
        return next(trial.gauge.requests(trial.base.prompt, tuple(writes)))

    def _objective(
        self, trials: list[Trial], name: str, index: int, answers: tuple[Tensor, ...]
    ) -> Tensor:
        value = trials[index // self.steps].gauge.take(iter([answers]), 1)[name][0]
        if not value.requires_grad:
            raise MechkitError(
                f'The metric "{name}" has no gradient. Let it return a torch tensor.'
            )
        return value


def _total(
    patcher: Patcher, trial: Trial, products: dict[Spot, Tensor], cells: Sequence[Cell]
) -> float:
    # A token that two cells name, as a span and an index may, is patched once.
    rows: dict[tuple[str, int, int | None], set[int]] = defaultdict(set)
    for cell in cells:
        live = (trial.live[p] for p in trial.pair.positions(cell.position) if p in trial.live)
        rows[cell.site, cell.layer, cell.head].update(live)
    total = 0.0
    for (site, layer, head), own in rows.items():
        part = products[site, layer][sorted(own)]
        if head is not None:
            columns = patcher.model.head_columns(site)[head]
            part = part[:, columns.start : columns.stop]
        total += float(part.sum())
    return total
