"""What an edit is compared with: placebos, and other doses of itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mechkit.hooks import Add, Edit, Erase, Replace


def placebo(
    edits: Sequence[Edit], rows: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> tuple[Edit, ...]:
    """Edits that move each activation as far as `edits` do, but the wrong way.

    A direction gives way to a random one of its length. In a patch, each of `rows` takes the
    vector of a row from another group. What the edits have in common, their placebos do too.
    """
    donors = rng.integers(len(rows), size=len(rows))
    while (own := groups[donors] == groups).any():
        donors[own] = rng.integers(len(rows), size=own.sum())
    drawn: dict[bytes, np.ndarray] = {}

    def mismatched(edit: Edit) -> Edit:
        if isinstance(edit, Replace) and edit.rows is not None:
            vectors = edit.rows.copy()
            vectors[rows] = edit.rows[rows[donors]]
            return replace(edit, rows=vectors)
        # Projecting out a random direction would remove next to nothing, and be no control.
        edit = _scalable(edit)
        vector = edit.direction.vector
        random = drawn.setdefault(vector.tobytes(), rng.normal(size=len(vector)))
        random = random * edit.direction.norm / np.linalg.norm(random)
        return replace(edit, direction=edit.direction.with_vector(random, method="random"))

    return tuple(map(mismatched, edits))


def has_dose(edits: Sequence[Edit]) -> bool:
    """Whether there can be more or less of these edits. A replacement is all or nothing."""
    return bool(edits) and not any(isinstance(edit, Replace) for edit in edits)


def dosed(edits: Sequence[Edit], dose: float) -> tuple[Edit, ...]:
    """Edits that move each activation `dose` times as far. At -1 they go the opposite way."""
    scaled: list[Edit] = []
    for edit in map(_scalable, edits):
        if isinstance(edit, Add):
            scaled.append(replace(edit, strength=dose * edit.strength))
        elif isinstance(edit, Erase):
            scaled.append(replace(edit, read=dose * edit.read))
    return tuple(scaled)


def _scalable(edit: Edit) -> Edit:
    """A clamp or a projection as an `Erase`, in which how far and which way are separate."""
    if isinstance(edit, Add | Erase | Replace):
        return edit
    unit, value = edit.direction.unit, getattr(edit, "value", 0.0)
    return Erase(edit.direction.with_vector(unit), unit, value * unit, at=edit.at, on=edit.on)
