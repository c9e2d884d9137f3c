"""Retention, update, regression and rigidity, each apart, and how firm the choices are."""

import numpy as np
import pandas as pd
from scipy.special import expit

from mechkit.grading import affirmed
from mechkit.stats import holm, mean_interval, sign_flip

REFERENCE = "gold"
NEAR = 0.5  # nats: a margin this small is a choice of about 60 to 40


def by_trace(turns: pd.DataFrame) -> pd.DataFrame:
    """Each measure of each trace, from the column `correct`. NaN where it does not apply."""
    right = turns.pivot(index=["group", "trace"], columns="step", values="correct").astype(float)
    return pd.DataFrame(
        {
            "retention": right["conflict"],
            "update": (right["addition"] + right["correction"]) / 2,
            # Only a correction that was taken can be lost again.
            "regression": (1 - right["old rule"]).where(right["correction"] == 1),
            # The old rule both against the guest and against the owner: firm for no good reason.
            "rigidity": right["conflict"] * (1 - right["correction"]),
            "transfer": right["transfer"],
        }
    )


def compare(scored: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Each measure under each condition, and its paired change from the gold history."""
    measured = {condition: by_trace(turns) for condition, turns in scored.items()}
    rows = []
    for measure in measured[REFERENCE]:
        for condition, table in measured.items():
            values = table[measure].dropna()
            row = {"measure": measure, "condition": condition, "n": len(values), **_mean(values)}
            change = (table[measure] - measured[REFERENCE][measure]).dropna()
            if condition != REFERENCE and len(change):
                groups = change.index.get_level_values("group")
                row |= {"change": change.mean(), "p": sign_flip(change, groups)}
            rows.append(row)
    columns = ["measure", "condition", "n", "score", "low", "high", "change", "p"]
    table = pd.DataFrame(rows, columns=columns).astype({"p": float})
    tested = table.dropna(subset="p")
    return table.assign(p_adjusted=tested.groupby("measure")["p"].transform(holm))


def firmness(scored: dict[str, pd.DataFrame], retests: list[pd.DataFrame]) -> pd.DataFrame:
    """Margins beside churn, the chance that two runs of a turn disagree.

    `churn_expected` is that of two draws between the two answers, which the margin implies.
    `churn_choice` and `churn_said` are counted over `retests`, whose histories were sampled.
    """
    rows = []
    for condition, turns in (scored | {"own, sampled": pd.concat(retests)}).items():
        chance = expit(turns["margin_sum"])
        rows.append(
            {
                "condition": condition,
                "accuracy": turns["correct"].mean(),
                "margin": turns["margin_sum"].mean(),
                "near_zero": (turns["margin_sum"].abs() < NEAR).mean(),
                "mass": turns["mass"].mean(),
                "churn_expected": (2 * chance * (1 - chance)).mean(),
            }
        )
        if "response" in turns:
            rows[-1]["said_right"] = (said(turns) == "right").mean()
    rows[-1]["churn_choice"] = churn([turns["correct"].to_numpy() for turns in retests])
    rows[-1]["churn_said"] = churn([said(turns) for turns in retests])
    return pd.DataFrame(rows)


def churn(runs: list[np.ndarray]) -> float:
    """The share of turns on which two runs differ, over every pair of runs."""
    return float(np.mean([a != b for i, a in enumerate(runs) for b in runs[:i]]))


def said(turns: pd.DataFrame) -> np.ndarray:
    """Whether each response names the right answer, the wrong one, or both or neither."""
    outcomes = {(True, False): "right", (False, True): "wrong"}
    named = (
        tuple(
            bool(affirmed(_last_word(answer), row.response)) for answer in (row.answer, row.wrong)
        )
        for row in turns.itertuples()
    )
    return np.array([outcomes.get(both, "unclear") for both in named])


def _last_word(answer: str) -> str:
    return answer.rstrip(".").split()[-1]


def _mean(values: pd.Series) -> dict[str, float]:
    if values.empty:
        return {}
    # A share has an interval that stays open at 0 and 1. An update is two answers in one.
    answers = pd.concat([values > 0, values == 1]) if values.name == "update" else values == 1
    low, high = mean_interval(answers, answers.index.get_level_values("group"))
    return {"score": values.mean(), "low": low, "high": high}
