"""`mk.dissect`: which sections of a prompt matter, in which order, and how much of it is enough."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, permutations
from typing import Any, ClassVar, NamedTuple, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.answers import JoinCheck
from mechkit.behavior.items import Items, check_columns, prepare
from mechkit.behavior.log_probs import RULES, measure
from mechkit.behavior.result import Scores
from mechkit.data import text_or_file
from mechkit.data.sections import Sections
from mechkit.data.task import Task, TaskLike
from mechkit.designs.contrasts import Runs, warnings_of
from mechkit.figures.chart import Plot
from mechkit.hooks import HookedModel, load
from mechkit.messages import MechkitError, check_seed, choose
from mechkit.options import ItemOptions
from mechkit.results import (
    Axis,
    Bars,
    Chart,
    Lines,
    Reference,
    Result,
    Series,
    new_manifest,
    text_table,
)
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress

DESIGNS = {
    "leave_out": "section left out",
    "reorder": "order of the sections",
    "dose": "sections kept",
    "saturation": "copies of the sections",
}
COPIES = (2, 3, 4)


class Variant(NamedTuple):
    """One row of the table. It is the mean over its `texts`."""

    design: str
    variant: str
    texts: list[str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Dissection(Result):
    """`table` has `design, variant, metric`, and `effect`: the variant minus the whole prompt."""

    kind: ClassVar[str] = "dissection"
    levels: pd.DataFrame  # design, variant, metric, score, low, high; the whole prompt is first
    prompts: pd.DataFrame  # design, variant, run, tokens, text: everything that was tried
    by_item: pd.DataFrame  # run, row, group, margin, correct, top1, mass
    sections: tuple[str, ...]
    metric: str  # the primary one: D, or the margin where there are no sides

    def _summary(self) -> str:
        whole = self.levels[self.levels["design"] == "whole"]
        scores = ", ".join(f"{row.metric} {row.score:.3f}" for row in whole.itertuples())
        shown = self.table[self.table["metric"] == self.metric].drop(columns="metric")
        accuracy = self.levels.loc[self.levels["metric"] == "accuracy", "score"].to_numpy()[1:]
        return "\n".join(
            [
                self._caption(),
                f"The whole prompt: {scores}. Each variant's {self.metric} minus that:",
                text_table(shown.assign(accuracy=accuracy), rows=len(shown)),
            ]
        )

    @property
    def warnings(self) -> list[str]:
        tests = self.table[self.table["metric"] == self.metric]["design"].value_counts().max()
        return warnings_of(self.levels, self.by_item["group"].nunique(), tests)

    def chart(self) -> Chart:
        panels: list[Plot] = []
        y, zero = Axis(f"change in {self.metric} (nats)"), [Reference(0)]
        shown = self.table[self.table["metric"] == self.metric]
        for design, rows in shown.groupby("design", sort=False):
            values = rows[["effect", "low", "high"]].to_numpy()
            ticks = rows["variant"].tolist()
            if design == "dose":  # each curve meets the whole prompt, at 0
                values, ticks = np.vstack([values, np.zeros(3)]), [*ticks, len(self.sections)]
            elif design == "saturation":
                values, ticks = np.vstack([np.zeros(3), values]), [1, *ticks]
            series = Series(y=values[:, 0], low=values[:, 1], high=values[:, 2])
            kind = Lines if design in ("dose", "saturation") else Bars
            panels.append(
                kind([series], x=Axis(DESIGNS[design], ticks=ticks), y=y, references=zero)
            )
        note = "Changes are from the whole prompt, with 95% intervals over groups."
        return Chart(panels, "Prompt ablations", f"{self._caption()} {note}")

    def _caption(self) -> str:
        numbered = ", ".join(f"{i} {name}" for i, name in enumerate(self.sections, 1))
        return (
            f"{self.manifest['model']['name']}: {self.by_item['row'].nunique():,} items in "
            f"{self.by_item['group'].nunique():,} groups. Sections: {numbered}."
        )


@verb("Behavior")
def dissect(
    model: HookedModel | str,
    items: TaskLike,
    *,
    designs: str | Sequence[str] = tuple(DESIGNS),
    samples: int = 6,
    rule: str = "mean",
    seed: int = 0,
    **options: Unpack[ItemOptions],
) -> Dissection:
    """Find which sections of a system prompt or prefix matter, by scoring items under variants.

    Mark each section of the `system` or the `prefix` as `[[name]]...[[/name]]`.

    Args:
        model: A model from `mk.load`, or its name.
        designs: "leave_out" drops each section, "reorder" shuffles them, "dose" keeps 0, 1, ...
            of them, and "saturation" repeats them.
        samples: The most orders that are tried, and the most subsets at each dose.
        sides: The two values of the column `side`, as in `mk.score`.
        verbalizer: A phrase for each side, in place of the answer columns.
        seed: Of the orders and subsets that are drawn, and of the intervals and tests.

    Notes:
        Unmarked text stays in every variant, a dropped section leaves no blank, and sections do not
        nest. The intervals do not cover the draw of orders and subsets. Where all groups'
        accuracies change alike, the interval is widened by Wilson's for none out of that many.
        Holm's correction is within one metric and design. `levels` has the variants' own scores,
        and `prompts` every text that was tried.

    Example:
        >>> items = [{"prompt": " up:", "answer": " down", "wrong": " up"},
        ...          {"prompt": " good:", "answer": " bad", "wrong": " good"}]
        >>> prefix = "[[heat]] hot: cold,[[/heat]][[size]] big: small,[[/size]]"
        >>> found = mk.dissect(model, items, prefix=prefix, designs="leave_out")
        >>> list(found.sections)
        ['heat', 'size']
    """
    choose(rule, RULES, "rule")
    check_seed(seed)
    task = Task.of(items, options)
    place, sections = marked(task.framing)
    variants = plan(sections, designs, samples, seed)
    check_columns(task)
    model = load(model)
    task = task.drawn(model.tokenizer, seed)

    # In sorted order, each prompt starts as much as it can like the one before.
    texts = sorted({text for variant in variants for text in variant.texts})

    def under(prompt: str) -> Items:
        return prepare(model, task.changed(None, **{place: prompt}))

    whole = under(variants[0].texts[0])
    try:
        under(max(texts, key=len))
    except MechkitError as error:
        raise MechkitError(f'With "saturation", which repeats the sections: {error}') from None
    whole.join.run(model)  # for every variant, so that none stops the run half way
    scores = []
    with progress("Trying prompts", len(texts)) as advance:
        for prepared in map(under, texts):
            measured = measure(model, replace(prepared, join=JoinCheck()))
            scores.append(Scores.of(prepared, measured[0], {}, rule, seed))
            advance(1)

    runs = Runs(whole, scores, seed)
    labels = pd.DataFrame(variants).drop(columns="texts")
    weights = np.array([[v.texts.count(text) / len(v.texts) for text in texts] for v in variants])
    prompts = pd.DataFrame(variants).explode("texts", ignore_index=True)
    tried = prompts.pop("texts").tolist()
    tokens = model.tokenizer(tried, add_special_tokens=False)["input_ids"]
    return Dissection(
        table=runs.effects(labels[1:], weights[1:] - weights[0], labels["design"][1:].tolist()),
        manifest=new_manifest(
            "dissect",
            model=model.describe(),
            **whole.settings,
            marked=place,
        ),
        levels=runs.levels(labels, weights),
        prompts=prompts.assign(
            run=[texts.index(variant) for variant in tried],
            tokens=list(map(len, tokens)),
            text=tried,
        ),
        by_item=runs.by_item(pd.DataFrame({"run": range(len(texts))})),
        sections=sections.names,
        metric=runs.metrics[0],
    )


def marked(framing: Mapping[str, Any]) -> tuple[str, Sections]:
    """Which of `system` and `prefix` holds the marks, and its sections."""
    system, prefix = text_or_file(framing.get("system")), text_or_file(framing.get("prefix"))
    given = {place: text for place, text in (("system", system), ("prefix", prefix)) if text}
    if len(given) == 2:
        given = {place: text for place, text in given.items() if "[[" in text}
    if len(given) != 1:
        raise MechkitError(
            "Give a system prompt or a prefix, and mark the sections of just one of the two "
            "as [[name]]its text[[/name]]."
        )
    ((place, prompt),) = given.items()
    return place, Sections.parse(prompt)


def plan(
    sections: Sections, designs: str | Sequence[str], samples: int, seed: int
) -> list[Variant]:
    """The whole prompt, and then the variants of each design."""
    named = designs.split(",") if isinstance(designs, str) else designs
    wanted = {choose(name.strip().lower(), DESIGNS, "design") for name in named}
    if samples < 1:
        raise MechkitError("Give samples of 1 or more.")
    n = len(sections.names)
    everything = tuple(range(n))
    rng = np.random.default_rng(seed)

    def some(
        every: Iterable[tuple[int, ...]], draw: Callable[[], tuple[int, ...]]
    ) -> list[tuple[int, ...]]:
        """All of them if they are few, and otherwise a sample."""
        few = list(islice(every, samples + 1))
        drawn = set(few if len(few) <= samples else ())
        while len(drawn) < min(samples, len(few)):
            drawn |= {draw()} - {everything}
        return sorted(drawn)

    def shuffled() -> tuple[int, ...]:
        return tuple(rng.permutation(n).tolist())

    variants = [
        Variant("leave_out", name, [sections.keeping(everything[:i] + everything[i + 1 :])])
        for i, name in enumerate(sections.names)
    ]
    for order in some(islice(permutations(everything), 1, None), shuffled):
        name = "-".join(str(i + 1) for i in order)
        variants.append(Variant("reorder", name, [sections.reordered(order)]))
    for dose in range(n):
        subsets = some(combinations(everything, dose), lambda: tuple(sorted(shuffled()[:dose])))  # noqa: B023
        variants.append(Variant("dose", str(dose), list(map(sections.keeping, subsets))))
    variants += [Variant("saturation", str(k), [sections.repeated(k)]) for k in COPIES]
    if not (chosen := [variant for variant in variants if variant.design in wanted]):
        raise MechkitError("These designs give no variant. Name another, or mark more sections.")
    return [Variant("whole", "whole", [sections.keeping(everything)]), *chosen]
