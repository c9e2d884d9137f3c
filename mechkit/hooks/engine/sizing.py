"""How much of a model's work fits in the memory that is free."""

from collections import Counter
from collections.abc import Sequence
from math import ceil

import torch

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.decoding import Decoding
from mechkit.hooks.engine.planner import Budget
from mechkit.hooks.request import Request
from mechkit.runtime.memory import free_memory

KEPT_WIDTHS = 3  # what a kept token is counted at in each layer, in widths of the residual
GREEDY_LOGITS, SAMPLED_LOGITS = 2, 8  # the copies of a row's logits that choosing a token holds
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


def while_decoding(
    architecture: Architecture, requests: Sequence[Request], decoding: Decoding, *, cached: bool
) -> list[int]:
    """How many kept tokens each request counts as, with its reply and its logits.

    In a cache a reply's tokens hold only keys and values. So do a prompt's, but for one reading for
    all its copies.
    """
    width, new = architecture.width("resid_post"), decoding.max_new_tokens
    token_bytes = KEPT_WIDTHS * architecture.n_layers * width * architecture.dtype.itemsize
    copies_of_logits = SAMPLED_LOGITS if decoding.temperature else GREEDY_LOGITS
    logits = copies_of_logits * 4 * architecture.vocab / token_bytes
    if not cached:
        return [ceil(logits + new + len(request.tokens)) for request in requests]
    share = sum(architecture.widths.get(site, width) for site in "kv") / (KEPT_WIDTHS * width)
    shares = architecture.packable and not any(architecture.windows)
    starts = [request.start(len(request.tokens) - 1) for request in requests]
    copies = Counter(starts if shares and not any(r.has_whole for r in requests) else ())
    return [
        ceil(logits + new * share + len(r.tokens) * min(1, share + 1 / (copies[start] or 1)))
        for r, start in zip(requests, starts, strict=True)
    ]
