"""How much of a model's work fits in the memory that is free."""

from collections import Counter
from collections.abc import Sequence
from math import ceil

import torch

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.engine.planner import Budget
from mechkit.hooks.request import Request
from mechkit.runtime.memory import free_memory

KEPT_WIDTHS = 3  # what a kept token is counted at in each layer, in widths of the residual
ON_A_GPU = Budget(batch_tokens=16384, kept_tokens=2**17, read_floats=2**28)
ON_A_CPU = Budget(batch_tokens=1024, kept_tokens=2**17, read_floats=2**25)


def budget_for(architecture: Architecture) -> Budget:
    """Limits taken from free memory, and no larger than what still gains speed."""
    if (device := architecture.device).type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = (torch.cuda.mem_get_info(device)[0] + spare) // 4
        most = ON_A_GPU
    else:
        room = min(free_memory() // 4, 2**30)
        most = ON_A_CPU
    residual = architecture.width("resid_post") * architecture.dtype.itemsize
    return Budget(
        batch_tokens=max(1, min(most.batch_tokens, room // (64 * residual))),
        kept_tokens=max(
            1, min(most.kept_tokens, room // (KEPT_WIDTHS * architecture.n_layers * residual))
        ),
        read_floats=min(most.read_floats, room // 4),
    )


def while_decoding(architecture: Architecture, requests: Sequence[Request], new: int) -> list[int]:
    """How many kept tokens each request counts as, when so many `new` ones follow it.

    Those hold only keys and values. So do a prompt's, but for one reading for all its copies.
    """
    width = architecture.width("resid_post")
    share = sum(architecture.widths.get(site, width) for site in "kv") / (KEPT_WIDTHS * width)
    shares = architecture.packable and not any(architecture.windows)
    starts = [request.start(len(request.tokens) - 1) for request in requests]
    copies = Counter(starts if shares and not any(r.has_whole for r in requests) else ())
    return [
        ceil(new * share + len(request.tokens) * min(1, share + 1 / (copies[start] or 1)))
        for request, start in zip(requests, starts, strict=True)
    ]
