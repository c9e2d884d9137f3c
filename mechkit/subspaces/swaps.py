"""Swapping some coordinates of a site from the clean run into the corrupted one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.hooks.request import Request, Shift, Write
from mechkit.interchange.effects import Effects
from mechkit.interchange.patcher import Patcher, Raw
from mechkit.interchange.success import SUCCESS
from mechkit.interchange.trial import Cell
from mechkit.metrics.gradients import differentiable

Bases = Float[Tensor, "fit rank width"]  # each with orthonormal rows


@dataclass(frozen=True, eq=False)
class Goals:
    """The metric of each pair before a swap, and what a perfect swap would make it."""

    before: np.ndarray
    after: np.ndarray
    stays: np.ndarray  # the swap should leave this pair's answer as it is

    @property
    def gaps(self) -> np.ndarray:
        return self.after - self.before


class Swaps:
    """Every pair's difference between its clean and its corrupted run, at each of some cells."""

    def __init__(
        self, patcher: Patcher, cells: Sequence[Cell], aims: np.ndarray | None, stays: np.ndarray
    ) -> None:
        self.patcher, self.groups = patcher, patcher.pairs.groups
        self.metric = patcher.setup.metric
        self._trials = []
        self._differences: dict[Cell, list[tuple[tuple[int, ...], Tensor]]] = {c: [] for c in cells}
        for trials in patcher.batches(sorted({(cell.site, cell.layer) for cell in cells})):
            self._trials += trials
            for trial, cell in product(trials, cells):
                at = [p for p in trial.pair.positions(cell.position) if p in trial.live]
                rows, spot = [trial.live[p] for p in at], (cell.site, cell.layer)
                width = patcher.model.site_width(*spot)
                change = (
                    (trial.given[spot] - trial.own[spot])[rows]
                    if at
                    else torch.zeros(0, width, device="cpu")
                )
                self._differences[cell].append((tuple(trial.links[p][0] for p in at), change))
            for trial in trials:
                trial.own, trial.given = {}, {}
        clean, before = np.array([t.baselines[self.metric].tolist() for t in self._trials]).T
        self.goals = Goals(before, np.where(stays, before, clean if aims is None else aims), stays)

    def differences(self, cell: Cell, rows: np.ndarray) -> Float[Tensor, "token width"]:
        return torch.cat([self._differences[cell][row][1] for row in rows])

    def owners(self, cell: Cell, rows: np.ndarray) -> np.ndarray:
        """For each of those tokens, which of `rows` it belongs to."""
        return np.repeat(np.arange(len(rows)), [len(self._differences[cell][r][0]) for r in rows])

    def run(self, cell: Cell, bases: Bases | None, rows: np.ndarray) -> Raw:
        """Swap the coordinates of each of `bases`; with none, the whole site."""
        trials = [self._trials[row] for row in rows]
        writes = (list(self._writes(cell, bases, row)) for row in rows)
        return Raw.joined(list(map(Raw.of, trials, self.patcher.evaluate(trials, writes))))

    def effects(self, raw: Raw, rows: np.ndarray) -> Effects:
        """On the scale of the gap. A pair that should stay counts against it if it moves."""
        goals, metric = self.goals, self.metric
        ends = (
            {metric: goal[rows], SUCCESS: run[SUCCESS]}
            for goal, run in ((goals.after, raw.clean), (goals.before, raw.corrupt))
        )
        moved = raw.patched[metric] - goals.before[rows, None]
        patched = goals.before[rows, None] + np.where(goals.stays[rows, None], -abs(moved), moved)
        settings: Any = {"mode": "denoise", "seed": self.patcher.setup.seed}
        return Effects.of(Raw({metric: patched}, *ends), metric, self.groups[rows], **settings)

    def follows(self, raw: Raw, rows: np.ndarray) -> np.ndarray:
        """[pair, basis]: whether the answer is the one that the swap should give."""
        return raw.patched[SUCCESS].astype(bool) != self.goals.stays[rows, None]

    def slopes(
        self, cell: Cell, bases: Bases, rows: np.ndarray
    ) -> tuple[Float[Tensor, "fit row"], Float[Tensor, "fit token width"]]:
        """How far each swap moves the metric, and the metric's gradient at the site."""
        runs = [
            (fit, nth, self._trials[row], writes)
            for nth, row in enumerate(rows)
            for fit, writes in enumerate(self._writes(cell, bases, row))
            if writes
        ]
        moved = torch.zeros(len(bases), len(rows), device="cpu")

        def objective(index: int, answers: tuple[Tensor, ...]) -> Tensor:
            fit, nth, trial, _ = runs[index]
            value = differentiable(trial.measurement, self.metric, [answers])
            moved[fit, nth] = value.item() - self.goals.before[rows[nth]]
            return value

        requests: list[Request] = [
            next(trial.measurement.requests(trial.base.prompt, trial.base.writes + writes))
            for _, _, trial, writes in runs
        ]
        found = [gradients[-1] for gradients in self.patcher.model.gradient(requests, objective)]
        by_fit = (found[fit :: len(bases)] or [bases[0, :0]] for fit in range(len(bases)))
        return moved, torch.stack([torch.cat(gradients) for gradients in by_fit])

    def _writes(self, cell: Cell, bases: Bases | None, row: int) -> Iterator[tuple[Write, ...]]:
        places, change = self._differences[cell][row]
        for shift in [change] if bases is None else change @ bases.mT @ bases:
            yield (Write(cell.site, cell.layer, places, Shift(shift)),) if places else ()
