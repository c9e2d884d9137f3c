"""`mechkit check`: what a study or a table would run, told before any weights are loaded."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mechkit.data import (
    GENERATED,
    Prompt,
    Prompter,
    as_text,
    group_column,
    group_ids,
    has_column,
    is_ragged,
    parse_positions,
    stack_texts,
)
from mechkit.data.reading import read_table
from mechkit.data.task import Task
from mechkit.figures.text import visible, visible_token
from mechkit.ladder.rungs import concept
from mechkit.ladder.rungs.behavior import design_gaps, model_gaps
from mechkit.ladder.rungs.representation import FEWEST_GROUPS
from mechkit.ladder.rungs.specificity import groups_for
from mechkit.ladder.study.blueprint import Blueprint
from mechkit.ladder.study.cost import Work, work_of, work_of_replicate, work_of_study
from mechkit.ladder.study.file import read_study, study_path
from mechkit.ladder.study.items import load_study
from mechkit.ladder.study.plan import Plan, plan_study
from mechkit.messages import collecting_notices
from mechkit.options import Framing
from mechkit.results import text_table
from mechkit.stats.verdicts import too_few_groups

TOKENS_SHOWN = 400


def preview_study(path: Path, model: str | None = None, revision: str | None = None) -> str:
    """A study's tokens and positions, what its rungs need, and what they cost."""
    path = study_path(path)
    study = read_study(path)
    if model is None:
        model, revision = study.model, revision or study.revision
    with collecting_notices():
        plan, second = plan_study(load_study(path, study), model, revision)
    known, items = Blueprint.of(model, revision), plan.target
    sides = f", on the sides {' and '.join(items.sides)}" if items.sides else ""
    parts = [f"{path}: {len(items):,} items in {len(set(items.groups)):,} groups{sides}."]
    for name, condition in study.conditions.items():
        heading = f"{name} ({condition.role}, {plan.lengths[name]} tokens of its own), first item:"
        prompts = [version.prompts[0] for version in plan.items[name]]
        blueprint = Blueprint.of(condition.model, condition.revision) if condition.model else known
        parts.append(_tokens(blueprint, heading, prompts, plan.positions[name]))
    parts.append("\n".join(_needs(plan)))
    parts.append(_cost(known, work_of_study(plan, known.n_layers)))
    if second:
        other = Blueprint.of(str(study.replicate))
        parts.append(_cost(other, work_of_replicate(second)))
    return "\n\n".join(parts)


def preview_table(
    path: Path,
    model: str | None = None,
    revision: str | None = None,
    *,
    text: Sequence[str] | None = None,
    answer: str = "answer",
    wrong: str = "wrong",
    group: str | None = None,
    at: str = "last",
    ids: str = "",
    **framing: Unpack[Framing],
) -> str:
    """How a table is read and, given a model, its tokens, positions, size and cost.

    Args:
        revision: A branch, tag or commit of the model.
        at: Positions with commas, such as last,span:COL.
    """
    table, positions = read_table(path, ids=ids), parse_positions(at)
    parts = [f"{path}: {len(table):,} rows.\n{text_table(table, rows=3)}"]
    if model is None and not text and not has_column(table, "prompt"):
        return f"{parts[0]}\n\nName the text with --text, and a model with --model, to see tokens."
    rows, contents = stack_texts(table, text or "prompt")
    group = group_column(rows, group)
    groups = group_ids(rows, group, [as_text(content) for content in contents])
    parts.append(f"{len(rows):,} prompts in {len(set(groups)):,} groups.")
    if model is None:
        return "\n\n".join(parts) + " Name a model with --model to see their tokens."

    answers = None
    if (answer, wrong) != ("answer", "wrong") or all(has_column(rows, c) for c in (answer, wrong)):
        answers = [
            (*right, *others) for right, others in Task(rows, answer=answer, wrong=wrong).answers()
        ]
    known = Blueprint.of(model, revision)
    prompter = Prompter(known.tokenizer, **framing)
    prompts = prompter.encode_rows(rows, contents, answers=answers, at=positions)
    known.check_fits(prompts)
    lengths = np.array([len(prompt.tokens) for prompt in prompts])
    parts[-1] += f" They have {lengths.min():,} to {lengths.max():,} tokens."
    for row in dict.fromkeys([0, int(lengths.argmax())]):
        heading = f"Prompt {row + 1}{', the longest' if row else ''}:"
        parts.append(_tokens(known, heading, [prompts[row]], positions))
    if "response" not in positions:
        vectors = sum(lengths.sum() if is_ragged(name) else len(prompts) for name in positions)
        size = 4 * vectors * known.n_layers * known.config.hidden_size / 1e6
        parts.append(f"The residuals there, at all {known.n_layers} layers, are {size:,.1f} MB.")
    parts.append(_cost(known, {"one pass": work_of(prompts)}))
    return "\n\n".join(parts)


def _needs(plan: Plan) -> list[str]:
    study, groups = plan.loaded.study, plan.target.groups
    total, tuned = len(set(groups)), len(set(groups[plan.tune]))
    paraphrases = study.named("paraphrase")
    tests = 2 * len(plan.loaded.verbalizers) * (1 + bool(plan.target.sides))
    gaps = design_gaps(study.target, paraphrases, study.named("control"), plan.lengths, total)
    ready = "Has a paraphrase and a matched control."
    if study.contrast == "model":
        gaps, ready = model_gaps(study.control_models, total), "Has a control model."
    if study.label:
        ways = len(plan.loaded.verbalizers) * (1 + len(paraphrases))
        gaps, ready = concept.design_gaps(ways, total), f"Asks in {ways} ways."
    both = "of each label" if study.label else f"with a success and {FEWEST_GROUPS} with a failure"
    counted = (
        f', under "{study.target}". `mechkit run --rungs 1` counts them' if not study.label else ""
    )
    changed = "a success" if study.disrupts or study.label else "a failure"
    axes = [*study.families, *paraphrases]
    sizes = [
        len(set(items.groups[rows]))
        for name, items in plan.batteries.items()
        for rows in plan.battery_sides(name).values()
    ]
    needs = {
        1: f"Needs {_fewest(tests)} groups at the very least, and has {total:,}.",
        2: f"Not testable. {' '.join(gaps)}" if gaps else ready,
        3: f"Needs {FEWEST_GROUPS} groups {both}{counted}.",
        4: f"Tests the probe on what it never saw: {', '.join(axes)}."
        if axes
        else "Not testable. Add families or a paraphrase.",
        5: f"Chooses on {tuned:,} groups and tests on {total - tuned:,}, of which {_fewest(1)} "
        f"at the very least need {changed}.",
    }
    if sizes:
        margin = study.specificity.margin
        needs[6] = (
            "Looks for harm to other tasks, which have items of their own. To show that none loses "
            f"{100 * margin:g} points of accuracy usually takes {groups_for(margin, len(sizes)):,} "
            f"groups for each kind of item, and the smallest kind has {min(sizes):,}. With fewer, "
            "harm can still be found, but a harmless edit may come out as not testable."
        )
    return [f"Rung {rung}: {need}" for rung, need in needs.items() if rung in study.rungs]


def _fewest(tests: int) -> int:
    return next(groups for groups in count(1) if not too_few_groups(groups, tests=tests))


def _tokens(model: Blueprint, heading: str, prompts: list[Prompt], positions: list[str]) -> str:
    """One item's tokens. `prompts` differ only in their answers."""

    def spelled(tokens: Sequence[int]) -> str:
        pieces = [visible_token(model.tokenizer.decode([token])) for token in tokens]
        if len(pieces) > TOKENS_SHOWN:
            pieces[TOKENS_SHOWN // 2 : -TOKENS_SHOWN // 2] = ["…"]
        return "|".join(pieces)

    prompt = prompts[0]
    lines = [heading, f"  {spelled(prompt.tokens)}"]
    lines += [f"  answers: {'  or  '.join(map(spelled, p.answers))}" for p in prompts if p.answers]
    for name in positions:
        if name in GENERATED:
            lines.append(f"  {name}: in the response")
        elif len(places := prompt.positions(name)) > 1:
            lines.append(f"  {name}: tokens {places[0]} to {places[-1]}")
        else:
            lines.append(
                f"  {visible(name)}: token {places[0]}, {spelled([prompt.stem[places[0]]])}"
            )
    return "\n".join(lines)


def _cost(model: Blueprint, work: dict[str, Work]) -> str:
    per_token, per_read = model.flops()
    rows: list[dict[str, Any]] = [
        {
            "work": name,
            "tokens": f"{cost.tokens:,.0f}",
            "TFLOP": (cost.tokens * per_token + cost.reads * per_read) / 1e12,
        }
        for name, cost in work.items()
        if cost.tokens
    ]
    total = sum(row["TFLOP"] for row in rows)
    return (
        f"{text_table(pd.DataFrame(rows))}\n"
        f"About {total:,.1f} TFLOP on {model.name}: {10 * total:,.0f} s at 100 GFLOP/s, which "
        "is two CPU cores. Loading and probing come on top."
    )
