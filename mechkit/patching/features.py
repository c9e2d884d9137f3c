"""Patching a dictionary's features one at a time, and the error term that they leave."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechkit.hooks.request import Shift, Write
from mechkit.interchange.effects import as_shown, largest_first, without_blanks
from mechkit.interchange.grid import MAX_CELLS, Grid
from mechkit.interchange.patcher import Method, Patcher, Patches, Raw
from mechkit.interchange.trial import Cell, Trial
from mechkit.messages import MechkitError
from mechkit.metrics.measurement import Values
from mechkit.patching.patch_cells import Patch, run_patch
from mechkit.patching.result import SHOWN, PatchMap
from mechkit.results import Axis, Chart, Reference, text_table
from mechkit.sae.dictionary import Dictionary

ERROR = "error"

Part = int | str  # a feature, or the error term


@dataclass(frozen=True, eq=False)
class Features:
    """Each of `parts` is one patch. With `stand_ins`, feature i writes the direction of another."""

    dictionary: Dictionary
    parts: Sequence[Sequence[Part]]
    stand_ins: Tensor | None = None

    def __call__(self, patcher: Patcher, trials: list[Trial], patches: Patches) -> list[Values]:
        return patcher.evaluate(trials, (list(self._writes(t, patches[0])) for t in trials))

    def changes(self, trial: Trial, cells: Sequence[Cell]) -> tuple[list[int], Tensor, Tensor]:
        """The positions, and how the features and the site change from base to donor."""
        coder, spot = self.dictionary.coder, (cells[0].site, cells[0].layer)
        at = sorted({p for c in cells for p in trial.pair.positions(c.position) if p in trial.live})
        if not at:
            return (
                at,
                torch.zeros(0, len(coder.decoder), device="cpu"),
                torch.zeros(0, coder.decoder.shape[1], device="cpu"),
            )
        base, given = (x[spot][[trial.live[p] for p in at]] for x in (trial.own, trial.given))
        before, after = (coder.encode(x) * coder.stretch(x) for x in (base, given))
        return at, after - before, given - base

    def _writes(self, trial: Trial, cells: Sequence[Cell]) -> Iterator[tuple[Write, ...]]:
        at, amounts, whole = self.changes(trial, cells)
        decoder, active = self.dictionary.coder.decoder, set(amounts.nonzero()[:, 1].tolist())
        for parts in self.parts:
            features = [int(part) for part in parts if part in active]
            if not at or not (features or ERROR in parts):
                yield ()
                continue
            vectors = decoder[features]
            if self.stand_ins is not None:
                others = torch.nn.functional.normalize(decoder[self.stand_ins[features]], dim=1)
                vectors = others * vectors.norm(dim=1, keepdim=True)
            shift = amounts[:, features] @ vectors
            shift = shift + whole - amounts @ decoder if ERROR in parts else shift
            rows = shift.any(1).nonzero()[:, 0].tolist()
            places = tuple(trial.links[at[row]][0] for row in rows)
            yield (Write(cells[0].site, cells[0].layer, places, Shift(shift[rows])),) * bool(rows)


@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureMap(PatchMap):
    """The effect of patching each feature that differs between the prompts, and the error term.

    `random` is the effect where each feature writes the direction of another, drawn at random.
    """

    kind: ClassVar[str] = "feature_map"
    joint: dict[str, Raw]  # of all features, and of those with the error term
    _dictionary: Dictionary | None = None

    @property
    def together(self) -> dict[str, float]:
        """The effect of "all features" at once, and of "the whole site", which adds the error."""
        return {name: float(self._effects_of(raw).values[0]) for name, raw in self.joint.items()}

    def patch(self, cells: Sequence[Any], *, control: bool = True) -> Patch:
        """Patch several features together, as in `.patch([12, 345, "error"])`."""
        entries, live = self.grid.entries(), self._live
        named = [
            cell if isinstance(cell, tuple | list) else (entries[0][0], cell) for cell in cells
        ]
        assert self._dictionary is not None
        method = Features(self._dictionary, [[entries[self.grid.index(name)][1] for name in named]])
        live.refresh()
        return run_patch(
            live, self.grid.cells(entries[0]), self.metric, control=control, method=method
        )

    def explore(self) -> Any:
        """There is none for features."""
        raise MechkitError("The explorer shows maps of a site. Use .plot() for features.")

    def _summary(self) -> str:
        top = without_blanks(self._largest(10)).drop(columns=["site", "layer", "p", "pairs"])
        return f"{self._title()}. {self._caption()}\nThe largest effects:\n{text_table(top)}"

    def chart(self) -> Chart:
        top, luck = self._largest(SHOWN), self._luck
        names = [feature if feature == ERROR else f"#{feature}" for feature in top["feature"]]
        references = [] if np.isnan(luck) else [Reference(luck, "largest in a random dictionary")]
        return self._bars(top, Axis("feature", ticks=names), references)

    @property
    def _luck(self) -> float:
        return as_shown(self.table)["random"].abs().max() if "random" in self.table else np.nan

    def _largest(self, count: int) -> pd.DataFrame:
        return pd.concat([largest_first(self.table[:-1]).head(count), self.table[-1:]])

    def _title(self) -> str:
        dictionary = self.manifest["dictionary"]
        return (
            f"Features of {dictionary['name']} at {dictionary['site']}, layer {dictionary['layer']}"
        )

    def _caption(self) -> str:
        features, site = (self._effects_of(raw).shown.values[0] for raw in self.joint.values())
        luck = f" The largest effect in a random dictionary is {self._luck:.3f}."
        return (
            f"{super()._caption()} {len(self.table) - 1:,} features differ between the prompts. "
            f"Together they have an effect of {features:z.3f}, and with the error term, which is "
            f"what the dictionary misses, {site:z.3f}.{luck * (not np.isnan(self._luck))}"
        )


def feature_map(
    patcher: Patcher,
    dictionary: Dictionary,
    grid: Grid,
    sweep: Callable[[Patches, Method], Raw],
    *,
    control: bool,
) -> FeatureMap:
    """A feature is patched at all of the grid's positions together."""
    model, made, spot = patcher.model, patcher.pairs, (dictionary.site, dictionary.layer)
    if patcher.setup.ablates:
        raise MechkitError("Features are patched from another run. To remove one, use sae.ablate.")
    dictionary.first_use(model, (pair.clean.stem for pair in made.pairs))
    cells = grid.cells([spot[1]])
    differ = torch.zeros(dictionary.n_features, dtype=torch.bool, device="cpu")
    for trials in patcher.batches([spot]):
        for trial in trials:
            differ |= Features(dictionary, []).changes(trial, cells)[1].any(0)
    features: list[Part] = differ.nonzero()[:, 0].tolist()
    if len(features) > MAX_CELLS:
        raise MechkitError(
            f"{len(features):,} features differ, and the limit is {MAX_CELLS:,}. "
            "Name fewer positions with at."
        )

    def run(parts: list[list[Part]], stand_ins: Tensor | None = None) -> Raw:
        return sweep([cells] * len(parts), Features(dictionary, parts, stand_ins))

    alone, extras = [[part] for part in (*features, ERROR)], {}
    if control and features:
        order = np.random.default_rng(patcher.setup.seed).permutation(dictionary.n_features)
        stand_ins = torch.from_numpy(np.roll(order, 1)[order.argsort()])  # none keeps its own
        extras["random"] = run(alone[:-1], stand_ins).among(range(len(features)), len(alone))
    return FeatureMap(
        table=pd.DataFrame(),
        manifest=patcher.describe(
            "patch", site=spot[0], by="feature", dictionary=dictionary.describe()
        ),
        grid=replace(grid, axes={**grid.axes, "feature": [*features, ERROR]}),
        **FeatureMap.fields_of(patcher, run(alone), "exact"),
        tokens=[],
        extras=extras,
        noise_floor={},
        joint={"all features": run([features]), "the whole site": run([[*features, ERROR]])},
        _dictionary=dictionary,
    ).with_metric(patcher.setup.metric)
