"""Linear layers on oneDNN, on the processors where that is quicker than torch's default.

torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN
ships in the same wheel, keeps full precision, and uses it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SMALLEST_WEIGHT = 2**16  # below this, calling oneDNN costs more than it saves


def quick_products(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which linear layers take the quickest kernel. oneDNN's has no gradient."""
    wanted = device.type == "cpu" and torch.backends.mkldnn.enabled and _onednn_is_quicker()
    usual = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    return _OnOneDNN() if wanted and not usual else nullcontext()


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
    processor = torch.cpu.get_capabilities()
    wide_amd = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    return wide_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _OnOneDNN(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (nn.functional.linear, torch.addmm) and len(args) == 3 and not kwargs:
            # GPT-2's layers call addmm, and hold their weights the other way round.
            x, weight, bias = (args[1], args[2].T, args[0]) if func is torch.addmm else args
            if _suits(x, weight, bias):
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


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
