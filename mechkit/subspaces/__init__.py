"""Learned subspaces: a few directions whose swap between two prompts swaps the answer."""

from mechkit.subspaces.fitted import Subspace
from mechkit.subspaces.search import subspace

__all__ = ["Subspace", "subspace"]
