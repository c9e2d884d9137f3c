"""Linear layers on oneDNN, on the machines where that is quicker than torch's default.

torch multiplies float32 matrices with MKL, which lays a weight out anew at every call, and leaves
AVX-512 unused on some processors. oneDNN ships in the same wheel, keeps full precision, and does
neither. Its public doors, `to_mkldnn` and a 1x1 convolution, copy GPT-2's weights at every call and
lose the gain, so private operators are used.
"""

import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from math import inf, pi, sqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechkit.runtime import widening
from mechkit.runtime.memory import free_memory
from mechkit.runtime.products import LinearCall, WithGradient

SMALLEST_WEIGHT = 2**16  # below this, calling oneDNN costs more than it saves
CLEAR_GAIN = 1.05  # a near tie keeps the default, so that two processes seldom choose differently
MOST_PACKED = 2**30  # bytes
_PRODUCTS = frozenset([nn.functional.linear, torch.addmm, Tensor.matmul])

Packed = dict[tuple[Tensor, bool], Tensor]  # copies of weights in the kernel's own layout


def quick_products(
    device: torch.device,
    packed: Packed | None = None,
    dtype: torch.dtype = torch.float32,
    width: float = inf,
) -> AbstractContextManager[Any]:
    """A context in which linear layers take the quickest kernel, and their weights no gradient.

    Whoever gives `packed` must empty it when a weight changes. `width` is that of the residual.
    """
    if device.type == "cpu" and dtype.itemsize == 2 and widening.is_quicker(dtype):
        return widening.Widened()
    wide = 4 * width**2 >= SMALLEST_WEIGHT  # as its MLP's weights are
    return _OnOneDNN(packed) if wide and takes_onednn(device) else nullcontext()


def quick_gelu(x: Tensor) -> Tensor:
    """GELU by its tanh formula. On a CPU a sigmoid, which is the same curve, is far quicker."""
    if not _is_dense_float32(x) or x.requires_grad:
        return nn.functional.gelu(x, approximate="tanh")
    slope = x.new_tensor(sqrt(8 / pi))
    return slope.addcmul(x, x, value=0.044715 * sqrt(8 / pi)).mul_(x).sigmoid_().mul_(x)


def likeliest(logits: Tensor) -> Tensor:
    """`logits.argmax(-1)`. On a CPU, numpy's has vector instructions and torch's has none."""
    if _is_dense_float32(logits):
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


def has_room(packed: Packed, nbytes: int) -> bool:
    """Whether a copy of one more weight may be kept."""
    held = nbytes + sum(4 * weight.numel() for weight, _ in packed)
    return held <= min(MOST_PACKED, free_memory() // 4)


def takes_onednn(device: torch.device) -> bool:
    allowed = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return device.type == "cpu" and allowed and _onednn_is_quicker()


def precision(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """How finely matrices are multiplied, which autocast and TF32 make coarser than `dtype`."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    if dtype != torch.float32:
        return dtype
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    coarser = {"tf32": torch.float16, "bf16": torch.bfloat16}  # TF32 has float16's ten bits
    return coarser.get(backend.matmul.fp32_precision, dtype)


@cache
def _onednn_is_quicker() -> bool:
    """Timed once for each process, in a few hundredths of a second."""
    if not all(
        hasattr(torch.ops.mkldnn, op) for op in ("_linear_pointwise", "_reorder_linear_weight")
    ):
        return False
    weight = torch.ones(768, 768, dtype=torch.float32, device="cpu")
    # Weights that there is no room to lay out go to it as they are, which must not cost much.
    return _gain(32, weight, _in_layout(weight)) > CLEAR_GAIN and _gain(256, weight, weight) > 0.85


def _gain(rows: int, weight: Tensor, given: Tensor) -> float:
    """How many times quicker oneDNN is with the weight in the form that it is `given`."""
    x = weight[:rows]
    kernels = partial(nn.functional.linear, x, weight), partial(_product, x, given, None)
    turns = [[timeit.timeit(kernel, number=1) for kernel in kernels] for _ in range(10)]
    usual, ours = map(min, zip(*turns, strict=True))
    return usual / ours


def _in_layout(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OnOneDNN(TorchFunctionMode):
    def __init__(self, packed: Packed | None) -> None:
        super().__init__()
        self._packed = packed

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _PRODUCTS:  # every operation of the model comes by here
            return func(*args, **kwargs) if kwargs else func(*args)
        if call := LinearCall.of(func, args, kwargs):
            x, weight, bias, turned = call
            fixed = all(tensor is None or tensor.grad_fn is None for tensor in (weight, bias))
            if fixed and _suits(x, weight.T if turned else weight, bias):
                bias = None if bias is None else bias.detach()
                product = partial(_product, weight=self._laid_out(weight, turned), bias=bias)
                if not call.needs_gradient:
                    return product(x)
                return WithGradient.apply(
                    x, product, lambda dy: _product(dy, self._laid_out(weight, not turned), None)
                )
        elif func is Tensor.matmul and args[1].ndim == 2:
            x, weight = args[0], args[1].T
            if not (x.requires_grad or weight.requires_grad) and _suits(x, weight, None):
                return _product(x, weight, None)
        return func(*args, **kwargs or {})

    def _laid_out(self, weight: Tensor, turned: bool) -> Tensor:
        """Unless it is handed its own layout, the kernel makes that anew at every call."""
        packed, key = self._packed, (weight, turned)
        if packed is not None and key in packed:
            return packed[key]
        plain = weight.detach().T if turned else weight.detach()
        if packed is None or type(weight) is not nn.Parameter:
            return plain
        if not has_room(packed, weight.nbytes):
            return plain
        packed[key] = _in_layout(plain)
        return packed[key]


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        all(map(_is_dense_float32, [x, weight] if bias is None else [x, weight, bias]))
        and x.ndim >= weight.ndim == 2
        and x.numel() > 0
        and weight.numel() >= SMALLEST_WEIGHT
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def _is_dense_float32(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.is_cpu and tensor.dtype == torch.float32
