"""Checksums that say whether two models, or one model at two times, are the same."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def weights_checksum(network: nn.Module, skip: Collection[int] = ()) -> str:
    """Covers which adapters are on, and every weight whose id is not in `skip`.

    It costs one read of memory. Version counters would be quicker, but miss the common
    `weight.data[...] = 0`.
    """
    sums = [_sum_of_bits(weight) for weight in _weights(network, skip)]
    listed = torch.stack([total.to(sums[0].device) for total in sums]).tolist()
    # TransformerLens gives an unembedding that has no bias a bias of zeros.
    return digest([[total for total in listed if total], adapter_state(network)])


def adapter_state(network: nn.Module) -> str | None:
    """Which PEFT adapters are active, merged or disabled, if there are any."""
    layers = [vars(module) for module in network.modules() if "_active_adapter" in vars(module)]
    state = [[layer.get(name) for name in _ADAPTER_STATE] for layer in layers]
    return f"adapters {digest(state)}" if state else None


def same_values(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> bool:
    """Whether two sets of weights hold the same numbers, however they are cut and transposed."""

    def total(weights: Iterable[Tensor]) -> int:
        return sum(int(w.detach().view(_INTEGERS[w.itemsize]).sum()) for w in weights)

    return total(ours) == total(theirs)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _weights(network: nn.Module, skip: Collection[int]) -> Iterator[Tensor]:
    """Each weight once. Those that a `device_map` has offloaded are read from where they lie."""
    for path, weight in network.named_parameters():
        if id(weight) in skip:
            continue
        if weight.is_meta:
            owner, _, name = path.rpartition(".")
            hook = getattr(network.get_submodule(owner), "_hf_hook", None)
            if (offloaded := getattr(hook, "weights_map", None)) is not None:
                yield offloaded[name]
        else:
            yield weight.detach()


def _sum_of_bits(weight: Tensor) -> Tensor:
    """An integer sum is exact, so it is the same on any device and any number of threads."""
    raw = weight.reshape(-1).view(torch.uint8)
    if len(raw) % 8:
        return raw.sum()
    return (raw.clone() if raw.storage_offset() % 8 else raw).view(torch.int64).sum()
