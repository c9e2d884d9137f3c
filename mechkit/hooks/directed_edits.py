"""The edits that go along a direction."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from math import inf

import numpy as np
import torch

from mechkit.hooks.edits import DirectedEdit, Edit, as_tensor, placed
from mechkit.hooks.request import Bounded, Change, LowRank, Put, Shift
from mechkit.messages import MechkitError
from mechkit.results import Direction

INDEPENDENT = 1e-5  # of a unit vector, the least that may lie outside the others' span


@dataclass(frozen=True, eq=False)
class Add(DirectedEdit):
    """Add `strength` times the direction; if `relative`, that share of the activation's norm.

    It falls at the direction's own site, layer and position, unless `site`, `layers` or `at` say
    otherwise. `on` is "prompt", "generated" or "both".

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> moved = mk.capture(model, ["So bad"], layers=4, edits=mk.Add(up, 1.0))
        >>> bool(abs(moved.get() - good.get()).max() < 0.001)
        True
    """

    strength: float = 1.0
    _: KW_ONLY
    relative: bool = False

    @cached_property
    def _change(self) -> Change:
        vector = self.direction.unit if self.relative else self.direction.vector
        return Shift(self.strength * as_tensor(vector), self.relative)


@dataclass(frozen=True, eq=False)
class Clamp(DirectedEdit):
    """Set the activation's coordinate along the unit direction to `value`.

    With `low` or `high` in its place, the coordinate is moved only where it lies beyond them.

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> held = mk.capture(model, ["So bad"], layers=4, edits=mk.Clamp(up, 5.0))
        >>> round(float(held.get()[0] @ up.unit), 2)
        5.0
    """

    value: float | None = None
    _: KW_ONLY
    low: float | None = None
    high: float | None = None

    @cached_property
    def _change(self) -> Change:
        low, high = -inf if self.low is None else self.low, inf if self.high is None else self.high
        if (self.value is None) == (self.low is self.high is None) or not low <= high:
            raise MechkitError("Give Clamp a value; or else low, high or both, with low no higher.")
        if self.value is not None:
            return _clamp(self.direction, self.value)
        unit = as_tensor(self.direction.unit)
        return Bounded(unit, float(low), float(high), unit)


@dataclass(frozen=True, eq=False)
class Limit(DirectedEdit):
    """A `Clamp` between bounds that reads one vector and writes another: a dose, or a sham."""

    read: np.ndarray
    low: float
    high: float

    @cached_property
    def _change(self) -> Change:
        return Bounded(as_tensor(self.read), self.low, self.high, as_tensor(self.direction.vector))


@dataclass(frozen=True, eq=False)
class ProjectOut(DirectedEdit):
    """Remove the activation's component along the direction; given several, in their span.

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> left = mk.capture(model, ["So good"], layers=4, edits=mk.ProjectOut(up))
        >>> abs(float(left.get()[0] @ up.unit)) < 0.001
        True
    """

    others: tuple[Direction, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(given := self.direction, Sequence) and given:
            object.__setattr__(self, "direction", given[0])
            object.__setattr__(self, "others", tuple(map(placed, given[1:])))
        super().__post_init__()

    def parts(self) -> list[Edit]:
        """Projections along orthogonal directions, which one after another remove the span."""
        if not self.others:
            return super().parts()
        every = [replace(self, direction=one, others=()) for one in (self.direction, *self.others)]
        seen = np.unique(np.concatenate([edit.direction.seen for edit in every]))
        together: dict[str, list[ProjectOut]] = {}
        singles: list = [part for edit in every for part in edit.parts()]
        for edit in singles:
            place = [
                edit.site or edit.direction.site,
                edit.direction.layer if edit.layers is None else "given",
            ]
            together.setdefault(str(place), []).append(edit)
        if len({edit.layers is None for edit in singles}) > 1:
            raise MechkitError(
                "Give directions that all have one vector, or all one for each layer."
            )
        return [part for some in together.values() for part in _orthogonal(some, seen)]

    @cached_property
    def _change(self) -> Change:
        return _clamp(self.direction, 0.0)


@dataclass(frozen=True, eq=False)
class Erase(DirectedEdit):
    """LEACE for one concept: x becomes `x - ((x - center) @ read) * direction.vector`.

    `mk.leace` fits one.

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> erase = mk.Erase(up, read=up.vector / (up.vector @ up.vector), center=bad.get()[0])
        >>> left = mk.capture(model, ["So good"], layers=4, edits=erase)
        >>> bool(abs(left.get() - bad.get()).max() < 0.001)
        True
    """

    read: np.ndarray
    center: np.ndarray

    def __post_init__(self) -> None:
        self._keep_array("read", "[width]", 1)
        self._keep_array("center", "[width]", 1)
        super().__post_init__()

    @cached_property
    def _change(self) -> Change:
        read = as_tensor(self.read)[:, None]
        return LowRank(
            read, -as_tensor(self.center) @ read, -as_tensor(self.direction.vector)[None]
        )


@dataclass(frozen=True, eq=False)
class Exchange(Erase):
    """`Erase` toward `center` in the rows that are `marked`, and toward `other` in the rest."""

    other: np.ndarray
    marked: np.ndarray

    @cached_property
    def ways(self) -> list[Erase]:
        """What is done to the marked rows, and to the others."""
        place = {name: getattr(self, name) for name in ("at", "on", "site", "layers")}
        return [
            Erase(self.direction, self.read, vector, **place)
            for vector in (self.center, self.other)
        ]

    def change(self, row: int) -> Change:
        return self.ways[not self.marked[row]].change(row)


@dataclass(frozen=True, eq=False)
class Replace(DirectedEdit):
    """Overwrite the activation with the direction's vector, or each row's with its of `rows`.

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> put = mk.capture(model, ["So bad"], layers=4, edits=mk.Replace(up, rows=good.get()))
        >>> bool(abs(put.get() - good.get()).max() < 0.001)
        True
    """

    _: KW_ONLY
    rows: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.rows is not None:
            self._keep_array("rows", "[row, width]", 2)
        super().__post_init__()

    def change(self, row: int) -> Change:
        if self.rows is None:
            return self._change
        if row >= len(self.rows):
            raise MechkitError("Replace needs `rows` of shape [row, width], one for each prompt.")
        return Put(as_tensor(self.rows[row]))

    @cached_property
    def _change(self) -> Change:
        return Put(as_tensor(self.direction.vector))


def _orthogonal(edits: list[ProjectOut], seen: np.ndarray) -> list[ProjectOut]:
    if len({(*edit.positions, len(edit.direction.vector)) for edit in edits}) > 1:
        raise MechkitError(
            "These directions differ in their position or their width, so they span nothing. "
            'Give directions of one model, and say where they go, as with at="all".'
        )
    basis, found = np.zeros((0, len(edits[0].direction.vector))), []
    for edit in edits:
        rest = edit.direction.unit - (basis @ edit.direction.unit) @ basis
        if (length := np.linalg.norm(rest)) > INDEPENDENT:
            basis = np.vstack([basis, rest / length])
            found.append(
                replace(edit, direction=replace(edit.direction.with_vector(basis[-1]), seen=seen))
            )
    return found


def _clamp(direction: Direction, value: float) -> LowRank:
    unit = as_tensor(direction.unit)
    return LowRank(unit[:, None], torch.tensor([-float(value)], device="cpu"), -unit[None])
