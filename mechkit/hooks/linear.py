"""The linear steps between a head or a neuron and the logits, found by running the model's own.

A norm counts as linear once its divisor is held at what it was in a run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.names import parts_of
from mechkit.hooks.engine.vocabulary import unembed
from mechkit.messages import MechkitError
from mechkit.runtime.kernels import quick_products

Vectors = Float[Tensor, "row width"]
OUTPUT = {"head": "attn_out", "neuron": "mlp_out"}  # what each is projected into
LARGE = 64.0  # a norm's epsilon is nothing beside the square of this


def call(module: Any, x: Tensor, architecture: Architecture) -> Tensor:
    """`module(x)` in float32 and where `x` is, wherever its weights are."""
    device = next((w.device for w in module.parameters() if not w.is_meta), architecture.device)
    return module(x[None].to(device, architecture.dtype))[0].to(x.device, torch.float32)


@dataclass(frozen=True)
class Norm:
    """`scale(x) * through(x) + bias`. With no module, it changes nothing."""

    module: nn.Module | None
    architecture: Architecture

    def __call__(self, x: Vectors) -> Vectors:
        return x if self.module is None else call(self.module, x, self.architecture)

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor, bool]:
        ones = torch.ones(self.architecture.widths["resid_post"], device="cpu")
        signs = ones.cumsum(0) % 2 * 2 - 1
        with torch.no_grad():
            bias, level, spread = self(torch.stack([0 * ones, LARGE * ones, LARGE * signs]))
        gain = (spread - bias) * signs
        centres = (level - bias).norm() < 0.5 * gain.norm()
        return (ones, 0 * ones, False) if self.module is None else (gain, bias, bool(centres))

    @property
    def bias(self) -> Float[Tensor, "width"]:
        return self._parts[1]

    def through(self, x: Vectors) -> Vectors:
        gain, _, centres = self._parts
        return gain.to(x.device) * (x - centres * x.mean(-1, keepdim=True))

    def scale(self, x: Vectors) -> Float[Tensor, "row 1"]:
        """What it multiplies `through(x)` by."""
        plain = self.through(x)
        fitted = ((self(x) - self.bias.to(x.device)) * plain).sum(-1, keepdim=True)
        return fitted / plain.square().sum(-1, keepdim=True).clamp(min=1e-30)

    def transposed(self, directions: Vectors) -> Vectors:
        """Weights that read from x what `directions` read from `through(x)`."""
        gain, _, centres = self._parts
        weights = directions * gain
        return weights - centres * weights.mean(-1, keepdim=True)

    def pull_back(self, x: Vectors, directions: Vectors) -> tuple[Vectors, Float[Tensor, "row"]]:
        """Weights and a constant that read from `x` what `directions` read from its norm."""
        return self.transposed(directions) * self.scale(x), directions @ self.bias


@dataclass(frozen=True)
class Projection:
    """From the site "head" or "neuron" of one layer to what is added to the residual."""

    architecture: Architecture
    site: str
    layer: int

    def __call__(self, x: Tensor) -> Vectors:
        """Before any norm that follows."""
        _, out, _, down = parts_of(self.architecture.blocks[self.layer])
        return call(out if self.site == "head" else down, x, self.architecture)

    @cached_property
    def norm(self) -> Norm:
        """Gemma 2 and OLMo 2 norm what a sublayer writes."""
        points = self.architecture.points.get(OUTPUT[self.site])
        module = points[self.layer].module if points else None
        return Norm(module if "Norm" in type(module).__name__ else None, self.architecture)

    def push(self, x: Tensor) -> Vectors:
        """What `x` adds to the residual, but for biases and a norm's divisor."""
        with torch.no_grad():
            projected = self(torch.cat([x, 0 * x[:1]]))
        return self.norm.through(projected[:-1] - projected[-1]) * self.architecture.branch_scale

    def pull_back(self, x: Tensor, directions: Vectors) -> tuple[Tensor, Float[Tensor, "row"]]:
        """Weights and a constant that read from `x` what `directions` read from what it adds."""
        with torch.no_grad():
            weights, bias = self.norm.pull_back(
                self(x), directions * self.architecture.branch_scale
            )
        pulled, constant = _at_zero(lambda zero: (self(zero) * weights).sum(-1), x)
        return pulled, constant + bias


def final_norm(architecture: Architecture) -> Norm:
    if architecture.stream_axis is not None:
        raise MechkitError(
            "This model keeps several residual streams, and no linear step leads from them to its "
            "logits. Patch or steer it instead."
        )
    return Norm(
        architecture.final_norm if "final_norm" in architecture.points else None, architecture
    )


def unembedding_of(
    architecture: Architecture, tokens: Int[Tensor, "row"]
) -> tuple[Vectors, Float[Tensor, "row"]]:
    """The weights and the bias of each token's logit, after the final norm and before any cap."""
    distinct, which = tokens.unique(return_inverse=True)

    def logits(hidden: Tensor) -> Tensor:
        return unembed(architecture, architecture.exit, hidden, distinct).diagonal().cpu()

    weights, bias = _at_zero(
        logits, torch.zeros(len(distinct), architecture.widths["resid_post"], device="cpu")
    )
    return weights[which], bias[which]


def readouts(architecture: Architecture, tokens: Sequence[int]) -> Vectors:
    """For each token, the direction of the last residual that raises its logit above the mean."""

    def lead(hidden: Tensor) -> Tensor:
        logits = unembed(architecture, architecture.exit, hidden).cpu()
        return logits[range(len(tokens)), tokens] - logits.mean(-1)

    zeros = torch.zeros(len(tokens), architecture.widths["resid_post"], device="cpu")
    return final_norm(architecture).transposed(_at_zero(lead, zeros)[0])


def promoted(architecture: Architecture, directions: Vectors) -> Float[Tensor, "row vocab"]:
    """How each direction of the residual moves the logits directly, up to a positive factor."""
    normed = nn.functional.normalize(final_norm(architecture).through(directions), dim=-1)
    with quick_products(architecture.device, architecture.packed):
        logits = unembed(architecture, architecture.exit, torch.cat([normed, 0 * normed[:1]])).cpu()
    return logits[:-1] - logits[-1]


def _at_zero(function: Callable[[Tensor], Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and the value, at zero, of a function that gives a number for each row."""
    with torch.inference_mode(False), torch.enable_grad():
        zero = torch.zeros(like.shape, requires_grad=True, device="cpu")
        values = function(zero)
        return torch.autograd.grad(values.sum(), zero)[0], values.detach()
