"""A short trial run, boiled down to a few numbers. It shows changes that no checksum can list."""

import platform
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.checksums import digest
from mechkit.hooks.backends.wiring import Point, evaluating, swapped
from mechkit.runtime.kernels import precision, quick_products, takes_onednn

# Stored descriptions hold sketches that were made with these, so they never change.
TOKENS = (262, 318, 1757, 284, 5335, 13, 383, 3797)
LOGITS = 256
SKETCH = 8

TRANSFORMERS = version("transformers")


def trial(architecture: Architecture, tokens: Sequence[int] = TOKENS) -> dict[str, Any]:
    """Sketches of the last residual and of some logits, which `behave_alike` compares."""
    seen = []

    def note(x: Tensor) -> Tensor:
        # The first token's residual is many times the others', and would drown them.
        seen.append(_sketch(x.flatten(0, -2)[min(1, len(tokens) - 1) :]))
        return x

    with ExitStack() as stack, evaluating(architecture.network), torch.no_grad():
        stack.enter_context(
            quick_products(architecture.device, width=architecture.widths["resid_post"])
        )
        stack.enter_context(Point(architecture.blocks[-1]).watch(note))
        if (head := architecture.unembedding) is not None:
            stack.enter_context(Point(head, "input").watch(lambda x: x[:, -1:]))
        if type(head) is nn.Linear and not head.weight.is_meta and "forward" not in vars(head):
            bias = None if head.bias is None else head.bias[:LOGITS]
            few = head.weight[:LOGITS]
            stack.enter_context(swapped(head, lambda x: nn.functional.linear(x, few, bias)))
        output = architecture.forward(
            torch.tensor([tokens[: architecture.context]], device="cpu") % architecture.vocab
        )
    if head is not None:
        seen.append(_sketch(output.logits[0, -1, :LOGITS]))
    dtype = str(precision(architecture.device, architecture.dtype)).removeprefix("torch.")
    return {"sketches": seen, "precision": dtype, "machine": _machine(architecture, dtype)}


def _sketch(values: Tensor) -> list[float]:
    """The length, and sums under random signs: two sketches lie as far apart as their vectors."""
    flat = values.flatten().to("cpu", torch.float32).nan_to_num().numpy().astype(np.float64)
    signs = np.random.RandomState(0).choice((-1.0, 1.0), len(flat))  # its stream is frozen
    sums = np.bincount(np.arange(len(flat)) % SKETCH, flat * signs, SKETCH)
    return [float(f"{value:.7g}") for value in (np.linalg.norm(flat), *sums)]


def _machine(architecture: Architecture, own_precision: str) -> str:
    """All that decides how a run is rounded."""
    device = architecture.device
    processor = [
        platform.node(),
        torch.backends.cpu.get_cpu_capability(),
        torch.get_num_threads(),
        takes_onednn(device),
    ]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    kernels = [
        getattr(architecture.config, f"_{part}_implementation", None)
        for part in ("attn", "experts")
    ]
    placed = getattr(architecture.network, "hf_device_map", None)
    software = [torch.__version__, TRANSFORMERS, architecture.backend]
    return digest([device.type, hardware, placed, software, kernels, own_precision])
