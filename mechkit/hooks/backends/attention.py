"""The sites inside attention, on transformers' own modules."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mechkit.hooks.backends.names import child, linear_heads
from mechkit.hooks.backends.wiring import Point

_SEPARATE = (
    ("q_proj", "q_lin", "self.query"),
    ("k_proj", "k_lin", "self.key"),
    ("v_proj", "v_lin", "self.value"),
)
_FUSED = ("c_attn", "qkv_proj", "query_key_value", "Wqkv")
_DROPOUT = ("attn_dropout", "attention_dropout")
LATENT = (
    'Under latent attention all heads share "k", the rotary part of their keys, and "v", the '
    "latent that their values and the rest of their keys are made from."
)

Projections = tuple[Any, ...]  # the points of q, k and v, of which the last two may be None


@dataclass(frozen=True)
class Fused(Point):
    """One of q, k and v, which leave one projection in turn or, if `woven`, head by head."""

    part: int = 0
    heads: int = 0
    size: int = 0
    woven: bool = False

    def pick(self, x: Tensor) -> Tensor:
        return self._view(x).flatten(-2)

    def _view(self, x: Tensor) -> Tensor:
        """Its part of `x`, in the same memory, on two axes."""
        if self.woven:
            return x.unflatten(-1, (-1, self.size))[..., self.part :: 3, :]
        queries = self.heads * self.size
        ends = 0, queries, (x.shape[-1] + queries) // 2, x.shape[-1]
        return x[..., None, ends[self.part] : ends[self.part + 1]]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """What the projection gives, from its q, k and v."""
        heads = [part.unflatten(-1, (-1, self.size)) if self.woven else part for part in parts]
        return torch.cat(heads, dim=-1).flatten(parts[0].ndim - 1)

    def watch(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        def narrowed(x: Tensor) -> Tensor:
            if (new := change(old := self.pick(x))) is old:
                return x
            part = self._view(x := x.clone())
            part.copy_(new.view(part.shape))
            return x

        return super().watch(narrowed)


@dataclass(frozen=True)
class Columns(Fused):
    """The columns `start:stop` of a projection's output, or of each run of `size` in it."""

    start: int = 0
    stop: int | None = None

    def _view(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.size or x.shape[-1]))[..., self.start : self.stop]


def is_latent(attention: nn.Module | None) -> bool:
    """Whether all heads' keys and values come from one small vector, as in DeepSeek V3."""
    return hasattr(attention, "kv_a_proj_with_mqa")


def projections(attention: Any, heads: int, size: int) -> list[Projections]:
    """The ways in which q, k and v may leave this attention's projections."""
    if is_latent(attention):
        queries: Any = child(attention, ["q_b_proj", "q_proj"])
        shared, rank = attention.kv_a_proj_with_mqa, attention.kv_lora_rank
        return [(Point(queries), Columns(shared, start=rank), Columns(shared, stop=rank))]
    q, k, v = (child(attention, names) for names in _SEPARATE)
    if q is not None:
        # Gemma 4 borrows k and v from an earlier layer, or makes one projection serve as both.
        rest = (None, None) if k is None or v is None else (Point(k), Point(v))
        gated = getattr(q, "out_features", None) == 2 * heads * size  # as in Qwen3.5
        return [(Columns(q, size=2 * size, stop=size) if gated else Point(q), *rest)]
    if (fused := child(attention, _FUSED)) is None:
        return []
    return [
        tuple(Fused(fused, part=part, heads=heads, size=size, woven=woven) for part in range(3))
        for woven in (False, True)
    ]


def holds_values(v: Tensor, heads: Tensor, size: int, causal: bool) -> bool:
    """A first token attends to itself alone, so what its heads give is its own values."""
    if not causal or v.shape[-1] % size or heads.shape[-1] % v.shape[-1]:
        return False
    repeated = v[0].view(-1, size).repeat_interleave(heads.shape[-1] // v.shape[-1], dim=0)
    return bool((repeated.flatten() - heads[0]).norm() <= 0.05 * heads[0].norm())


@dataclass(frozen=True)
class Weights(Point):
    """The weights `[row, head, query, key]` of one layer, which alone leaves its fused kernel."""

    see: Callable[[Tensor, Tensor, dict[str, Any]], None] | None = None  # the kernel's arguments

    @contextmanager
    def watch(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        fused = self.module.config._attn_implementation != "eager"  # type: ignore[union-attr]
        with _attending([self.module], _attend, change=change, was_fused=fused, see=self.see):
            yield


def grouped(attentions: Iterable[Any]) -> AbstractContextManager[None]:
    """While each row has one new token, let the heads that share a key attend as its queries.

    Under a mask transformers would copy every key and value for each head, at every step.
    """
    sharing = [one for one in attentions if getattr(one, "num_key_value_groups", 1) > 1]
    kernels = ((one, weights(one)) for one in sharing if not is_latent(one))
    fused = [
        one
        for one, how in kernels
        if type(how) is Weights and one.config._attn_implementation == "sdpa"
    ]
    return _attending(fused, _attend_in_groups)


@contextmanager
def _attending(modules: Sequence[Any], kernel: Callable[..., Any], **notes: Any) -> Iterator[None]:
    """Each is given a config that names `kernel`. The model's own, which makes masks, stays."""
    from transformers import AttentionInterface

    AttentionInterface.register(name := f"mechkit{kernel.__name__}", kernel)
    usual = [module.config for module in modules]
    copies = {id(config): config for config in usual}
    for key, config in copies.items():
        copies[key] = copy.copy(config)
        vars(copies[key]).update({f"mechkit_{note}": value for note, value in notes.items()})
        copies[key]._attn_implementation_internal = name
    try:
        for module in modules:
            module.config = copies[id(module.config)]
        yield
    finally:
        for module, config in zip(modules, usual, strict=True):
            module.config = config


def _attend_in_groups(_: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    mask = rest[0] if rest else options.get("attention_mask")
    if mask is not None and mask.shape[1] > 1:  # one for each head
        mask = mask.unflatten(1, (k.shape[1], -1)).flatten(2, 3)
    output = nn.functional.scaled_dot_product_attention(
        q.reshape(*k.shape[:2], -1, q.shape[-1]),
        k,
        v,
        attn_mask=None if mask is None else mask[..., : k.shape[2]],
        scale=options.get("scaling"),
    )
    return output.reshape(len(q), 1, q.shape[1], -1), None


def weights(attention: Any) -> Point | None:
    """Where the weights pass: through transformers' interface or, in older code, a dropout."""
    if attention is None or linear_heads(attention, keys=True):
        return None
    inner = child(attention, ["self"]) or attention
    kernel = getattr(getattr(inner, "config", None), "_attn_implementation", None)
    if hasattr(sys.modules[type(inner).__module__], "eager_attention_forward"):
        # Other kernels are given masks in forms of their own.
        return Weights(inner) if kernel in ("eager", "sdpa") else None
    return Point(dropout) if (dropout := child(inner, _DROPOUT)) else None


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    """The architecture's own eager attention, with its weights sent through the change.

    A fused kernel keeps its scores in float32. In half precision they can overflow, as Pythia's do.
    """
    mask, dtype = rest[0] if rest else options.pop("attention_mask", None), v.dtype
    if module.config.mechkit_see:
        module.config.mechkit_see(q, k, options)
    if module.config.mechkit_was_fused and dtype.itemsize < 4:
        q, k, v = q.float(), k.float(), v.float()
        if mask is not None and mask.dtype == dtype:
            mask = mask.float().masked_fill(
                mask <= torch.finfo(dtype).min, torch.finfo(q.dtype).min
            )
    if mask is None and getattr(module, "is_causal", True):  # which sdpa is told by a flag
        shape = (1, 1, q.shape[2], k.shape[2])
        mask = q.new_ones(shape, dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    output, exact = eager(module, q, k, v, mask, *rest[1:], **options)
    if (new := module.config.mechkit_change(old := exact.to(dtype))) is not old:
        values = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
        output = (new.to(v.dtype) @ values).transpose(1, 2).contiguous()
    return output.to(dtype), new
