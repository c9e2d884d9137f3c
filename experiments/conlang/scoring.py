"""From outputs to a row of scores for each, raw and cleaned, with the baselines beside them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mechkit.grading import loops, without_echo, without_quotes, without_thinking

from .rules import Rule
from .scorers.bigrams import rare_bigram_ratio
from .scorers.translation import random_strings, score_digits, score_letters
from .scorers.verbs import score_verbs

# For each scorer, the measure that the tests compare.
MAIN_MEASURE = {
    "bigrams": "rare_bigram_ratio",
    "verbs": "similarity",
    "letters": "cosine",
    "digits": "cosine",
}
ABOUT = ["model", "rule", "run", "text", "baseline", "no_letters"]
COPY = "source, copied"


def clean(response: str, prompt: str) -> str:
    """The answer alone. Quotations go too: reciting the inventory is not using it."""
    return without_quotes(without_echo(without_thinking(response), prompt), prompt)[0]


def with_cleaning(outputs: pd.DataFrame) -> pd.DataFrame:
    """Add the cleaned text, and the ways in which each run failed."""
    cleaned = [clean(row.response, row.prompt) for row in outputs.itertuples()]
    return outputs.assign(
        cleaned=cleaned,
        loops=outputs["response"].map(loops),
        budget_spent=~outputs["finished"].astype("boolean"),
        empty=[not any(map(str.isalnum, text)) for text in cleaned],
    )


def failure_modes(outputs: pd.DataFrame) -> pd.DataFrame:
    """The share of each model's runs of each rule that failed in each way."""
    runs = outputs.groupby(["model", "rule"], sort=False)
    return runs[["loops", "budget_spent", "empty"]].mean().astype(float).reset_index()


def score_text(rule: Rule, text: str, vectors: Mapping[str, np.ndarray] | None) -> dict[str, float]:
    """Every measure of one output; none where the paper gives the rule no scorer."""
    match rule.scorer:
        case "bigrams":
            return {"rare_bigram_ratio": rare_bigram_ratio(text)}
        case "verbs":
            return score_verbs(text, vectors)
        case "letters":
            return score_letters(text, rule.example)
        case "digits":
            return score_digits(text, rule.example)
    return {}


def score_outputs(
    outputs: pd.DataFrame,
    rules: Mapping[str, Rule],
    *,
    vectors: Mapping[str, np.ndarray] | None,
    seed: int,
) -> pd.DataFrame:
    """A row for each output and `text` (raw or cleaned), and a column for each measure."""
    both = pd.concat([outputs.assign(baseline=False), _baselines(outputs, rules, seed)])
    rows = [
        {"model": row.model, "rule": row.rule, "run": row.run, "text": text}
        | {"baseline": row.baseline, "no_letters": not any(map(str.isalpha, words))}
        | score_text(rules[row.rule], words, vectors)
        for row in both.itertuples()
        for text, words in (("cleaned", row.cleaned), ("raw", row.response))
        if rules[row.rule].scorer
    ]
    return pd.DataFrame(rows, columns=None if rows else ABOUT)


def _baselines(outputs: pd.DataFrame, rules: Mapping[str, Rule], seed: int) -> pd.DataFrame:
    """The paper's 50 random strings of each kind, and the source sentence left untranslated."""
    rows = []
    for rule in (rules[name] for name in outputs["rule"].unique() if rules[name].source):
        sets = random_strings(rule.example, count=50, seed=seed) | {COPY: [rule.source]}
        rows += [
            {"model": name, "rule": rule.name, "run": run, "response": text, "cleaned": text}
            for name, texts in sets.items()
            for run, text in enumerate(texts)
        ]
    return pd.DataFrame(rows).assign(baseline=True)
