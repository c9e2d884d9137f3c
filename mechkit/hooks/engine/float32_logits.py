"""The unembedding, in float32 whatever the model's dtype.

Half precision keeps two or three digits. Pythia's logits lie near 1,000, where float16 rounds each
to a whole number, and their differences are all that matters.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.wiring import swapped
from mechkit.runtime.kernels import Packed, has_room

FLOATS_AT_ONCE = 2**22  # of a weight that there is no room to keep in float32
ALWAYS_KEPT = 2**26  # floats. A larger copy would stay as a tenth of a model's memory, or more.


def float32_logits(
    architecture: Architecture, copies: Packed | None = None
) -> AbstractContextManager[Any]:
    """A context in which the model's own head, however it is wrapped, multiplies in float32.

    Whoever will unembed many times gives `copies`, in which even a large head's is kept.
    """
    head = architecture.unembedding
    rounds = architecture.dtype.itemsize < 4 or torch.is_autocast_enabled(architecture.device.type)
    if head is None or not rounds:
        return nullcontext()
    return swapped(head, partial(_InFloat32(architecture, copies).during, head.forward))


def float32_linear(
    x: Float[Tensor, "... width"],
    weight: Float[Tensor, "vocab width"],
    bias: Float[Tensor, "vocab"] | None = None,
) -> Float[Tensor, "... vocab"]:
    """`x @ weight.T + bias`, without a float32 copy of the whole weight."""
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and x.dtype == weight.dtype != torch.float32 and not x.requires_grad:
            flat = torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=torch.float32)
            logits = flat.view(*x.shape[:-1], -1)
        else:
            whole = weight.dtype == torch.float32
            slices = [weight] if whole else weight.split(FLOATS_AT_ONCE // weight.shape[1])
            parts = [nn.functional.linear(x.float(), part.float(), None) for part in slices]
            logits = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        return logits if bias is None else logits + bias.float()


class _InFloat32(TorchFunctionMode):
    def __init__(self, architecture: Architecture, copies: Packed | None) -> None:
        super().__init__()
        self._always, self._for_now = architecture.packed, copies
        # An offloaded weight is another tensor at each call, and is not this one.
        self._lasting = getattr(architecture.unembedding, "weight", None)

    def during(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not nn.functional.linear or type(args[1]) not in (Tensor, nn.Parameter):
            return func(*args, **kwargs or {})
        x, weight, *bias = args
        return float32_linear(x, self._kept(weight), *bias, **kwargs or {})

    def _kept(self, weight: Tensor) -> Tensor:
        """On a CPU, converting the weight takes longer than generating a token does."""
        copies = self._always if weight.numel() <= ALWAYS_KEPT else self._for_now
        narrow = weight is self._lasting and weight.is_cpu and weight.dtype != torch.float32
        if copies is None or not narrow:
            return weight.detach()
        key = weight, False
        if key not in copies and has_room(copies, 4 * weight.numel()):
            with torch.inference_mode(False):
                copies[key] = weight.detach().float()
        return copies.get(key, weight.detach())
