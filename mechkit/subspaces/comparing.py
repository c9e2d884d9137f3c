"""What a subspace is shown beside, on the test pairs."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechkit.hooks import linear
from mechkit.patching.trial import Cell
from mechkit.subspaces.search import Found
from mechkit.subspaces.swaps import Swaps

READ = "part that is read"


def tabulated(swaps: Swaps, found: Found, test: np.ndarray) -> pd.DataFrame:
    """Every candidate."""
    rows = []
    for (cell, rank), score in found.scores.items():
        own, whole = (
            _judged(swaps, cell, basis, test) for basis in (found.bases[cell, rank], None)
        )
        rows.append((cell.site, cell.layer, position_of(cell), rank, score, *own[:3], whole[0]))
    columns = ["site", "layer", "position", "rank", "tune", "effect", "low", "high", "whole"]
    return pd.DataFrame(rows, columns=columns)


def compared(swaps: Swaps, found: Found, tune: np.ndarray, test: np.ndarray) -> pd.DataFrame:
    """The winner, other swaps at its place, and the best of each control."""
    cell = found.winner[0]
    rivals = _rivals(swaps, cell, found.bases[found.winner], tune)
    rows = [(name, *_judged(swaps, cell, basis, test)) for name, basis in rivals.items()]
    controls = {"shuffled targets": found.shuffled, "random subspace": found.random}
    rows += [(name, own.max(), *[np.nan] * 3) for name, own in controls.items() if len(own)]
    return pd.DataFrame(rows, columns=["swap", "effect", "low", "high", "accuracy"])


def _judged(swaps: Swaps, cell: Cell, basis: Tensor | None, test: np.ndarray) -> tuple[float, ...]:
    """The effect, its interval and the interchange accuracy."""
    raw = swaps.run(cell, None if basis is None else basis[None], test)
    columns = swaps.effects(raw, test).intervals(swaps.patcher.setup.seed).values()
    return *(float(own[0]) for own in columns), float(swaps.follows(raw, test).mean())


def _rivals(swaps: Swaps, cell: Cell, basis: Tensor, tune: np.ndarray) -> dict[str, Tensor | None]:
    axes = torch.linalg.svd(swaps.differences(cell, tune), full_matrices=False).Vh[: len(basis)]
    rivals = {"the subspace": basis, "the whole site": None, "principal axes": axes}
    if cell.site in linear.OUTPUT:
        with swaps.patcher.model.weights() as anatomy:
            matrix = linear.Projection(anatomy, cell.site, cell.layer).push(
                torch.eye(basis.shape[1])
            )
        read = _span(matrix.T, 1e-4 * float(matrix.norm(dim=0).max()))
        inside = basis @ read.T @ read
        rivals |= {READ: _span(inside), "part that is not": _span(basis - inside)}
    return rivals


def _span(vectors: Tensor, least: float = 1e-3) -> Tensor:
    """An orthonormal basis of the rows, without the directions that only rounding gives."""
    _, lengths, axes = torch.linalg.svd(vectors, full_matrices=False)
    return axes[lengths > least]


def position_of(cell: Cell) -> str:
    return "all" if cell.position is None else str(cell.position)
