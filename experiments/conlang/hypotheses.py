"""Which samples are compared. One output is one observation, however many verb pairs it holds."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import pandas as pd

from .rules import Rule
from .scoring import COPY, MAIN_MEASURE
from .statistics import benjamini_hochberg, compare, compare_paired, fisher

# The paper expects the first rule of each pair to score higher; the last story pair is one rule
# in two sets of wordings, so there it expects no difference.
CONTRASTS = (
    ("comparison-2", "sidequest-1"),
    ("comparison-2", "comparison-1"),
    ("sidequest-1", "comparison-1"),
    ("sidequest-1-fix", "sidequest-1"),
    ("doublev-1", "doublev-2"),
)
Contrast = tuple[dict[str, str], pd.Series, pd.Series]


def between_rules(scores: pd.DataFrame, rules: Mapping[str, Rule]) -> pd.DataFrame:
    """Each contrast within each model, corrected over the tests of one measure and text."""
    rows = [
        about | {"model": model} | compare(first[model], second[model])
        for about, first, second in _contrasts(scores, rules)
        for model in _shared_models(first, second)
    ]
    return _corrected(rows, over=["text", "measure"])


def over_models(scores: pd.DataFrame, rules: Mapping[str, Rule]) -> pd.DataFrame:
    """Each contrast over all models: Fisher's combination, and Wilcoxon on runs paired by number.

    Fisher's test is blind to direction, so `higher` counts the models that went the expected way.
    """
    rows = []
    for about, first, second in _contrasts(scores, rules):
        tests = [compare(first[model], second[model]) for model in _shared_models(first, second)]
        if made := [test for test in tests if pd.notna(test["p"])]:
            counts = {"models": len(made), "higher": sum(test["delta"] > 0 for test in made)}
            combined = fisher([test["p"] for test in made])
            rows.append(about | counts | combined | compare_paired(first - second))
    return pd.DataFrame(rows)


def between_models(scores: pd.DataFrame, rules: Mapping[str, Rule]) -> pd.DataFrame:
    """Each pair of models, random strings among them, corrected within a rule and text."""
    rows = []
    for (text, rule), own in scores[scores["model"] != COPY].groupby(["text", "rule"], sort=False):
        measure = MAIN_MEASURE[rules[rule].scorer]
        samples = list(own.groupby("model", sort=False)[measure])
        rows += [
            {"text": text, "rule": rule, "measure": measure, "first": a, "second": b}
            | compare(first, second)
            for (a, first), (b, second) in combinations(samples, 2)
        ]
    return _corrected(rows, over=["text", "rule"])


def _contrasts(scores: pd.DataFrame, rules: Mapping[str, Rule]) -> Iterator[Contrast]:
    """What is compared, and the two samples, each indexed by model and run."""
    for text, own in scores.groupby("text", sort=False):
        runs = dict(list(own.set_index(["model", "run"]).groupby("rule")))
        for first, second in CONTRASTS:
            if first in runs and second in runs:
                measure = MAIN_MEASURE[rules[first].scorer]
                about = {"text": text, "measure": measure, "first": first, "second": second}
                yield about, runs[first][measure], runs[second][measure]


def _shared_models(first: pd.Series, second: pd.Series) -> pd.Index:
    return first.index.unique("model").intersection(second.index.unique("model"))


def _corrected(rows: list[dict], *, over: list[str]) -> pd.DataFrame:
    tests = pd.DataFrame(rows)
    if rows:
        adjusted = tests.groupby(over)[["p", "ks_p"]].transform(benjamini_hochberg)
        tests = tests.join(adjusted.add_suffix("_adjusted"))
    return tests
