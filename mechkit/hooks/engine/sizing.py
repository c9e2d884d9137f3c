"""How much of a model's work fits in the memory that is free."""

from math import ceil

import torch

from mechkit.hooks.backends.anatomy import Anatomy
from mechkit.hooks.engine.planner import Budget
from mechkit.hooks.engine.room import free_memory

KEPT_WIDTHS = 3  # what a kept token is counted at in each layer, in widths of the residual


def budget_for(anatomy: Anatomy) -> Budget:
    """Limits taken from free memory, and no larger than what still gains speed."""
    if (device := anatomy.device).type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = (torch.cuda.mem_get_info(device)[0] + spare) // 4
        batch_tokens, read_floats = 16384, 2**28
    else:
        room = min(free_memory() // 4, 2**30)
        batch_tokens, read_floats = 1024, 2**25
    residual = anatomy.width("resid_post") * anatomy.dtype.itemsize
    return Budget(
        batch_tokens=max(1, min(batch_tokens, room // (64 * residual))),
        kept_tokens=max(1, min(2**17, room // (KEPT_WIDTHS * anatomy.n_layers * residual))),
        read_floats=min(read_floats, room // 4),
    )


def as_kept(anatomy: Anatomy, generated: int) -> int:
    """How many kept tokens some generated ones count as, since they hold only keys and values."""
    width = anatomy.width("resid_post")
    held = sum(anatomy.widths.get(site, width) for site in "kv")
    return ceil(generated * held / (KEPT_WIDTHS * width))
