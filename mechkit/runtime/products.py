"""What it takes to give a model's linear layers another kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Product = Callable[[Tensor], Tensor]


class LinearCall(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    turned: bool  # the weight is [input, output], as in GPT-2's layers, which call addmm

    @classmethod
    def of(cls, func: Callable[..., Any], args: Any, kwargs: Any) -> "LinearCall | None":
        """The call that a `TorchFunctionMode` was given, if it is that of a linear layer."""
        if func not in (nn.functional.linear, torch.addmm) or len(args) != 3 or kwargs:
            return None
        turned = func is torch.addmm
        x, weight, bias = (args[1], args[2], args[0]) if turned else args
        return cls(x, weight, bias, turned) if weight.ndim == 2 else None

    @property
    def needs_gradient(self) -> bool:
        return self.x.requires_grad and torch.is_grad_enabled()


class WithGradient(torch.autograd.Function):
    """A product whose kernel has no gradient of its own. This gives it one, in `x` alone."""

    @staticmethod
    def forward(context: Any, x: Tensor, product: Product, transposed: Product) -> Tensor:
        context.transposed = transposed
        return product(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return context.transposed(gradients[0]), None, None
