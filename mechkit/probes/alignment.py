"""Carry a probe from one model into another, by a rotation fitted on the training rows."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.probes.readout import Readout


def carry(
    readout: Readout, home: Float[Tensor, "row width"], away: Float[Tensor, "row other_width"]
) -> Readout:
    """The probe that reads `away` as `readout` reads `home`, given the same prompts in both.

    The map is the rotation, with one scale and a shift, that brings the rows closest (orthogonal
    Procrustes). It sees no label and has nothing to tune.
    """
    home_mean, away_mean = home.mean(0), away.mean(0)
    a, b = (home - home_mean).double(), (away - away_mean).double()
    # Decomposing inside the rows' span is far quicker when they are fewer than the width.
    (span_a, small_a), (span_b, small_b) = torch.linalg.qr(a.T), torch.linalg.qr(b.T)
    left, overlap, right = torch.linalg.svd(small_a @ small_b.T, full_matrices=False)
    # Where the rows say nothing, any rotation would fit: map those directions to zero.
    known = overlap > 1e-10 * overlap[0]
    scale = overlap.sum() / b.square().sum().clamp(min=1e-30)
    into, out_of = span_a @ left[:, known] * scale, right[known] @ span_b.T
    return replace(
        readout,
        center=away_mean,
        weights=readout.weights @ into.to(home.dtype) @ out_of.to(home.dtype),
        bias=readout.bias + (readout.weights @ (home_mean - readout.center))[..., None],
    )
