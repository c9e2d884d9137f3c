"""The one door to the model. No other package calls a model or sets a hook."""

from mechkit.hooks.binding import Edits, as_edits, bind, check_edits, edit_positions
from mechkit.hooks.directed_edits import Add, Clamp, Erase, ProjectOut, Replace
from mechkit.hooks.edits import DirectedEdit, Edit
from mechkit.hooks.loading import load, load_tokenizer
from mechkit.hooks.model import HookedModel
from mechkit.hooks.site_edits import Apply, Scale, SiteEdit, Zero

__all__ = [
    "Add",
    "Apply",
    "Clamp",
    "DirectedEdit",
    "Edit",
    "Edits",
    "Erase",
    "HookedModel",
    "ProjectOut",
    "Replace",
    "Scale",
    "SiteEdit",
    "Zero",
    "as_edits",
    "bind",
    "check_edits",
    "edit_positions",
    "load",
    "load_tokenizer",
]
