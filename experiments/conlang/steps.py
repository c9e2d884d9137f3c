"""The study's steps, but for the ladder. Each writes its own folder and returns what to print."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mechkit import HookedModel, MechkitError
from mechkit.scripting import notice, text_table, write_table

from . import contamination, exposure, figures, hypotheses, performance
from .findings import write_findings
from .rules import Rule
from .scorers.verbs import verb_vectors
from .scoring import MAIN_MEASURE, failure_modes, score_outputs, with_cleaning


def gather(
    sources: Iterable[tuple[pd.DataFrame, dict[str, Any]]], folder: Path
) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Join the sources' outputs, saved as each arrives so that a later failure loses none."""
    tables, manifests = [], []
    for table, manifest in sources:
        tables.append(table)
        manifests.append(manifest)
        outputs = pd.concat(tables, ignore_index=True)
        if len(twice := outputs[outputs.duplicated(["model", "rule", "run"])]):
            raise MechkitError(
                f"Two sources have {twice['rule'].iloc[0]} from {twice['model'].iloc[0]}. "
                "Rename the model in one, or join them into one table."
            )
        # Not CSV: there an output that starts with "-" is altered to keep spreadsheets safe.
        write_table(outputs, folder / "outputs.jsonl")
    return outputs, manifests


def report_outputs(
    outputs: pd.DataFrame,
    rules: Mapping[str, Rule],
    folder: Path,
    *,
    embedder: HookedModel | None,
    seed: int,
    sources: list[dict[str, Any]],
) -> str:
    """Clean, score and test the outputs."""
    outputs = with_cleaning(outputs)
    asked = [rules[name] for name in outputs["rule"].unique()]
    if embedder is None and any(rule.scorer == "verbs" for rule in asked):
        notice("The similarity of verb pairs is left out. To measure it, name an --embedder.")
    vectors = verb_vectors(embedder) if embedder else None
    scores = score_outputs(outputs, rules, vectors=vectors, seed=seed)
    table = performance.performance(scores, rules, embedded=embedder is not None)
    features = performance.feature_table(rules, table.index)
    correlations = performance.rank_correlations(table, features)
    tests = hypotheses.between_rules(scores, rules)
    means = scores.drop(columns=["run", "baseline", "no_letters"])
    means = means.groupby(["text", "rule", "model"], sort=False).mean().reset_index()
    findings = {
        "outputs.csv": outputs,
        "failures.csv": (failures := failure_modes(outputs)),
        "scores.csv": scores,
        "means.csv": means,
        "between_rules.csv": tests,
        "over_models.csv": hypotheses.over_models(scores, rules),
        "between_models.csv": hypotheses.between_models(scores, rules),
        "performance.csv": table.reset_index(),
        "correlations.csv": correlations,
        "regression.csv": performance.subset_regression(table, features),
        "scores.png": figures.distributions(scores, rules),
        "performance.png": figures.heatmaps(table),
        "correlations.png": figures.correlations(correlations),
    }
    embedded = embedder.describe() if embedder else None
    write_findings(folder, findings, sources=sources, embedder=embedded, seed=seed)
    modes = failures.drop(columns="rule").groupby("model", as_index=False, sort=False).mean()
    unscored = ", ".join(rule.name for rule in asked if not rule.scorer)
    shown = [*dict.fromkeys(MAIN_MEASURE.values()), "marked_verbs", "exact"]
    return "\n\n".join(
        [
            f"Share of runs that failed:\n{text_table(modes)}",
            _cleaned("Means", means, ["rule", "model", *shown]),
            _cleaned("Contrasts", tests, ["model", "first", "second", "delta", "p_adjusted"]),
            *([f"Not scored, since the paper gives no scorer: {unscored}."] if unscored else []),
        ]
    )


def _cleaned(title: str, table: pd.DataFrame, columns: list[str]) -> str:
    if table.empty:
        return f"{title}: none for these rules."
    shown = table[table["text"] == "cleaned"].filter(columns)
    return f"{title}, on cleaned outputs:\n{text_table(shown)}"


def report_contamination(
    rules: Mapping[str, Rule], tokenizers: Mapping[str, Any], corpus: Sequence[Path], folder: Path
) -> str:
    """Tokenize the right answers, and look for them and for the prompts in a corpus."""
    findings: dict[str, Any] = dict.fromkeys(
        ["fragmentation.csv", "fragmentation.png", "corpus.csv"]
    )
    lines = []
    if tokenizers:
        table = contamination.fragmentation(rules, tokenizers)
        findings |= {"fragmentation.csv": table, "fragmentation.png": figures.fragments(table)}
        ratios = table.groupby("rule", as_index=False, sort=False)["ratio"].mean()
        lines.append(f"Tokens per character, relative to English:\n{text_table(ratios)}")
    else:
        lines.append("Fragmentation was not measured. Name a --tokenizer.")
    if corpus:
        found = contamination.overlap(rules.values(), contamination.documents(corpus))
        findings["corpus.csv"] = found
        most = found.sort_values(["ngrams_found", "prefix"], ascending=False)
        lines.append(f"Most overlap with the corpus:\n{text_table(most, rows=5)}")
    else:
        lines.append("No corpus was searched. Name one with --corpus.")
    write_findings(folder, findings, tokenizers=list(tokenizers), corpus=corpus)
    return "\n\n".join(lines)


def report_exposure(model: HookedModel, folder: Path, *, seed: int) -> str:
    """Token likelihoods, the probe and the patch map, for shown against told."""
    tokens = exposure.token_likelihoods(model)
    gains = exposure.gains(tokens, seed=seed)
    findings = {"tokens.csv": tokens, "tokens.png": figures.likelihoods(tokens), "gains.csv": gains}
    write_findings(folder, findings, model=model.describe(), seed=seed)
    lines = [f"Gain in the log odds of the rule's answer:\n{text_table(gains)}"]
    for name, measure in (("probe", exposure.probe_told), ("patch", exposure.patch_told)):
        result = measure(model, seed=seed)
        result.save(folder / name)
        result.export(folder / f"{name}.png")
        lines.append(result.summary())
    return "\n\n".join(lines)
