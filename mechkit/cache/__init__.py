"""Capture activations, in memory or in one HDF5 file."""

from mechkit.cache.activations import Activations
from mechkit.cache.file import open_cache
from mechkit.cache.layout import Cell

__all__ = ["Activations", "Cell", "open_cache"]
