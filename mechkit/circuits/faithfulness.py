"""`mk.faithfulness`, and its result."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.confusion import Confusion
from mechkit.circuits.edge_runner import EdgeRunner
from mechkit.circuits.graph_files import Edges, edges_in, seen_by
from mechkit.circuits.nodes import WRITERS, Cells, Heads, head_cells, run_nodes
from mechkit.data.task import TaskLike
from mechkit.hooks import HookedModel
from mechkit.interchange import captions, tables
from mechkit.interchange.effects import Effects, as_shown
from mechkit.interchange.experiment import Experiment
from mechkit.interchange.grid import as_cells, checked_cells
from mechkit.interchange.patcher import Patcher, Raw
from mechkit.interchange.setup import ABLATIONS
from mechkit.messages import MechkitError
from mechkit.metrics.built_in import MetricLike
from mechkit.options import PairOptions
from mechkit.results import Axis, Bars, Chart, Reference, Result, Series
from mechkit.results.result import Paired
from mechkit.results.verbs import verb
from mechkit.stats import Estimate

SCALE = (
    "Faithfulness is 1 where the metric is the clean run's, and 0 where it is the corrupted one's."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Faithfulness(Result):
    """How much of the behaviour is left when all but some edges or nodes are corrupted.

    `table` has each pair's metric in the clean and the corrupted run and with only those `kept`.
    """

    kind: ClassVar[str] = "faithfulness"
    value: float
    low: float
    high: float
    metric: str
    kept: str  # what was kept, in words
    raw_because: str
    confusion: Confusion  # from the clean run to this one
    raw_value: float = np.nan  # kept minus corrupt, in the metric's own units
    raw_low: float = np.nan
    raw_high: float = np.nan
    items: pd.DataFrame = field(default_factory=pd.DataFrame)  # the user's own columns

    @property
    def _shown(self) -> tuple[str, float, float, float]:
        if self.raw_because:
            name = f"change in {self.metric} from the corrupted run"
            return name, self.raw_value, self.raw_low, self.raw_high
        return "faithfulness", self.value, self.low, self.high

    def _upgraded(self, stored_format: int) -> "Faithfulness":
        """Format 1 kept raw values as shares, and divided by a negative gap."""
        if stored_format >= 2:
            return self
        effects = tables.stored_effects(self.table, "kept", self.metric, self.manifest)
        table = self.table.assign(**tables.pair_effects(effects, 0, "faithfulness"))
        return replace(self, table=table, **_estimates(effects, self.manifest["seed"]))

    def paired(self) -> Paired:
        table, shares = self.table, not self.raw_because
        scale = table["clean"] - table["corrupt"] if shares else np.ones(len(table))
        return Paired(
            self.items if len(self.items) else table[["prompt"]],
            table["group"].to_numpy(),
            pd.DataFrame({"metric": [self.metric]}),
            (table["kept"] - table["corrupt"]).to_numpy(float)[:, None],
            np.asarray(scale, float),
            self._shown[0],
        )

    def _summary(self) -> str:
        name, value, low, high = self._shown
        return (
            f"{name[0].upper()}{name[1:]} {Estimate(value, low, high):z.3f}. "
            f"{self._caption()}\n"
            f"Beside the clean run, it {self.confusion}."
        )

    def chart(self) -> Chart:
        name, value, *_ = self._shown
        bars = Bars(
            [Series(y=as_shown(self.table)["faithfulness"].to_numpy())],
            x=Axis("pair"),
            y=Axis(name),
            references=[Reference(value, "mean")],
        )
        return Chart([bars], "Faithfulness", self._summary().replace("\n", " "))

    def _caption(self) -> str:
        partly = "cells" in self.manifest and self.manifest["corruption"] in ABLATIONS
        zero = " The corrupted run has only these sites ablated." if partly else ""
        return (
            f"{captions.measured(self.manifest, self.metric)} Kept: {self.kept} take their values "
            f"from {captions.corrupted_by(self.manifest)}. {self.raw_because or SCALE}{zero}"
        )


@verb("Patching and circuits")
def faithfulness(
    model: HookedModel | str,
    pairs: TaskLike,
    *,
    edges: Edges | None = None,
    heads: Heads | None = None,
    cells: Cells | None = None,
    corruption: str = "pair",
    metric: MetricLike = "logit_diff",
    **options: Unpack[PairOptions],
) -> Faithfulness:
    """Keep some edges, heads or cells, corrupt all the others, and measure what is left.

    Pairs that chose the circuit, or that a column `split` marks as tune, are left out.

    Args:
        edges: Names such as "a9.h9->logits", a circuit, or a file of edges, such as MIB's JSON.
        heads: Such as `[(9, 9), (9, 6)]` or "9.9,9.6". The other heads are corrupted, and MLPs
            run as usual.
        cells: Such as `Cell("head", 9, "last", 9)`. All else at the cells' sites is corrupted.

    Notes:
        A pair's prompts must be as long as each other: a token with no counterpart cannot be
        corrupted, and would give the answer away. `cells` may be at `head` or `attn_out`, and
        `mlp_out`.

        Under "mean" or "zero", the corrupted run has all ablated that could have been kept, so
        `edges` and `heads` have different zeros. An edge that is cut off from the input is not
        inert there. The means are those of all pairs, unless you give `donors`.

    Example:
        >>> kept = mk.faithfulness(model, "ioi", edges=["a9.h9->logits"])
        >>> abs(kept.value) < 0.001  # no path from the input reaches that head
        True
    """
    if (edges is None) == (heads is None and cells is None):
        raise MechkitError("Say what is kept: give edges, or else heads or cells.")
    experiment = Experiment.of(
        model, pairs, metric, {**options, "corruption": corruption, "mode": "noise"}
    )
    rows = np.flatnonzero(experiment.task.split(seed=None, seen=seen_by(edges)).test)
    if not len(rows):
        raise MechkitError(
            "All of these pairs had a part in choosing the circuit, so they would flatter it. "
            "Give others."
        )
    patcher = keeping(experiment.patcher())
    record: dict[str, Any] = {}
    if edges is not None:
        runner = EdgeRunner(patcher)
        mask = runner.graph.mask(edges_in(edges, runner.graph))
        kept = f"{mask.sum():,} of {runner.graph.every.sum():,} edges. The others"
        record["edges"] = runner.graph.names(runner.graph.listed(mask))
        patcher.pairs.items.join.run(patcher.model)
        raw = runner.run([mask], rows.tolist())
    else:
        given = head_cells(() if heads is None else heads)
        given += as_cells(cells) if cells or heads is None else []
        chosen = checked_cells(patcher.model, patcher.pairs.pairs, given)
        sites = sorted({cell.site for cell in chosen} | (set() if heads is None else {"head"}))
        whole = "cells" if cells else "heads, with the embeddings and every MLP"
        record["cells"] = [vars(cell) for cell in chosen]
        patcher.pairs.items.join.run(patcher.model)
        raw = run_nodes(patcher, chosen, sites, rows.tolist())
        kept = f"{len(chosen)} {whole}. The other {' and '.join(WRITERS[site] for site in sites)}"
    effects, items = kept_share(patcher, raw, rows), patcher.pairs.items.subset(rows).table
    prompts = np.array(patcher.decoded_prompts(), dtype=object)[rows].tolist()
    table = tables.by_pair(raw, effects, patcher.setup.metric, 0, prompts, items).assign(pair=rows)
    names = {"patched": "kept", "effect": "faithfulness", "raw_effect": "raw_faithfulness"}
    return Faithfulness(
        table=table.rename(columns=names),
        manifest=patcher.describe("faithfulness", rows, **record),
        **_estimates(effects, patcher.setup.seed),
        metric=patcher.setup.metric,
        kept=kept,
        confusion=tables.confusion(raw, "noise", 0),
        items=items,
    )


def keeping(patcher: Patcher) -> Patcher:
    """`patcher`, if its runs can keep a part of the clean run and corrupt all the rest."""
    if len(patcher.setup.metrics) > 1:
        raise MechkitError("Faithfulness takes one metric.")
    patcher.need_one_token("a circuit")
    for pair in patcher.pairs.pairs:
        if not len(pair.matched) == len(pair.clean.stem) == len(pair.corrupt.stem):
            raise MechkitError(
                f"Row {pair.index + 1}: the prompts have {len(pair.clean.stem)} and "
                f"{len(pair.corrupt.stem)} tokens, of which {len(pair.matched)} line up. The rest "
                "cannot be corrupted, so what is kept would look more faithful than it is. Make "
                "them as long as each other, as with a neutral prefix in place of none."
            )
    return patcher


def kept_share(patcher: Patcher, raw: Raw, rows: np.ndarray) -> Effects:
    """Faithfulness is on the scale of a denoising effect: (kept - corrupt) / (clean - corrupt)."""
    setup, groups = patcher.setup, patcher.pairs.groups[rows]
    return Effects.of(raw, setup.metric, groups, mode="denoise", seed=setup.seed)


def _estimates(effects: Effects, seed: int) -> dict[str, Any]:
    found = tables.estimates(effects, seed)
    named = {name.replace("effect", "value"): number for name, number in found.items()}
    return named | {"raw_because": effects.raw_because}
