"""More and less of an edit."""

from collections.abc import Sequence
from dataclasses import replace

from mechkit.hooks import Add, Edit, Erase, Replace


def has_dose(edits: Sequence[Edit]) -> bool:
    """Whether there can be more or less of these edits. A replacement is all or nothing."""
    return bool(edits) and not any(isinstance(edit, Replace) for edit in edits)


def dosed(edits: Sequence[Edit], dose: float) -> tuple[Edit, ...]:
    """Edits that move each activation `dose` times as far. At -1 they go the opposite way."""
    scaled: list[Edit] = []
    for edit in map(scalable, edits):
        if isinstance(edit, Add):
            scaled.append(replace(edit, strength=dose * edit.strength))
        elif isinstance(edit, Erase):
            scaled.append(replace(edit, read=dose * edit.read))
    return tuple(scaled)


def scalable(edit: Edit) -> Edit:
    """A clamp or a projection as an `Erase`, in which how far and which way are separate."""
    if isinstance(edit, Add | Erase | Replace):
        return edit
    unit, value = edit.direction.unit, getattr(edit, "value", 0.0)
    return Erase(edit.direction.with_vector(unit), unit, value * unit, at=edit.at, on=edit.on)
