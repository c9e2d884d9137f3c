"""More and less of an edit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from mechkit.hooks import (
    Add,
    Clamp,
    Edit,
    Erase,
    HookedModel,
    ProjectOut,
    Replace,
    Scale,
    SiteEdit,
    Zero,
)
from mechkit.hooks.directed_edits import Limit
from mechkit.hooks.request import Bounded
from mechkit.results.text import saved_fields
from mechkit.steering.chains import chains_in


def has_dose(model: HookedModel, edits: Sequence[Edit]) -> bool:
    """Whether there can be more or less of these edits.

    A replacement is all or nothing. So is a chain: half of a projection at every layer still
    removes nearly all, and its opposite doubles at each.
    """
    if not edits or any(isinstance(edit, Replace) for edit in edits):
        return False
    return not chains_in(model, [part for edit in edits for part in edit.apart(model)])


def dosed(edits: Sequence[Edit], dose: float) -> tuple[Edit, ...]:
    """Edits that move each activation `dose` times as far. At -1 they go the opposite way."""
    scaled: list[Edit] = []
    for edit in map(scalable, edits):
        if isinstance(edit, Add):
            scaled.append(replace(edit, strength=dose * edit.strength))
        elif isinstance(edit, Erase):
            scaled.append(replace(edit, read=dose * edit.read))
        elif isinstance(edit, Limit):
            scaled.append(
                replace(edit, direction=edit.direction.with_vector(dose * edit.direction.vector))
            )
        elif isinstance(edit, Scale | Zero):
            place = {name: value for name, value in saved_fields(edit).items() if name != "factor"}
            scaled.append(Scale(1 + dose * (getattr(edit, "factor", 0.0) - 1), **place))
        elif isinstance(edit, SiteEdit):
            function: Any = edit.change(0)
            scaled.append(edit.applying(partial(_part_way, function.function, dose)))
    return tuple(scaled)


def _part_way(function: Callable[..., Tensor], dose: float, x: Tensor, *earlier: Tensor) -> Tensor:
    return x + dose * (function(x, *earlier) - x)


def scalable(edit: Edit) -> Edit:
    """A clamp or a projection in a form in which how far and which way are separate."""
    if not isinstance(edit, Clamp | ProjectOut):
        return edit
    unit, value = edit.direction.unit, getattr(edit, "value", 0.0)
    place = {name: getattr(edit, name) for name in ("at", "on", "site", "layers")}
    if isinstance(change := edit.change(0), Bounded):
        return Limit(edit.direction.with_vector(unit), unit, change.low, change.high, **place)
    return Erase(edit.direction.with_vector(unit), unit, value * unit, **place)
