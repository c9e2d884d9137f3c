"""What a monitor reads with: a sweep's best probe, or a direction."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from mechkit.cache.layout import check_same_quantity
from mechkit.data import Prompter, is_mean, is_ragged
from mechkit.data.positions import GENERATED, meaning_of
from mechkit.data.splits import seen_in
from mechkit.hooks import Add, HookedModel, check_edits
from mechkit.messages import MechkitError
from mechkit.monitors.scores import PlacedProbe, reframed
from mechkit.options import Framing
from mechkit.probes.readings import check_model
from mechkit.probes.readout import Readout
from mechkit.probes.result import Sweep
from mechkit.results import Direction
from mechkit.stats import Verdict

NO_TEST = "A direction has had no test against permuted labels or a bag of words; mk.probe has."


@dataclass(frozen=True, kw_only=True, eq=False)
class Detector:
    """`held` has a sweep's positive rows, each with the number from 1 of a probe `by_fold`."""

    probe: PlacedProbe
    framing: dict[str, Any]
    response: str | None
    target: str
    verdict: Verdict
    manifest: dict[str, Any]
    seen: np.ndarray
    by_fold: list[PlacedProbe] = field(default_factory=list)
    held: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=["probe", "value", "length", "group"])
    )
    sweep: Sweep | None = None

    def read_otherwise(self, prompter: Prompter, response: str | None) -> str | None:
        """How a sweep's own scores differ in kind from the monitor's, if they do."""
        if self.sweep is None:
            return None
        if self.sweep.capture.get("edits"):
            return "under edits"
        if not len(self.sweep.lengths) or not self.sweep.lengths.all():
            return "with no record of their lengths"
        if reframed(self.framing, prompter):
            return "in another framing"
        longer = response and any(fitted.position == "all" for fitted in self.by_fold)
        return "without their replies" if longer else None


def check_source(source: Any) -> None:
    """Refuse, before a model is loaded, what gives no one score for a text."""
    if isinstance(source, Direction):
        return
    if not isinstance(source, Sweep) or len(source.target.classes) != 2 or len(source.levels) > 1:
        raise MechkitError(
            "A monitor takes a sweep from mk.probe, of two classes and no `within`; or a direction."
        )
    check_same_quantity(source.capture, {})
    if "dictionary" in source.capture or source.by_token:
        raise MechkitError(
            "A monitor takes a probe of a model's own site, with a label for each text."
        )


def of_sweep(sweep: Sweep, model: HookedModel) -> Detector:
    check_model(model.describe(), sweep.model)
    rows = sweep.predictions.assign(length=sweep.lengths if len(sweep.lengths) else 0)
    rows = rows[rows["fold"] < len(sweep.fold_probes)]
    cells = rows.groupby("fold")[["site", "layer", "position"]].first()
    cell, kept = sweep.find(None, None, None)
    probes = [PlacedProbe(*cell, kept.readouts[0])]
    probes += [PlacedProbe(**own, readout=sweep.fold_probes[n]) for n, own in cells.iterrows()]
    best, *by_fold = (replace(p, position=meaning_of(p.position, sweep.capture)) for p in probes)
    positive = rows[rows["label"] == sweep.target.classes[1]]
    return Detector(
        probe=best,
        framing=sweep.framing,
        response=sweep.capture.get("response"),
        target=sweep.target.describe(),
        verdict=sweep.verdict,
        manifest=sweep.manifest,
        seen=seen_in(sweep.predictions["text"], sweep.group_names),
        by_fold=by_fold,
        held=positive.assign(probe=1 + cells.index.get_indexer(positive["fold"])),
        sweep=sweep,
    )


def of_direction(direction: Direction, model: HookedModel, response: str | None) -> Detector:
    """A text's score is its projection; for a direction of many tokens, the mean of theirs."""
    unit = direction.unit
    check_edits(model, [edit := Add(direction, at="all")])
    ((site, layer, _),), position, pool = edit.places(model), direction.position, None
    if is_mean(position) or is_ragged(position):
        position, pool = "response" if response and position in GENERATED else "all", "mean"
    readout = Readout(0 * unit, unit[None], np.zeros((1, 1), np.float32), pool=pool)
    # Opposed system prompts are how it was found, and no part of how it is read.
    first, *others = [one.get("framing", {}) for one in direction.manifest.get("activations", [{}])]
    shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
    if all(one.get("system") for one in (first, *others)):
        shared["chat"] = True
    return Detector(
        probe=PlacedProbe(site, layer, position, readout),
        framing={name: value for name, value in shared.items() if name in Framing.__annotations__},
        response=None,
        target=f"the direction ({direction.method})",
        verdict=Verdict.not_run(NO_TEST),
        manifest=direction.manifest,
        seen=direction.seen,
    )
