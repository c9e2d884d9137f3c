"""Capture activations, in memory or in one HDF5 file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mechkit.cache.activations import Activations
from mechkit.cache.file import open_cache
from mechkit.cache.layout import CellKey

if TYPE_CHECKING:
    from mechkit.cache.capturing import capture
    from mechkit.cache.workers import model_pool

__all__ = ["Activations", "Cell", "CellKey", "capture", "model_pool", "open_cache"]

Cell = CellKey  # its released name; `mechkit.patching.Cell` is another thing

# These need torch, which reading a cache does not.
_HOMES = {"capture": "capturing", "model_pool": "workers"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
