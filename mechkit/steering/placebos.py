"""Sham edits: as large as the real ones and in the same places, but pointing nowhere special."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import svd

from mechkit.hooks import Edit, Replace
from mechkit.steering.doses import scalable
from mechkit.steering.met import Met, Place

MOST_VECTORS = 1024  # that a covariance is estimated from
FLOOR = 0.01  # of the mean variance; it stands in along the axes that the rows do not span
POWERS = np.linspace(-1, 1, 17)

Edits = tuple[Edit, ...]


@dataclass(frozen=True, eq=False)
class Covariance:
    """How activations vary: `variances[axis]` along `axes[axis, width]`, with a mean of 1."""

    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray) -> "Covariance":
        some = vectors[:: -(-len(vectors) // MOST_VECTORS)].astype(float)
        _, lengths, axes = svd(some - some.mean(axis=0), full_matrices=False)
        return cls(axes, lengths**2 * some.shape[1] / ((lengths**2).sum() or 1))

    def power_of(self, unit: np.ndarray) -> float:
        """The power of the covariance under which a direction is the likeliest random draw.

        A model responds far more to directions along which its activations vary, for better and
        for worse. So a sham must follow the covariance as much as the real direction does: fully
        (1) like a difference of means, not at all (0) like a plain random vector, or against it
        like a probe.
        """
        along, width = (self.axes @ unit) ** 2, len(unit)
        inside = (1 + self.variances / FLOOR) ** POWERS[:, None]  # as multiples of those outside
        distance = (along / inside).sum(axis=1) + max(1 - along.sum(), 0)
        cost = np.log(inside).sum(axis=1) + width * np.log(distance) + 1e-9 * np.abs(POWERS)
        return float(POWERS[cost.argmin()])

    def draw(self, power: float, rng: np.random.Generator) -> np.ndarray:
        """A random unit vector with that power of the covariance."""
        plain = rng.normal(size=self.axes.shape[1])
        stretch = (1 + self.variances / FLOOR) ** (power / 2) - 1
        shaped = plain + (stretch * (self.axes @ plain)) @ self.axes
        return shaped / np.linalg.norm(shaped)


def shams(
    pool: Sequence[Edits], met: Met, donors: Callable[[], np.ndarray], rng: np.random.Generator
) -> Iterator[list[Edits]]:
    """Endless sham versions of `pool`, each with its own random directions.

    Edits that share a direction share its sham. In a patch, row i takes the vector of the row
    `donors()[i]`.
    """
    covariances: dict[Place, Covariance] = {}
    shapes: dict[bytes, tuple[Covariance, float]] = {}
    for edit in (edit for edits in pool for edit in edits if not _is_patch(edit)):
        if (place := met.place(edit)) not in covariances:
            covariances[place] = Covariance.of(met[edit])
        if _key(edit) not in shapes:
            own = covariances[place]
            shapes[_key(edit)] = own, own.power_of(edit.direction.unit)
    while True:
        drawn = {key: own.draw(power, rng) for key, (own, power) in shapes.items()}
        others = donors()
        yield [tuple(_sham(edit, drawn, others) for edit in edits) for edits in pool]


def mismatched(groups: np.ndarray, halves: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, a row of another group: in its own half, unless that has no other."""
    donors = np.arange(len(groups))
    for half in np.unique(halves):
        rows = np.flatnonzero(halves == half)
        offered = rows if len(set(groups[rows])) > 1 else np.arange(len(groups))
        while len(rows := rows[groups[donors[rows]] == groups[rows]]):
            donors[rows] = rng.choice(offered, size=len(rows))
    return donors


def _sham(edit: Edit, drawn: dict[bytes, np.ndarray], donors: np.ndarray) -> Edit:
    if isinstance(edit, Replace) and edit.rows is not None:
        return replace(edit, rows=edit.rows[np.r_[donors, len(donors) : len(edit.rows)]])
    # Projecting out a random direction would remove next to nothing, and be no control.
    unit, edit = drawn[_key(edit)], scalable(edit)
    random = edit.direction.with_vector(unit * edit.direction.norm, method="random")
    return replace(edit, direction=random)


def _is_patch(edit: Edit) -> bool:
    return isinstance(edit, Replace) and edit.rows is not None


def _key(edit: Edit) -> bytes:
    return edit.direction.vector.tobytes()
