"""What the explorer shows of one head, beside its patch: where it looks, and what it writes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mechkit.data.spelling import Speller
from mechkit.figures.text import visible
from mechkit.inspection.attention import read_patterns
from mechkit.inspection.shares import LogitQuery, Part, direct_shares
from mechkit.messages import MechkitError
from mechkit.patching.cell_effects import CellEffects
from mechkit.results.text import cell_text


def explained(patch_map: CellEffects, entry: Sequence[int | str], index: int) -> dict[str, Any]:
    """On each prompt of one pair. Empty where the cell is no head, or is a shared key or value."""
    live, cell = patch_map._live, patch_map.grid.cells(entry)[0]
    named = dict(zip(patch_map.grid.axes, entry, strict=True))
    if "head" not in named or "head" not in live.model.sites:
        return {}
    if len({len(live.model.head_columns(site, cell.layer)) for site in (cell.site, "head")}) > 1:
        return {}
    pair, layer, head = live.pairs.pairs[index], int(named["layer"]), int(named["head"])
    query = [*pair.positions(named.get("position", "last"))][-1:]
    runs = {"clean": (live.models[0], pair.clean, pair.clean_writes, query)}
    if live.setup.corruption in ("pair", "resample"):
        there = [pair.matched[position] for position in query if position in pair.matched]
        runs["corrupt"] = live.models[1], pair.corrupt, pair.corrupt_writes, there
    shown = []
    for name, (model, prompt, writes, at) in runs.items():
        detail: dict[str, Any] = {"name": name, "share": "not known for this model"}
        with suppress(MechkitError):
            parts, shares, total = direct_shares(
                model, [LogitQuery.of(pair.example, prompt, writes)]
            )
            share = shares[0, parts.index(Part("head", layer, head))]
            measure = "logit difference" if pair.example.wrongs else "logit"
            detail["share"] = f"{cell_text(share)} of a {measure} of {cell_text(total[0])}"
        if at and "pattern" in model.sites and layer in model.layers_of("pattern"):
            (pattern,) = read_patterns(model, [(prompt.stem, writes)], [layer])
            detail["weights"] = np.round(pattern[0, head, at[0]].astype(float), 3).tolist()
            detail |= {
                "tokens": list(map(visible, Speller(model.tokenizer)(prompt.stem))),
                "query": at[0],
            }
        shown.append(detail)
    return {"name": f"{layer}.{head}", "pair": index, "runs": shown}
