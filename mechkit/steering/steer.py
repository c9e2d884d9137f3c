"""`mk.steer`: from items and a direction to a confusion table and its controls."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from mechkit.behavior.items import Items, check_columns, prepare_for
from mechkit.behavior.log_probs import RULES
from mechkit.behavior.result import COLUMNS
from mechkit.data import parse_positions
from mechkit.data.splits import nothing_seen
from mechkit.data.tables import with_columns
from mechkit.data.task import Task, TaskLike
from mechkit.grading.judge import Judge
from mechkit.grading.rubric import Rubric
from mechkit.grading.scorers import Scorer
from mechkit.hooks import Add, DirectedEdit, Edit, HookedModel, as_edits, bind, load
from mechkit.hooks.binding import Together
from mechkit.hooks.sites import Layers
from mechkit.messages import MechkitError, check_seed, choose
from mechkit.metrics.built_in import MetricLike, parse_metrics
from mechkit.metrics.metric import Metric
from mechkit.options import ItemOptions
from mechkit.results import Direction
from mechkit.results.verbs import verb
from mechkit.steering.baseline import BaselineLike, PromptBaseline, prompted
from mechkit.steering.edit_inputs import EditInputs
from mechkit.steering.evidence import COUNTED
from mechkit.steering.intervention import check_design, intervene
from mechkit.steering.result import Candidate, Outcome
from mechkit.steering.settings import EditSettings, answer_directions, success_directions
from mechkit.steering.success import ByMetric, ByReplies, SuccessRule

ITEMS_OF_A_BUILT_IN_TASK = 64
NAMED = 3  # of edits that are made together
DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85)


@verb("Steering")
def steer(
    model: HookedModel | str,
    items: TaskLike,
    direction: Direction | Edit | Sequence[Direction | Edit | Sequence[Edit]] | None = None,
    *,
    strength: float | str | Sequence[float] | None = None,
    layer: Layers | None = None,
    edit: str | Sequence[str] = "add",
    relative: bool = False,
    at: str | int | Sequence[str | int] | None = None,
    on: str = "prompt",
    placebos: int = 39,
    rule: str = "mean",
    metric: MetricLike | None = None,
    outcome: str | Scorer | Judge | None = None,
    threshold: float = 0.5,
    max_new_tokens: int = 32,
    expect: str = "corrects",
    baseline: BaselineLike | None = None,
    seed: int = 0,
    checkpoint: str | Path | None = None,
    **options: Unpack[ItemOptions],
) -> Outcome:
    """Edit activations along a direction, and count the items that this corrects and disrupts.

    Whatever is fitted or chosen uses the tune rows, and is judged once on the test rows: by a
    column `split`, or else half the groups each. With no such column, one setting of a given
    direction is judged on every row. A group that the direction came from is never judged on.

    Args:
        direction: One, or several to choose among. By default, answer minus wrong. In its place
            may stand an edit, such as `mk.Apply`, or several; an inner list is made together.
        strength: Multiples of the direction's length. A list is chosen among, as is the default.
        layer: The layers to try. By default each of a direction's own, or five across the depth.
        edit: "add", "clamp", "project_out", "mean_ablate", "leace", a list of those, or "all".
        relative: Read `strength` as shares of the activation's norm.
        at: The prompt's positions to edit, as for `mk.Add`.
        on: "prompt", "generated" or "both", as for `mk.Add`.
        placebos: How many sham edits the real one is ranked against. Where a setting is chosen,
            each is the winner of the same search among random directions, and 19 are allowed.
        wrong: The column of wrong answers.
        metric: In the margin's place: logit_diff or token_sets, or a function as for `mk.score`,
            where above 0 is a success; or probability, where above a half is.
        outcome: Judge generated text in place of answers, by a scorer as for `mk.grade` or a judge
            with one criterion. The default direction is then successes minus failures.
        threshold: With `outcome`, a greedy reply is a success where its score is above this.
        max_new_tokens: With `outcome`, the most tokens in a reply.
        expect: "corrects", or "disrupts" to test that successes need what the edit removes.
        seed: Of the split, the placebos and the resampling.

    Notes:
        With no direction, it is the mean residual on right answers minus that on wrong ones.
        Strengths are by default 0.5, 1, 2 and 4, or if `relative` a tenth of those. "clamp" sets
        the coordinate to its mean plus `strength` lengths. Each item has one wrong answer, and a
        `pattern` cannot be edited. Without answers, neither top-1 accuracy nor a bias is checked.

        A search tries every setting on a sixteenth of the tune rows (at least 16), the best quarter
        on a quarter of the rows, and the best quarter of those (at least three) on all. If all
        lower top-1 accuracy, none is judged. Placebos stop once 8, or a fifth, do as well as the
        edit, since no more could change the verdict (Besag and Clifford 1991). Judging takes up to
        68 runs of each test item. `dose` has net corrections at -1, 0, 0.5, 1 and 2 times the edit,
        beside eight placebos.

        A model responds most to the directions along which its activations vary. So placebos are
        drawn from the power of the covariance, from -1 to 1, under which the real direction is
        likeliest, or a higher one if the items would vary less along a placebo than along it.
        Always using the full covariance would set a probe against placebos that do more damage than
        it does. The covariance is estimated from all items, since one from a few rows misses how
        others vary. The placebo of a patch takes another item's vector, and that of a function
        turns each move at random. That of a projection at every layer follows its running total;
        such an edit has no dose, since half of it, repeated, still removes nearly all.

        The bias check covers answers that occur in five groups or more, against the best constants
        on tune and against the edit's own mean shifts. A large constant disrupts half of anything,
        so under "disrupts" only the latter count, and top-1 accuracy may fall.

        A reply is `ruined` if it is empty; if its mean loss under the unedited model, without its
        worst token, is 2 nats above the unedited reply's; or if, in windows of 16 tokens, its share
        of distinct tokens is at most half of that reply's, or at most a quarter. It counts as
        unchanged, as does a reply that gets no score.

    Example:
        >>> good, bad = (mk.capture(model, [f"It was {w}, so"], layers=11) for w in ("good", "bad"))
        >>> items = [{"prompt": text, "answer": " good", "wrong": " bad"}
        ...          for text in ("War is", "Pain is")]
        >>> steered = mk.steer(model, items, mk.direction(good, bad), strength=4)
        >>> (steered.table["margin_after"] > steered.table["margin_before"]).tolist()
        [True, True]
    """
    choose(rule, RULES, "rule")
    choose(expect, COUNTED, 'value of "expect"')
    check_seed(seed)
    settings, task = EditSettings.parse(edit, strength, relative), Task.of(items, options)
    measured = None if metric is None else _one_metric(metric, rule)
    rubric = None if outcome is None else Rubric.of(outcome, threshold, max_new_tokens)
    if rubric and (metric or task.verbalizer or task.sides):
        raise MechkitError("An outcome scores replies. Leave out metric, verbalizer and sides.")
    if rubric:
        task = task.changed(answer=None)
    else:
        check_columns(task, [measured] if measured else [])
    model = load(model)
    task = task.drawn(model.tokenizer, seed, ITEMS_OF_A_BUILT_IN_TASK)
    ready = _ready(model, direction, len(task.table), task.has_answers)
    placed = (strength, layer, edit, relative, at, on) != (None, None, "add", False, None, "prompt")
    if ready and placed:
        raise MechkitError(
            "An edit says for itself where it falls and how far. Leave out strength, layer, edit, "
            "relative, at and on."
        )
    directions = [] if ready or direction is None else _placed(model, direction, layer)
    places = [Add(given, at=at, on=on) for given in directions]
    made = [*places, *(edit for candidate in ready for edit in candidate.edits)]
    as_edits(made, len(task.table), answers=task.has_answers)
    metrics = [measured] if measured else []
    prepared = prepare_for(
        model, task, metrics, edits=made, at=() if at is None else parse_positions(at)
    )
    rival = None if baseline is None else prepare_for(model, prompted(prepared, baseline), metrics)
    if direction is None and not (prepared.wrongs or rubric):
        raise MechkitError("With no answers to find a direction from, give one or an edit.")

    searched = (len(ready) or len(places) * len(settings)) != 1
    sets = [direction, *direction] if isinstance(direction, list | tuple) else []
    fitted = [e.direction for e in made if isinstance(e, DirectedEdit)]
    fitted += [one for one in sets if isinstance(one, Together)]  # type: ignore[misc]
    seen = np.concatenate([nothing_seen(), *(one.seen for one in fitted)])
    split = task.split(seed=seed if searched else None, seen=seen)
    if not (held_out := bool(split.test.any())):  # the numbers are shown, but there is no verdict
        split = task.split(seed=seed if searched else None)
    tune = split.tune
    if not searched:  # nothing is chosen, so the tune rows have no part to play
        prepared, tune = prepared.subset(split.test), tune[split.test]
    check_design(prepared, tune, placebos, searched=searched)
    fitting = prepared.subset(tune) if searched else prepared
    if rubric:  # a scorer that cannot read these rows is named before anything is generated
        rubric.check(prepared)
    if direction is None:
        directions = _default_directions(model, fitting, layer, rubric, expect)
    if searched:
        chosen_on = task.seen(tune)
        directions = [replace(d, seen=np.union1d(d.seen, chosen_on)) for d in directions]
    places = [Add(found, at=at, on=on) for found in directions]
    writes = (write for prompt in prepared.prompts for write in bind(model, places or made, prompt))
    if not rubric and not any(write.positions for write in writes):
        raise MechkitError(
            'Answers of one token are scored before anything is generated, so on="generated" '
            'would change nothing. Use "prompt" or "both".'
        )
    candidates = ready or list(
        settings.candidates(places, EditInputs(model, fitting.prompts, places))
    )
    result = intervene(
        model,
        prepared,
        candidates[0] if len(candidates) == 1 else candidates,
        tune=tune,
        placebos=placebos,
        rule=rule,
        metric=measured,
        outcome=rubric,
        expect=expect,
        seed=seed,
        checkpoint=checkpoint,
    )
    if rival and result.chosen:
        success = ByReplies(model, rubric) if rubric else ByMetric(model, rule, measured)
        result = _against_prompt(result, success, rival, expect, seed, held_out)
    return replace(result, evidence=result.evidence and replace(result.evidence, held_out=held_out))


def _against_prompt(
    result: Outcome, success: SuccessRule, rival: Items, expect: str, seed: int, held_out: bool
) -> Outcome:
    judged = rival.subset(result.table["row"].to_numpy())
    asked, edited = success.values(judged, [()])[0] > 0, result.table["correct_after"].to_numpy()
    against = PromptBaseline.of(
        asked,
        edited,
        result.table["correct_before"].to_numpy(),
        judged.groups,
        seed,
        lower=expect == "disrupts",
    )
    return replace(
        result,
        table=with_columns(result.table, {"correct_prompted": asked}),
        manifest=result.manifest | {"baseline": rival.prompter.describe()},
        baseline=against if held_out else replace(against, groups=0),
    )


def _one_metric(metric: MetricLike, rule: str) -> Metric | None:
    """None for the margin, which is measured in any case."""
    first, *others = parse_metrics(metric, rule=rule, taken=COLUMNS).values()
    if others or first.threshold is None:
        raise MechkitError(
            "An edit is judged by one metric that says which items are successes, unlike "
            f'"{metric}". '
            "Use logit_diff, probability, token_sets, or a function that is above 0 for a success."
        )
    return None if first.name == "margin" else first


def _default_directions(
    model: HookedModel, items: Items, layer: Layers | None, rubric: Rubric | None, expect: str
) -> list[Direction]:
    # After the last layer, an edit is a bias on the logits.
    spread = [max(0, min(int(depth * model.n_layers), model.n_layers - 2)) for depth in DEPTHS]
    layers = [n for _, n in model.cells("resid_post", spread if layer is None else layer)]
    if rubric:
        (margins,) = ByReplies(model, rubric).values(items, [()])
        directions = success_directions(model, items, margins > 0, layers)
    else:
        directions = answer_directions(model, items, layers)
    return directions if expect == "corrects" else [-direction for direction in directions]


def _ready(model: HookedModel, given: Any, rows: int, answered: bool) -> list[Candidate]:
    """The candidates, if the user gave edits and not directions."""
    listed = (
        given if isinstance(given, list | tuple) and not isinstance(given, Together) else [given]
    )
    sets = [entry if isinstance(entry, list | tuple) else [entry] for entry in listed]
    if not any(isinstance(edit, Edit) for edits in sets for edit in edits):
        return []
    sets = [as_edits(edits, rows, answers=answered) for edits in sets]
    if any(
        place[0] == "pattern" for edits in sets for edit in edits for place in edit.places(model)
    ):
        raise MechkitError(
            'An attention pattern has no random direction for a placebo. Edit the site "head".'
        )
    numbers = [(f"{number}: " if len(sets) > 1 else "") for number in range(1, len(sets) + 1)]
    return [
        Candidate(number + name_of(model, edits), edits)
        for number, edits in zip(numbers, sets, strict=True)
    ]


def name_of(model: HookedModel, edits: Sequence[Edit]) -> str:
    """Of edits that are made together, for tables and figures."""
    if len(edits) > NAMED:
        return f"{_name(model, edits[0])} and {len(edits) - 1} more"
    return " and ".join(_name(model, edit) for edit in edits)


def _name(model: HookedModel, edit: Edit) -> str:
    cells = list(dict.fromkeys(f"{site} {layer}" for site, layer, _ in edit.places(model)))
    where = cells[0] if len(cells) == 1 else f"{len(cells)} places from {cells[0]}"
    for part in ("head", "unit"):
        if (which := getattr(edit, part, None)) is not None:
            where = f"{where.replace('head ', 'layer ')}, {part} {which}"
    tokens = ",".join([*edit.positions, *(["generated"] if edit.on != "prompt" else [])])
    return f"{getattr(edit, 'label', type(edit).__name__)} at {where}, {tokens}"


def _placed(model: HookedModel, direction: Any, layer: Layers | None) -> list[Direction]:
    """Each direction at its own layer, or at each of the layers asked for."""
    directions: list[Any] = [*direction] if isinstance(direction, list | tuple) else [direction]
    if not directions or not all(isinstance(direction, Direction) for direction in directions):
        raise MechkitError(
            "Steering needs a Direction or an edit, or a list: from mk.direction, from a sweep's "
            ".direction(), or from mk.Direction.of(vector, layer=...)."
        )
    placed = [
        one.at(moved) if one.layers else replace(one, layer=moved)
        for one in directions
        for _, moved in model.cells(one.site, (one.layers or one.layer) if layer is None else layer)
    ]
    if not all(direction.norm for direction in placed):
        raise MechkitError("The direction is zero, so it would change nothing. Find another.")
    return placed
