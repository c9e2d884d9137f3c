"""Checksums that say whether two models, or one model at two times, are the same."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def weights_checksum(network: nn.Module) -> str:
    """Covers every weight and which adapters are on, at the speed of one read of memory.

    Version counters would be quicker, but miss the common `weight.data[...] = 0`.
    """
    weights = [weight.detach() for weight in network.parameters() if not weight.is_meta]
    sums = [_sum_of_bits(weight) for weight in weights]
    adapters = [
        [vars(module).get(name) for name in _ADAPTER_STATE]
        for module in network.modules()
        if "_active_adapter" in vars(module)
    ]
    return digest([torch.stack([s.to(sums[0].device) for s in sums]).tolist(), adapters])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _sum_of_bits(weight: Tensor) -> Tensor:
    """An integer sum is exact, so it is the same on any device and any number of threads."""
    raw = weight.reshape(-1).view(torch.uint8)
    whole = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
    return (raw.view(torch.int64) if whole else raw).sum()
