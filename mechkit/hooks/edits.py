"""Edits as users write them. `bind` turns them into the writes of one prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechkit.data import GENERATED, Prompt, parse_positions
from mechkit.hooks.backends.checksums import digest
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Change, LowRank, Put, Shift, Write
from mechkit.hooks.sites import parse_sites
from mechkit.messages import MechkitError, choose, notice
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
        object.__setattr__(self, "direction", placed(self.direction))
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

    def _keep_array(self, name: str, shape: str, axes: int) -> None:
        """Hold the field `name`, which may have come as a list or a tensor, as a checked array."""
        width = len(placed(self.direction).vector)
        wanted = f"{type(self).__name__} needs `{name}` of shape {shape}, with width {width}"
        try:
            values = _as_array(getattr(self, name))
        except (TypeError, ValueError):
            raise MechkitError(f"{wanted}. Give an array of numbers.") from None
        if values.ndim != axes or values.shape[-1] != width or not values.size:
            raise MechkitError(f"{wanted}, and got {list(values.shape)}.")
        if not np.isfinite(values).all():
            raise MechkitError(f"`{name}` holds NaN or infinity. Check its values.")
        object.__setattr__(self, name, values)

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

    def __post_init__(self) -> None:
        self._keep_array("read", "[width]", 1)
        self._keep_array("center", "[width]", 1)
        super().__post_init__()

    @cached_property
    def _change(self) -> Change:
        read = _tensor(self.read)[:, None]
        return LowRank(read, -_tensor(self.center) @ read, -_tensor(self.direction.vector)[None])


@dataclass(frozen=True, eq=False)
class Replace(Edit):
    """Overwrite the activation with the direction's vector, or each row's with its of `rows`."""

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
        return Put(_tensor(self.rows[row]))

    @cached_property
    def _change(self) -> Change:
        return Put(_tensor(self.direction.vector))


def placed(direction: Direction) -> Direction:
    """`direction` with its site under mechkit's name, where it has one of TransformerLens's."""
    if not isinstance(direction, Direction):
        raise MechkitError(
            "An edit needs a Direction, from mk.direction or a sweep's .direction(); "
            f"this is a {type(direction).__name__}."
        )
    (site, layer), *others = parse_sites(direction.site)
    if others:
        raise MechkitError(f'A direction lies at one site, not at "{direction.site}". Choose one.')
    if layer not in (None, direction.layer):
        raise MechkitError(
            f'"{direction.site}" is in layer {layer}, and the direction says layer '
            f"{direction.layer}. Make them agree."
        )
    return direction if site == direction.site else replace(direction, site=site)


Edits = Edit | Iterable[Edit] | None


def as_edits(edits: Edits, n_rows: int, *, answers: bool = True) -> tuple[Edit, ...]:
    """What a user gave as `edits=`, checked for a table of `n_rows` prompts.

    Where the prompts have no `answers` to tell apart, the position `decision` is their last.
    """
    if edits is None:
        return ()
    given = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    for edit in given:
        if not isinstance(edit, Edit):
            raise MechkitError(
                "edits must be an edit or a list of edits, such as "
                f"[mk.Add(direction, strength=2)], and holds a {type(edit).__name__}."
            )
        if isinstance(edit, Replace) and edit.rows is not None and len(edit.rows) != n_rows:
            raise MechkitError(
                f"Replace has {len(edit.rows)} rows for {n_rows} prompts. Give one for each."
            )
    if answers or "decision" not in edit_positions(given):
        return given
    notice(
        'With no answers to tell apart, the edit at "decision" falls on the last token of each '
        'prompt. If the answers began alike, as "(A)" and "(B)" do, end the prompts that way.'
    )
    return tuple(
        replace(edit, at=["last" if at == "decision" else at for at in edit.positions])
        if "decision" in edit.positions
        else edit
        for edit in given
    )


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
        site = edit.direction.site
        # The final norm follows every layer, whichever of them its direction names.
        layer = (-1 if site == "final_norm" else edit.direction.layer) % model.n_layers
        writes.append(
            Write(site, layer, tuple(sorted(positions)), edit.change(row), None, generated)
        )
    return tuple(writes)


def edit_positions(edits: Iterable[Edit]) -> list[str]:
    """The positions that a prompt must know for these edits to be bound to it."""
    return list(dict.fromkeys(name for edit in edits for name in edit.positions))


def check_edits(model: HookedModel, edits: Sequence[Edit]) -> None:
    """Refuse an edit whose direction belongs to another model. `as_edits` comes first."""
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


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().float().cpu().numpy()
    if isinstance(values, list | tuple) and any(isinstance(part, Tensor) for part in values):
        return np.stack([_as_array(part) for part in values])
    array = np.asarray(values)
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def _tensor(values: ArrayLike) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def _tensors(change: Change) -> list[Tensor]:
    return [part for part in vars(change).values() if isinstance(part, Tensor)]


def _clamp(direction: Direction, value: float) -> LowRank:
    unit = _tensor(direction.unit)
    return LowRank(unit[:, None], torch.tensor([-float(value)]), -unit[None])
