"""Attribution patching: a first-order estimate of every patch from a few gradients."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechkit.hooks import HookedModel
from mechkit.hooks.request import Put, Spot, Write
from mechkit.interchange.patcher import Patcher, Patches
from mechkit.interchange.trial import Cell, Trial
from mechkit.messages import MechkitError
from mechkit.metrics.gradients import BySpot, GradientRun, metric_gradients
from mechkit.metrics.measurement import Values

EMBEDDINGS = ("resid_pre", 0)


@dataclass(frozen=True)
class AttributionPatching:
    """A patch is taken to move the metric by (donor - base) . gradient.

    With one step the gradient is the base run's. With more it is integrated: the mean over runs
    whose embeddings lie evenly on the line from the base's to the donor's. An ablation has no
    donor's run, so there each layer of the site itself goes along that line, in its turn.
    """

    steps: int = 1

    def check(self, patcher: Patcher, site: str, window: int) -> None:
        setup = patcher.setup
        patcher.need_one_token("a gradient")
        if patcher.routers:
            raise MechkitError('Frozen routing needs method="exact".')
        if self.steps < 1:
            raise MechkitError("steps must be 1, or more for integrated gradients.")
        if window > 1 and site.startswith("resid"):
            raise MechkitError(
                "Each layer of the residual holds the one before, so an estimate over a window "
                'would count one change several times. Leave out window, or use method="exact".'
            )
        if "kl" in setup.metrics and not setup.denoises and self.steps == 1:
            raise MechkitError("KL has no gradient at the clean run. Give steps of 5 or more.")

    def __call__(self, patcher: Patcher, trials: list[Trial], patches: Patches) -> list[Values]:
        spots = sorted({(cell.site, cell.layer) for cells in patches for cell in cells})
        apart = self.steps > 1 and patcher.setup.ablates
        paths = [(spot, [spot]) for spot in spots] if apart else [(EMBEDDINGS, spots)]
        found: list[Values] = [{} for _ in trials]
        for name in patcher.setup.metrics:
            products: list[BySpot] = [{} for _ in trials]
            for along, some in paths:
                slopes = self.slopes(patcher, trials, name, some, along=along)
                for trial, own in zip(trials, products, strict=True):
                    steps = [gradients for gradients, _ in islice(slopes, self.steps)]
                    for spot in some:
                        mean = sum(step[spot] for step in steps) / self.steps
                        own[spot] = (trial.given[spot] - trial.own[spot]) * mean
            for trial, values, own in zip(trials, found, products, strict=True):
                moved = _totals(patcher.model, trial, own, patches)
                values[name] = trial.baselines[name][int(patcher.setup.denoises)] + moved
        return found

    def slopes(
        self,
        patcher: Patcher,
        trials: list[Trial],
        metric: str,
        spots: Sequence[Spot],
        watched: Sequence[Spot] = (),
        along: Spot = EMBEDDINGS,
    ) -> Iterator[tuple[BySpot, BySpot]]:
        """For each trial and step, the gradient at `spots` and that run's values at `watched`."""
        patcher.fetch(trials, [along] if self.steps > 1 else [])

        def run(trial: Trial, step: int) -> GradientRun:
            places, writes = trial.places(0), trial.base.writes
            if self.steps > 1:
                between = trial.own[along].lerp(trial.given[along], (step + 0.5) / self.steps)
                writes += (Write(*along, places, Put(between)),)
            return GradientRun(trial.measurement, trial.base.prompt, writes, spots, places, watched)

        runs = [run(trial, step) for trial in trials for step in range(self.steps)]
        return metric_gradients(patcher.model, metric, runs)


def _totals(model: HookedModel, trial: Trial, products: BySpot, patches: Patches) -> Tensor:
    """Each patch's part of `products`. A token that two of its cells name is patched once."""

    @cache
    def by_column(site: str, layer: int, named: tuple[int | str | None, ...]) -> np.ndarray:
        positions = {p for where in named for p in trial.pair.positions(where)}
        rows = sorted(trial.live[p] for p in positions if p in trial.live)
        return products[site, layer][rows].sum(0).numpy()

    def total(cells: Sequence[Cell]) -> float:
        named: dict[tuple[str, int, range | None], list[Any]] = defaultdict(list)
        for cell in cells:
            named[cell.site, cell.layer, cell.columns(model)].append(cell.position)
        return sum(
            by_column(site, layer, tuple(where))[slice(c.start, c.stop) if c else slice(None)].sum()
            for (site, layer, c), where in named.items()
        )

    return torch.tensor(list(map(total, patches)), dtype=torch.float32, device="cpu")
