"""Means, scales and scatter of many overlapping sets of rows, from one pass over the rows."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

FLOATS_KEPT = 2**27


@dataclass(frozen=True, eq=False)
class Moments:
    """The rows cut into blocks, such that each fit trains on whole blocks: as a rule, the folds.

    Each block is centred on its own mean, so a fit's moments are sums of positive terms. Nothing
    is subtracted, and no held-out row can reach them even by rounding.
    """

    blocks: list[Tensor]  # [row, width], centred
    means: Float[Tensor, "block width"]
    sizes: Float[Tensor, "fit block"]  # 0 where a fit leaves a block out

    @classmethod
    def of(cls, x: Float[Tensor, "row width"], trains: Bool[Tensor, "fit row"]) -> "Moments":
        member, block, counts = trains.unique(dim=1, return_inverse=True, return_counts=True)
        blocks = list(x[block.argsort(stable=True)].split(counts.tolist()))
        means = torch.stack([rows.mean(0) for rows in blocks])
        for rows, mean in zip(blocks, means, strict=True):
            rows -= mean
        return cls(blocks, means, (member * counts).to(x.dtype))

    def standard(self, fit: int) -> tuple[Tensor, Tensor]:
        """A fit's mean, and one over its standard deviation: 0 where only rounding moves it."""
        shares = self.sizes[fit] / self.sizes[fit].sum()
        center = shares @ self.means
        deviation = (shares @ (self._variances + (self.means - center) ** 2)).sqrt()
        return center, torch.where(deviation > 1e-6 * center.abs(), 1 / deviation, 0)

    def scatter(self, fit: int, center: Tensor) -> Float[Tensor, "width width"]:
        """The sum of outer products of a fit's rows around their `center`."""
        between = (self.means - center) * self.sizes[fit, :, None].sqrt()
        total = between.T @ between
        for block in self.sizes[fit].nonzero()[:, 0].tolist():
            if self._scatters:
                total += self._scatters[block]
            else:
                total.addmm_(self.blocks[block].T, self.blocks[block])
        return total

    @cached_property
    def _variances(self) -> Float[Tensor, "block width"]:
        return torch.stack([rows.square().mean(0) for rows in self.blocks])

    @cached_property
    def _scatters(self) -> list[Tensor]:
        affordable = len(self.blocks) * self.means.shape[1] ** 2 <= FLOATS_KEPT
        return [rows.T @ rows for rows in self.blocks] if affordable else []
