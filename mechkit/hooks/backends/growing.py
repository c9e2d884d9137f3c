"""A key-value cache that grows in place. transformers' own copies itself whole for each token."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

MOST_SPARE = 64  # tokens


def growing_cache(length: int) -> DynamicCache:
    """For up to so many tokens. It keeps every key, whatever window the model's config names."""
    cache: Any = DynamicCache()
    cache.layer_class_to_replicate = partial(_Layer, length)
    return cache


class _Layer(DynamicLayer):
    """`keys` and `values` are the filled starts of longer buffers, until someone replaces them."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self._buffers: dict[str, Tensor] = {}

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.get_seq_length():
            return super().update(keys, values, *args, **kwargs)
        return self._append("keys", keys), self._append("values", values)

    def _append(self, name: str, new: Tensor) -> Tensor:
        held = getattr(self, name)
        rows, heads, start, size = held.shape
        end, buffer = start + new.shape[2], self._buffers.get(name, held)
        if buffer.data_ptr() != held.data_ptr() or buffer.shape[2] < end:
            room = max(end, min(self._length, end + MOST_SPARE))
            buffer = self._buffers[name] = held.new_empty(rows, heads, room, size)
            buffer[:, :, :start] = held
        buffer[:, :, start:end] = new
        setattr(self, name, filled := buffer[:, :, :end])
        return filled

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._buffers.clear()
