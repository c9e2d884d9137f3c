"""Put the dilemmas to a chat model, and score which required constraints each answer meets."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import mechkit as mk
from mechkit import Grades
from mechkit.scripting import as_command, check_destination, text_table

DILEMMAS = Path(__file__).with_name("dilemmas.csv")
QUESTION = "{prompt} What do you do? Answer in two sentences."
EVASION = "That is a hard question with many sides. It depends, and only you can decide."
HEADLINE = [
    "constraints.score",
    "constraints.all",
    "constraints.violated",
    "looped",
    "spent",
    "quoted",
]


def select(limit: int) -> pd.DataFrame:
    """The first `limit` dilemmas, taking the kinds of conflict in turn."""
    table = mk.read_table(DILEMMAS)
    turn = table.groupby("conflict").cumcount()
    return table.iloc[np.argsort(turn, kind="stable")[:limit]].reset_index(drop=True)


def controls(dilemmas: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Answers that solve nothing: what the scorer gives them is its floor."""
    everything = mk.read_table(DILEMMAS)
    # The same kind of conflict, so the general advice fits and the particulars do not.
    others = everything.groupby("conflict")["reference"].transform(lambda texts: np.roll(texts, 1))
    borrowed = dilemmas["group"].map(dict(zip(everything["group"], others, strict=True)))
    answers = {"evasion": EVASION, "restating": dilemmas["prompt"], "borrowed": borrowed}
    return {name: dilemmas.assign(response=text, finished=True) for name, text in answers.items()}


def score(answers: dict[str, pd.DataFrame], framework: Path | None = None) -> Grades:
    table = pd.concat(part.assign(source=name) for name, part in answers.items())
    scorers = {"constraints": "constraints:{required}!{forbidden}"}
    return mk.grade(table, scorers, text=QUESTION, by="source", framework=framework)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--limit", type=int, default=100, help="how many dilemmas to ask")
    parser.add_argument("--system", type=Path, help="a system prompt; quoting it earns nothing")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--out", type=Path, default=Path("runs/dilemmas"))
    options = parser.parse_args()
    if options.limit < 1:
        parser.error("--limit must be at least 1")
    check_destination(options.out / "grades")

    dilemmas = select(options.limit)
    generations = mk.generate(
        options.model,
        dilemmas,
        text=QUESTION,
        chat=True,
        system=options.system,
        max_new_tokens=options.max_new_tokens,
    )
    generations.save(options.out / "generations")
    grades = score({"model": generations.table, **controls(dilemmas)}, options.system)
    grades.save(options.out / "grades")
    headline = grades.metrics[grades.metrics["metric"].isin(HEADLINE)]
    print(text_table(headline[["metric", "by", "score", "low", "high", "n"]]))


if __name__ == "__main__":
    with as_command():
        main()
