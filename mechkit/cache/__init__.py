"""Capture activations, in memory or in one HDF5 file."""

from mechkit.cache.activations import Activations, Cell

__all__ = ["Activations", "Cell"]
