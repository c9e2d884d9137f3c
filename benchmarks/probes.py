"""Probe sweeps beside scikit-learn: python -m benchmarks.probes [--device cuda]

Each side is first shown to give the same held-out scores. mechkit is timed through `mk.probe`,
with its intervals and its nested choice. A peer's fit is scaling, fitting and one AUC.
"""

import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mechkit as mk
from benchmarks.measure import Table, best, check_agreement, flags, on_threads, timed
from mechkit.cache.activations import Activations
from mechkit.probes.learner import KINDS

ROWS, WIDTH, LAYERS, FOLDS, PERMUTATIONS = 1500, 768, 12, 5, 200
EVERY_FOLD = range(FOLDS)
PAIRS = list(combinations(EVERY_FOLD, 2))


def simulated(rows: int, width: int, layers: int) -> Activations:
    """Like a residual stream: a power-law spectrum, uneven scales, a label that grows clearer."""
    rng = np.random.default_rng(0)
    label, arrays = rng.integers(2, size=rows), {}
    spectrum = np.arange(1, width + 1, dtype=np.float32) ** -0.5
    for layer in range(layers):
        causes = rng.standard_normal((rows, width), np.float32)
        causes[:, 8:24] += 0.8 * (layer + 1) / layers * label[:, None]
        mixed = (causes * spectrum) @ rng.standard_normal((width, width), np.float32)
        arrays["resid_post", layer, "last"] = (mixed + 1) * rng.lognormal(size=width).astype("f")
    return Activations.from_arrays(arrays, pd.DataFrame({"label": label}))


class Peer:
    """scikit-learn on one layer, with the folds that mechkit drew."""

    def __init__(self, kind: str, x: np.ndarray, y: np.ndarray, folds: np.ndarray) -> None:
        self.kind, self.x, self.y, self.folds = kind, x, y, folds

    def fit(self, penalty: float, *held: int) -> dict[int, np.ndarray]:
        """Fit without the `held` folds. For each of them: the pairs in order, and all pairs."""
        train = ~np.isin(self.folds, held)
        alpha = penalty * train.sum()
        logistic = LogisticRegression(C=1 / alpha, class_weight="balanced", max_iter=1000)
        probe = make_pipeline(StandardScaler(), Ridge(alpha) if self.kind == "ridge" else logistic)
        probe.fit(self.x[train], self.y[train])
        values = probe.predict if self.kind == "ridge" else probe.decision_function
        tests = {fold: (self.x[self.folds == fold], self.y[self.folds == fold]) for fold in held}
        return {
            fold: np.array([roc_auc_score(y, values(x)), 1]) * y.sum() * (1 - y).sum()
            for fold, (x, y) in tests.items()
        }

    def flat(self, penalties: tuple[float, ...]) -> list[float]:
        """The AUC of each penalty, with no nested choice among them."""
        return [np.divide(*sum(self.fit(p, k)[k] for k in EVERY_FOLD)) for p in penalties]

    def nested(self, penalties: tuple[float, ...]) -> float:
        """The AUC with the penalty chosen inside each fold. No inner fit is made twice."""
        wins = np.zeros((FOLDS, len(penalties)))
        for index, penalty in enumerate(penalties):
            for a, b in PAIRS:
                scored = self.fit(penalty, a, b)
                wins[[a, b], index] += scored[b][0], scored[a][0]
        chosen = np.array(penalties)[wins.argmax(axis=1)]
        return np.divide(*sum(self.fit(chosen[k], k)[k] for k in EVERY_FOLD))


def peers(kind: str, acts: Activations, sweep: Any) -> list[Peer]:
    folds, label = sweep.predictions["fold"].to_numpy(), acts.rows["label"].to_numpy()
    return [Peer(kind, acts.get(*cell), label, folds) for cell in acts.cells]


def at_best_threads(work: Callable[[], Any], repeats: int) -> Any:
    counts = sorted({1, min(4, torch.get_num_threads()), torch.get_num_threads()})
    return best([on_threads(work, count) for count in counts], repeats)


def ridge_flops(rows: int, width: int, penalties: int, runs: int) -> float:
    """Grams and covariances once; for each fit a factor, its solves and its predictions."""
    inner = [(FOLDS - 2, penalties, len(PAIRS))] if penalties > 1 else []
    total = rows * width * (width + 2 * runs) if rows > width else 0
    for kept, tried, count in [(FOLDS - 1, 1, FOLDS), *inner]:
        train = rows * kept / FOLDS
        size = min(train, width)
        each = size**3 / 3 + 2 * runs * size * (size + rows - train)
        kernel = 0 if rows > width else train * width * (2 * rows - train)
        total += count * (tried * each + kernel)
    return total


def ridge(table: Table, acts: Activations, penalties: tuple[float, ...], repeats: int) -> None:
    """The peer is timed on the observed labels. Each permutation would cost it the same again."""
    sweep = partial(mk.probe, acts, penalties=penalties, device=table.device)
    nested = len(penalties) > 1
    found = sweep(permutations=0)
    layers = peers("ridge", acts, found)

    def refit() -> list[float]:
        return [peer.nested(penalties) if nested else peer.flat(penalties)[0] for peer in layers]

    check_agreement(found.table["score"], refit(), 2e-3, "Ridge AUC")
    ours, runs = timed(partial(sweep, permutations=PERMUTATIONS), repeats), 1 + PERMUTATIONS
    rows, width = layers[0].x.shape
    table.add(
        f"Ridge, {PERMUTATIONS} permutations, {len(layers)} layers of {rows:,} x {width:,}, "
        + (f"{len(penalties)} penalties chosen in the folds" if nested else "one penalty"),
        ours.seconds,
        {f"scikit-learn (1 of {runs} runs timed)": at_best_threads(refit, repeats).seconds * runs},
        len(layers) * ridge_flops(rows, width, len(penalties), runs),
    )


def logistic(table: Table, acts: Activations, repeats: int) -> None:
    """No FLOPs are stated, since they depend on how many steps a solver takes."""
    penalties = KINDS["logistic"][0]
    sweep = partial(mk.probe, acts, kind="logistic", permutations=0, device=table.device)
    layers = peers("logistic", acts, found := sweep())
    nested = at_best_threads(lambda: [peer.nested(penalties) for peer in layers], 1)
    check_agreement(found.table["score"], nested.value, 5e-3, "Logistic AUC")
    flat = at_best_threads(lambda: [peer.flat(penalties) for peer in layers], repeats)
    table.add(
        f"Logistic, {len(layers)} layers of {ROWS:,} x {WIDTH}, {len(penalties)} penalties",
        timed(sweep, repeats).seconds,
        {"scikit-learn, nested as ours is": nested.seconds, "not nested": flat.seconds},
    )


def one_layer(file: Path, kind: str, device: str) -> tuple[float, float]:
    """In a fresh process: seconds, and the most memory that the sweep adds, in MB."""
    x, y = np.load(file).values()
    options = {"kind": kind, "permutations": PERMUTATIONS * (kind == "ridge"), "device": device}
    mk.probe(x[:50, :8], y[:50], **options)
    before = psutil.Process().memory_info().rss
    seconds = timed(lambda: mk.probe(x, y, **options)).seconds
    if "cuda" in device:
        return seconds, torch.cuda.max_memory_allocated(device) / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - before) / 1e6


def scaling(device: str) -> None:
    print(
        "\n| One layer | Probe | Time | Peak memory added | GFLOP needed |\n|---|---|---|---|---|"
    )
    # A spawned process would inherit this one's peak memory as its own.
    fresh = multiprocessing.get_context("forkserver")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool,
    ):
        for rows, width in ((ROWS, WIDTH), (10 * ROWS, WIDTH), (ROWS, 4096)):
            acts, file = simulated(rows, width, 1), Path(folder) / "layer.npz"
            np.savez(file, acts.get(), acts.rows["label"].to_numpy())
            flops = ridge_flops(rows, width, len(KINDS["ridge"][0]), 1 + PERMUTATIONS)
            for kind, needed in {"ridge": f"{flops / 1e9:,.0f}", "logistic": ""}.items():
                seconds, memory = pool.submit(one_layer, file, kind, device).result()
                probe = kind + f", {PERMUTATIONS} permutations" * (kind == "ridge")
                figures = f"{seconds:.3g} s | {memory:,.0f} MB | {needed}"
                print(f"| {rows:,} x {width:,} | {probe} | {figures} |", flush=True)


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--scaling", action="store_true", help="Also time larger single layers.")
    options = parser.parse_args()
    table, few = Table(options.device), simulated(ROWS, WIDTH, 4)
    ridge(table, few, KINDS["ridge"][0], options.repeats)
    ridge(table, few, (1.0,), options.repeats)
    logistic(table, simulated(ROWS, WIDTH, LAYERS), options.repeats)
    if options.scaling:
        scaling(options.device)


if __name__ == "__main__":
    main()
