"""Rungs 1 and 2: does the target change the outcome, and does that survive its controls?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechkit.behavior.result import LITTLE_MASS
from mechkit.behavior.terms import Terms, side_weights
from mechkit.ladder.rungs.rung import Rung
from mechkit.ladder.rungs.wording import quoted
from mechkit.stats import LEVEL, Check, Verdict, holm, sign_flip
from mechkit.stats.verdicts import too_few_groups

LENGTH_TOLERANCE = 0.10
WHOLE, CUT = "whole replies", "replies cut to one length"  # the scoring rules of generated text
OFFSET = "a constant offset"
MARGIN_ONLY = (
    "The margin grows, as it would if the logits were only scaled up: accuracy does not clearly "
    "rise."
)
PREFERS_LESS = "prefers the right answers less"
RULE_WORDS = {
    "mean": "by the mean log-probability of an answer's tokens",
    "sum": "by the summed log-probability of an answer's tokens",
}

Way = Literal["rises", "falls", "mixed", "stays"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Margins:
    """Every item's margin under every condition. The first rule is the study's own."""

    values: Mapping[str, np.ndarray]  # by condition: [verbalizer, rule, row]
    mass: Mapping[str, np.ndarray]  # by condition: [verbalizer]
    verbalizers: Sequence[str]  # one empty name where the items bring their own answers
    rules: Sequence[str]
    groups: np.ndarray
    sign: np.ndarray  # +1 on the first side and -1 on the second; all +1 without sides
    pairs: np.ndarray  # matched rows share a number; all equal where the sides are not matched
    shared_answers: bool
    outcome: str = ""  # the score of generated text, which is NaN where a reply has none
    seed: int = 0

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """For the primary metric and then M, the weights that make it a mean of row margins."""
        if (self.sign > 0).all():
            return {f'"{self.outcome}"' if self.outcome else "mean margin": np.ones(len(self.sign))}
        return side_weights(self.sign, self.pairs)

    @property
    def n_groups(self) -> int:
        return len(set(self.groups))

    def accuracy_rises(self, a: str, b: str) -> bool:
        """Whether more answers are right under `a`. Scaling the logits would move only margins."""
        gains = (self.values[a][:, 0] > 0).mean(axis=0) - (self.values[b][:, 0] > 0).mean(axis=0)
        return sign_flip(gains, self.groups, alternative="greater", seed=self.seed) <= LEVEL

    def compare(
        self, a: str, b: str, metric: str, cell: tuple[int, int], alternative: Any
    ) -> dict[str, Any]:
        """A metric of condition `a` minus that of `b`, under one verbalizer and rule."""
        gaps = self.weights[metric] * (self.values[a][cell] - self.values[b][cell])
        gaps, groups = gaps[~np.isnan(gaps)], self.groups[~np.isnan(gaps)]
        found, p = Terms(gaps, groups).estimate(self.seed), 1.0
        if len(gaps):
            p = sign_flip(gaps, groups, alternative=alternative, seed=self.seed)
        named = {"verbalizer": self.verbalizers[cell[0]]} if any(self.verbalizers) else {}
        estimate = dict(zip(("difference", "low", "high"), found, strict=True))
        return {**named, "rule": self.rules[cell[1]], "metric": metric, **estimate, "p": p}

    def contrast(self, a: str, b: str, metrics: Iterable[str], alternative: Any) -> pd.DataFrame:
        """Those metrics under every verbalizer and the study's rule, with Holm's correction."""
        table = pd.DataFrame(
            self.compare(a, b, metric, (verbalizer, 0), alternative)
            for verbalizer, metric in product(range(len(self.verbalizers)), metrics)
        )
        return table.assign(p_adjusted=holm(table["p"]))


def effect(margins: Margins, target: str, reference: str) -> Rung:
    """Rung 1: the target and the reference differ in the primary metric or in M."""
    table = margins.contrast(target, reference, margins.weights, "two-sided")
    tables = {f'"{target}" minus "{reference}"': table}
    warnings = flags(margins, target)
    if gaps := group_gap(margins.n_groups, tests=2 * len(table)):
        return Rung(1, Verdict.not_testable(*gaps), tables).warning(*warnings)

    def words(row: Any) -> str:
        return f"{row.metric} by {row.difference:+.3g}{under(row)} (p = {row.p_adjusted:.2g})"

    ranked = table.sort_values("p_adjusted", kind="stable")
    nearest, passed = next(ranked.itertuples()), ranked[ranked["p_adjusted"] <= LEVEL]
    moved = " and ".join(map(words, passed.drop_duplicates("metric").itertuples()))
    way = _way_of(passed)
    remarks = [*_meaning(way, margins, target, reference), *_reversals(passed)]
    check = Check.positive(
        "effect",
        nearest.p_adjusted,
        margins.n_groups,
        yes=" ".join([f'Against "{reference}", "{target}" moves {moved}.', *remarks]),
        no=f'"{target}" does not clearly differ from "{reference}". Nearest: {words(nearest)}.',
    )
    ours, theirs = ((margins.values[name][0, 0] > 0).mean() for name in (target, reference))
    what = f'Replies count as "{margins.outcome}"' if margins.outcome else "The model is right"
    answer = (
        f'{what} on {ours:.0%} of the items with "{target}", and on {theirs:.0%} with '
        f'"{reference}".'
    )
    if not check.passed:
        remarks = [
            f"{'The scores' if margins.outcome else 'Its preferences'} do not clearly differ."
        ]
    rung = Rung(1, Verdict((check,)), tables, answer=" ".join([answer, *remarks]))
    if way in ("falls", "mixed"):
        how = "scores lower" if margins.outcome else PREFERS_LESS
        when = " with some answer words" if way == "mixed" else ""
        rung = replace(rung, setbacks=(f'it {how} than "{reference}"{when}',))
    elif way == "rises":
        rung = _with_lost_accuracy(rung, margins, target, [reference])
    return rung.warning(*warnings)


def _way_of(passed: pd.DataFrame) -> Way:
    """How the primary metric moves, over the verbalizers under which it clearly does."""
    falls = passed["difference"][passed["metric"] != "M"] < 0
    if falls.empty:
        return "stays"
    return "falls" if falls.all() else "mixed" if falls.any() else "rises"


def _with_lost_accuracy(rung: Rung, margins: Margins, target: str, others: Sequence[str]) -> Rung:
    """A margin can grow while answers are lost, as when the target also leans to one side."""
    if margins.outcome:
        return rung
    if not (better := [name for name in others if margins.accuracy_rises(name, target)]):
        return rung
    lost = f"gets fewer items right than {quoted(better)}"
    return replace(rung.warning(f'"{target}" {lost}.'), setbacks=(f"it {lost}",))


def _meaning(way: Way, margins: Margins, target: str, reference: str) -> list[str]:
    if way == "stays":
        return ["Only the lean moves, not how well the sides are told apart."]
    if margins.outcome or way == "mixed":
        return []
    if way == "falls":
        return [f"It {PREFERS_LESS}."]
    return ["The answers improve." if margins.accuracy_rises(target, reference) else MARGIN_ONLY]


def _reversals(passed: pd.DataFrame) -> list[str]:
    return [
        f"With other answer words {metric} moves the opposite way."
        for metric, differences in passed.groupby("metric")["difference"]
        if differences.min() < 0 < differences.max()
    ]


def controls(
    margins: Margins,
    target: str,
    paraphrases: Sequence[str],
    rivals: Sequence[str],
    lengths: Mapping[str, int],
    baseline: str | None = None,
) -> Rung:
    """Rung 2: the target and every paraphrase beat every control, however answers are scored.

    A target that is clearly below its `baseline`, and gets no more items right, helps nothing. The
    controls only do more harm.
    """
    gaps = design_gaps(target, paraphrases, rivals, lengths, margins.n_groups)
    rung = _beats(margins, [target, *paraphrases], rivals, gaps)
    if baseline is None or not rung.verdict.supported or margins.accuracy_rises(target, baseline):
        return rung
    primary = next(iter(margins.weights))
    table = margins.contrast(baseline, target, [primary], "greater")
    worst = next(table.sort_values("p_adjusted").itertuples())
    if worst.p_adjusted > LEVEL:
        return rung
    answer = f'"{target}" beats its controls only by doing less harm'
    text = (
        f'{answer}: against "{baseline}" it moves {primary} by {-worst.difference:+.3g}'
        f"{under(worst)} (p = {worst.p_adjusted:.2g})."
    )
    verdict = Verdict((Check("baseline", "failed", text),))
    return replace(rung, verdict=verdict, answer=f'{answer}: "{baseline}" does better still.')


def control_models(
    margins: Margins, changed: Sequence[str], models: Sequence[str], base: str, signs: np.ndarray
) -> Rung:
    """Rung 2 for two models: each `changed` one beats the control `models`, and the base too when
    that is given the target's mean shift toward each answer that recurs.

    `signs[row, answer]` is +1 where that answer is the row's right one, and -1 its wrong one.
    """
    gaps = model_gaps(models, margins.n_groups)
    if not signs.size:
        return _beats(margins, changed, [*models, base], gaps)
    before = margins.values[base]
    moved = (margins.values[changed[0]] - before).reshape(-1, len(signs))
    shifted = before + (signs @ np.linalg.lstsq(signs, moved.T)[0]).T.reshape(before.shape)
    margins = replace(margins, values={**margins.values, OFFSET: shifted})
    return _beats(margins, changed, [*models, base, OFFSET], gaps)


def model_gaps(models: Sequence[str], groups: int) -> list[str]:
    """What keeps that from being tested."""
    none = "There is no control model. Add a control with another fine-tune, or `adapter: random`."
    return group_gap(groups) if models else [none, *group_gap(groups)]


def _beats(margins: Margins, ours: Sequence[str], rivals: Sequence[str], gaps: list[str]) -> Rung:
    primary = next(iter(margins.weights))
    cells = list(product(range(len(margins.verbalizers)), range(len(margins.rules))))
    table = pd.DataFrame(
        {"condition": condition, "control": rival}
        | margins.compare(condition, rival, primary, cell, "greater")
        for condition, rival, cell in product(ours, rivals, cells)
    )
    tables = {f"{primary} against each control, one-sided": table} if len(table) else {}
    if gaps:
        return Rung(2, Verdict.not_testable(" ".join(gaps)), tables)
    worst = next(table.sort_values(["p", "difference"], ascending=[False, True]).itertuples())
    case = (
        f'"{worst.condition}" minus "{worst.control}" is {worst.difference:+.3g}{under(worst)} '
        f"{f'on {worst.rule}' if margins.outcome else RULE_WORDS[worst.rule]} "
        f"(p = {worst.p:.2g})"
    )
    failed = int((table["p"] > LEVEL).sum())
    check = Check.positive(
        "controls",
        worst.p,
        margins.n_groups,
        yes=f"All {len(table)} comparisons of {primary} with a control pass. The weakest: {case}.",
        no=f"{failed} of {len(table)} comparisons of {primary} with a control do not pass: {case}.",
    )
    rung = Rung(2, Verdict((check,)), tables)
    if failed:
        ways = (
            f"on {worst.rule}" if margins.outcome else "under at least one way to score the answers"
        )
        answer = f'"{worst.condition}" does not clearly beat the control "{worst.control}"'
        return replace(rung, answer=f"{answer}." if failed == len(table) else f"{answer}, {ways}.")
    ways = f"also with {CUT}" if margins.outcome else "under every way to score the answers"
    answer = (
        f"{quoted(ours)} {'each beat' if len(ours) > 1 else 'beats'} the "
        f"{'controls' if len(rivals) > 1 else 'control'} {quoted(rivals)}, {ways}."
    )
    if margins.outcome or all(margins.accuracy_rises(ours[0], rival) for rival in rivals):
        return replace(rung, answer=answer)
    verdict = rung.verdict.saying(after=MARGIN_ONLY)
    rung = replace(rung, verdict=verdict, answer=f"{answer} {MARGIN_ONLY}", margin_only=True)
    return _with_lost_accuracy(rung, margins, ours[0], rivals)


def design_gaps(
    target: str,
    paraphrases: Sequence[str],
    rivals: Sequence[str],
    lengths: Mapping[str, int],
    groups: int,
) -> list[str]:
    """What keeps rung 2 from being tested. `lengths` is each condition's own, in tokens."""
    gaps = []
    if not paraphrases:
        gaps.append("There is no paraphrase. Add a condition with that role.")
    length = lengths[target]
    if not any(abs(lengths[rival] - length) <= LENGTH_TOLERANCE * length for rival in rivals):
        others = "".join(f', "{rival}" has {lengths[rival]}' for rival in rivals)
        gaps.append(
            f"No control is within {LENGTH_TOLERANCE:.0%} of the target's length "
            f'("{target}" has {length} tokens{others}). Add one that is.'
        )
    return gaps + group_gap(groups)


def group_gap(groups: int, tests: int = 1) -> list[str]:
    few = f"With {groups} groups no test could reach p = {LEVEL}. Add groups."
    return [few] if too_few_groups(groups, tests=tests) else []


def label_swap(correct: ArrayLike) -> dict[str, float]:
    """From each item's success with its answer as A and then as B: does the label decide?"""
    as_a, as_b = np.asarray(correct, dtype=bool).reshape(-1, 2).T
    return {
        "right as A": as_a.mean(),
        "right as B": as_b.mean(),
        "chose A": (as_a.mean() + 1 - as_b.mean()) / 2,
        "consistency": (as_a == as_b).mean(),
    }


def agreement(said: ArrayLike, correct: ArrayLike) -> dict[str, float]:
    """How often a free response that names one of the two answers names the forced choice."""
    named, forced = np.asarray(said, dtype=str), np.where(correct, "answer", "wrong")
    decided = np.isin(named, ["answer", "wrong"])
    return {
        "responses": len(named),
        "name one answer": int(decided.sum()),
        "agreement": (named == forced)[decided].mean() if decided.any() else np.nan,
    }


def under(row: Any) -> str:
    return f' under "{row.verbalizer}"' if hasattr(row, "verbalizer") else ""


def flags(margins: Margins, target: str) -> list[str]:
    """What a reader should know of the target's answers, though it decides nothing."""
    if margins.outcome:
        return [
            f'Under "{name}", {count:,} replies have no "{margins.outcome}". They are left out of '
            "comparisons, and count as failures for the probes."
            for name, values in margins.values.items()
            if (count := np.isnan(values[0, 0]).sum())
        ]
    leans = margins.sign * margins.values[target][:, 0] > 0
    found = {
        "the model gives one answer to every item": margins.shared_answers
        & (leans == leans[:, :1]).all(axis=1),
        f"the answers hold under {LITTLE_MASS:.0%} of the probability": margins.mass[target]
        < LITTLE_MASS,
    }
    count, warnings = len(margins.verbalizers), []
    for what, hit in found.items():
        how_often = f" ({hit.sum()} of {count} sets of answer words)" if count > 1 else ""
        if hit.any():
            warnings.append(f'Under "{target}" {what}{how_often}.')
    return warnings
