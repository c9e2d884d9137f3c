"""One map is one result: how far it holds under other corruptions and metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.data import has_column
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import HookedModel, load
from mechkit.interchange.effects import as_shown
from mechkit.interchange.experiment import pairs_task
from mechkit.interchange.setup import ABLATIONS, CORRUPTIONS, Setup
from mechkit.messages import MechkitError, choose
from mechkit.metrics.built_in import MetricLike, parse_metrics
from mechkit.options import MapOptions
from mechkit.patching.patch import patch
from mechkit.patching.result import PatchMap
from mechkit.results import Axis, Chart, Heatmap, Result, new_manifest, text_table
from mechkit.results.verbs import verb
from mechkit.stats import LEVEL


@dataclass(frozen=True, kw_only=True, eq=False)
class Agreement(Result):
    """`table` has each cell's effect in every map, its `weakest`, and whether it `survives`."""

    kind: ClassVar[str] = "agreement"
    maps: dict[str, PatchMap]  # by "corruption, metric"
    ranks: np.ndarray  # [map, map]: Spearman's correlation of the effects' sizes

    @property
    def survivors(self) -> pd.DataFrame:
        """The cells that hold in every map, strongest first."""
        held = self.table[self.table["survives"]]
        return held.sort_values("weakest", key=abs, ascending=False).drop(columns="survives")

    def _summary(self) -> str:
        others = self.ranks[np.triu_indices(len(self.maps), 1)]
        survivors = text_table(self.survivors.drop(columns="site"), rows=12)
        return (
            f"Rank agreement between {len(self.maps)} maps: {others.min():.2f} to "
            f"{others.max():.2f}. {self._caption()}\n{survivors}"
        )

    def chart(self) -> Chart:
        (panel,) = next(iter(self.maps.values())).chart().panels
        assert isinstance(panel, Heatmap)
        shown = {
            c: self.table[c].to_numpy().reshape(panel.values.shape) for c in ("weakest", "survives")
        }
        weakest = replace(
            panel,
            values=shown["weakest"],
            marks=shown["survives"],
            low=None,
            high=None,
            label="effect",
            title=f"{panel.title}: weakest effect in any map",
        )
        names = Axis(ticks=list(self.maps))
        text = np.char.mod("%.2f", self.ranks)
        ranks = Heatmap(
            self.ranks,
            x=names,
            y=names,
            title="Rank agreement",
            label="Spearman",
            limits=(-1, 1),
            text=text,
        )
        return Chart([weakest, ranks], caption=self._caption())

    def _caption(self) -> str:
        settings = self.manifest
        raw = [f'"{name}"' for name, one_map in self.maps.items() if one_map.raw_because]
        estimated = any(one_map.method == "attribution" for one_map in self.maps.values())
        notes = [
            (" These are estimates from gradients, not patches." if estimated else ""),
            (
                f" Clean is not clearly above corrupt in {' and '.join(raw)}, which so have no "
                "shares, and let no cell survive. Each of `maps` has its raw effects."
                if raw
                else ""
            ),
        ]
        return (
            f"{settings['model']['name']}, n = {settings['pairs']} pairs, mode {settings['mode']}. "
            f"{self.table['survives'].sum()} cells survive: in every map they have one sign, "
            f"corrected p ≤ {LEVEL} and an effect of {settings['threshold']:g} or more."
        ) + "".join(notes)


@verb()
def agreement(
    model: HookedModel | str,
    pairs: TaskLike,
    *,
    corruption: str | Sequence[str] = ("pair", "resample", "mean"),
    metric: MetricLike | Sequence[MetricLike] = ("logit_diff", "probability", "kl"),
    threshold: float = 0.02,
    **options: Unpack[MapOptions],
) -> Agreement:
    """Make a patching map under each corruption and metric, and find the cells that all agree on.

    Args:
        corruption: Several of `mk.patch`'s, or names of other columns of corrupted prompts. If any
            is an ablation, all maps are noising maps.
        metric: One or several of `mk.patch`'s metrics.
        threshold: A cell survives if in every map its effect is significant and at least this
            large, and its sign is the same.

    Notes:
        `ranks` has Spearman's correlation of the effects' sizes between each two maps, without
        cells that are zero in all. `survivors` does not count the sign of KL. `maps` has each map,
        under a name such as "fresh, kl".

    Example:
        >>> from mechkit import patching
        >>> both = patching.agreement(model, patching.ioi(4), corruption=["pair", "zero"],
        ...                           metric="logit_diff", layers=11, at="last")
        >>> list(both.maps)
        ['pair, logit_diff', 'zero, logit_diff']
    """
    keywords: dict[str, Any] = dict(options)
    names = corruption.split(",") if isinstance(corruption, str) else corruption
    names = list(dict.fromkeys(name.strip() for name in names))
    if set(names) & set(ABLATIONS):
        keywords["mode"] = keywords.get("mode") or "noise"
    _check(pairs_task(pairs, keywords), names, metric, keywords)
    if isinstance(keywords.get("edits"), Iterator):  # each map reads them
        keywords["edits"] = list(keywords["edits"])
    model = load(model)
    maps: dict[str, PatchMap] = {}
    for name in names:
        corrupted = {"corruption": name} if name in CORRUPTIONS else {"corrupt": name}
        if folder := keywords.get("checkpoint"):
            corrupted["checkpoint"] = str(Path(folder, str(names.index(name))))
        made = patch(model, pairs, metric=metric, **{"control": 0, **keywords, **corrupted})
        maps |= {f"{name}, {each}": made.with_metric(each) for each in made.metrics}
    effects = pd.DataFrame({name: one_map.table["effect"] for name, one_map in maps.items()})
    # KL grows whichever way a patch pushes, so it has a size but no sign to agree with.
    signed = effects[
        [name for name, one_map in maps.items() if one_map.metric != "kl"] or list(maps)
    ]
    one_sign = np.sign(signed).nunique(axis=1) == 1
    weakest = effects.abs().min(axis=1, skipna=False) * np.sign(signed.iloc[:, 0]) * one_sign + 0.0
    significant = np.all(
        [one_map.table["p_adjusted"] <= LEVEL for one_map in maps.values()], axis=0
    )
    table = made.table[["site", *made.grid.axes]].assign(
        survives=significant & (weakest.abs() >= threshold), weakest=weakest
    )
    # Cells that no map can move, such as a shared start, would agree for nothing.
    sizes = pd.DataFrame(
        {name: as_shown(one_map.table)["effect"].abs() for name, one_map in maps.items()}
    )
    ranks = sizes[(sizes != 0).any(axis=1)].corr(method="spearman").to_numpy()
    kept = {name: made.manifest[name] for name in ("model", "pairs", "mode", "seed")}
    manifest = new_manifest("agreement", **kept, corruption=names, threshold=threshold)
    return Agreement(table=table.join(effects), manifest=manifest, maps=maps, ranks=ranks)


def _check(task: Task, names: list[str], metric: Any, options: dict[str, Any]) -> None:
    """A mistake in the last corruption is named before the first map is made."""
    if len(names) * len(parse_metrics(metric)) < 2:
        raise MechkitError("Agreement needs two maps. Name more corruptions or metrics.")
    for name in names:
        if name in CORRUPTIONS:
            Setup.of(metric, task.spans, {"corruption": name, "mode": options.get("mode")})
        elif "{" not in name and not has_column(task.table, name):
            choose(name, [*CORRUPTIONS, *task.table.columns], "corruption or column")
