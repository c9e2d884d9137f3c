"""A key-value cache that grows in place. transformers' own copies itself whole for each token."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

SPARE = 16  # tokens


def growing_cache() -> DynamicCache:
    """It keeps every key, whatever window the model's config names."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = _Layer
    return cache


class _Layer(DynamicLayer):
    """`keys` and `values` are the filled starts of longer buffers, until someone replaces them."""

    def __init__(self) -> None:
        super().__init__()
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
            buffer = self._buffers[name] = held.new_empty(rows, heads, end + SPARE, size)
            buffer[:, :, :start] = held
        buffer[:, :, start:end] = new
        setattr(self, name, filled := buffer[:, :, :end])
        return filled

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._buffers.clear()
