"""The paper's tests, all two-sided. An effect is positive where the first sample is higher."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

FEWEST_FOR_APPROXIMATION = 30


def compare(first: ArrayLike, second: ArrayLike) -> dict[str, float]:
    """Mann-Whitney with Cliff's delta, and Kolmogorov-Smirnov. Missing values are left out."""
    a, b = (pd.Series(sample, dtype=float).dropna() for sample in (first, second))
    row = {"n_first": len(a), "n_second": len(b)}
    if min(len(a), len(b)) < 2:
        return row | dict.fromkeys(["u", "delta", "p", "ks", "ks_p"], np.nan)
    # Most scores are tied at 0, and then the normal approximation makes one stray output among six
    # significant: p = 0.005, where the truth is 0.1.
    few = min(len(a), len(b)) < FEWEST_FOR_APPROXIMATION
    method = stats.PermutationMethod(rng=0) if few else "auto"
    ranks, shape = stats.mannwhitneyu(a, b, method=method), stats.ks_2samp(a, b)
    return row | {
        "median_first": a.median(),
        "median_second": b.median(),
        "u": ranks.statistic,
        "delta": 2 * ranks.statistic / (len(a) * len(b)) - 1,
        "p": ranks.pvalue if pd.concat([a, b]).nunique() > 1 else 1.0,
        "ks": shape.statistic,
        "ks_p": shape.pvalue,
    }


def compare_paired(differences: ArrayLike) -> dict[str, float]:
    """Wilcoxon's signed-rank test, with the rank-biserial correlation over the untied pairs."""
    known = pd.Series(differences, dtype=float).dropna()
    untied = known[known != 0]
    if untied.empty:
        return {"pairs": len(known), "paired_p": 1.0 if len(known) else np.nan}
    test, ranks = stats.wilcoxon(untied), untied.abs().rank()
    return {
        "pairs": len(known),
        "w": test.statistic,
        "rank_biserial": (ranks * np.sign(untied)).sum() / ranks.sum(),
        "paired_p": test.pvalue,
    }


def benjamini_hochberg(ps: ArrayLike) -> np.ndarray:
    """Adjusted p-values. A test that could not be made stays missing and is not counted."""
    adjusted = np.array(ps, dtype=float)
    made = ~np.isnan(adjusted)
    adjusted[made] = stats.false_discovery_control(adjusted[made])
    return adjusted


def fisher(ps: Sequence[float]) -> dict[str, float]:
    """Fisher's combination of independent tests."""
    combined = stats.combine_pvalues(ps, method="fisher")
    return {"chi_squared": combined.statistic, "fisher_p": combined.pvalue}
