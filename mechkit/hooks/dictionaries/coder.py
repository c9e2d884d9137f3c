"""The arithmetic of a sparse autoencoder. Every file format is turned into this."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear

from mechkit.hooks.backends.checksums import digest, tensor_checksums
from mechkit.hooks.engine.kernels import quick_products

Vectors = Float[Tensor, "token width"]
Features = Float[Tensor, "token feature"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Coder:
    """ReLU, unless it has a `threshold` (JumpReLU), a `k` (TopK) or a `gate`."""

    encoder: Float[Tensor, "feature width"]
    bias: Float[Tensor, "feature"]
    decoder: Float[Tensor, "feature width"]
    offset: Float[Tensor, "width"]  # the decoder's bias
    subtracts_offset: bool  # from the input
    threshold: Float[Tensor, "feature"] | None = None
    k: int | None = None
    gate: Float[Tensor, "2 feature"] | None = None  # its bias, and the magnitudes' factor
    normalize: str = "none"  # or constant_norm_rescale or layer_norm, as SAELens names them
    scale: float = 1.0  # by which the input is multiplied
    center: bool = False  # each input has its own mean taken away
    _copies: dict[torch.device, "Coder"] = field(default_factory=dict, init=False, repr=False)

    @property
    def architecture(self) -> str:
        named = {"gated": self.gate, "TopK": self.k, "JumpReLU": self.threshold}
        return next((name for name, part in named.items() if part is not None), "ReLU")

    @cached_property
    def checksum(self) -> str:
        parts = [getattr(self, own.name) for own in fields(self) if own.init]
        plain = [own for own in parts if not isinstance(own, Tensor)]
        return digest([plain, tensor_checksums(own for own in parts if isinstance(own, Tensor))])

    def on(self, device: torch.device) -> "Coder":
        if device == self.encoder.device:
            return self
        if device not in self._copies:
            moved = {n: v.to(device) for n, v in vars(self).items() if isinstance(v, Tensor)}
            self._copies[device] = replace(self, **moved)  # type: ignore[arg-type]
        return self._copies[device]

    def encode(self, x: Vectors) -> Features:
        own, (standard, _, _) = self.on(x.device), self._standard(x)
        inputs = standard - own.offset if own.subtracts_offset else standard
        with quick_products(x.device):
            pre = linear(inputs, own.encoder, own.bias if own.gate is None else None)
        if own.gate is not None:
            return (pre * own.gate[1] + own.bias).relu_() * (pre + own.gate[0] > 0)
        if own.k is not None:
            values, indices = pre.topk(own.k, sorted=False)
            return torch.zeros_like(pre).scatter_(-1, indices, values.relu())
        return pre.relu_() if own.threshold is None else pre * (pre > own.threshold.clamp(min=0))

    def stretch(self, x: Vectors) -> Float[Tensor, "token 1"]:
        """A feature adds to `x` its activation times this, times its row of the decoder."""
        return self._standard(x)[1]

    def rebuild(self, x: Vectors, features: Features) -> Vectors:
        """What `features` make of `x`, with no error term."""
        own, (_, stretch, shift) = self.on(x.device), self._standard(x)
        return (features @ own.decoder + own.offset) * stretch + shift

    def _standard(self, x: Vectors) -> tuple[Vectors, Tensor, Tensor]:
        """`x` as the dictionary was trained on it, and the factor and shift that undo that."""
        shift = x.mean(-1, keepdim=True) * (self.center or self.normalize == "layer_norm")
        x, stretch = x - shift, torch.full_like(shift, 1 / self.scale)
        if self.normalize == "layer_norm":
            stretch = x.std(-1, keepdim=True)
            return x / (stretch + 1e-5), stretch, shift
        if self.normalize == "constant_norm_rescale":
            stretch = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
            stretch = torch.where(stretch > 0, stretch, 1.0)
        return x / stretch, stretch, shift
