"""The study's figures, as charts. Each is None where there is nothing to draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mechkit.scripting import Axis, Bars, Chart, Heatmap, Lines, Scatter, Series

from .performance import normalized
from .rules import Rule
from .scoring import MAIN_MEASURE

TOKENS_DRAWN = 4


def distributions(scores: pd.DataFrame, rules: Mapping[str, Rule]) -> Chart | None:
    """Every cleaned output's score: a panel for each family, a column for each rule."""
    cleaned = scores[scores["text"] == "cleaned"]
    measures = cleaned["rule"].map(lambda name: MAIN_MEASURE[rules[name].scorer])
    panels = []
    for measure, family in cleaned.groupby(measures, sort=False):
        if family[measure].isna().all():
            continue
        places, names = pd.factorize(family["rule"])
        slots, models = pd.factorize(family["model"])
        jitter = np.random.default_rng(0).uniform(0.2, 0.8, len(family))
        x = places + 0.8 * ((slots + jitter) / len(models) - 0.5)
        series = [
            Series(x=x[slots == slot], y=family[measure][slots == slot], name=_short(model))
            for slot, model in enumerate(models)
        ]
        panels.append(Scatter(series, x=Axis(ticks=list(names)), y=Axis(measure.replace("_", " "))))
    caption = (
        "One point for each cleaned output. Similarity is between paired verbs, and needs a pair; "
        "cosine is between the character trigrams of an output and of the key."
    )
    return Chart(panels, "Scores by rule", caption) if panels else None


def heatmaps(performance: pd.DataFrame) -> Chart | None:
    """Performance as it is and, where there are models to compare, normalized in two ways."""
    if performance.empty:
        return None
    tables = {"as measured": performance}
    caption = "Cleaned outputs; higher is better. Each family has a measure of its own."
    if performance.shape[1] > 1:
        tables["best = 1"] = normalized(performance, both_ends=False)
        tables["best = 1, worst = 0"] = normalized(performance, both_ends=True)
        caption += " Normalizing a row gives its best model 1, however badly that model did."
    style = {"label": "performance", "scale": "sequential", "limits": (0, 1)}
    panels = [_heatmap(table, title=title, **style) for title, table in tables.items()]
    return Chart(panels, "Performance", caption)


def correlations(table: pd.DataFrame) -> Chart | None:
    """Spearman's rho for each feature and model."""
    if table.empty or table["rho"].isna().all():
        return None
    grid = table.pivot_table("rho", "feature", "model", sort=False)
    panel = _heatmap(grid, label="Spearman's rho", limits=(-1, 1))
    caption = f"Over at most {table['rules'].max()} rules: exploratory. Complexity counts features."
    return Chart([panel], "Rule features and performance", caption)


def fragments(table: pd.DataFrame) -> Chart:
    """How much more each rule's example fragments than plain English does."""
    grid = table.pivot_table("ratio", "rule", "tokenizer", sort=False)
    series = [Series(y=np.log2(ratios), name=_short(name)) for name, ratios in grid.items()]
    panel = Bars(series, x=Axis(ticks=list(grid.index)), y=Axis("log2 of the ratio to English"))
    return Chart([panel], "Tokens per character", "One model-written example for each rule.")


def likelihoods(tokens: pd.DataFrame) -> Chart:
    """How likely the rule's answer is, token by token from the decision on."""
    right = tokens[(tokens["which"] == "answer") & tokens["step"].isin(range(TOKENS_DRAWN))]
    panels = []
    for family, own in right.groupby("family", sort=False):
        means = own.pivot_table("log_prob", "step", "condition", sort=False)
        series = [Series(x=means.index, y=values, name=name) for name, values in means.items()]
        x, y = Axis("tokens after the decision"), Axis("mean log-probability")
        panels.append(Lines(series, x=x, y=y, title=family))
    caption = "The decision is the first token at which the rule's answer and the wrong one differ."
    return Chart(panels, "The rule's answer, token by token", caption)


def _heatmap(table: pd.DataFrame, **style: Any) -> Heatmap:
    text = table.map(lambda value: f"{value:.2f}" if pd.notna(value) else "").to_numpy()
    x, y = Axis(ticks=list(map(_short, table.columns))), Axis(ticks=list(table.index))
    return Heatmap(table.to_numpy(dtype=float), x=x, y=y, text=text, **style)


def _short(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]
