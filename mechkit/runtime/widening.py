"""Linear layers in half precision, on a CPU that has no instructions for it.

There torch emulates them, several times slower than float32. So a weight is widened a slice at a
time, which stays in the cache, and the result is rounded once, as those instructions would do.
"""

import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechkit.runtime.products import LinearCall, WithGradient

FEWEST_ROWS = 12  # with fewer, widening the weight takes longer than the product
FLOATS_AT_ONCE = 2**19
CLEAR_GAIN = 1.5


@cache
def is_quicker(dtype: torch.dtype) -> bool:
    """Timed once for each process, in a few hundredths of a second."""
    x, weight = (torch.ones(rows, 768, dtype=dtype, device="cpu") for rows in (256, 768))
    kernels = [partial(product, x, weight, None) for product in (nn.functional.linear, _product)]
    usual, ours = (min(timeit.repeat(kernel, number=1, repeat=4)) for kernel in kernels)
    return usual > CLEAR_GAIN * ours


class Widened(TorchFunctionMode):
    """Its weights take no gradient."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if call := LinearCall.of(func, args, kwargs):
            x, weight = call.x, call.weight.T if call.turned else call.weight
            plain = {type(x), type(weight)} <= {Tensor, nn.Parameter}
            if plain and x.is_cpu and x.dtype == weight.dtype and x.dtype.itemsize == 2:
                product = partial(_product, weight=weight, bias=call.bias)
                if call.needs_gradient:
                    transposed = partial(_product, weight=weight.T, bias=None)
                    return WithGradient.apply(x, product, transposed)
                if x.shape[:-1].numel() >= FEWEST_ROWS:
                    return product(x)
        return func(*args, **kwargs or {})


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`. Slices follow the weight's order in memory."""
    wide, weight = x.reshape(-1, x.shape[-1]).float(), weight.detach()
    if weight.is_contiguous():
        rows = max(1, FLOATS_AT_ONCE // weight.shape[1])
        total = torch.cat([wide @ part.float().T for part in weight.split(rows)], dim=1)
    else:
        columns, total = (
            max(1, FLOATS_AT_ONCE // len(weight)),
            wide.new_zeros(len(wide), len(weight)),
        )
        for some, part in zip(wide.split(columns, 1), weight.T.split(columns), strict=True):
            total.addmm_(some, part.float())
    total = total if bias is None else total + bias.detach()
    return total.to(x.dtype).view(*x.shape[:-1], -1)
