"""Edits as users write them. `bind` turns them into the writes of one prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechkit._messages import MechkitError, choose
from mechkit.data import GENERATED, Prompt, parse_positions
from mechkit.hooks.identity import digest
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Change, LowRank, Put, Shift, Write
from mechkit.results import Direction
from mechkit.results.models import other_model


@dataclass(frozen=True, eq=False)
class Edit:
    """A change at a direction's site and layer.

    `at` names the prompt's positions, by default the one where the direction was found. `on` is
    "prompt", "generated" (every token after the prompt, a scored answer's too) or "both".
    """

    direction: Direction
    _: KW_ONLY
    at: str | int | Sequence[str | int] | None = None
    on: str = "prompt"

    def __post_init__(self) -> None:
        if not isinstance(self.direction, Direction):
            raise MechkitError(
                "An edit needs a Direction, from mk.direction or a sweep's .direction(); "
                f"this is a {type(self.direction).__name__}."
            )
        choose(self.on, ("prompt", "generated", "both"), 'value of "on"')
        if not all(part.isfinite().all() for part in _tensors(self.change(0))):
            raise MechkitError(
                f"This {type(self).__name__} holds NaN or infinity. Check its values."
            )
        if any(name in GENERATED for name in self.positions):
            raise MechkitError(
                'An edit reaches a response through on="generated". For a direction found there, '
                'give that, or a position in the prompt such as at="last".'
            )

    @cached_property
    def positions(self) -> list[str]:
        """The names of the prompt's positions that are edited."""
        at = self.direction.position if self.at is None else self.at
        return [] if self.on == "generated" else parse_positions(at)

    def change(self, row: int) -> Change:
        """What is done to the activations of a table's `row`."""
        return self._change

    @property
    def _change(self) -> Change:
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The edit, for a manifest or a fingerprint."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        direction = values.pop("direction")
        arrays = {name: v for name, v in values.items() if isinstance(v, np.ndarray | Tensor)}
        content = [
            np.asarray(v, np.float32).tobytes().hex() for v in (direction.vector, *arrays.values())
        ]
        return {
            "edit": type(self).__name__,
            **{name: getattr(direction, name) for name in ("site", "layer", "method")},
            **{name: value for name, value in values.items() if name not in arrays},
            "at": self.positions,
            "values": digest(content),
        }


@dataclass(frozen=True, eq=False)
class Add(Edit):
    """Add `strength` times the direction; if `relative`, that share of the activation's norm."""

    strength: float = 1.0
    _: KW_ONLY
    relative: bool = False

    @cached_property
    def _change(self) -> Change:
        vector = self.direction.unit if self.relative else self.direction.vector
        return Shift(self.strength * _tensor(vector), self.relative)


@dataclass(frozen=True, eq=False)
class Clamp(Edit):
    """Set the activation's coordinate along the unit direction to `value`."""

    value: float

    @cached_property
    def _change(self) -> Change:
        return _clamp(self.direction, self.value)


@dataclass(frozen=True, eq=False)
class ProjectOut(Edit):
    """Remove the activation's component along the direction."""

    @cached_property
    def _change(self) -> Change:
        return _clamp(self.direction, 0.0)


@dataclass(frozen=True, eq=False)
class Erase(Edit):
    """LEACE for one concept: x becomes `x - ((x - center) @ read) * direction.vector`."""

    read: np.ndarray
    center: np.ndarray

    @cached_property
    def _change(self) -> Change:
        read = _tensor(self.read)[:, None]
        return LowRank(read, -_tensor(self.center) @ read, -_tensor(self.direction.vector)[None])


@dataclass(frozen=True, eq=False)
class Replace(Edit):
    """Overwrite the activation with the direction's vector, or each row's with its of `rows`."""

    _: KW_ONLY
    rows: np.ndarray | None = None

    def change(self, row: int) -> Change:
        if self.rows is None:
            return self._change
        if row >= len(self.rows) or self.rows.shape[1:] != self.direction.vector.shape:
            raise MechkitError("Replace needs `rows` of shape [row, width], one for each prompt.")
        return Put(_tensor(self.rows[row]))

    @cached_property
    def _change(self) -> Change:
        return Put(_tensor(self.direction.vector))


def bind(
    model: HookedModel, edits: Iterable[Edit], prompt: Prompt, row: int = 0
) -> tuple[Write, ...]:
    """The writes that `edits` make in the prompt of a table's `row`, and in what follows it."""
    writes = []
    for edit in edits:
        positions = {position for name in edit.positions for position in prompt.positions(name)}
        if generated := edit.on != "prompt":
            end = len(prompt.tokens) + max(
                (len(answer) - 1 for answer in prompt.answers), default=0
            )
            positions.update(range(prompt.positions("last")[0] + 1, end))
        site, layer = edit.direction.site, edit.direction.layer % model.n_layers
        writes.append(
            Write(site, layer, tuple(sorted(positions)), edit.change(row), None, generated)
        )
    return tuple(writes)


def edit_positions(edits: Iterable[Edit]) -> list[str]:
    """The positions that a prompt must know for these edits to be bound to it."""
    return list(dict.fromkeys(name for edit in edits for name in edit.positions))


def check_edits(model: HookedModel, edits: Iterable[Edit]) -> None:
    """Refuse an edit whose direction belongs to another model."""
    if isinstance(edits, Edit) or not all(isinstance(edit, Edit) for edit in edits):
        raise MechkitError(
            "edits must be a list of edits, such as [mk.Add(direction, strength=2)]."
        )
    own = model.describe()
    for direction in dict.fromkeys(edit.direction for edit in edits):
        theirs = direction.model
        if other_model(theirs, own):
            other = "other weights of " if theirs.get("name") == model.name else ""
            raise MechkitError(
                f"This direction was found in {other}{theirs.get('name')}, and means nothing "
                f"certain in another model. Find it again in {model.name}, or to carry it over on "
                "purpose use dataclasses.replace(direction, model={})."
            )
        model.cells(direction.site, direction.layer)
        if len(direction.vector) != (width := model.site_width(direction.site)):
            raise MechkitError(
                f"This direction has width {len(direction.vector)}, and {direction.site} of "
                f"{model.name} has {width}. Find it again in this model."
            )


def _tensor(values: ArrayLike) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def _tensors(change: Change) -> list[Tensor]:
    return [part for part in vars(change).values() if isinstance(part, Tensor)]


def _clamp(direction: Direction, value: float) -> LowRank:
    unit = _tensor(direction.unit)
    return LowRank(unit[:, None], torch.tensor([-float(value)]), -unit[None])
