"""`mk.circuit`: choose edges on half of the pairs, and judge them once on the other half."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from mechkit.circuits import screening
from mechkit.circuits.edge_runner import EdgeRunner
from mechkit.circuits.evidence import RANDOM_CIRCUITS, CircuitEvidence
from mechkit.circuits.faithfulness import keeping
from mechkit.circuits.graph import Graph
from mechkit.circuits.graph_files import Edges, Given, read_edges, seen_by
from mechkit.circuits.patch_edges import EdgeMap, check_method, score_edges
from mechkit.circuits.ranking import largest, mib_circuits
from mechkit.circuits.result import Circuit
from mechkit.data.splits import nothing_seen
from mechkit.data.task import TaskLike
from mechkit.hooks import HookedModel
from mechkit.interchange.competence import does_the_task
from mechkit.interchange.effects import Effects
from mechkit.interchange.experiment import PAIRS_TO_SPLIT, Experiment, Sweeper
from mechkit.interchange.setup import ABLATIONS
from mechkit.messages import MechkitError, notice
from mechkit.metrics.built_in import MetricLike
from mechkit.options import PairOptions
from mechkit.results.verbs import verb
from mechkit.stats import LEVEL, Estimate, bootstrap_weights
from mechkit.stats.bounds import share_at_least
from mechkit.stats.products import weighted_sums

RESAMPLES = 200


@verb("Patching and circuits")
def circuit(
    model: HookedModel | str,
    pairs: TaskLike,
    *,
    faithfulness: float = 0.9,
    size: int | None = None,
    edges: Edges | None = None,
    method: str = "attribution",
    steps: int | None = None,
    corruption: str = "pair",
    metric: MetricLike = "logit_diff",
    checkpoint: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Unpack[PairOptions],
) -> Circuit:
    """Find a small set of edges that does the task, and judge it on pairs that did not choose it.

    Args:
        faithfulness: How near to 1 a size must come on the first half. The circuit is the best of
            those up to twice the smallest that does.
        size: Take this many of the largest edges instead, less those that are not connected.
        edges: Judge these edges instead, such as a published circuit. The scores of a graph file
            rank the edges for CPR and CMD, and choose the circuit if the file marks none.
        method: How edges are ranked: "attribution" or "exact", as in `mk.patch_edges`.
        steps: Of integrated gradients. By default 5, and 1 under an ablation.

    Notes:
        Sizes are tried in steps of 20%, without edges that lie on no path from input to logits. A
        size is near where it keeps half of the gap on 95% of the pairs, and reaches `faithfulness`.
        The smallest near size owes that partly to luck, so of those up to twice as large, the one
        with the least distance from 1 plus two standard errors is taken. Where the circuit is
        within 0.2 of 1 on the first six test groups, a random circuit that is 0.7 or more from 1
        there is run no further. With a metric of your own and no answers, the clean run's likeliest
        token stands for the answer.

        `curve` is held-out faithfulness at 0.1% to 100% of the edges. `cpr` and `cmd` judge a
        ranking, so they are NaN for edges that come with no scores. A figure draws 300 edges.

        A graph file's edges that are `in_graph` are judged; with none, its scores choose them. One
        with a mask on part of a node's neurons, or scores only for nodes, is refused. EAP-IG and
        MIB give every head its own k and v. Where heads share them, an edge is written and counted
        once for each head, with an equal part of its score, and is kept for all or none. A file
        that keeps it for only some is refused. Scores that differ between those heads are summed,
        and CPR and CMD are then NaN.

    Example:
        >>> pairs = [{"clean": a, "corrupt": b, "answer": f" {a}", "wrong": f" {b}"}
        ...          for a, b in ("XY", "MN", "PQ", "JK")]  # a toy task; try "ioi"
        >>> found = mk.circuit(model, pairs, size=200, steps=1)
        >>> found.edges[0], bool(found.faithfulness > 0.8)  # see also found.verdict
        ('input->logits', True)
    """
    steps = (1 if method == "exact" or corruption in ABLATIONS else 5) if steps is None else steps
    check_method(method, steps, 0)
    if not 0 < faithfulness <= 1:
        raise MechkitError(f"faithfulness is {faithfulness}. Ask for more than 0 and at most 1.")
    if size is not None and size < 1:
        raise MechkitError(f"size is {size}. Ask for 1 edge or more.")
    setup = {**options, "corruption": corruption, "mode": "noise"}
    experiment, seen = Experiment.of(model, pairs, metric, setup, PAIRS_TO_SPLIT), seen_by(edges)
    seed = experiment.setup.seed
    split = experiment.task.split(seed=seed, seen=seen)
    if not split.test.any():
        raise MechkitError("All of these pairs had a part in choosing the circuit. Give others.")
    patcher = keeping(experiment.patcher(split))
    runner = EdgeRunner(patcher)
    graph, tune, test = runner.graph, np.flatnonzero(split.tune), np.flatnonzero(split.test)
    given = Given(None) if edges is None else read_edges(edges, graph)
    if edges is not None and seen is None:
        notice(
            "Edges that are given by name or file do not say which pairs chose them. The verdict "
            "holds only if these did not."
        )
    if size is not None and given.edges is not None:
        raise MechkitError("Give a size, or give edges, but not both.")
    mask = None if given.edges is None else _connected(graph, given.edges)
    _check_gap(runner, tune)
    sweeper = Sweeper(patcher, workers, scheduler)
    scores = score_edges(runner, sweeper, checkpoint, graph.all_edges, tune, method, steps)
    ranking = scores.table["effect"].to_numpy()
    if given.scores is not None:
        ranking = graph.gathered(given.scores).T[graph.every.T]
    if given.edges is not None:
        size = len(given.edges)
    size = size or screening.chosen_size(runner, abs(ranking), tune, faithfulness)
    if mask is None:
        mask = largest(graph, abs(ranking), size)

    random = np.random.default_rng(seed)
    controls = [graph.like(mask, random) for _ in range(RANDOM_CIRCUITS)]
    no_areas_because = _no_areas_because(graph, given)
    curve = mib_circuits(graph, None if no_areas_because else ranking)
    raw, effects = screening.run(runner, [mask, graph.every & ~mask, *curve.pop("mask")], test)
    judged = _estimates(effects, seed)
    narrow = _estimates(replace(effects, moved=effects.moved[:, :1]), seed, 2 * LEVEL)
    table = scores.table.drop(columns="estimate", errors="ignore")[mask.T[graph.every.T]]
    table = table.assign(recurs=_recurrence(graph, scores, size).T[mask.T])
    settings = {"method": method, "steps": steps, "faithfulness": faithfulness, "size": size}
    settings["given_scores"] = given.scores is not None
    return Circuit(
        table=table.sort_values("effect", key=abs, ascending=False, ignore_index=True),
        manifest=patcher.describe("circuit", **settings, given=given.edges is not None),
        evidence=CircuitEvidence(
            **judged.iloc[0].to_dict(),
            random=screening.of_controls(runner, mask, controls, test),
            groups=len(set(effects.groups)),
            narrow=Estimate(*narrow.iloc[0]),
            held=Estimate(*share_at_least(screening.held(effects)[:, 0], effects.groups), 1.0),
            p_task=does_the_task(
                raw, patcher.setup.metrics[patcher.setup.metric], effects.groups, seed
            ),
        ),
        without=Estimate(*judged.iloc[1]),
        curve=curve.join(judged.tail(len(curve)).reset_index(drop=True)),
        scores=scores,
        test=test,
        seen=np.union1d(experiment.task.seen(tune), nothing_seen() if seen is None else seen),
        no_areas_because=no_areas_because,
    )


def _connected(graph: Graph, edges: np.ndarray) -> np.ndarray:
    mask = graph.pruned(graph.mask(edges))
    if not mask.any():
        raise MechkitError(
            f"No path leads from input to logits along these {len(edges):,} edges, so there is no "
            'circuit to judge. Add those that connect them, such as "input->m0" and "m0->logits".'
        )
    if dropped := len(edges) - mask.sum():
        notice(f"{dropped:,} of the edges lie on no path from input to logits, and are dropped.")
    return mask


def _no_areas_because(graph: Graph, given: Given) -> str:
    """MIB's areas are those of a ranking, and never of another one than the circuit came with."""
    if given.scores is None:
        return "" if given.edges is None else "the edges came with no scores to rank all others by"
    alike = graph.spread(graph.gathered(given.scores) / graph.sharers)
    if np.allclose(given.scores, alike, atol=0):
        return ""
    return "the scores differ between heads that share a k and a v, which MIB runs apart"


def _check_gap(runner: EdgeRunner, tune: np.ndarray) -> None:
    if (found := screening.run(runner, [np.zeros_like(runner.graph.every)], tune)[1]).raw_because:
        raise MechkitError(
            "On half of these pairs clean is not clearly above corrupt (a gap of "
            f"{found.gaps.mean():.3g}), so there is nothing for a circuit to explain. Check the "
            "answers, or add pairs."
        )


def _estimates(effects: Effects, seed: int, level: float = LEVEL) -> pd.DataFrame:
    """Faithfulness with its interval, or NaN where the pairs have no gap."""
    table = pd.DataFrame(effects.intervals(seed, level=level))[["effect", "low", "high"]]
    return table.rename(columns={"effect": "faithfulness"})


def _recurrence(graph: Graph, scores: EdgeMap, size: int) -> np.ndarray:
    """How often each edge is among as many of the largest, when the groups are resampled."""
    weights = bootstrap_weights(scores.groups, draws=RESAMPLES, seed=scores.seed)
    counts, moved = np.zeros(graph.every.shape), np.nan_to_num(scores.effects.moved)
    for some in np.array_split(weights, 10):
        resampled = abs(weighted_sums(some, moved))
        counts += sum(largest(graph, effects, size) for effects in resampled)
    return counts / RESAMPLES
