"""The result of `mk.probe`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechkit.cache.activations import Activations
from mechkit.cache.layout import FEATURE, CellKey, check_same_quantity
from mechkit.data import GENERATED, parse_positions
from mechkit.data.positions import meaning_of
from mechkit.data.splits import nothing_seen, seen_in
from mechkit.data.task import Task, TaskLike
from mechkit.messages import MechkitError, choose, counted
from mechkit.options import Framing, InheritedFraming
from mechkit.probes.learner import unconverged_warning
from mechkit.probes.permutations import beats_permutations
from mechkit.probes.readings import Readings, check_model, read
from mechkit.probes.readout import Readout
from mechkit.probes.sources import as_activations
from mechkit.probes.target import METRICS, Target, find_level
from mechkit.probes.token_reader import reader_of
from mechkit.results import (
    Axis,
    Bars,
    Chart,
    Direction,
    Heatmap,
    Lines,
    Reference,
    Result,
    Series,
    text_table,
)
from mechkit.results.verbs import verb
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


@dataclass(frozen=True, eq=False)
class CellProbes:
    """A cell's probe for each `within` level, fitted on all its rows."""

    readouts: tuple[Readout, ...]
    gaps: np.ndarray  # [level, output]: the natural length of each direction


@dataclass(frozen=True, kw_only=True, eq=False)
class Sweep(Result, Judged):
    """A probe's held-out score in each cell (`table`), and what it must be judged against."""

    kind: ClassVar[str] = "sweep"
    best: Best
    target: Target
    predictions: pd.DataFrame  # out of fold, each from the cell that its fold chose
    baselines: pd.DataFrame  # `p` is one-sided: that the probe does better
    breakdown: pd.DataFrame  # the headline in each `within` level and `holdout` family
    cue_words: pd.DataFrame
    null: np.ndarray  # [permutation]: the best score of any cell
    untestable: str | None  # why there is no test, which is not the same as a null result
    unconverged: int
    levels: tuple[str, ...]
    probes: tuple[CellProbes, ...]  # one for each row of `table`
    model: dict[str, Any]
    capture: dict[str, Any]  # what the activations said of themselves: framing, positions and so on
    seed: int = 0  # of its folds
    by_token: bool = False  # whether each token had a label of its own
    seen: np.ndarray = field(default_factory=nothing_seen)  # digests of the rows
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # in tokens, of each row
    fold_probes: tuple[Readout, ...] = ()  # what made each fold's `predictions`
    group_names: tuple[str, ...] = ()  # by which a monitor knows the items that were seen

    def features(self, *, level: object = None) -> pd.DataFrame:
        """The dimensions or dictionary features that the best probe uses, and their weights."""
        weights = self.find(None, None, None)[1].readouts[self._level(level)].weights
        outputs, used = np.nonzero(weights[: len(self.target.outputs)])
        columns = np.array(self.target.outputs)[outputs], used, weights[outputs, used]
        table = pd.DataFrame(dict(zip(("toward", "feature", "weight"), columns, strict=True)))
        return table.sort_values("weight", key=abs, ascending=False, ignore_index=True)

    def direction(
        self,
        *,
        site: str | None = None,
        layer: int | None = None,
        position: str | int | None = None,
        level: object = None,
        toward: object = None,
    ) -> Direction:
        """The probe's weights at the best cell, or the best that matches, as a direction.

        It points to the positive class, or `toward` the one named, and is as long as the gap
        between that class and the rest. For a quantity it spans one standard deviation.
        With `within`, name the `level`.
        """
        cell, kept = self.find(site, layer, position)
        index, classes = self._level(level), self.target.classes
        if cell[0] == FEATURE:
            raise MechkitError(
                "This probe reads a dictionary. Take sae.direction of its .features()."
            )
        if kept.readouts[index].head is not None:
            raise MechkitError("An MLP probe has no one direction. Fit a ridge or logistic probe.")
        if toward is None and len(classes) > 2:
            raise MechkitError(f"Name the class to point `toward`: {', '.join(classes)}.")
        if toward is not None and not classes:
            raise MechkitError(
                f"{self.target.name} is a quantity, with no class to point `toward`."
            )
        aim = 1 if toward is None else find_level(toward, classes, "class")
        output, sign = (aim, 1) if len(classes) > 2 else (0, 2 * aim - 1)
        weights = kept.readouts[index].weights[output].astype(np.float64)
        length = sign * kept.gaps[index, output] / (np.linalg.norm(weights) or 1)
        goal = f'{self.target.name} = "{classes[aim]}"' if classes else f"more {self.target.name}"
        direction = Direction.of(
            weights * length,
            site=cell[0],
            layer=cell[1],
            position=meaning_of(cell[2], self.capture),
            model=self.model,
            method=f"{self.manifest['probe']} probe, toward {goal}",
        )
        return replace(direction, seen=self.seen)

    def _upgraded(self, stored_format: int) -> "Sweep":
        if stored_format >= 2:
            return self
        return replace(self, seen=seen_in(self.predictions["text"], self.group_names))

    @verb()
    def predict(
        self,
        source: Activations | ArrayLike | TaskLike,
        *,
        model: Any = None,
        text: str | Sequence[str] | None = None,
        at: str | int | None = None,
        site: Any = None,
        layer: int | None = None,
        position: str | int | None = None,
        level: object = None,
        **framing: Unpack[InheritedFraming],
    ) -> Readings:
        """Score new activations or, given the `model`, new text, with the best cell's probe.

        `site`, `layer`, `position` and `level` pick another probe, as for `direction`. It reads
        where it was fitted unless `at` says otherwise: "all" scores every token. Text is framed
        as the training prompts were, but for the keywords given here. For a probe of a
        dictionary's features, give that dictionary as `site`.

        Args:
            source: Activations, or a table of new prompts.
            model: The model that reads those prompts.
            at: Where to read; "all" is every token.
            site: Use the probe of this site.
            layer: Use the probe of this layer.
            position: Use the probe of this position.
            level: Use the probe of this `within` level.
        """
        dictionary = site if hasattr(site, "n_features") else None
        cell, kept = self.find(None if dictionary else site, layer, position)
        readout = kept.readouts[self._level(level)]
        pooled = bool(readout.pool) and at is None
        place = (cell[0], cell[1], cell[2] if at is None else parse_positions(at)[0])
        if model is None:
            given: Any = source
            return read(as_activations(given), place, readout, self, pooled=pooled)
        from mechkit.cache.capture import capture
        from mechkit.hooks import load

        model = load(model)
        check_model(model.describe(), self.model)
        framed: Any = self.framing | (source.framing if isinstance(source, Task) else {}) | framing
        if at is None:
            place = (*cell[:2], meaning_of(cell[2], self.capture))
        if place[0] == FEATURE and not dictionary:
            raise MechkitError("This probe reads a dictionary's features. Give it as site=.")
        if place[2] in GENERATED:
            framed["response"] = self.capture.get("response")
        acts = capture(
            model,
            source,
            text=text,
            site=dictionary or place[0],
            layers=place[1],
            at=place[2],
            **framed,
        )
        return read(acts, place, readout, self, model.tokenizer, pooled=pooled)

    def token_reader(self, model: Any) -> Any:
        """The best cell's probe, as `mk.highlight` and `mk.top_examples` apply it to each token."""
        check_model(model.describe(), self.model)
        check_same_quantity(self.capture, {})
        if len(self.target.outputs) > 1 or len(self.levels) > 1:
            raise MechkitError(
                "This sweep has a value for each class or level, and a token takes one colour. "
                "Give one of its directions, such as sweep.direction(toward=...)."
            )
        (site, layer, _), kept = self.find(None, None, None)
        if len(kept.readouts[0].center) != model.site_width(site, layer):
            raise MechkitError(f"The probe is not as wide as {site} of {model.name}. Fit it there.")
        return reader_of(site, layer, kept.readouts[0], self.target.describe(), self.framing)

    @property
    def framing(self) -> dict[str, Any]:
        trained = self.capture.get("framing", {})
        return {name: value for name, value in trained.items() if name in Framing.__annotations__}

    def find(
        self, site: str | None, layer: int | None, position: str | int | None
    ) -> tuple[CellKey, CellProbes]:
        table = self.table
        if layer is not None and layer < 0:
            layer += self.model.get("layers", table["layer"].max() + 1)
        for axis, name in {"site": site, "layer": layer, "position": position}.items():
            if name is not None:
                held = table[axis].astype(str)
                table = table[held == choose(str(name), list(held.unique()), f"probed {axis}")]
        row = table.loc[table["score"].idxmax()]
        return (row["site"], int(row["layer"]), row["position"]), self.probes[row.name]

    def _level(self, level: object) -> int:
        if level is None and len(self.levels) > 1:
            raise MechkitError(
                f"Each `level` has its own probe. Name one: {', '.join(self.levels)}."
            )
        if level is not None and not self.levels:
            raise MechkitError("This probe was not fitted `within` levels. Drop `level`.")
        return 0 if level is None else find_level(level, self.levels, "level")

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
