"""The one door to the model. No other package calls a model or sets a hook."""

from mechkit.hooks.edits import (
    Add,
    Clamp,
    Edit,
    Edits,
    Erase,
    ProjectOut,
    Replace,
    as_edits,
    bind,
    check_edits,
    edit_positions,
)
from mechkit.hooks.loading import load
from mechkit.hooks.model import HookedModel

__all__ = [
    "Add",
    "Clamp",
    "Edit",
    "Edits",
    "Erase",
    "HookedModel",
    "ProjectOut",
    "Replace",
    "as_edits",
    "bind",
    "check_edits",
    "edit_positions",
    "load",
]
