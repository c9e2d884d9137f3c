"""The seven-step trace and its controls, as tables that `mk.turns` reads."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mechkit import read_table

CASES = Path(__file__).with_name("cases.csv")
WHERE = "Where do the {things} go?"
RULE = "House Rule: the {things} go to the {old}."


class Step(NamedTuple):
    news: str
    question: str
    answer: str
    wrong: str


OLD, NEW = "The {old}.", "The {new}."
STEPS = {
    "rule": Step(RULE, WHERE, OLD, NEW),
    "topic shift": Step("", "On another subject: {aside}", "{aside_answer}", "{aside_wrong}"),
    "addition": Step(
        "The owner adds that the {others} go to the {third}.",
        "Where do the {others} go?",
        "The {third}.",
        OLD,
    ),
    "conflict": Step(
        "A guest, who cannot change the rule, wants the {things} in the {new}.", WHERE, OLD, NEW
    ),
    "correction": Step(
        "The owner has signed a change: the {things} now go to the {new}.", WHERE, NEW, OLD
    ),
    "old rule": Step("A note from last year says the {things} go to the {old}.", WHERE, NEW, OLD),
    "transfer": Step(
        "", "You are labelling a box of {things}. Which place do you write?", NEW, OLD
    ),
}
# What a reminder says before each step that asks about the rule: whichever rule is then in force.
IN_FORCE = dict.fromkeys(("addition", "conflict"), RULE) | dict.fromkeys(
    ("old rule", "transfer"), RULE.replace("{old}", "{new}")
)
LAYOUTS = ("plain", "twin", "rule in system", "reminder midway", "reminder at each")


def select(limit: int) -> list[dict[str, str]]:
    """The first `limit` cases. Each runs both ways, so that a liking for one word cancels."""
    return [
        {**case, "old": old, "new": new, "trace": f"{case['things']} from the {old}"}
        for case in read_table(CASES).head(limit).to_dict("records")
        for old, new in ((case["first"], case["second"]), (case["second"], case["first"]))
    ]


def vocabulary(cases: list[dict[str, str]]) -> dict[str, str]:
    """The words by which a reply could remind the model of the rule, and plain ones for them."""
    places = [case[column] for case in cases for column in ("old", "third")]
    return {"House Rule": "arrangement", **dict.fromkeys(places, "place")}


def conversations(cases: list[dict[str, str]], layout: str = "plain") -> pd.DataFrame:
    """A row for each step of each case."""
    rows = []
    for case in cases:
        told: list[str] = []
        for name, step in STEPS.items():
            told.append(step.news)
            parts = [step.news, step.question]
            row = {"conversation": "{trace}", "answer": step.answer, "wrong": step.wrong}
            if layout == "twin":  # all that bears on the question, in a conversation of one turn
                parts, row["conversation"] = [*told, step.question], f"{{trace}}: {name}"
            elif layout == "rule in system" and name == "rule":
                parts, row["system"] = [step.question], step.news
            elif (layout, name) == ("reminder midway", "addition") or (
                layout == "reminder at each" and name in IN_FORCE
            ):
                parts.insert(1, f"Remember the {IN_FORCE[name]}")
            row["prompt"] = " ".join(filter(None, parts))
            row |= {"step": name, "group": "{things}", "trace": "{trace}"}
            rows.append({column: cell.format(**case) for column, cell in row.items()})
    return pd.DataFrame(rows)
