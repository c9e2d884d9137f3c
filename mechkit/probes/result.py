"""The result of `mk.probe`: its scores, its verdict and its figure."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mechkit.data.splits import seen_in
from mechkit.messages import counted
from mechkit.probes.fitted import FittedProbes
from mechkit.probes.learner import unconverged_warning
from mechkit.probes.permutations import beats_permutations
from mechkit.probes.readout import Readout
from mechkit.probes.target import METRICS
from mechkit.results import (
    Axis,
    Bars,
    Chart,
    Heatmap,
    Lines,
    Reference,
    Result,
    Series,
    text_table,
)
from mechkit.stats import LEVEL, Check, Judged, Verdict
from mechkit.stats.significance import beyond_p

ROWS_SHOWN = 8
MOST_LINES = 5


@dataclass(frozen=True)
class Best:
    """The cell that scored highest, with a score that owes nothing to its being picked.

    `score`, `low` and `high` are nested: each fold chose a cell without the rows it is scored on.
    """

    site: str
    layer: int
    position: str
    metric: str
    score: float
    low: float
    high: float
    p: float
    p_adjusted: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Sweep(FittedProbes, Judged):
    """A probe's held-out score in each cell (`table`), and what it must be judged against."""

    kind: ClassVar[str] = "sweep"
    best: Best
    predictions: pd.DataFrame  # out of fold, each from the cell that its fold chose
    baselines: pd.DataFrame  # `p` is one-sided: that the probe does better
    breakdown: pd.DataFrame  # the headline in each `within` level and `holdout` family
    cue_words: pd.DataFrame
    null: np.ndarray  # [permutation]: the best score of any cell
    untestable: str | None  # why there is no test, which is not the same as a null result
    unconverged: int
    seed: int = 0  # of its folds
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # in tokens, of each row
    fold_probes: tuple[Readout, ...] = ()  # what made each fold's `predictions`
    group_names: tuple[str, ...] = ()  # by which a monitor knows the items that were seen

    def _upgraded(self, stored_format: int) -> "Sweep":
        if stored_format >= 2:
            return self
        return replace(self, seen=seen_in(self.predictions["text"], self.group_names))

    def to_json(self) -> str:
        """As for any result, without the probes' weights."""
        return Result.to_json(replace(self, probes=(), fold_probes=(), group_names=(), capture={}))

    def _summary(self) -> str:
        top = self.table.nlargest(ROWS_SHOWN, "score").sort_index()
        shown = top[["site", "layer", "position", "score", "low", "high", "p_adjusted"]]
        lines = [self._setting(), "", text_table(shown.rename(columns={"score": self.best.metric}))]
        if len(top) < len(self.table):
            lines.append(f"(the best {len(top)} of {len(self.table)} cells)")
        lines += ["", self._headline(), str(self.verdict)]
        for table in (self.baselines, self.breakdown):
            if len(table):
                names = {"score": self.best.metric, "p": "p (probe better)"}
                lines += ["", text_table(table.rename(columns=names), rows=12)]
        if len(self.cue_words):
            lines += ["", "Cue words that cross the split:", text_table(self.cue_words, rows=5)]
        return "\n".join(lines)

    def chart(self) -> Chart:
        y = Axis(f"held-out {METRICS[self.best.metric]}")
        chance = [Reference(self.target.chance, "chance")]
        tracks = dict(list(self.table.groupby(["site", "position"], sort=False)))
        panels: list[Any] = []
        marks = "Bands and whiskers are 95% intervals over groups."
        if len(tracks) > MOST_LINES or len(tracks) == len(self.table) > 1:
            panels.append(self._heatmap(y.title))
            marks = f"Dots mark corrected p ≤ {LEVEL}. Whiskers are 95% intervals over groups."
        elif len(self.table) > 1:
            lines = [_series(t, x=t["layer"], name=", ".join(key)) for key, t in tracks.items()]
            name = f"corrected p = {LEVEL}"
            bar = [] if self.untestable else [Reference(self._threshold(), name)]
            panels.append(Lines(lines, x=Axis("layer"), y=y, references=chance + bar))
        if len(self.baselines) or not panels:
            rivals = pd.DataFrame([vars(self.best), *self.baselines.to_dict("records")])
            x = Axis(ticks=["probe", *self.baselines["baseline"]])
            panels.append(Bars([_series(rivals)], x=x, y=y, references=chance))
        caption = " ".join(
            [self._setting(), self._headline(), str(self.verdict), *self.warnings, marks]
        )
        return Chart(panels, f"Probe for {self.target.describe()}", caption)

    def _threshold(self) -> float:
        """The score that a cell must exceed for its corrected p to reach the level."""
        null = np.sort(np.nan_to_num(self.null, nan=1))
        return float(null[-int(LEVEL * (len(null) + 1))])

    def _heatmap(self, label: str) -> Heatmap:
        table = self.table.assign(track=self.table["site"] + ", " + self.table["position"])
        grid = table.pivot(index="track", columns="layer").reindex(table["track"].unique())
        return Heatmap(
            grid["score"].to_numpy(),
            x=Axis("layer", ticks=list(grid["score"].columns)),
            y=Axis(ticks=list(grid.index)),
            label=label,
            center=self.target.chance,
            marks=grid["p_adjusted"].to_numpy() <= LEVEL,
            low=grid["low"].to_numpy(),
            high=grid["high"].to_numpy(),
        )

    def _setting(self) -> str:
        settings, rows = self.manifest, self.predictions
        model = f" in {settings['model']['name']}" if "name" in settings["model"] else ""
        options = "".join(
            f", {key} {settings[key]}"
            for key in ("pool", "features", "within", "holdout")
            if settings.get(key)
        )
        return (
            f"Probe ({settings['probe']}) for {self.target.describe()}{model}: "
            f"{counted(len(rows), 'row')} in {counted(rows['group'].nunique(), 'group')}{options}."
        )

    def _headline(self) -> str:
        best = self.best
        nested = ""
        if f"{(top := self.table['score'].max()):.3f}" != f"{best.score:.3f}":
            nested = (
                f" That cell alone scores {top:.3f}, but was picked for it; in the nested score "
                "each fold picks a cell without the rows that it is scored on."
            )
        return (
            f"Best: {best.site}, layer {best.layer}, position {best.position}. Nested "
            f"{METRICS[best.metric]} {best.score:.3f} [{best.low:.3f}, {best.high:.3f}].{nested}"
        )

    @property
    def verdict(self) -> Verdict:
        if self.untestable:
            return Verdict.not_testable(self.untestable)
        test = (
            f"permuted labels: p = {self.best.p_adjusted:.3g}, corrected for the sweep "
            f"({len(self.null)} permutations)."
        )
        beats = beats_permutations(
            self.best.p_adjusted,
            self.table["score"].max(),
            self._groups,
            yes=f"It beats {test}",
            no=f"It does not beat {test}",
        )
        checks = [replace(beats, closeness=self.closeness), *self._against_baselines()]
        return Verdict((*checks, *self._in_each_family()))

    @property
    def _groups(self) -> int:
        return self.predictions["group"].nunique()

    def _against_baselines(self) -> list[Check]:
        if not len(self.baselines):
            return []
        metric, unbeaten = (
            METRICS[self.best.metric],
            self.baselines[~(self.baselines["p"] <= LEVEL)],
        )
        rivals = " or ".join(
            f"{b.baseline} ({metric} {b.score:.2f})" for b in unbeaten.itertuples()
        )
        check = Check.positive(
            "baselines",
            self.baselines["p"].max(skipna=False),
            self._groups,
            yes=f"It beats {' and '.join(self.baselines['baseline'])}.",
            no=f"It does not clearly beat {rivals}.",
        )
        return [check]

    def _in_each_family(self) -> list[Check]:
        if not len(weak := self.weak_families):
            return []
        scores = ", ".join(f'"{row.level}" ({row.score:.2f})' for row in weak.itertuples())
        chance = self.target.chance
        close = (weak["high"] - chance > (self.best.score - chance) / 2).all()
        text = f"It keeps under half of its lead over chance on {scores}."
        return [Check("families", "failed", text, closeness=LEVEL if close else None)]

    @property
    def closeness(self) -> float:
        """The corrected p, carried on past its floor: it says whether the test was close."""
        return beyond_p(self.table["score"].max(), self.null) if len(self.null) else np.nan

    @property
    def weak_families(self) -> pd.DataFrame:
        """The held-out families that keep under half of the pooled score's lead over chance."""
        families, chance = self.breakdown[self.breakdown["by"] == "holdout"], self.target.chance
        lead = self.best.score - chance
        return families[(families["score"] - chance < lead / 2) & (lead > 0)]

    @property
    def warnings(self) -> list[str]:
        parts = self.breakdown
        inverted = parts[(parts["high"] < self.target.chance) & bool(self.target.classes)]
        lines = [
            f'The probe is inverted on "{row.level}": AUC {row.score:.2f}, clearly below 0.5.'
            for row in inverted.itertuples()
        ]
        if len(unscored := parts["level"][(parts["by"] == "holdout") & parts["score"].isna()]):
            lines.append(
                f"Only one class occurs in {', '.join(unscored)}, so it is untested there."
            )
        return lines + unconverged_warning(self.unconverged)


def _series(table: pd.DataFrame, **more: Any) -> Series:
    return Series(y=table["score"], low=table["low"], high=table["high"], **more)
