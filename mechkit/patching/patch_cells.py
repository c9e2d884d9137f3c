"""`patch_cells`: one patch of any set of cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.confusion import Confusion
from mechkit.data.task import TaskLike
from mechkit.hooks import HookedModel
from mechkit.interchange.captions import MISMATCHED, caption, unit
from mechkit.interchange.effects import Effects, as_shown
from mechkit.interchange.experiment import Experiment
from mechkit.interchange.grid import as_cells, checked_cells
from mechkit.interchange.patcher import Method, Patcher, exact
from mechkit.interchange.success import TOP
from mechkit.interchange.tables import by_pair, confusion, estimates, pair_effects, stored_effects
from mechkit.interchange.trial import Cell
from mechkit.messages import counted
from mechkit.metrics.built_in import MetricLike
from mechkit.options import PatchOptions
from mechkit.results import Axis, Bars, Chart, Reference, Result, Series
from mechkit.results.verbs import verb
from mechkit.stats import Estimate

TOP_TOKENS = 5


@dataclass(frozen=True, kw_only=True, eq=False)
class Patch(Result):
    """`table` has a row for each pair: the metric clean, corrupt and patched, and its `effect`.

    Effects are shares of the gap. Where `raw_because` says that there is none to share, they are
    NaN. The fields that begin with `raw_` are in the metric's own units.
    """

    kind: ClassVar[str] = "patch"
    cells: tuple[Cell, ...]
    metric: str
    effect: float
    low: float
    high: float
    p: float
    mismatched: float  # the effect with another group's donors; NaN if that control did not run
    raw_because: str
    confusion: Confusion
    top_tokens: pd.DataFrame  # pair, run (before, after), rank, token, probability
    mode: str
    raw_effect: float = np.nan
    raw_low: float = np.nan
    raw_high: float = np.nan
    raw_mismatched: float = np.nan

    @property
    def _shown(self) -> tuple[float, ...]:
        """The effect, its interval and the control: as shares, or raw where there are none."""
        if self.raw_because:
            return self.raw_effect, self.raw_low, self.raw_high, self.raw_mismatched
        return self.effect, self.low, self.high, self.mismatched

    def _upgraded(self, stored_format: int) -> "Patch":
        """Format 1 kept raw effects as shares, and divided by a negative gap."""
        if stored_format >= 2:
            return self
        effects = stored_effects(self.table, "patched", self.metric, self.manifest)
        stored_unit = 1.0 if self.raw_because else effects.gaps.mean()
        return replace(
            self,
            table=self.table.assign(**pair_effects(effects, 0)),
            **estimates(effects, self.manifest["seed"]),
            mismatched=np.nan if effects.raw_because else self.mismatched,
            raw_mismatched=self.mismatched * stored_unit,
            raw_because=effects.raw_because,
        )

    def _summary(self) -> str:
        effect, low, high, mismatched = self._shown
        meaning = MISMATCHED[self.mode]
        control = f"With mismatched donors: {mismatched:.3f}. {meaning}"
        lines = [
            f"Patching {counted(len(self.cells), 'cell')}: "
            f"{unit(self.metric, self.raw_because)} {Estimate(effect, low, high):.3f}, "
            f"p = {self.p:.3g}.",
            "" if np.isnan(mismatched) else control,
            f"It {self.confusion}.",
            caption(self.manifest, self.metric, self.raw_because),
        ]
        return "\n".join(filter(None, lines))

    def chart(self) -> Chart:
        bars = Bars(
            [Series(y=as_shown(self.table)["effect"].to_numpy())],
            x=Axis("pair"),
            y=Axis(unit(self.metric, self.raw_because)),
            references=[Reference(self._shown[0], "mean")],
        )
        return Chart(
            [bars, self.confusion.panel()], "One patch", self._summary().replace("\n", " ")
        )


@verb()
def patch_cells(
    model: HookedModel | str,
    pairs: TaskLike,
    cells: Sequence[Cell | Mapping[str, Any]],
    *,
    corruption: str = "pair",
    metric: MetricLike = "logit_diff",
    control: bool = True,
    **options: Unpack[PatchOptions],
) -> Patch:
    """Patch any set of heads, layers and positions together, and measure their joint effect.

    Args:
        cells: Such as `[Cell("head", 9, head=9), Cell("mlp_out", 0, "S2")]`, or dicts like them.
        control: Run it again with another group's donors.

    Example:
        >>> from mechkit import patching
        >>> whole = [patching.Cell("resid_post", 11, "last")]
        >>> round(patching.patch_cells(model, patching.ioi(2), whole).effect, 2)
        1.0
    """
    given = as_cells(cells)
    patcher = Experiment.of(model, pairs, metric, {**options, "corruption": corruption}).patcher()
    patcher.top = TOP_TOKENS
    chosen = checked_cells(patcher.model, patcher.pairs.pairs, given)
    patcher.pairs.items.join.run(patcher.model)
    return run_patch(patcher, chosen, patcher.setup.metric, control=control)


def run_patch(
    patcher: Patcher, cells: Sequence[Cell], metric: str, *, control: bool, method: Method = exact
) -> Patch:
    """Patch `cells` together. `patcher` reads the top tokens too."""
    mode, seed, groups = patcher.setup.mode, patcher.setup.seed, patcher.pairs.groups
    raw = patcher.sweep([cells], method=method)
    effects = Effects.of(raw, metric, groups, mode=mode, seed=seed)
    mismatched = replace(effects, moved=effects.moved * np.nan)
    if control and patcher.can_mismatch(cells):
        other = patcher.sweep([cells], method=method, mismatched=True)
        mismatched = Effects.of(other, metric, groups, mode=mode, seed=seed)
    before = raw.corrupt if mode == "denoise" else raw.clean
    decode = patcher.model.tokenizer.decode
    top = [
        (pair, run, rank + 1, decode([int(token)]), float(np.exp(log_prob)))
        for run, values in (("before", before[TOP]), ("after", raw.patched[TOP][:, 0]))
        for pair, (log_probs, tokens) in enumerate(values)
        for rank, (log_prob, token) in enumerate(zip(log_probs, tokens, strict=True))
        if not np.isnan(token)
    ]
    return Patch(
        table=by_pair(
            raw, effects, metric, 0, patcher.decoded_prompts(), patcher.pairs.items.table
        ),
        manifest=patcher.describe("patch_cells"),
        mode=mode,
        cells=tuple(cells),
        metric=metric,
        **estimates(effects, seed),
        p=float(effects.inference(seed)["p"][0]),
        mismatched=float(mismatched.values[0]),
        raw_mismatched=float(mismatched.raw.values[0]),
        raw_because=effects.raw_because,
        confusion=confusion(raw, mode, 0),
        top_tokens=pd.DataFrame(top, columns=["pair", "run", "rank", "token", "probability"]),
    )
