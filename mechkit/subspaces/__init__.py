"""Learned subspaces: a few directions whose swap between two prompts swaps the answer."""

from mechkit.subspaces.aligning import subspace
from mechkit.subspaces.fitted import Subspace

__all__ = ["Subspace", "subspace"]
