"""Checksums of a model's weights and settings. Integers are exact, so any machine agrees."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from mechkit.hooks.backends.wiring import modules_of

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Settings that say where a model came from or what it returns, and not what it computes.
_BOOKKEEPING = (
    *("_", "architectures", "transformers_version", "dtype", "use_cache", "return_dict"),
    *("output_", "pad_token_id", "bos_token_id", "id2label", "label2id", "auto_map"),
)
_LANES = 4093  # a prime, so that no two rows of a matrix begin in the same lane
_DEPTH = 16  # words that a lane adds up at once: the most that memory still streams at full speed
_BUNDLE, _CPU_BUNDLE = 2**27, 2**20  # bytes of weights that are copied to be folded together
_ODD = -0x61C8864680B583EB  # the golden ratio in 64 bits


def checksums(network: nn.Module, skip: Collection[int] = ()) -> dict[str, str]:
    """Two checksums over which adapters are on, and every weight whose id is not in `skip`.

    `checksum` depends on where each value lies, and covers saved buffers and packed weights too.
    `weights` is the plain sum of the parameters, which is all that older files hold. Both cost one
    read of memory. Version counters would be quicker, but miss the common `weight.data[...] = 0`.
    """
    parameters = _folded(_parameters(network, skip))
    others = _folded(_other_weights(network))
    adapters = adapter_state(network)
    # TransformerLens gives an unembedding that has no bias a bias of zeros.
    return {
        "weights": digest([[total for total, _ in parameters if total], adapters]),
        "checksum": digest([[mixed for _, mixed in parameters + others if mixed], adapters]),
    }


def tensor_checksums(tensors: Iterable[Tensor]) -> list[int]:
    return [mixed for _, mixed in _folded(tensors)]


def config_checksum(config: Any) -> str:
    """Covers each setting of a transformers config that may move a number."""

    def kept(value: Any) -> Any:
        if not isinstance(value, dict):
            return sorted(map(str, value)) if isinstance(value, set) else value
        return {str(k): kept(v) for k, v in value.items() if not str(k).startswith(_BOOKKEEPING)}

    return digest(kept(config.to_dict()))


def attributes(network: nn.Module) -> list[Any]:
    """The plain settings and unsaved buffers of each module, to compare within one process."""
    settings = [
        (name, value)
        for module in modules_of(network)
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and name != "training"
    ]
    unsaved = (
        buffer
        for module in modules_of(network)
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None and not buffer.is_meta
    )
    return [settings, _folded(unsaved)]


def adapter_state(network: nn.Module) -> str | None:
    """Which PEFT adapters are active, merged or disabled, if there are any."""
    layers = [vars(module) for module in modules_of(network) if "_active_adapter" in vars(module)]
    state = [[layer.get(name) for name in _ADAPTER_STATE] for layer in layers]
    return f"adapters {digest(state)}" if state else None


def same_values(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> bool:
    """Whether two sets of weights hold the same numbers, however they are cut and transposed."""

    def total(weights: Iterable[Tensor]) -> int:
        return sum(int(w.detach().view(_INTEGERS[w.itemsize]).sum()) for w in weights)

    return total(ours) == total(theirs)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _parameters(network: nn.Module, skip: Collection[int]) -> Iterator[Tensor]:
    for path, weight in network.named_parameters():
        if id(weight) not in skip and not weight.is_meta:
            yield weight
        elif id(weight) not in skip:
            owner, _, name = path.rpartition(".")
            yield from _fetched(network.get_submodule(owner), name, weight)


def _other_weights(network: nn.Module) -> Iterator[Tensor]:
    """GPTQ and AWQ keep their weights in buffers, and MXFP4 in the tensors of Triton's kernels.

    Unsaved buffers, such as rotary frequencies, are left out: each machine rounds them its own way.
    """
    for module in modules_of(network):
        if type(module).__module__.startswith("transformer_lens."):
            continue  # a bridge's own buffers are masks, which its checkpoint does not have
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield from _fetched(module, name, buffer)
        for value in vars(module).values():
            if "triton_kernels" in type(value).__module__:
                packed = getattr(getattr(value, "weight_scale", value), "storage", None)
                if packed is not None:
                    yield packed.data


def _fetched(module: nn.Module, name: str, weight: Tensor) -> Iterator[Tensor]:
    """A weight that a `device_map` has offloaded is read from where it lies."""
    if not weight.is_meta:
        yield weight
    elif (held := getattr(getattr(module, "_hf_hook", None), "weights_map", None)) is not None:
        yield held[name]


def _folded(weights: Iterable[Tensor]) -> list[list[int]]:
    """Tensors of one shape are folded together, since each operation costs a device a launch."""
    waiting: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    order: list[int] = []
    sums: list[Tensor] = []

    def fold(alike: dict[int, Tensor]) -> None:
        first, *others = alike.values()
        sums.append(_fold(torch.stack([first, *others]) if others else first[None]))
        order.extend(alike)
        alike.clear()

    with torch.no_grad():
        for number, weight in enumerate(weights):
            if type(weight) not in (Tensor, nn.Parameter):  # quantized, in a class of its own
                fold({number: weight.detach()})
                continue
            (alike := waiting[weight.shape, weight.dtype, weight.device])[number] = weight
            if (len(alike) + 1) * weight.nbytes > (_CPU_BUNDLE if weight.is_cpu else _BUNDLE):
                fold(alike)
        for alike in filter(None, waiting.values()):
            fold(alike)
    found = torch.cat([some.to(sums[0].device) for some in sums]).tolist() if sums else []
    return [pair for _, pair in sorted(zip(order, found, strict=True))]


def _fold(weights: Tensor) -> Int[Tensor, "weight 2"]:
    """For each of a stack, the sum of its bits, and a sum in which a word counts by its place."""
    raw = weights.reshape(len(weights), -1).contiguous().view(torch.uint8)
    if raw.shape[1] % 8 or not raw.numel():
        words = raw.long()
    else:
        flat = raw.flatten()
        words = (
            (flat.clone() if flat.storage_offset() % 8 else flat)
            .view(torch.int64)
            .view(len(raw), -1)
        )
    if (count := words.shape[1]) <= _LANES:
        total, lanes = words.sum(1), words
    else:
        whole = count - count % (_DEPTH * _LANES)
        rest = nn.functional.pad(words[:, whole:], (0, -count % _LANES)).unflatten(1, (-1, _LANES))
        slabs = words[:, :whole].unflatten(1, (-1, _DEPTH, _LANES)).sum(2)
        slabs = torch.cat([slabs, rest.sum(1, keepdim=True)], dim=1)
        total, odd = slabs.sum((1, 2)), torch.arange(1, 2 * slabs.shape[1], 2, device=slabs.device)
        lanes = slabs.mul_(odd[:, None]).sum(1)
    mixed = lanes * _multipliers(lanes.device)[: lanes.shape[1]]
    # Without the shift, two flips of a word's top bit, which is a float's sign, would cancel.
    return torch.stack([total, (mixed ^ (mixed >> 29)).sum(1)], dim=1)


@cache
def _multipliers(device: torch.device) -> Tensor:
    return (2 * torch.arange(_LANES, device=device) + 1) * _ODD
