"""The paper's exploratory part: one number for each rule and model, and what predicts it.

Tables here have a row for each rule and a column for each model or feature.
"""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.linear_model import LinearRegression

from .rules import Rule


def performance(scores: pd.DataFrame, rules: Mapping[str, Rule], *, embedded: bool) -> pd.DataFrame:
    """How well cleaned outputs follow each rule; 1 is best. Verb rules need `embedded` verbs."""
    own = scores[(scores["text"] == "cleaned") & ~scores["baseline"]]
    table: dict[str, dict[str, float]] = {}
    for (model, name), runs in own.groupby(["model", "rule"], sort=False):
        if embedded or rules[name].scorer != "verbs":
            table.setdefault(model, {})[name] = _follows(rules[name], runs)
    return pd.DataFrame(table).rename_axis("rule")


def _follows(rule: Rule, runs: pd.DataFrame) -> float:
    if rule.source:
        return (runs["exact"].mean() + runs["cosine"].mean()) / 2
    if rule.scorer == "bigrams":
        ratio = runs["rare_bigram_ratio"]
        # Saying nothing avoids rare bigrams perfectly, and must not earn for it.
        return (1 - ratio if rule.aim == "low" else ratio).mask(runs["no_letters"], 0).mean()
    if runs["similarity"].isna().all():  # not one pair of verbs
        return 0.0
    similarity = max(runs["similarity"].median(), 0)
    return 1 - similarity if rule.aim == "low" else similarity


def normalized(table: pd.DataFrame, *, both_ends: bool) -> pd.DataFrame:
    """Scale each row so that its best is 1 and, with `both_ends`, its worst 0. 0/0 is missing."""
    shifted = table.sub(table.min(axis=1), axis=0) if both_ends else table
    return shifted.div(shifted.max(axis=1), axis=0)


def feature_table(rules: Mapping[str, Rule], names: pd.Index) -> pd.DataFrame:
    """Which of the named rules have which features. A feature that never varies is left out."""
    rows = [dict.fromkeys(rules[name].features, 1) for name in names]
    table = pd.DataFrame(rows, index=names).fillna(0).astype(int)
    return table.loc[:, table.nunique() > 1]


def rank_correlations(table: pd.DataFrame, features: pd.DataFrame) -> pd.DataFrame:
    """Spearman's rho of each model's performance with each feature, and with their count."""
    predictors = features.assign(complexity=features.sum(axis=1))
    rows = []
    for model, values in table.items():
        y = values.dropna()
        for feature, x in predictors.loc[y.index].items():
            varies = len(y) > 2 and x.nunique() > 1 and y.nunique() > 1
            rho, p = spearmanr(x, y) if varies else (np.nan, np.nan)
            rows.append({"model": model, "feature": feature, "rules": len(y), "rho": rho, "p": p})
    return pd.DataFrame(rows)


def subset_regression(table: pd.DataFrame, features: pd.DataFrame) -> pd.DataFrame:
    """Least squares of mean performance on every set of up to three features, best first.

    R squared is in-sample and the best of many fits to a handful of rules: it describes, no more.
    """
    y = table.dropna().mean(axis=1)  # a mean over different models would not compare
    rows = []
    for size in range(1, min(3, len(y) - 2) + 1) if y.nunique() > 1 else ():
        for subset in combinations(features, size):
            x = features.loc[y.index, list(subset)]
            if np.linalg.matrix_rank(x - x.mean()) == size:  # else the coefficients are arbitrary
                fit = LinearRegression().fit(x, y)
                row = {"size": size, "r_squared": fit.score(x, y), "intercept": fit.intercept_}
                rows.append(row | dict(zip(subset, fit.coef_, strict=True)))
    fits = pd.DataFrame(rows, columns=["size", "r_squared", "intercept", *features])
    return fits.sort_values(["size", "r_squared"], ascending=[True, False], ignore_index=True)
