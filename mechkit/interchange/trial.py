"""One pair, ready to patch: the run that is written into, and the donor's values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechkit.data import Prompt, shared_start
from mechkit.hooks import HookedModel
from mechkit.hooks.request import Put, Spot, Write
from mechkit.interchange.pairs import Pair
from mechkit.metrics.measurement import Measurement, Values


@dataclass(frozen=True)
class Cell:
    """A place to patch. With no `position`, `head` or `unit`, all of them are."""

    site: str
    layer: int
    position: int | str | None = None  # an index in the clean prompt, "S1", "S1+1", "last", "other"
    head: int | None = None
    unit: int | None = None  # a neuron, or another site's dimension

    def columns(self, model: HookedModel) -> range | None:
        """Its part of the site's width, if it names a head or a unit."""
        if self.unit is not None:
            return range(self.unit, self.unit + 1)
        return None if self.head is None else model.head_columns(self.site, self.layer)[self.head]


@dataclass(frozen=True, eq=False)
class Run:
    model: HookedModel
    prompt: Prompt
    writes: tuple[Write, ...] = ()  # the noise of causal tracing, and the user's standing edits


@dataclass(eq=False)
class Trial:
    """`links` takes a clean position to its place in the base run and in the donor's."""

    pair: Pair
    base: Run
    donor: Run | None  # none for an ablation
    links: dict[int, tuple[int, int]]
    measurement: Measurement
    baselines: Values = field(default_factory=dict)  # of the clean run, then the corrupted one
    # By site and layer, [position, width] at the `live` positions.
    own: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    given: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    @cached_property
    def live(self) -> dict[int, int]:
        """Numbers the clean positions where a patch can matter: not the two runs' shared start."""
        shared = 0
        if self.donor and self.donor.model is self.base.model:
            runs = (self.base, self.donor)
            noised = [p for run in runs for write in run.writes for p in write.positions[:1]]
            shared = min([len(shared_start([run.prompt.stem for run in runs])), *noised])
        live = [p for p, (base, donor) in self.links.items() if base != donor or base >= shared]
        return {position: index for index, position in enumerate(live)}

    def places(self, side: int) -> tuple[int, ...]:
        """The live positions in the base run (0) or the donor's (1)."""
        return tuple(self.links[position][side] for position in self.live)

    def reaches(self, cells: Iterable[Cell]) -> bool:
        """Whether this pair has any token at these cells that has a counterpart."""
        return any(p in self.links for cell in cells for p in self.pair.positions(cell.position))

    def holding(self, spots: Sequence[Spot], patch: tuple[Write, ...]) -> tuple[Write, ...]:
        """`patch`, after writes that hold `spots` at the base run's values from its layer on."""
        if not spots:
            return patch
        first, places = min((write.layer for write in patch), default=0), self.places(0)
        return (*(Write(*s, places, Put(self.own[s])) for s in spots if s[1] >= first), *patch)

    def writes(self, model: HookedModel, cells: Sequence[Cell]) -> tuple[Write, ...]:
        """The writes of one patch; none where it would put back what is there already."""
        return self.each_writes(model, [cells])[0]

    def each_writes(
        self, model: HookedModel, patches: Iterable[Sequence[Cell]]
    ) -> list[tuple[Write, ...]]:
        """Those of many patches. A donor is compared and cut up once for all of them."""
        heads = cache(model.head_columns)

        @cache
        def placed(where: int | str | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
            positions = [p for p in self.pair.positions(where) if p in self.live]
            return tuple(self.live[p] for p in positions), tuple(
                self.links[p][0] for p in positions
            )

        @cache
        def rows(spot: Spot) -> tuple[Sequence[Tensor], np.ndarray]:
            return self.given[spot].split(1), (self.given[spot] != self.own[spot]).numpy()

        @cache
        def pieces(spot: Spot, at: tuple[int, ...], size: int) -> tuple[Sequence[Tensor], Any]:
            """The donor at some positions, in runs of `size` columns, and whether each differs."""
            each, differs = rows(spot)
            value = each[at[0]] if len(at) == 1 else torch.cat([each[row] for row in at])
            size = size or value.shape[1]
            changed: Any = differs[list(at)].reshape(len(at), -1, size).any((0, 2))
            return value.split(size, dim=1) if len(changed) > 1 else [value], changed

        def of(cells: Sequence[Cell]) -> tuple[Write, ...]:
            writes, changes = [], False
            for cell in cells:
                spot, (at, places) = (cell.site, cell.layer), placed(cell.position)
                if at:
                    columns = cell.columns(model) if cell.head is None else heads(*spot)[cell.head]
                    values, changed = pieces(spot, at, len(columns or ()))
                    nth = columns.start // len(columns) if columns else 0
                    changes |= changed[nth]
                    writes.append(Write(*spot, places, Put(values[nth]), columns))
            return tuple(writes) if changes else ()

        return list(map(of, patches))
