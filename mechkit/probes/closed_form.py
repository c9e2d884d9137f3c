"""Ridge and mean-difference probes, for which a further relabeling is one more right-hand side."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from mechkit.probes.readout import Readout


def moments(x: Float[Tensor, "row width"]) -> tuple[Tensor, Tensor]:
    """Each dimension's mean, and one over its standard deviation: 0 if only rounding moves it."""
    mean = x.mean(0)
    deviation = (x - mean).square_().mean(0).sqrt()
    return mean, torch.where(deviation > 1e-6 * mean.abs(), 1 / deviation, 0)


def closed_form(
    x: Float[Tensor, "row width"],
    truth: Shaped[Tensor, "run output row"],
    trains: Bool[Tensor, "fit row"],
    penalties: Sequence[float] | None,
) -> Iterator[Readout]:
    """For each of `trains`, probes `[penalty, run]`. No penalties means the mean difference.

    Ridge minimizes mean squared error + penalty * |w|² on standardized activations. For classes
    the output is then rescaled to +1 at the mean of the class and -1 at the mean of the rest,
    which keeps the threshold fair to a rare class.
    """
    for train in trains:
        rows, labels = x[train], truth[..., train].to(x.dtype)
        center, scale = moments(rows)
        if penalties is None:
            scale = scale.sign()
        rows = rows.sub_(center).mul_(scale)
        mean = labels.mean(-1, keepdim=True)
        centered = ((labels - mean) / len(rows)).flatten(0, 1)
        covariance = centered @ rows
        weights = (
            covariance[None] if penalties is None else _ridge(rows, centered, covariance, penalties)
        )
        weights = weights.unflatten(1, truth.shape[:2])
        bias = mean.expand(len(weights), -1, -1, -1)
        if truth.dtype == torch.bool:
            along = (weights * covariance.view(weights.shape[1:])).sum(-1, keepdim=True)
            weights = weights * torch.where(along > 0, 2 * mean * (1 - mean) / along, 0)
            bias = 2 * bias - 1
        yield Readout(center, (weights * scale).contiguous(), bias)


def _ridge(
    rows: Float[Tensor, "row width"],
    centered: Float[Tensor, "target row"],
    covariance: Float[Tensor, "target width"],
    penalties: Sequence[float],
) -> Float[Tensor, "penalty target width"]:
    dual = len(rows) < rows.shape[1]
    gram = (rows @ rows.T if dual else rows.T @ rows).div_(len(rows))
    diagonal = gram.diagonal().clone()
    solutions = []
    for penalty in penalties:
        gram.diagonal().copy_(diagonal + penalty)
        # The transpose is the same matrix, already in the order that LAPACK wants.
        factor = torch.linalg.cholesky(gram.T)
        solutions.append(torch.cholesky_solve((centered if dual else covariance).T, factor).T)
    return torch.stack(solutions) @ rows if dual else torch.stack(solutions)
