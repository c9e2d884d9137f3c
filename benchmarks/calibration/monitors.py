"""Worlds for pooled probes and thresholds, on simulated activations."""

from functools import partial

import numpy as np
from scipy.special import ndtr

import mechkit as mk
from benchmarks.calibration import World
from mechkit.monitors.threshold import Allowance


def texts(
    seed: int, *, planted: float = 0, rows: int = 40, width: int = 8, tokens: int = 12
) -> mk.Activations:
    """Tokens that drift, after an outsized first one. In a positive text, one stands out."""
    rng = np.random.default_rng(seed)
    lengths, label = rng.integers(tokens // 2, 2 * tokens, rows), rng.permutation(rows) % 2
    each, runs = [], []
    for length, positive in zip(lengths, label, strict=True):
        x = rng.normal(size=(length, width)) + 0.2 * rng.normal(size=(length, width)).cumsum(0)
        x[0] = 100
        x[rng.integers(1, length), 0] += planted * positive
        each.append(x)
        runs.append((np.arange(length) > rng.integers(length)) ^ bool(rng.integers(2)))
    table = {"label": label, "stretch": [own.tolist() for own in runs]}
    arrays = {
        ("resid_post", layer, "all"): np.concatenate(each)[:, ::way]
        for layer, way in ((0, 1), (1, -1))
    }
    return mk.Activations.from_arrays(arrays, table, offsets={"all": np.r_[0, lengths.cumsum()]})


def passes(seed: int, pool: str | None, planted: float = 0) -> bool:
    label = "label" if pool else "stretch"
    sweep = mk.probe(
        texts(seed, planted=planted), label, pool=pool, permutations=19, folds=3, seed=seed
    )
    return sweep.best.p_adjusted <= 0.05


def too_many_alarms(seed: int, controls: int, rate: float, copies: int = 1) -> bool:
    """Whether the true rate passes the asked one. Each control comes in near `copies`."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(controls), copies)
    scores = 0.95**0.5 * rng.normal(size=controls)[groups] + 0.05**0.5 * rng.normal(
        size=len(groups)
    )
    return bool(ndtr(-Allowance.of(controls, rate).threshold(scores, groups)) > rate)


FALSE: dict[str, World] = {
    **{
        f"Random labels, {pool} pooling": partial(passes, pool=pool)
        for pool in ("mean", "max", "attention")
    },
    "Random labels for stretches of tokens": partial(passes, pool=None),
    "False alarms pass 1%, with 299 controls": partial(too_many_alarms, controls=299, rate=0.01),
    "They pass 5%, with 1,000": partial(too_many_alarms, controls=1000, rate=0.05),
    "They pass 5%, with 59 in 5 wordings each": partial(
        too_many_alarms, controls=59, rate=0.05, copies=5
    ),
}
TRUE: dict[str, World] = {
    f"One token decides, {pool} pooling": partial(passes, pool=pool, planted=6)
    for pool in ("mean", "max", "attention")
}
