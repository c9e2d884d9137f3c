"""Activation patching: which cells carry the difference between a clean and a corrupted run."""

from mechkit.data.tasks import ioi
from mechkit.patching.concordance import Agreement, agreement
from mechkit.patching.patch_map import PatchMap
from mechkit.patching.single import Patch
from mechkit.patching.trial import Cell
from mechkit.patching.verbs import patch, patch_cells

__all__ = ["Agreement", "Cell", "Patch", "PatchMap", "agreement", "ioi", "patch", "patch_cells"]
