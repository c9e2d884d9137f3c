"""Sham edits: as large as the real ones and in the same places, but pointing nowhere special."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.linalg import svd
from torch import Tensor

from mechkit.hooks import DirectedEdit, Edit, Replace, SiteEdit
from mechkit.steering.chains import chains_in, movement, shadow
from mechkit.steering.doses import scalable
from mechkit.steering.edit_inputs import EditInputs, Place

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
        """The power of the covariance under which random directions are like this one.

        A model responds far more to directions along which its activations vary, for better and
        for worse. So a sham must follow the covariance as much as the real direction does: fully
        (1) like a difference of means, not at all (0) like a plain random vector, or against it
        like a probe.

        The likeliest power is too low for a direction that was found on other rows, since much of
        it lies outside the span of these. So it is at least that under which the rows vary as much
        along a sham as along the direction.
        """
        along, width = (self.axes @ unit) ** 2, len(unit)
        inside = (1 + self.variances / FLOOR) ** POWERS[:, None]  # as multiples of those outside
        distance = (along / inside).sum(axis=1) + max(1 - along.sum(), 0)
        cost = np.log(inside).sum(axis=1) + width * np.log(distance) + 1e-9 * np.abs(POWERS)
        variances = inside @ self.variances / (inside.sum(axis=1) + width - len(self.variances))
        matched = np.interp(along @ self.variances, variances, POWERS) if variances.any() else -1
        return float(max(POWERS[cost.argmin()], matched))

    def draw(self, power: float, rng: np.random.Generator) -> np.ndarray:
        """A random unit vector with that power of the covariance."""
        plain = rng.normal(size=self.axes.shape[1])
        stretch = (1 + self.variances / FLOOR) ** (power / 2) - 1
        shaped = plain + (stretch * (self.axes @ plain)) @ self.axes
        return shaped / np.linalg.norm(shaped)

    def turn(self, power: float, rng: np.random.Generator) -> Callable[[Tensor], Tensor]:
        """A random map that keeps each vector's length, and gives it such a direction."""
        width = self.axes.shape[1]
        order, signs = (
            rng.permutation(width),
            torch.tensor(rng.choice([-1.0, 1.0], (2, width)), device="cpu"),
        )
        axes, stretch = (
            self._axes,
            torch.tensor((1 + self.variances / FLOOR) ** (power / 2) - 1, device="cpu"),
        )

        def turned(moves: Tensor) -> Tensor:
            # Random signs around a Hartley transform: a rotation, with no matrix to hold.
            waves = torch.fft.fft(moves[:, order] * signs[0].to(moves))
            plain = (waves.real - waves.imag) * signs[1].to(moves)
            shaped = plain + (plain @ axes.to(moves).T * stretch.to(moves)) @ axes.to(moves)
            return torch.nn.functional.normalize(shaped, dim=-1) * moves.norm(dim=-1, keepdim=True)

        return turned

    @cached_property
    def _axes(self) -> Tensor:
        return torch.tensor(self.axes, dtype=torch.float32, device="cpu")


def shams(
    pool: Sequence[Edits],
    inputs: EditInputs,
    donors: Callable[[], np.ndarray],
    rng: np.random.Generator,
) -> Iterator[list[Edits]]:
    """Endless sham versions of `pool`, each with its own random directions.

    Each edit is at one site and layer. Those that share a direction share its sham. In a patch,
    row i takes the vector of the row `donors()[i]`.
    """
    chains = [chains_in(inputs.model, edits) for edits in pool]
    singles = [
        [edit for edit in edits if not any(edit in chain for chain in chained)]
        for edits, chained in zip(pool, chains, strict=True)
    ]
    covariances: dict[Place, Covariance] = {}
    shapes: dict[Hashable, tuple[Covariance, float]] = {}
    models = [(_key(edit), edit) for edits in singles for edit in edits if not _is_patch(edit)]
    models += [(_chain_key(chain), _typical(chain)) for chained in chains for chain in chained]
    main = {e: unit for edits in pool for e, unit in _main_directions(edits, inputs).items()}
    for key, edit in models:
        if (place := inputs.place(edit)) not in covariances:
            covariances[place] = Covariance.of(inputs[edit])
        if key not in shapes:
            covariance = covariances[place]
            shapes[key] = covariance, covariance.power_of(main[edit])
    while True:
        drawn = {
            key: covariance.draw(power, rng)
            if isinstance(key, bytes)
            else covariance.turn(power, rng)
            for key, (covariance, power) in shapes.items()
        }
        others = donors()
        yield [
            (
                *(_sham(edit, drawn, others, inputs) for edit in edits),
                *(link for chain in chained for link in _sham_chain(chain, drawn, inputs)),
            )
            for edits, chained in zip(singles, chains, strict=True)
        ]


def mismatched(groups: np.ndarray, halves: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, a row of another group: in its own half, unless that has no other."""
    donors = np.arange(len(groups))
    for half in np.unique(halves):
        rows = np.flatnonzero(halves == half)
        offered = rows if len(set(groups[rows])) > 1 else np.arange(len(groups))
        while len(rows := rows[groups[donors[rows]] == groups[rows]]):
            donors[rows] = rng.choice(offered, size=len(rows))
    return donors


def _sham(edit: Any, drawn: dict[Hashable, Any], donors: np.ndarray, inputs: EditInputs) -> Edit:
    if _is_patch(edit):
        return replace(edit, rows=edit.rows[np.r_[donors, len(donors) : len(edit.rows)]])
    if isinstance(edit, SiteEdit):
        move, turn = movement(inputs.model, edit), drawn[edit]
        return edit.applying(lambda x, *earlier: x + turn(move(x, *earlier)), head=None, unit=None)
    # Projecting out a random direction would remove next to nothing, and be no control.
    unit, edit = drawn[_key(edit)], scalable(edit)
    random = edit.direction.with_vector(unit * edit.direction.norm, method="random")
    return replace(edit, direction=random)


def _sham_chain(chain: Edits, drawn: dict[Hashable, Any], inputs: EditInputs) -> list[Edit]:
    turn = drawn[_chain_key(chain)]
    if not callable(turn):  # the chain moves along one direction, and so does its sham
        along: Any = chain[0]
        real, random = (torch.tensor(unit, device="cpu") for unit in (along.direction.unit, turn))
        turn = partial(_along_another, real, random)
    return shadow(inputs.model, chain, turn)


def _along_another(real: Tensor, random: Tensor, moves: Tensor) -> Tensor:
    return (moves @ real.to(moves))[:, None] * random.to(moves)


def _typical(chain: Edits) -> Edit:
    """The edit whose place shapes a chain's sham: where its direction was found, or the middle."""
    found = (
        edit
        for edit in chain
        if isinstance(edit, DirectedEdit) and edit.direction.home_layer == edit.direction.layer
    )
    return next(found, chain[len(chain) // 2])


def _chain_key(chain: Edits) -> Hashable:
    keys = set(map(_key, chain))
    return keys.pop() if len(keys) == 1 else chain


def _main_directions(edits: Edits, inputs: EditInputs) -> dict[Edit, np.ndarray]:
    """The axis along which each of some edits that are made together moves activations most."""
    edits = tuple(edit for edit in edits if not _is_patch(edit))
    found: dict[Edit, np.ndarray] = {
        edit: edit.direction.unit for edit in edits if isinstance(edit, DirectedEdit)
    }
    # A function is shown one prompt at a time, after any earlier one whose work it may use.
    functions = sorted(
        set(edits) - found.keys(), key=lambda e: (inputs.place(e)[1], edits.index(e))
    )
    moves: dict[Edit, list[np.ndarray]] = {edit: [] for edit in functions}
    movers = {edit: movement(inputs.model, edit) for edit in functions}
    with torch.no_grad():
        for vectors in islice(zip(*map(inputs.by_prompt, functions), strict=True), MOST_VECTORS):
            for edit, shown in zip(functions, vectors, strict=True):
                moved = movers[edit](*(torch.tensor(x, device=inputs.model.device) for x in shown))
                moves[edit].append(moved.cpu().numpy())
    for edit in functions:
        found[edit] = svd(np.concatenate(moves[edit])[:MOST_VECTORS], full_matrices=False)[2][0]
    return found


def _is_patch(edit: Edit) -> bool:
    return isinstance(edit, Replace) and edit.rows is not None


def _key(edit: Edit) -> Hashable:
    return edit.direction.vector.tobytes() if isinstance(edit, DirectedEdit) else edit
