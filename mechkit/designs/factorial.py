"""`mk.factorial`: two sets of weights by two prompts."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.items import check_columns, prepare
from mechkit.behavior.log_probs import RULES, measure
from mechkit.behavior.result import Scores
from mechkit.data import framing_difference
from mechkit.data.task import Task, TaskLike
from mechkit.designs.contrasts import Runs, warnings_of
from mechkit.hooks import load
from mechkit.messages import MechkitError, check_seed, choose
from mechkit.options import Framing, ItemOptions
from mechkit.results import (
    Axis,
    Bars,
    Chart,
    Reference,
    Result,
    Series,
    new_manifest,
    text_table,
)
from mechkit.results.verbs import verb

# The cells, in order: first weights with the first and the second prompt, then second weights.
TERMS = {
    "weights": (-0.5, -0.5, 0.5, 0.5),
    "prompt": (-0.5, 0.5, -0.5, 0.5),
    "interaction": (1, -1, -1, 1),
    "weights alone": (-1, 0, 1, 0),
    "prompt alone": (-1, 1, 0, 0),
}
FAMILIES = ("main", "main", "main", "alone", "alone")


@dataclass(frozen=True, kw_only=True, eq=False)
class Factorial(Result):
    """`table` has `term, metric, effect, low, high, p, p_adjusted`: second level minus first."""

    kind: ClassVar[str] = "factorial"
    cells: pd.DataFrame  # weights, prompt, metric, score, low, high
    by_item: pd.DataFrame  # weights, prompt, row, group, margin, correct, top1, mass
    metric: str  # the primary one: D, or the margin where there are no sides

    def _summary(self) -> str:
        keys = ["weights", "prompt"]
        wide = self.cells.pivot_table("score", keys, "metric", sort=False).reset_index()
        shown = self.table[self.table["metric"].isin([self.metric, "M", "accuracy"])]
        return "\n".join([self._caption(), text_table(wide), "", text_table(shown)])

    @property
    def warnings(self) -> list[str]:
        return warnings_of(self.cells, self.by_item["group"].nunique(), FAMILIES.count("main"))

    def chart(self) -> Chart:
        panels = []
        for metric, unit in ((self.metric, " (nats)"), ("accuracy", "")):
            cells = self.cells[self.cells["metric"] == metric]
            series = [
                Series(y=rows["score"], low=rows["low"], high=rows["high"], name=str(name))
                for name, rows in cells.groupby("weights", sort=False)
            ]
            x = Axis("prompt", ticks=cells["prompt"].unique().tolist())
            terms = self.table[self.table["metric"] == metric].head(FAMILIES.count("main"))
            effects = Series(y=terms["effect"], low=terms["low"], high=terms["high"], muted=True)
            ticks = [f"{row.term} (p={row.p_adjusted:.2g})" for row in terms.itertuples()]
            change = Axis(f"effect on {metric}{unit}")
            panels += [
                Bars(series, x=x, y=Axis(metric + unit)),
                Bars([effects], x=Axis(ticks=ticks), y=change, references=[Reference(0)]),
            ]
        note = "Whiskers are 95% intervals over groups, and p is corrected by Holm."
        return Chart(panels, "Weights by prompt", f"{self._caption()} {note}")

    def _caption(self) -> str:
        weights, prompts = (self.cells[factor].unique() for factor in ("weights", "prompt"))
        lean = f' A positive M leans to "{s[0]}".' if (s := self.manifest["sides"]) else ""
        return (
            f"{self.by_item['row'].nunique():,} items in {self.by_item['group'].nunique():,} "
            f'groups. Weights: "{weights[1]}" minus "{weights[0]}". '
            f'Prompt: "{prompts[1]}" minus "{prompts[0]}".{lean}'
        )


@verb("Behavior")
def factorial(
    models: Mapping[str, Any],
    items: TaskLike,
    *,
    prompts: Mapping[str, Framing],
    rule: str = "mean",
    seed: int = 0,
    **options: Unpack[ItemOptions],
) -> Factorial:
    """Score items under two models and two prompts, and tell apart what each of them changes.

    Args:
        models: Two names, each with whatever `mk.load` takes. The reference comes first. Models
            given by name, by folder or as `partial(mk.load, ...)` are loaded one at a time.
        prompts: Two names, each with a framing such as `{"system": "rule.txt"}`. The reference
            comes first.
        sides: The two values of the column `side`, as in `mk.score`.
        verbalizer: A phrase for each side, in place of the answer columns.
        seed: Of the intervals and tests.

    Notes:
        With cells A and B under the first weights, and C and D under the second, `weights` is (C +
        D - A - B) / 2, `prompt` is (B + D - A - C) / 2, `interaction` is (D - C) - (B - A),
        `weights alone` is C - A and `prompt alone` is B - A. Holm's correction is within one
        metric, over the first three or the last two. PEFT changes the model that it is given, so
        load the base weights a second time.

    Example:
        >>> items = [{"prompt": " up:", "answer": " down", "wrong": " up"},
        ...          {"prompt": " good:", "answer": " bad", "wrong": " good"}]
        >>> models = {"base": model, "tuned": "distilbert/distilgpt2"}  # or a fine-tune
        >>> prompts = {"bare": {}, "shown": {"prefix": " hot: cold, big: small,"}}
        >>> cells = mk.factorial(models, items, prompts=prompts).cells
        >>> sorted(set(zip(cells["weights"], cells["prompt"])))
        [('base', 'bare'), ('base', 'shown'), ('tuned', 'bare'), ('tuned', 'shown')]
    """
    choose(rule, RULES, "rule")
    check_seed(seed)
    for what, levels in (("models", models), ("prompts", prompts)):
        if not isinstance(levels, Mapping) or len(levels) != 2:
            raise MechkitError(f"Give {what} as a dict of two names, with the reference first.")
    if not all(isinstance(framing, Mapping) for framing in prompts.values()):
        raise MechkitError('Give each prompt as a framing: {"system": TEXT} or {"prefix": TEXT}.')
    task = Task.of(items, options)
    check_columns(task)

    scores, described, framed = [], {}, []
    for name, source in models.items():
        model = load(source)
        task = task.drawn(model.tokenizer, seed)
        both = [prepare(model, task, **framing) for framing in prompts.values()]
        if both[0].prompts == both[1].prompts:
            raise MechkitError("The two prompts give the same tokens. Change one of them.")
        framed.append([prepared.settings["framing"] for prepared in both])
        if differences := list(filter(None, map(framing_difference, framed[0], framed[-1]))):
            raise MechkitError(
                f"The two models would not be given the same text. {differences[0]} For one "
                "template in both, load the second with mk.load(name, tokenizer=the_first)."
            )
        scores += [
            Scores.of(prepared, measure(model, prepared)[0], {}, rule, seed) for prepared in both
        ]
        described[name] = model.describe()
        del model
    margins = np.array([run.table["margin"] for run in scores])
    if np.allclose(margins[:2], margins[2:], atol=1e-4, rtol=0):
        raise MechkitError(
            "The two models give the same margins, so they are one model. PEFT changes the model "
            "that it is given: load the base weights a second time."
        )

    runs = Runs(both[0], scores, seed)
    cells = pd.DataFrame(product(models, prompts), columns=["weights", "prompt"])
    terms = pd.DataFrame({"term": list(TERMS)})
    settings = both[0].settings | {
        "framing": {
            name: prepared.settings["framing"] for name, prepared in zip(prompts, both, strict=True)
        }
    }
    return Factorial(
        table=runs.effects(terms, np.array(list(TERMS.values())), FAMILIES),
        manifest=new_manifest("factorial", models=described, **settings),
        cells=runs.levels(cells, np.eye(4)),
        by_item=runs.by_item(cells),
        metric=runs.metrics[0],
    )
