"""Where a change lives: by swapping each part's output, and by the weights themselves."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechkit.data.corpus import Window
from mechkit.diffing.predictions import divergences, finals
from mechkit.hooks import HookedModel
from mechkit.hooks.request import Activation, Put, Request, Write
from mechkit.hooks.variants import weight_changes
from mechkit.runtime.progress import progress

HIGHEST_RANK = 64  # that is looked for
RANK_HOLDS = 0.99  # of a change's squared norm


def swaps(base: HookedModel, tuned: HookedModel, windows: Sequence[Window]) -> pd.DataFrame:
    """The share of the KL that the embedding, and each layer's attention and MLP, restores."""
    sites = [site for site in ("attn_out", "mlp_out") if site in base.sites]
    spots = [("resid_pre", 0), *((site, n) for n in range(base.n_layers) for site in sites)]
    runs: list[list[Tensor]] = [[] for _ in range(len(spots) + 1)]
    with progress("Swapping", len(windows)) as advance:
        for window in windows:
            every = tuple(range(len(window.tokens)))
            reads = tuple(Activation(site, (layer,), every) for site, layer in spots)
            (theirs,), (ours,) = (
                m.run([Request(window.tokens, (), reads)], remember=m is base)
                for m in (tuned, base)
            )
            writes = [
                () if torch.equal(new, old) else (Write(*spot, every, Put(new[0])),)
                for spot, new, old in zip(spots, theirs, ours, strict=True)
            ]
            found = finals(base, [window] * (len(spots) + 1), [(), *writes])
            for parts, x in zip(runs, found.chunk(len(runs)), strict=True):
                parts.append(x)
            advance(1)
    joined = list(map(torch.cat, runs))
    moved = [0, *(n for n, x in enumerate(joined) if not torch.equal(x, joined[0]))]
    left = divergences(tuned, finals(tuned, windows), base, [joined[n] for n in moved]).sum(1)
    restored = np.zeros(len(runs))
    restored[moved] = 1 - left / left[0]
    names = ["embedding" if site == "resid_pre" else site for site, _ in spots]
    return pd.DataFrame(
        {"layer": [layer for _, layer in spots], "site": names, "restored": restored[1:]}
    )


def matrices(base: HookedModel, tuned: HookedModel) -> pd.DataFrame:
    """Each weight that differs: its layer, the `norm` of the change, its `share` of the weight's,
    and its `rank`, which is missing where 64 directions hold under 99% of it.
    """
    rows = []
    for name, change, old in weight_changes(tuned, base):
        if norm := float(change.norm()):
            layer = re.search(r"\.(\d+)\.", name)
            share = norm / (float(old.float().norm()) or np.nan)
            rows.append((name, layer and int(layer[1]), norm, share, _rank(change)))
    table = pd.DataFrame(rows, columns=["weight", "layer", "norm", "share", "rank"])
    return table.astype({"layer": "Int64", "rank": "Int64"})


def _rank(change: Tensor) -> int | None:
    if change.ndim != 2:
        return None
    with torch.random.fork_rng([change.device] if change.is_cuda else []):
        torch.manual_seed(0)
        values = torch.svd_lowrank(change, min(HIGHEST_RANK, *change.shape))[1]
    enough = values.square().cumsum(0) >= RANK_HOLDS * change.square().sum()
    return int((~enough).sum()) + 1 if enough.any() else None
