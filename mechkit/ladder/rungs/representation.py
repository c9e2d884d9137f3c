"""Rungs 3 and 4: do activations predict success, and still do so on what the probe never saw?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mechkit.cache import Activations
from mechkit.ladder.verdict import LEVEL, Rung, Verdict, all_of
from mechkit.probes import NotTestable, Sweep, Transfer, probe, transfer

FEWEST_GROUPS = 10

T = TypeVar("T")
Finding = tuple[Verdict, str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Successes:
    """What a probe is to predict under one condition, and what it must do better than."""

    correct: np.ndarray
    groups: np.ndarray
    # Where items share their answers, each row's right one. A probe pooled over them would read
    # which answer is right, and pass for reading success whenever the model leans one way.
    sides: np.ndarray | None = None
    surface: Mapping[str, np.ndarray] = field(default_factory=dict)  # families and the like

    def check(self) -> None:
        """Raise `NotTestable` unless enough groups fail, and succeed, for reasons of their own."""
        sides = np.zeros(len(self.correct)) if self.sides is None else self.sides
        mixed = pd.Series(self.correct).groupby(sides).transform("nunique").to_numpy() > 1
        if not mixed.any() and len(set(self.correct)) > 1:
            raise NotTestable(
                "The side decides success: the model gives one answer to every item. "
                "Use easier items or a stronger model."
            )
        counted = mixed if mixed.any() else ~mixed
        for outcome, rows, advice in (
            ("success", self.correct, "easier"),
            ("failure", ~self.correct, "harder"),
        ):
            if (count := len(set(self.groups[rows & counted]))) < FEWEST_GROUPS:
                where = "" if counted.all() else " on a side that has both outcomes"
                raise NotTestable(
                    f"A probe needs {FEWEST_GROUPS} groups with a {outcome}{where}, "
                    f"and has {count}. Add groups, or {advice} items."
                )

    def sweep(self, acts: Activations, *, holdout: str | None = None, **settings: Any) -> Sweep:
        """Probe every cell for success. `holdout` names one of `surface` to leave out whole."""
        self.check()
        settings.setdefault("baselines", {k: v for k, v in self.surface.items() if k != holdout})
        return probe(
            self._labelled(acts),
            "success",
            group=self.groups,
            within=self.sides,
            holdout=self.surface[holdout] if holdout else None,
            **settings,
        )

    def carry(
        self, acts: Activations, other: "Successes", other_acts: Activations, **settings: Any
    ) -> Transfer:
        """Fit on these successes, and score on the held-out groups of a paraphrase's."""
        self.check()
        other.check()
        return transfer(
            {"target": self._labelled(acts), "paraphrase": other._labelled(other_acts)},
            "success",
            train="target",
            group=self.groups,
            within=self.sides,
            **settings,
        )

    def _labelled(self, acts: Activations) -> Activations:
        return replace(acts, rows=pd.DataFrame({"success": self.correct}))


def attempt(work: Callable[..., T], *arguments: Any, **keywords: Any) -> T | NotTestable:
    """The result of `work`, or the reason why there can be none."""
    try:
        return work(*arguments, **keywords)
    except NotTestable as reason:
        return reason


def correlation(sweep: Sweep | NotTestable, references: pd.DataFrame | None = None) -> Rung:
    """Rung 3. `references` are baselines that decide nothing, such as the model's confidence."""
    verdict, reason = finding(sweep)
    if isinstance(sweep, NotTestable):
        return Rung(3, verdict, reason)
    tables = {"Surface baselines (p: the probe is better)": sweep.baselines}
    if references is not None:
        tables["References (p: the probe is better)"] = references
        as_good = references["baseline"][~(references["p"] <= LEVEL)]
        if verdict == "supported" and len(as_good):
            reason += (
                f" It is not clearly better than {' or '.join(as_good)}, "
                "so it may only restate the answer."
            )
    return Rung(3, verdict, reason).beside(tables | {"By side": sweep.breakdown})


def generalization(
    families: Mapping[str, Sweep | NotTestable],
    paraphrases: Mapping[str, Transfer | NotTestable],
    replications: Mapping[str, Sweep | NotTestable],
) -> Rung:
    """Rung 4: the probe holds on every axis that the study gives, and it gives one."""
    axes = {f'unseen "{name}"': finding(sweep) for name, sweep in families.items()}
    axes |= {f'the paraphrase "{name}"': _carried(found) for name, found in paraphrases.items()}
    axes |= {f"the model {name}": finding(sweep) for name, sweep in replications.items()}
    given = {"families": families, "paraphrases": paraphrases, "a second model": replications}
    missing = ", ".join(name for name, axis in given.items() if not axis)
    notes = [f"Not tested, since the study gives none: {missing}."] if missing else []
    rows = [(axis, *found) for axis, found in axes.items()]
    tables = {"Axes": pd.DataFrame(rows, columns=["axis", "verdict", "reason"])}
    for name, sweep in families.items():
        if isinstance(sweep, Sweep):
            tables[f'Cue words that cross the split by "{name}"'] = sweep.cue_words

    if not families and not paraphrases:
        reason = "There is nothing unseen to test on. List `families`, or add a paraphrase."
        return Rung(4, "not_testable", reason).beside(tables, notes)
    verdict = all_of(verdict for verdict, _ in axes.values())
    deciding = [axis for axis, (own, _) in axes.items() if own == verdict]
    lead = {"supported": "holds", "not_supported": "fails", "not_testable": "cannot be tested"}
    detail = f"On {deciding[0]}: " * (len(deciding) > 1) + axes[deciding[0]][1]
    reason = f"The probe {lead[verdict]} on {' and '.join(deciding)}. {detail}"
    return Rung(4, verdict, reason).beside(tables, notes)


def finding(sweep: Sweep | NotTestable) -> Finding:
    """Whether a sweep passes its corrected permutation test and beats every surface baseline."""
    if isinstance(sweep, NotTestable):
        return "not_testable", str(sweep)
    if sweep.untestable:
        return "not_testable", sweep.untestable
    best = sweep.best
    score = (
        f"AUC {best.score:.2f} [{best.low:.2f}, {best.high:.2f}] at {best.site} {best.layer}, "
        f"{best.position}; corrected p = {best.p_adjusted:.2g}"
    )
    if not best.p_adjusted <= LEVEL:
        return "not_supported", f"Success is not predicted above chance ({score})."
    predicts = f"Success is predicted on held-out groups ({score})"
    unbeaten = sweep.baselines[~(sweep.baselines["p"] <= LEVEL)]
    if len(unbeaten):
        rivals = " or ".join(f"{b.baseline} (AUC {b.score:.2f})" for b in unbeaten.itertuples())
        return "not_supported", f"{predicts}, but not clearly better than by {rivals}."
    return "supported", f"{predicts}, better than by {' or '.join(sweep.baselines['baseline'])}."


def crossings(matrices: Mapping[str, Transfer], target: str) -> pd.DataFrame:
    """For each position, how well a probe reads its own condition, and how well the others."""
    rows = []
    for position, matrix in matrices.items():
        table = matrix.table
        home = table["train"] == table["test"]
        parts = {
            f"within {target}": home & (table["train"] == target),
            "within the others": home & (table["train"] != target),
            f"from {target}": ~home & (table["train"] == target),
            f"to {target}": ~home & (table["test"] == target),
        }
        means = {name: table["score"][part].mean() for name, part in parts.items()}
        rows.append({"position": position, "metric": table["metric"][0], **means})
    return pd.DataFrame(rows)


def _carried(found: Transfer | NotTestable) -> Finding:
    if isinstance(found, NotTestable):
        return "not_testable", str(found)
    row = found.table.set_index("test").loc["paraphrase"]
    if np.isnan(row["p"]):
        return "not_testable", found.untestable or "Too few groups differ in success. Add groups."
    reason = (
        f"Fitted under the target, it has AUC {row['score']:.2f} [{row['low']:.2f}, "
        f"{row['high']:.2f}] on held-out groups there (p = {row['p']:.2g})."
    )
    return "supported" if row["p"] <= LEVEL else "not_supported", reason
