"""The commands about what a model says, where a shell must say more than one verb takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mechkit as mk
from mechkit.cli.commands import command
from mechkit.cli.output import Output
from mechkit.cli.values import Loader
from mechkit.messages import MechkitError

JOB = "Behavior"


@command(JOB, "mechkit.behavior.generate:generate")
def generate(
    model: Loader,
    prompts: Any,
    *,
    direction: "mk.Direction | None" = None,
    strength: float = 1.0,
    relative: bool = False,
    edits: Any = (),
    at: str | None = None,
    on: str | None = None,
    **options: Any,
) -> "mk.Generations":
    """Continue each prompt, with or without steering.

    Args:
        prompts: A table, a prompt on each line, ioi, or repeated.
        strength: Multiplies the direction, which is added.
        relative: Read the strength as a share of the activation's norm.
        at: The prompt's positions to edit. By default, the edit's own.
        on: prompt, generated or both. By default, both.
    """
    if direction is None and (strength != 1 or relative):
        raise MechkitError("--strength and --relative scale a --direction. Give one.")
    if direction is None and not edits and (at or on):
        raise MechkitError("--at and --on place an edit. Give --direction or --edits.")
    place: dict[str, Any] = {"on": on or "both", **({"at": at} if at else {})}
    added = [mk.Add(direction, strength, relative=relative, **place)] if direction else []
    edits = [*added, *(replace(edit, **place) for edit in edits)]
    return mk.generate(model, prompts, edits=edits, **options)


@command(JOB, "mechkit.grading.grade:grade")
def grade(
    outputs: Path,
    *,
    model: Loader,
    output: Output,
    scorers: Sequence[str] = (),
    criteria: Sequence[str] = (),
    base_url: str | None = None,
    key_env: str | None = None,
    max_new_tokens: int = 8,
    sheet: Path | None = None,
    size: int = 20,
    labels: Path | None = None,
    **options: Any,
) -> None:
    """Score generated text by rules, your own function, or a model as judge.

    Args:
        outputs: A table of responses, or saved generations or grades.
        scorers: NAME=SPEC, such as right=contains:{answer}.
        criteria: NAME=QUESTION, for --model to judge.
        base_url: An endpoint that serves --model.
        key_env: The variable that holds its key.
        max_new_tokens: The most in a judge's answer.
        sheet: Write a blind CSV sheet to label.
        size: The rows in that sheet.
        labels: A labelled sheet, whose agreement with the scores is reported.
    """
    from mechkit.grading.calibrate import check_sheet
    from mechkit.grading.scorers import named, parse_scorer

    judge_name = model.keywords.get("model")
    if bool(criteria) != bool(judge_name) or ((base_url or key_env) and not criteria):
        raise MechkitError("A judge needs both --model and --criteria NAME=QUESTION.")
    if sheet:
        check_sheet(sheet)
    filled = mk.read_table(labels) if labels else None  # before a judge spends hours
    rules = {name: parse_scorer(spec) for name, spec in named(scorers, "scorer").items()}
    questions = named(criteria, "criterion")
    grades = mk.open(outputs) if outputs.is_dir() else outputs
    if scorers or criteria or not (isinstance(grades, mk.Grades) and (sheet or labels)):
        judge = None
        if judge_name:
            served = base_url and mk.Endpoint(base_url, judge_name, key_env=key_env)
            judge = mk.Judge(served or model(), questions, max_new_tokens=max_new_tokens)
        grades = mk.grade(grades, rules, judge=judge, **options)
    output.deliver(grades if filled is None else mk.calibrate(grades, filled))
    if sheet:
        mk.write_sheet(grades, sheet, size=size, seed=options.get("seed", 0))


@command(JOB, "mechkit.designs.factorial:factorial")
def factorial(
    model: Loader,
    items: Any,
    *,
    tuned: Any,
    target_system: Path | None = None,
    target_prefix: Path | None = None,
    **options: Any,
) -> "mk.Factorial":
    """Cross two models with two prompts: main effects and interaction.

    Args:
        tuned: The weights to compare with --model.
        target_system: A file, to compare with --system.
        target_prefix: A file, to compare with --prefix.
    """
    from mechkit.data import text_or_file

    given = {"system": target_system, "prefix": target_prefix}
    target: Any = {place: text_or_file(file) for place, file in given.items() if file}
    if not target:
        raise MechkitError("Give the second prompt with --target-system or --target-prefix.")
    models = {"base": model, "tuned": tuned}
    return mk.factorial(models, items, prompts={"control": {}, "target": target}, **options)


@command(JOB, "mechkit.designs.turns:turns")
def turns(
    file: Path,
    *,
    model: Loader,
    out: Path,
    neutral: Path | None = None,
    ids: str = "",
    **options: Any,
) -> None:
    """Write conversations as one prompt a turn, for score, generate and capture.

    Args:
        file: A row for each turn, or for each list of messages.
        out: The table to write, FILE.jsonl.
        neutral: A table with the columns term and neutral.
    """
    from mechkit.data import cell_texts
    from mechkit.designs.turns import GENERATED
    from mechkit.scripting import check_destination, write_table

    if out.suffix.lower() != ".jsonl" or out.resolve() == file.resolve():
        raise MechkitError("Give --out a file of its own that ends in .jsonl.")
    check_destination(out.with_suffix(""))
    if neutral:
        listed = mk.read_table(neutral)
        plainer = cell_texts(listed, "neutral", empty=True)
        options["neutral"] = dict(zip(cell_texts(listed, "term"), plainer, strict=True))
    writer: Any = model if options.get("history") in GENERATED else None
    made = mk.turns(mk.read_table(file, ids=ids), model=writer, **options)
    write_table(made, out)
    print(f"{out}: {len(made):,} turns of {made['conversation'].nunique():,} conversations.")
