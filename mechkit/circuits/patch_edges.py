"""`mk.patch_edges`, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.circuits.diagram import diagram
from mechkit.circuits.edge_effects import estimated, exact
from mechkit.circuits.edge_runner import EdgeRunner
from mechkit.circuits.graph import Graph
from mechkit.circuits.graph_files import Edges, edges_in, write_graph
from mechkit.data.task import TaskLike
from mechkit.hooks import HookedModel
from mechkit.interchange import captions
from mechkit.interchange.attribution import AttributionPatching
from mechkit.interchange.effects import Effects, as_shown, largest_first, without_blanks
from mechkit.interchange.experiment import Experiment, Sweeper, pairs_checkpoint
from mechkit.interchange.patcher import Raw
from mechkit.interchange.success import SUCCESS
from mechkit.interchange.trial import Cell
from mechkit.messages import MechkitError, announce, choose, counted
from mechkit.metrics.built_in import MetricLike
from mechkit.options import EdgeOptions
from mechkit.results import Chart, Result, text_table
from mechkit.results.result import Paired
from mechkit.results.verbs import verb
from mechkit.runtime.memory import free_memory

RESAMPLED = 256  # the bootstrap of every edge would take longer than their attribution
DRAWN = 60
LONG = 5e12  # FLOPs, from which the cost is announced


@dataclass(frozen=True, kw_only=True, eq=False)
class EdgeMap(Result):
    """The effect of patching each edge. `table` has edge, effect, low and high.

    For estimates it also has `estimate`, and `exact` at the edges that were confirmed.
    """

    kind: ClassVar[str] = "edge_map"
    graph: Graph
    metric: str
    raw: Raw
    groups: np.ndarray
    mode: str
    method: str
    seed: int
    confirmed: Raw | None = None  # NaN at the edges that were not run
    items: pd.DataFrame = field(default_factory=pd.DataFrame)  # the user's own columns

    @property
    def per_pair(self) -> np.ndarray:
        """[pair, edge], in the order of `table`. Their mean is its effect."""
        return self.effects.by_pair

    @cached_property
    def effects(self) -> Effects:
        return self._effects_of(self.raw)

    def top(self, count: int) -> list[str]:
        """The names of the edges with the largest effects, of either sign."""
        return self._ranked["edge"].head(count).tolist()

    def with_metric(self, metric: str) -> "EdgeMap":
        """The same runs under another of the metrics that were asked for."""
        measured = [name for name in self.raw.clean if name != SUCCESS]
        other = replace(self, metric=choose(metric, measured, "measured metric"))
        table = self.table[["edge"]].assign(**other.effects.intervals(self.seed, RESAMPLED))
        if self.method == "attribution":
            table["estimate"] = True
        if self.confirmed:
            table = table.assign(**other._effects_of(self.confirmed).named("exact"))
        return replace(other, table=table)

    def _upgraded(self, stored_format: int) -> "EdgeMap":
        """Format 1 kept raw effects as shares, and divided by a negative gap."""
        stale = stored_format < 2 and self.effects.raw_because
        return self.with_metric(self.metric) if stale else self

    def write_graph(self, file: str | Path, *, edges: Edges = ()) -> Path:
        """Write the JSON of EAP-IG and MIB: each effect as a score, and `edges` as in the graph."""
        scores, listed = np.zeros(self.graph.every.shape), self.graph.parse(self.table["edge"])
        scores[listed[:, 0], listed[:, 1]] = as_shown(self.table)["effect"]
        return write_graph(file, self.graph, scores, self.graph.mask(edges_in(edges, self.graph)))

    def paired(self) -> Paired:
        return self.effects.paired(self.items, self.table[["edge"]], f"effect on {self.metric}")

    def _summary(self) -> str:
        top = without_blanks(self._ranked.head(10)).drop(columns="estimate", errors="ignore")
        return (
            f"{counted(len(self.table), 'edge')}. {self._caption()}\nThe largest "
            f"effects:\n{text_table(top)}"
        )

    def chart(self) -> Chart:
        panel, how = diagram(self.graph, as_shown(self.table), "Edges", DRAWN)
        return Chart([panel], caption=f"{self._caption()} {how}")

    @property
    def _ranked(self) -> pd.DataFrame:
        return largest_first(self.table)

    def _effects_of(self, raw: Raw) -> Effects:
        return Effects.of(raw, self.metric, self.groups, mode=self.mode, seed=self.seed)

    def _caption(self) -> str:
        how = f" These are {scored_by(self.manifest)}, not patches."
        caption = captions.caption(self.manifest, self.metric, self.effects.raw_because)
        return caption + how if self.method == "attribution" else caption


def scored_by(manifest: dict[str, Any]) -> str:
    if manifest["method"] == "exact":
        return "exact patches"
    steps = manifest["steps"]
    return "estimates from gradients" + (f", integrated over {steps} steps" if steps > 1 else "")


@verb("Patching and circuits")
def patch_edges(
    model: HookedModel | str,
    pairs: TaskLike,
    *,
    edges: Edges | None = None,
    method: str = "exact",
    steps: int = 1,
    confirm: int = 0,
    corruption: str = "pair",
    metric: MetricLike | Sequence[MetricLike] = "logit_diff",
    checkpoint: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Unpack[EdgeOptions],
) -> EdgeMap:
    """Patch one edge at a time: in the clean run, one reader sees one writer's corrupted output.

    Args:
        edges: Names such as "a5.h5->a8.h6<v>", a circuit, or a file of edges. By default, all.
        method: "exact", or "attribution", which estimates all edges from one gradient.
        steps: With attribution, integrate the gradient over so many steps, as EAP-IG does.
        mode: "noise", the default, puts corrupted values into the clean run, and "denoise" the
            reverse.

    Notes:
        The 256 largest effects get a bootstrap interval, and the others Student's, which ignores a
        skew. Under grouped-query attention, the k and v readers are the shared heads. In a parallel
        block, an MLP does not read its own layer's heads. Where a norm follows attention, a head's
        output is scaled by its factor in the run that it comes from.

        First, one prompt's q, k, v and residuals are rebuilt from the writers, and a model for
        which that fails is refused. So is the nnsight back end. `edits` may be at `head`,
        `pattern`, `neuron`, `mlp_out` or `final_norm`.

    Example:
        >>> found = mk.patch_edges(model, "ioi", edges=["a9.h9->logits", "m0->m4"])
        >>> found.top(1)
        ['a9.h9->logits']
    """
    check_method(method, steps, confirm)
    setup = {**options, "corruption": corruption, "mode": options.get("mode") or "noise"}
    patcher = Experiment.of(model, pairs, metric, setup).patcher()
    runner = EdgeRunner(patcher)
    chosen = runner.graph.all_edges if edges is None else edges_in(edges, runner.graph)
    if not len(chosen):
        raise MechkitError('No edge was given. Name one, such as "m0->logits", or leave out edges.')
    rows, sweeper = np.arange(len(patcher.pairs.pairs)), Sweeper(patcher, workers, scheduler)
    return score_edges(runner, sweeper, checkpoint, chosen, rows, method, steps, confirm)


def check_method(method: str, steps: int, confirm: int) -> None:
    choose(method, ("exact", "attribution"), "method")
    if method == "exact" and (steps != 1 or confirm):
        raise MechkitError('steps and confirm go with method="attribution".')


def score_edges(
    runner: EdgeRunner,
    sweeper: Sweeper,
    checkpoint: str | Path | None,
    edges: np.ndarray,
    rows: np.ndarray,
    method: str,
    steps: int,
    confirm: int = 0,
) -> EdgeMap:
    """The map of `edges` on the pairs `rows`."""
    patcher, setup = runner.patcher, runner.patcher.setup
    need = (48 + 8 * len(setup.metrics)) * len(rows) * len(edges)
    if need > (free := free_memory()):
        raise MechkitError(
            f"{counted(len(edges), 'edge')} for {counted(len(rows), 'pair')} need about "
            f"{need / 2**30:,.1f} GiB of "
            f"memory, and {free / 2**30:,.1f} are free. Use fewer pairs, or name some edges."
        )
    if steps > 1 and method == "attribution" and setup.ablates:
        raise MechkitError("An ablation has no prompt to integrate toward. Leave out steps.")
    estimate = AttributionPatching(steps)
    if method == "attribution":
        estimate.check(patcher, "head", 1)
    patcher.pairs.items.join.run(runner.model)
    settings: dict[str, Any] = {"method": method, "steps": steps, "confirm": confirm}
    # As a list, a large model's edges take a hundred megabytes.
    identity = {"edges": checkpoint and edges.tolist(), "settings": [settings, rows.tolist()]}
    saved = pairs_checkpoint(checkpoint, patcher, Cell("mlp_out", 0), **identity)
    sweeper = replace(sweeper, checkpoint=saved)

    def patched(some: np.ndarray) -> Raw:
        _announce_cost(runner, some, rows, resumable=saved is not None)
        return sweeper.run("Patching edges", partial(exact, some), rows.tolist(), len(some))

    if method == "exact":
        raw = patched(edges)
    else:
        raw = sweeper.run(
            "Estimating edges", partial(estimated, estimate, edges), rows.tolist(), None
        )
    found = EdgeMap(
        table=pd.DataFrame({"edge": runner.graph.names(edges)}),
        manifest=patcher.describe("patch_edges", rows, **settings),
        graph=runner.graph,
        metric=setup.metric,
        raw=raw,
        groups=patcher.pairs.groups[rows],
        mode=setup.mode,
        method=method,
        seed=setup.seed,
        items=patcher.pairs.items.table.iloc[rows].reset_index(drop=True),
    )
    if confirm > 0:
        largest = np.sort(np.argsort(-abs(found.effects.shown.values), kind="stable")[:confirm])
        found = replace(found, confirmed=patched(edges[largest]).among(largest, len(edges)))
    return found.with_metric(found.metric)


def _announce_cost(
    runner: EdgeRunner, edges: np.ndarray, rows: np.ndarray, *, resumable: bool
) -> None:
    model, pairs = runner.model, runner.patcher.pairs.pairs
    layers_left = np.array([model.n_layers - port.layer for port, _ in runner.graph.owners])
    tokens = sum(runner.patcher.patched_tokens(pairs[row]) for row in rows)
    if (flops := tokens * layers_left[edges[:, 1]].sum() * model.block_flops) >= LONG:
        resume = "" if resumable else " To be able to resume, give a checkpoint folder."
        announce(
            f"Exact edges take {len(rows) * len(edges):,} partial runs and about "
            f"{flops / 1e12:,.0f} TFLOP, or {flops / 2e11 / 60:,.0f} minutes at 200 GFLOP/s, the "
            f'rate of a few CPU cores. method="attribution" estimates them far sooner.{resume}'
        )
