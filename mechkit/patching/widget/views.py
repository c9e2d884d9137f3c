"""What the explorer's page draws, as plain data. Every number is formatted here, once."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from mechkit.figures.scales import MISSING, colour_scales, tick_texts
from mechkit.figures.text import visible, visible_token
from mechkit.hooks.sites import HEAD_SITES
from mechkit.interchange import captions
from mechkit.interchange.effects import as_shown
from mechkit.interchange.grid import BY
from mechkit.interchange.patcher import Patcher
from mechkit.metrics.built_in import METRICS
from mechkit.patching.cell_effects import CellEffects
from mechkit.patching.patch_cells import MISMATCHED, Patch
from mechkit.patching.widget.editor import ROWS_SHOWN, other_prompts
from mechkit.results import Heatmap
from mechkit.results.text import cell_text

COLUMN = "pair: "  # in the menu of corruptions, before the name of a column of corrupted prompts
SCALE = (
    "A pair's effect is over the mean gap of all pairs, so that they average to the map's. "
    "The last column is its change over its own gap, where 1 is all of it."
)

Entry = Sequence[int | str]


def settings(patch_map: CellEffects) -> dict[str, str]:
    """What the page can switch."""
    made = patch_map.manifest
    return {
        "site": made["site"],
        "by": made["by"],
        "metric": patch_map.metric,
        "mode": made["mode"],
        "corruption": COLUMN + made["corrupt"]
        if made["corruption"] == "pair"
        else made["corruption"],
    }


def whole(patch_map: CellEffects) -> dict[str, Any]:
    """The map, its controls and its prompts."""
    chart = patch_map.chart()
    (panel,) = chart.panels
    assert isinstance(panel, Heatmap)
    scale = colour_scales([panel])[panel]
    palette = colormaps[scale.scheme].with_extremes(bad=MISSING)
    shares = (panel.values.ravel() - scale.low) / (scale.high - scale.low)
    cells = zip(
        patch_map.grid.entries(),
        as_shown(patch_map.table).to_dict("records"),
        palette(shares),
        np.ravel(np.asarray(panel.marks)).tolist(),
        strict=True,
    )
    unit = captions.unit(patch_map.metric, patch_map.raw_because)
    live = patch_map._live if patch_map._patcher else None  # the first click is then quick too
    return {
        "title": panel.title,
        "caption": chart.caption,
        "x": {"title": panel.x.title, "ticks": tick_texts(panel.x)},
        "y": {"title": panel.y.title, "ticks": tick_texts(panel.y)},
        "scale": {
            "label": scale.label,
            "ends": [f"{scale.low:g}", f"{scale.high:g}"],
            "colours": [to_hex(colour) for colour in palette(np.linspace(0, 1, 11))],
        },
        "cells": [
            {"entry": entry, "colour": to_hex(colour), "marked": marked, "hover": _hover(row, unit)}
            for entry, row, colour, marked in cells
        ],
        "settings": settings(patch_map),
        "choices": _choices(patch_map, live),
    }


def live_patch(patch_map: CellEffects, entries: Sequence[Entry], patch: Patch) -> dict[str, Any]:
    """A patch that has just been run."""
    effect, low, high, mismatched = patch._shown
    notes = [_interval({"low": low, "high": high}) + f", p = {cell_text(patch.p)}"]
    if not np.isnan(mismatched):
        said = MISMATCHED[patch.mode]
        notes.append(f"mismatched donors give {cell_text(mismatched)}. {said}"[:-1])
    if (method := patch_map.method) != "exact":
        notes.append(f"this is the exact effect by all paths, where the map shows {method} values")
    tops: dict[int, dict[str, list[Any]]] = {}
    for row in patch.top_tokens.itertuples():
        runs = tops.setdefault(row.pair, {"before": [], "after": []})
        runs[row.run].append([visible_token(row.token), f"{row.probability:.1%}"])
    live, pairs = patch_map._live, _pairs(patch.table, patch.mode)
    run = "corrupt" if live.setup.denoises else "clean"
    for index, shown in enumerate(pairs):
        prompt = live.model.tokenizer.decode(getattr(live.pairs.pairs[index], run).stem)
        shown |= {"top": tops.get(index), "run": f"The {run} run: {visible(prompt)}"}
    return {
        "title": _names(patch_map, entries),
        "unit": captions.unit(patch.metric, patch.raw_because),
        "effect": cell_text(effect),
        "notes": "; ".join(notes),
        "confusion": asdict(patch.confusion),
        "pairs": pairs,
        "scale": patch.raw_because or SCALE,
    }


def stored_cell(patch_map: CellEffects, entry: Entry) -> dict[str, Any]:
    """What a saved map knows of one cell. Top tokens need the model."""
    row = as_shown(patch_map.table).iloc[patch_map.grid.index(entry)]
    estimated = patch_map.method == "attribution"
    return {
        "title": _names(patch_map, [entry]),
        "unit": captions.unit(patch_map.metric, patch_map.raw_because),
        "effect": cell_text(row["effect"]),
        "notes": _interval(row),
        "confusion": None if estimated else asdict(patch_map.confusion(*entry)),
        "pairs": _pairs(patch_map.pairs(*entry), patch_map.mode),
        "scale": patch_map.raw_because or SCALE,
    }


def _interval(values: Any) -> str:
    if np.isnan(values["low"]):
        return "No interval, from one group"
    return f"95% interval {cell_text(values['low'])} to {cell_text(values['high'])}"


def _hover(row: dict[str, Any], unit: str) -> list[str]:
    place = [f"{axis} {row[axis]}" for axis in ("layer", "head", "position") if axis in row]
    token = f" {visible_token(row['token'])}" if "token" in row else ""
    return [
        visible(", ".join(place)) + token,
        f"{unit} {cell_text(row['effect'])}",
        _interval(row),
        f"corrected p {cell_text(row['p_adjusted'])}",
    ]


def _names(patch_map: CellEffects, entries: Sequence[Entry]) -> str:
    listed = ", ".join(f"({', '.join(map(visible, entry))})" for entry in entries[:6])
    more = f" and {len(entries) - 6} more" if len(entries) > 6 else ""
    return f"{patch_map.grid.site} at {listed}{more}"


def _pairs(table: pd.DataFrame, mode: str) -> list[dict[str, Any]]:
    gaps = table["clean"] - table["corrupt"]
    usable = (gaps * gaps.sum() > 0) & table["effect"].notna()
    restored = (table["patched"] - table["corrupt"]) / gaps.where(usable)
    table = as_shown(table).assign(own=restored if mode == "denoise" else 1 - restored)
    reach = table["effect"].abs().max() or 1.0
    return [
        {
            "prompt": visible(row["prompt"]),
            "bar": float(np.nan_to_num(row["effect"] / reach)),
            **{
                name: cell_text(row[name])
                for name in ("clean", "corrupt", "patched", "effect", "own")
            },
        }
        for row in table.head(ROWS_SHOWN).to_dict("records")
    ]


def _choices(patch_map: CellEffects, live: Patcher | None) -> dict[str, list[str]]:
    if live is None:
        return {"metric": patch_map.metrics}
    setup, heads = live.setup, patch_map.grid.site in HEAD_SITES
    spans, several = bool(setup.spans), len(set(live.pairs.groups)) > 1
    fits = {"resample": several, "mean": several, "zero": True, "noise": spans}
    corruptions = [COLUMN + name for name in other_prompts(live.pairs.task)]
    corruptions += [name for name in fits if fits[name] and setup.corrupt_model is None]
    return {
        "site": live.model.sites,
        "by": [by for by in BY if (heads or "head" not in by) and (spans or "span" not in by)],
        "metric": list(dict.fromkeys([*METRICS, *patch_map.metrics])),
        "mode": ["noise"] if setup.ablates else ["denoise", "noise"],
        "corruption": list(dict.fromkeys([*corruptions, settings(patch_map)["corruption"]])),
    }
