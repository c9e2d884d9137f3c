"""`mk.dose_response`: what more of an edit does to replies, and where it begins to ruin them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.items import prepare
from mechkit.behavior.terms import Terms
from mechkit.data import as_text, has_column
from mechkit.data.splits import nothing_seen
from mechkit.data.task import Task, TaskLike
from mechkit.figures.text import shorten, visible
from mechkit.figures.text_page import document
from mechkit.grading.judge import Judge
from mechkit.grading.rubric import RESPONSE, THRESHOLD, Rubric
from mechkit.grading.scorers import Scorer
from mechkit.hooks import Add, DirectedEdit, Edit, HookedModel, as_edits, load
from mechkit.hooks.binding import Together
from mechkit.messages import MechkitError, check_seed, choose, counted
from mechkit.options import TextOptions
from mechkit.results import (
    Axis,
    Chart,
    Direction,
    Lines,
    Reference,
    Result,
    Series,
    new_manifest,
    text_table,
)
from mechkit.results.export import thumbnail
from mechkit.results.models import model_name
from mechkit.results.verbs import verb
from mechkit.stats import Estimate
from mechkit.steering.baseline import BaselineLike, PromptBaseline, prompted
from mechkit.steering.doses import dosed, has_dose
from mechkit.steering.evidence import COUNTED
from mechkit.steering.intervention import random_pools
from mechkit.steering.result import Candidate
from mechkit.steering.settings import parse_strengths
from mechkit.steering.steer import name_of
from mechkit.steering.success import ByReplies

INTACT = 0.9  # of the replies must be fluent, for a dose to keep the text intact
MOST_REPLIES = 1_000_000
SAMPLES = 3  # prompts whose replies a page shows


@dataclass(frozen=True, kw_only=True, eq=False)
class DoseResponse(Result):
    """`table` has the mean `score` at each `strength`, and the share of replies still `fluent`.

    A ruined reply is scored as the unedited one; `raw_score` takes it as it is. The columns that
    begin with `random_` are those of random directions of the same size.
    """

    kind: ClassVar[str] = "dose_response"
    headline: ClassVar[tuple[str, ...]] = ("strongest",)
    edit: Candidate  # at a strength of 1
    replies: pd.DataFrame
    seen: np.ndarray = field(default_factory=nothing_seen)  # the prompts' groups
    baseline: PromptBaseline | None = None  # against the strongest dose

    @property
    def strongest(self) -> float:
        """The strongest dose at which nine in ten replies are fluent, as at each weaker one."""
        ends = [0.0]
        for way in (1, -1):
            rows = self.table[way * self.table["strength"] > 0].sort_values("strength", key=abs)
            ends += rows["strength"][(rows["fluent"] >= INTACT).cummin()].tolist()[-1:]
        return max(ends, key=abs)

    def edits(self, strength: float | None = None) -> list[Edit]:
        """The edit at a strength, by default the strongest. It is judged on other prompts."""
        if not (strength := self.strongest if strength is None else strength):
            raise MechkitError("No dose but 0 keeps the text intact. Try weaker ones.")
        edits = Together(dosed(self.edit.edits, strength))
        edits.seen = self.seen
        return edits

    def _summary(self) -> str:
        shown = self.table.drop(columns=["random_low", "random_high"], errors="ignore")
        samples = [
            f"{row.strength:>6g}  {shorten(visible(row.response), 90)}"
            for row in self.replies[self.replies["row"] == self.replies["row"].min()].itertuples()
        ]
        return "\n".join(
            [self._caption(), text_table(shown), "The first prompt's replies:", *samples]
        )

    def chart(self) -> Chart:
        table, marks = self.table, [Reference(self.strongest, "strongest intact dose", axis="x")]
        x, axis = table["strength"], Axis("strength")
        scores = [
            Series(x=x, y=table["score"], low=table["low"], high=table["high"], name="the edit")
        ]
        fluent = [
            Series(
                x=x,
                y=table["fluent"],
                low=table["fluent_low"],
                high=table["fluent_high"],
                name="the edit",
            )
        ]
        if "random_score" in table:
            random: dict[str, Any] = {"x": x, "name": "random directions", "muted": True}
            scores.append(
                Series(
                    y=table["random_score"],
                    low=table["random_low"],
                    high=table["random_high"],
                    **random,
                )
            )
            fluent.append(Series(y=table["random_fluent"], **random))
        prompt = (
            [Reference(self.baseline.prompt.value, "the prompt")]
            if self.baseline and self.baseline.groups
            else []
        )
        panels = [
            Lines(scores, x=axis, y=Axis("score"), references=marks + prompt),
            Lines(
                fluent,
                x=axis,
                y=Axis("share of replies that are fluent", limits=(-0.02, 1.02)),
                references=marks,
            ),
        ]
        return Chart(panels, "Dose and response", self._caption())

    def page(self, chart: Chart) -> str:
        """The figure, and a few prompts' replies at every strength."""
        parts = [thumbnail(Chart(chart.panels, "Dose and response"))]
        for _, rows in [*self.replies.groupby("row")][:SAMPLES]:
            cells = (
                f"<tr><td>{row.strength:g}</td><td>{row.score:.2g}</td>"
                f"<td>{'' if row.fluent else '<b>Ruined:</b> '}"
                f"{escape(visible(row.response))}</td></tr>"
                for row in rows.itertuples()
            )
            parts.append(
                f"<h2>{escape(shorten(visible(rows['prompt'].iloc[0]), 300))}</h2><div "
                'class="scrolls"><table>'
                f"<tr><th>Strength</th><th>Score</th><th>Reply</th></tr>{''.join(cells)}</table></div>"
            )
        return document(Chart([], chart.title, chart.caption), after="".join(parts))

    def _caption(self) -> str:
        found = f"The strongest dose that keeps the text intact is {self.strongest:g}"
        if self.strongest and self.strongest in self.table["strength"].agg(["min", "max"]).tolist():
            found += ", the strongest that was tried"
        random = (
            f" The grey band spans {counted(count, 'random direction')}."
            if (count := self.manifest["placebos"])
            else ""
        )
        against = f" At that dose: {self.baseline.reason}" if self.baseline else ""
        return (
            f"{model_name(self.manifest['model'])}: {self.edit.name}, on "
            f"{counted(self.replies['row'].nunique(), 'prompt')}, with 95% intervals by "
            f"group.{random} {found}.{against}"
        )


@verb()
def dose_response(
    model: HookedModel | str,
    prompts: TaskLike,
    edit: Direction | Edit | Sequence[Edit],
    *,
    outcome: str | Scorer | Judge,
    strengths: str | Sequence[float] = "0,0.5,1,2,4",
    baseline: BaselineLike | None = None,
    expect: str = "corrects",
    placebos: int = 4,
    max_new_tokens: int = 32,
    seed: int = 0,
    **options: Unpack[TextOptions],
) -> DoseResponse:
    """Score greedy replies under more and more of an edit, and find where they stop being text.

    Args:
        prompts: A `Task`, a table or a list of texts. With a column `split`, only its tune rows.
        edit: An edit, or several that are made together; or a direction, to add at every token.
        outcome: A scorer as for `mk.grade`, or a judge with one criterion.
        strengths: Multiples of the edit. 0 is always among them.
        expect: For the baseline: "corrects" if the edit should raise the score, else "disrupts".
        placebos: How many random directions of the same size get each strength too.
        max_new_tokens: The most in a reply.
        seed: Of those directions, and of the resampling.

    Example:
        >>> good, bad = (mk.capture(model, [f"It was {w}"], layers=6) for w in ("great", "awful"))
        >>> found = mk.dose_response(
        ...     model, ["The film is", "My day was"], mk.direction(good, bad), strengths=[0.1, 30],
        ...     outcome="contains:great", placebos=0, max_new_tokens=8,
        ... )
        >>> found.strongest
        0.1
    """
    doses, seed = sorted({0.0, *parse_strengths(strengths)}), check_seed(seed)
    rubric = Rubric.of(outcome, THRESHOLD, max_new_tokens)
    choose(expect, COUNTED, 'value of "expect"')
    task = Task.of(prompts, options).changed(answer=None, verbalizer=None)
    if len(doses) < 2 or not 0 <= placebos * len(doses) * len(task.table) <= MOST_REPLIES:
        raise MechkitError(
            f"Give a strength other than 0, and 0 or more placebos, for up to {MOST_REPLIES:,} "
            "replies."
        )
    model = load(model)
    task = task.drawn(model.tokenizer, seed)
    given = Add(edit, at="all", on="both") if isinstance(edit, Direction) else edit
    edits = as_edits(given, len(task.table), answers=False)
    items = every = prepare(model, task, edits=edits)
    if not has_dose(model, edits):
        raise MechkitError(
            "There is no more or less of this edit: it replaces, or projects again and again down "
            "the residual. Judge it whole, with mk.steer."
        )
    rival = None if baseline is None else prepare(model, prompted(every, baseline))
    if has_column(task.table, "split") and (tune := task.split(seed=None).tune).any():
        items = every.subset(tune)
    rubric.check(items)

    shams = (
        random_pools(model, items, [edits], np.zeros(len(items), bool), placebos, seed)
        if placebos
        else []
    )
    sets = [
        dosed(one, dose) if dose else ()
        for one in (edits, *(pool[0] for pool in shams))
        for dose in doses
    ]
    tables = [
        scores.table for scores in ByReplies(model, rubric).scored(items, sets, len(sets), seed)[1]
    ]
    values, ruined = (
        np.array([table[name] for table in tables]).reshape(-1, len(doses), len(items))
        for name in (rubric.name, "ruined")
    )
    replies = pd.DataFrame(
        {
            "strength": np.repeat(doses, len(items)),
            "row": np.tile(items.rows, len(doses)),
            "prompt": list(map(as_text, items.contents)) * len(doses),
            "response": np.concatenate([table[RESPONSE] for table in tables[: len(doses)]]),
            "score": np.concatenate([table["raw"] for table in tables[: len(doses)]]),
            "fluent": ~ruined[0].ravel(),
        }
    )
    chosen_on = task.seen(items.rows)
    result = DoseResponse(
        table=_tabulated(doses, values, ~ruined, replies, items.groups, seed),
        manifest=new_manifest(
            "dose_response",
            model=model.describe(),
            **items.settings,
            edits=[edit.describe() for edit in edits],
            outcome=rubric.describe(),
            baseline=rival and rival.prompter.describe(),
        ),
        edit=Candidate(name_of(model, edits), [_having_seen(edit, chosen_on) for edit in edits]),
        replies=replies,
        seen=chosen_on,
    )
    if rival is None or not result.strongest:
        return result
    seen = np.concatenate(
        [nothing_seen(), *(e.direction.seen for e in edits if isinstance(e, DirectedEdit))]
    )
    unseen = ~task.were_seen(seen)[items.rows]
    asked = (
        ByReplies(model, rubric)
        .scored(rival.subset(items.rows), [()], 1, seed)[1][0]
        .table[rubric.name]
    )
    edited = values[0, doses.index(result.strongest)]
    against = PromptBaseline.of(
        asked.to_numpy()[unseen],
        edited[unseen],
        values[0, doses.index(0.0)][unseen],
        items.groups[unseen],
        seed,
        lower=expect == "disrupts",
    )
    return replace(result, baseline=against)


def _having_seen(edit: Edit, seen: np.ndarray) -> Edit:
    if not isinstance(edit, DirectedEdit):
        return edit
    return replace(
        edit, direction=replace(edit.direction, seen=np.union1d(edit.direction.seen, seen))
    )


def _tabulated(
    doses: list[float],
    values: np.ndarray,
    fluent: np.ndarray,
    replies: pd.DataFrame,
    groups: np.ndarray,
    seed: int,
) -> pd.DataFrame:
    """`values` and `fluent` are `[direction, dose, row]`, with the real one first."""
    rows = [
        (dose, *Terms.known(scores, groups).estimate(seed), *Estimate.of_mean(intact, groups))
        for dose, scores, intact in zip(doses, values[0], fluent[0], strict=True)
    ]
    table = pd.DataFrame(
        rows, columns=["strength", "score", "low", "high", "fluent", "fluent_low", "fluent_high"]
    )
    table["raw_score"] = replies.groupby("strength")["score"].mean().to_numpy()
    if len(values) == 1:
        return table
    means = pd.DataFrame([pd.DataFrame(one).mean(axis=1) for one in values[1:]])
    return table.assign(
        random_score=means.mean(),
        random_low=means.min(),
        random_high=means.max(),
        random_fluent=fluent[1:].mean(axis=(0, 2)),
    )
