"""One pair, ready to patch: the run that is written into, and the donor's values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from mechkit.data import Prompt, shared_start
from mechkit.hooks import HookedModel
from mechkit.hooks.request import Put, Write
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

    def writes(self, model: HookedModel, cells: Sequence[Cell]) -> tuple[Write, ...]:
        """The writes of one patch; none where it would put back what is there already."""
        writes, changes = [], False
        for cell in cells:
            positions = [p for p in self.pair.positions(cell.position) if p in self.live]
            if positions:
                at = [self.live[position] for position in positions]
                columns = cell.columns(model)
                part = (
                    slice(at[0], at[0] + 1) if len(at) == 1 else at,
                    slice(columns.start, columns.stop) if columns else slice(None),
                )
                value = self.given[cell.site, cell.layer][part]
                changes |= not torch.equal(value, self.own[cell.site, cell.layer][part])
                places = tuple(self.links[position][0] for position in positions)
                writes.append(Write(cell.site, cell.layer, places, Put(value), columns))
        return tuple(writes) if changes else ()
