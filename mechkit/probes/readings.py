"""What a fitted probe says of new rows, or of each of their tokens."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.cache.activations import Activations
from mechkit.cache.layout import CellKey, check_same_quantity
from mechkit.data import is_ragged, tell_framings
from mechkit.data.positions import check_same_mean
from mechkit.messages import MechkitError, notice
from mechkit.probes.readout import Readout
from mechkit.probes.sources import ARRAY
from mechkit.probes.target import Target
from mechkit.results import Axis, Chart, Heatmap, Result, Scatter, Series, new_manifest, text_table
from mechkit.results.models import other_model

ROWS_DRAWN = 6


@dataclass(frozen=True, kw_only=True, eq=False)
class Readings(Result):
    """A probe's `value` for each row or token. Of two classes, above 0 means the positive one."""

    kind: ClassVar[str] = "readings"
    target: Target

    def _summary(self) -> str:
        hidden = ["text"] if "token" in self.table else []
        return f"{self._setting()}\n\n{text_table(self.table.drop(columns=hidden), rows=30)}"

    def chart(self) -> Chart:
        values = [column for column in self.table if column.startswith("value")]
        outputs, title = self.target.outputs, f"Probe for {self.target.describe()}"
        if "token" not in self.table:
            hover = self.table["text"]
            points = [
                Series(y=self.table[v], name=o, hover=hover)
                for v, o in zip(values, outputs, strict=True)
            ]
            return Chart([Scatter(points, x=Axis("row"), y=Axis("value"))], title, self._setting())
        rows = list(self.table.groupby("row"))
        # A first token's activations can be so large that every other would be left blank.
        later = self.table[values][self.table["position"] > 0].abs().to_numpy().max(initial=0)
        limits = (-later, later) if later and self.target.classes else None
        maps = [
            Heatmap(
                tokens[values].to_numpy().T,
                x=Axis(ticks=list(tokens["token"]), tokens=True),
                y=Axis(ticks=outputs),
                title=f"row {row}",
                scale="diverging" if self.target.classes else "sequential",
                limits=limits,
            )
            for row, tokens in rows[:ROWS_DRAWN]
        ]
        rest = f" The first {ROWS_DRAWN} of {len(rows):,} rows." if len(rows) > ROWS_DRAWN else ""
        scale = (
            " A first token does not set the colour scale, and may lie past it." if limits else ""
        )
        return Chart(maps, title, self._setting() + rest + scale)

    def _setting(self) -> str:
        site, layer, at = self.manifest["cell"]
        return f"Probe for {self.target.describe()}, reading {site}, layer {layer}, position {at}."


def check_model(model: dict[str, Any], fitted: dict[str, Any]) -> None:
    if other_model(model, fitted):
        raise MechkitError(
            f"This probe was fitted on other weights ({fitted.get('name')}), and means "
            f"nothing in {model.get('name')}. Fit it again there, or use mk.transfer with `align`."
        )


def _check_bos(capture: dict[str, Any], fitted: dict[str, Any]) -> None:
    """A stored capture of features may have gone by the tokenizer, and not by the dictionary."""
    bos = capture["framing"]["bos"]
    by_tokenizer = "bos" not in fitted["dictionary"] and fitted["framing"]["bos"] is None
    if by_tokenizer and bos is not None and bos == capture["dictionary"].get("bos"):
        raise MechkitError(
            f"These texts begin {'with' if bos else 'without'} a BOS, as the dictionary asks, and "
            f"the probe's own did not. Fit it again, or give bos={not bos}."
        )


def read(
    acts: Activations,
    cell: CellKey,
    readout: Readout,
    sweep: Any,
    tokenizer: Any = None,
    *,
    pooled: bool = False,
) -> Readings:
    """Apply `readout`, one of a `sweep`'s probes, to one cell of `acts`."""
    check_model(acts.model, sweep.model)
    if acts.cells != [ARRAY]:
        check_same_quantity(acts.manifest, sweep.capture)
    target = sweep.target
    ours, theirs = (
        manifest.get("dictionary", {}).get("checksum")
        for manifest in (acts.manifest, sweep.capture)
    )
    if ours != theirs and acts.cells != [ARRAY]:
        raise MechkitError("The probe reads another dictionary's features, or none. Capture alike.")
    tell_framings(acts.manifest, sweep.capture)
    if cell[2] == "mean":
        check_same_mean(("mean", acts.manifest), ("mean", sweep.capture))
    if ours and theirs:
        _check_bos(acts.manifest, sweep.capture)
    held = ARRAY if acts.cells == [ARRAY] else cell
    x, offsets = acts.get(*held), acts.offsets(held[2])
    if x.shape[1] != len(readout.center):
        raise MechkitError(
            f"The probe reads width {len(readout.center)}, and these activations have "
            f"{x.shape[1]}. Capture them from the model and the site that it was fitted on."
        )
    values = readout.of_texts(np.split(x, offsets[1:-1])) if pooled else readout(x)
    rows = np.repeat(np.arange(len(acts)), 1 if pooled else np.diff(offsets))
    table = pd.DataFrame({"row": rows, "text": [acts.texts[row] for row in rows]})
    if is_ragged(held[2]) and not pooled:
        if not sweep.by_token:
            notice("The probe was fitted at one position. At other tokens its values are untested.")
        sequences = {"all": acts.tokens, "response": acts.responses}.get(held[2]) or ()
        ids = [token for sequence in sequences for token in sequence]
        names = {i: tokenizer.decode([i]) if tokenizer else f"#{i}" for i in set(ids)}
        table["position"] = np.arange(len(rows)) - offsets[rows]
        table["token"] = [names[i] for i in ids] if ids else ""
    manifest = new_manifest(
        "predict", cell=cell, model=acts.model, capture=acts.manifest, probe=sweep.manifest
    )
    return Readings(table=table.assign(**target.columns(values)), manifest=manifest, target=target)
