"""All that a patch map holds and does, but for its explorer, which is built on this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from mechkit.behavior.confusion import Confusion
from mechkit.figures.text import visible_token
from mechkit.interchange import captions, tables
from mechkit.interchange.effects import Effects, as_shown, largest_first, without_blanks
from mechkit.interchange.grid import Grid
from mechkit.interchange.patcher import Patcher, Raw
from mechkit.interchange.success import SUCCESS, TOP
from mechkit.interchange.trial import Cell
from mechkit.messages import MechkitError, choose
from mechkit.patching.patch_cells import TOP_TOKENS, Patch, run_patch
from mechkit.results import Axis, Bars, Chart, Heatmap, Reference, Result, Series, text_table
from mechkit.results.result import Paired
from mechkit.stats import LEVEL


@dataclass(frozen=True, kw_only=True, eq=False)
class CellEffects(Result):
    """The effect of patching each cell of a grid."""

    resampled: ClassVar[int | None] = None  # if not all, how many of the largest are bootstrapped
    grid: Grid
    metric: str
    raw: Raw  # every metric, for each pair
    groups: np.ndarray
    prompts: list[str]
    tokens: list[str]  # of the longest clean prompt
    extras: dict[str, Raw]  # "mismatched" and "exact", NaN at the cells where they were not run
    noise_floor: dict[str, float]  # in half precision: the most that a self-patch moves a metric
    mode: str
    method: str
    seed: int
    items: pd.DataFrame = field(default_factory=pd.DataFrame)  # the user's own columns
    _patcher: Patcher | None = None
    _remake: Callable[..., Any] | None = None  # `mk.patch`, with this map's arguments

    @staticmethod
    def fields_of(patcher: Patcher, raw: Raw, method: str) -> dict[str, Any]:
        """Those that every kind of map takes from its patcher."""
        setup, pairs = patcher.setup, patcher.pairs
        return {
            **{"raw": raw, "metric": setup.metric, "mode": setup.mode, "method": method},
            **{"seed": setup.seed, "groups": pairs.groups, "items": pairs.items.table},
            **{"prompts": patcher.decoded_prompts(), "_patcher": patcher},
        }

    @property
    def values(self) -> np.ndarray:
        """[layer, position], [layer, head] or [layer, head, position]."""
        return self._shaped("effect")

    @property
    def raw_values(self) -> np.ndarray:
        """`values` in the metric's own units: not divided by the gap."""
        return self._effects.raw.values.reshape(self.grid.shape)

    @property
    def raw_because(self) -> str:
        """Why `values` is all NaN, and there are only `raw_values`; empty if it is not."""
        return self._effects.raw_because

    @property
    def per_pair(self) -> np.ndarray:
        """[pair, layer, ...]: each pair's effect. Their mean is `values`."""
        return self._effects.by_pair.reshape(-1, *self.grid.shape)

    @property
    def metrics(self) -> list[str]:
        """The metrics that were read in the same pass; see `with_metric`."""
        return [name for name in self.raw.clean if name not in (SUCCESS, TOP)]

    def with_metric(self, metric: str) -> Self:
        """The same runs under another of `metrics`."""
        other = replace(self, metric=choose(metric, self.metrics, "measured metric"))
        return replace(other, table=other._tabulate())

    def pairs(self, *cell: int | str) -> pd.DataFrame:
        """Each pair's clean, corrupt and patched value at one cell."""
        index = self.grid.index(cell)
        return tables.by_pair(self.raw, self._effects, self.metric, index, self.prompts, self.items)

    def confusion(self, *cell: int | str) -> Confusion:
        """How patching one cell moves pairs between failure and success."""
        if SUCCESS not in self.raw.patched:
            raise MechkitError("An estimate has no confusion table. Run the cell with .patch().")
        return tables.confusion(self.raw, self.mode, self.grid.index(cell))

    def patch(self, cells: Sequence[Sequence[int | str]], *, control: bool = True) -> Patch:
        """Patch several of this map's cells together, exactly. The baselines are not run again."""
        entries = self.grid.entries()
        chosen = [c for cell in cells for c in self.grid.cells(entries[self.grid.index(cell)])]
        if len(cells) and not chosen:
            raise MechkitError("That layer has fewer heads or units, so this cell is blank.")
        if not chosen:
            raise MechkitError("Name at least one cell, as in .patch([(9, 14)]).")
        self._live.refresh()
        return run_patch(self._live, list(dict.fromkeys(chosen)), self.metric, control=control)

    def paired(self) -> Paired:
        items = self.items if len(self.items) else pd.DataFrame({"prompt": self.prompts})
        return self._effects.paired(
            items, self.table[list(self.grid.axes)], f"effect on {self.metric}"
        )

    @cached_property
    def _live(self) -> Patcher:
        if self._patcher is None:
            raise MechkitError("A saved map has no model. Run mk.patch again to patch live.")
        made = self._patcher
        live = Patcher(made.models[0], made.pairs, made.setup, top=TOP_TOKENS)
        live.prepare([Cell(self.grid.site, layer) for layer in self.grid.axes["layer"]])
        return live

    @cached_property
    def _effects(self) -> Effects:
        return self._effects_of(self.raw)

    def _effects_of(self, raw: Raw) -> Effects:
        return Effects.of(raw, self.metric, self.groups, mode=self.mode, seed=self.seed)

    def _tabulate(self) -> pd.DataFrame:
        table = pd.DataFrame(self.grid.entries(), columns=list(self.grid.axes))
        table.insert(0, "site", self.grid.site)
        table = table.assign(**self._effects.inference(self.seed, self.resampled))
        if self._indexed:
            table["token"] = [self.tokens[position] for position in table["position"]]
        if self.method == "attribution":
            table["estimate"] = True
        for name, raw in self.extras.items():
            table = table.assign(**self._effects_of(raw).named(name))
        return table

    def _upgraded(self, stored_format: int) -> Self:
        """Format 1 kept raw effects as shares, and divided by a negative gap."""
        stale = stored_format < 2 and self.raw_because
        return self.with_metric(self.metric) if stale else self

    @property
    def _indexed(self) -> bool:
        """Whether the positions are indices, which a token can stand for."""
        return all(isinstance(label, int) for label in self.grid.axes.get("position", [""]))

    def _shaped(self, column: str) -> np.ndarray:
        return self.table[column].to_numpy().reshape(self.grid.shape)

    def _summary(self) -> str:
        top = without_blanks(largest_first(self.table).head(8))
        top = top.drop(columns=["site", "p", "estimate"], errors="ignore")
        if (top["pairs"] == len(self.prompts)).all():
            top = top.drop(columns="pairs")
        if "token" in top:
            top = top.assign(token=top["token"].map(visible_token))
        clean, corrupt = (run[self.metric].mean() for run in (self.raw.clean, self.raw.corrupt))
        meaning = captions.MISMATCHED[self.mode]
        control = f"\n`mismatched` is the effect with another group's donors. {meaning}"
        summary = (
            f"{self._title()}, by {' and '.join(self.grid.axes)}. {self._caption()}\n"
            f"Clean {clean:.4g}, corrupt {corrupt:.4g}. The largest effects:\n{text_table(top)}"
        )
        return summary + control if "mismatched" in self.table else summary

    def chart(self) -> Chart:
        axes = self.grid.axes
        *down, across = axes if len(axes) > 1 else ("layer", "")
        labels = axes.get(across, ["all"])
        x = Axis(across, ticks=labels)
        if across == "position" and self._indexed:
            x = Axis("token", ticks=[self.tokens[p] for p in labels], tokens=True, positions=labels)
        rows = self.table[down].drop_duplicates().astype(str).agg(".".join, axis=1).tolist()
        shown = as_shown(self.table)
        flat = {
            c: shown[c].to_numpy().reshape(len(rows), -1)
            for c in ("effect", "low", "high", "p_adjusted")
        }
        marks = flat["p_adjusted"] <= LEVEL
        estimate = "estimated " if self.method == "attribution" else ""
        panel = Heatmap(
            flat["effect"],
            x=x,
            y=Axis(".".join(down), ticks=rows),
            title=self._title(),
            label=estimate + captions.unit(self.metric, self.raw_because),
            marks=marks,
            outlined=self._shaped("selected").reshape(marks.shape)
            if "selected" in self.table
            else None,
            low=flat["low"],
            high=flat["high"],
        )
        dots = f" Dots: p ≤ {LEVEL} by sign flips of groups, corrected over the map."
        return Chart([panel], caption=self._caption() + (dots if marks.any() else ""))

    def _bars(self, rows: pd.DataFrame, x: Axis, references: Sequence[Reference] = ()) -> Chart:
        """Some rows of the table, for a map that has too many cells to draw."""
        top, unit = as_shown(rows), captions.unit(self.metric, self.raw_because)
        estimated = self.method == "attribution"
        name = "estimate" if estimated else ""
        series = [Series(y=top["effect"], low=top["low"], high=top["high"], name=name)]
        series += [Series(y=top["exact"], name="exact")] if "exact" in top else []
        bars = Bars(series, x=x, y=Axis(unit), references=references)
        return Chart([bars], self._title(), self._caption())

    def _title(self) -> str:
        settings, site = self.manifest, self.grid.site
        if self.method == "path":
            return f"{site} to {settings['to']}"
        window = f", {self.grid.window} layers at a time" if self.grid.window > 1 else ""
        return site + window + (" (estimate)" if self.method == "attribution" else "")

    def _caption(self) -> str:
        settings = self.manifest
        parts = [captions.caption(settings, self.metric, self.raw_because)]
        if self.method == "attribution":
            steps = f", integrated over {settings['steps']} steps" if settings["steps"] > 1 else ""
            parts.append(f"These are estimates from gradients{steps}, not patches.")
        for axis, fixed in (("position", self.grid.over), ("head", self.grid.together)):
            if axis not in self.grid.axes and fixed != [None]:
                listed = ", ".join(
                    map(str, fixed if len(fixed) < 9 else [fixed[0], "…", fixed[-1]])
                )
                parts.append(f"Only the {axis}{'s' if len(fixed) > 1 else ''} {listed}.")
        if self.grid.last_apart and (self.table["pairs"] < len(self.prompts)).any():
            parts.append('A last token that lies in a span counts there, and not under "last".')
        if self._indexed and min(self.grid.axes["position"]) < 0:
            parts.append("Prompts differ in length, so positions count from the end.")
        if self._indexed and len(set(self.prompts)) > 1:
            whose = settings.get("labelled_by")
            whose = "the longest clean prompt" if whose is None else f"pair {whose}'s clean prompt"
            parts.append(f"The tokens are those of {whose}; other pairs have their own there.")
        if "selected" in self.table:  # as the explorer exports it
            joint = as_shown(self.table)["joint_effect"].max()
            parts.append(f"Patched together, the outlined cells have an effect of {joint:.3f}.")
        if floor := self.noise_floor.get(self.metric):
            parts.append(f"Rounding alone moves the metric by up to {floor:.2g}.")
        return " ".join(parts)
