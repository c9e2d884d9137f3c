"""One study under way: the scores and activations that several rungs share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mechkit.behavior.generate import Generations, generate
from mechkit.behavior.items import Items, interleaved
from mechkit.behavior.log_probs import Measured, measure
from mechkit.behavior.result import Scores
from mechkit.cache.activations import Activations
from mechkit.cache.capture import capture
from mechkit.cache.join import join
from mechkit.data import GENERATED, cell_texts, labels
from mechkit.data.positions import describe_position
from mechkit.grading.rubric import Rubric, scorer_name
from mechkit.hooks import HookedModel
from mechkit.hooks.sites import parse_sites
from mechkit.hooks.variants import unlike
from mechkit.ladder.climb.steps import ModelNow, Source, Steps
from mechkit.ladder.rungs.behavior import WHOLE, Margins
from mechkit.ladder.rungs.mechanism import can_change
from mechkit.ladder.rungs.representation import Successes
from mechkit.ladder.study.items import LoadedStudy
from mechkit.ladder.study.plan import Plan, contents_of, side_items
from mechkit.ladder.study.schema import Study
from mechkit.probes.target import NotTestable
from mechkit.results import Result, new_manifest

EDIT_SITE = "resid_post"

R = TypeVar("R", bound=Result)


@dataclass(frozen=True, eq=False)
class StudyRun:
    """Everything is computed when first asked for. `prefix` begins the name of each step."""

    models: Mapping[str, HookedModel]  # by condition
    plan: Plan
    steps: Steps
    load: Callable[..., HookedModel]  # opens another model, such as a judge, as this one was
    prefix: str = ""
    _scores: dict[str, list[Scores]] = field(default_factory=dict)
    _captures: dict[str, Activations] = field(default_factory=dict)

    @property
    def loaded(self) -> LoadedStudy:
        return self.plan.loaded

    @property
    def study(self) -> Study:
        return self.plan.loaded.study

    @property
    def model(self) -> HookedModel:
        """The target's."""
        return self.models[self.study.target]

    @cached_property
    def host_condition(self) -> str:
        """That under which rung 5 edits: a control, where the target has too few failures."""
        study, groups = self.study, self.plan.target.groups
        if study.contrast != "prompt" or study.disrupts:
            return study.host
        failing = (
            name
            for name in (study.target, *study.named("control"))
            if self.models[name] is self.model
            and can_change(~self.scores(name).table["correct"].to_numpy(), groups, self.plan.tune)
        )
        return next(failing, study.target)

    @property
    def host(self) -> HookedModel:
        """The model that rung 5 edits."""
        return self.models[self.host_condition]

    @property
    def hosted(self) -> Items:
        """The items that it edits."""
        return self.plan.items[self.host_condition][0]

    def battery(self, name: str, condition: str) -> Items:
        """One of rung 6's batteries, as the edited model reads it under a condition."""
        if condition == self.study.host:
            return self.plan.batteries[name]
        return side_items(self.loaded, self.host, name, condition)

    @cached_property
    def judge(self) -> HookedModel:
        assert self.study.judge
        return self.load(self.study.judge.model, revision=self.study.judge.revision)

    @cached_property
    def rubric(self) -> Rubric | None:
        """How generated text is scored, where it is the outcome."""
        if not self.study.outcome:
            return None
        judged = scorer_name(self.study.outcome.name) in self.loaded.criteria
        return self.loaded.rubric(self.judge if judged else None)

    def step(self, name: str, inputs: Any, compute: Callable[[], R]) -> R:
        """Run a step, unless its result for this model, seed and `inputs` is saved."""
        return self.steps.get(*self._keyed(name, inputs), compute)

    def score(self, name: str, condition: str, items: Items) -> Scores:
        """Score any items by a condition's model, as the step `name`."""
        return self._score_together(condition, {name: items})[0]

    def replies(self, condition: str) -> Generations:
        """What the model writes for each item, greedily."""
        study, framing = self.study, self.loaded.framings[condition]
        settings: dict[str, Any] = {"text": study.text, "max_new_tokens": study.max_new_tokens}
        return self.step(
            f"replies.{condition}",
            [
                contents_of(self.plan.items[condition][0]),
                study.conditions[condition].weights,
                settings,
            ],
            partial(generate, self.models[condition], self.loaded.table, **settings, **framing),
        )

    def graded(self, name: str, condition: str, replies: Sequence[str]) -> Scores:
        """The outcome of a reply to each item, as the step `name`."""
        rubric, items, seed = self.rubric, self.plan.items[condition][0], self.study.seed
        assert rubric
        inputs = [self.inputs(condition), replies]
        grades = self.step(name, inputs, partial(rubric.grade, items, replies, seed))
        return rubric.scores(items, grades, seed)

    def scores(self, condition: str, verbalizer: int = 0) -> Scores:
        """The study's items under one condition."""
        if condition not in self._scores and self.study.outcome:
            replies = list(self.replies(condition).table["response"])
            self._scores[condition] = [self.graded(f"outcome.{condition}", condition, replies)]
        elif condition not in self._scores:
            numbered = bool(self.study.verbalizers)
            self._scores[condition] = self._score_together(
                condition,
                {
                    f"scores.{condition}" + (f".{number}" if numbered else ""): items
                    for number, items in enumerate(self.plan.items[condition], start=1)
                },
            )
        return self._scores[condition][verbalizer]

    def metrics(self) -> pd.DataFrame:
        """Every metric, with its interval, for each condition and verbalizer."""
        return pd.concat(
            self.scores(condition, index).metrics.assign(condition=condition, verbalizer=name)
            for condition in self.study.conditions
            for index, name in enumerate(self.loaded.verbalizers)
        ).reset_index(drop=True)

    def margins(self) -> Margins:
        """What rungs 1 and 2 are decided on."""
        study, items, names = self.study, self.plan.target, self.loaded.verbalizers
        tables = {c: [self.scores(c, v).table for v in range(len(names))] for c in study.conditions}
        columns = ["margin"] if study.outcome else [f"margin_{rule}" for rule in study.rules]
        return Margins(
            values={
                c: np.array([t[columns].T for t in by_verbalizer])
                for c, by_verbalizer in tables.items()
            },
            mass={
                c: np.array([np.mean(t.get("mass", 1)) for t in by_verbalizer])
                for c, by_verbalizer in tables.items()
            },
            verbalizers=names,
            rules=[WHOLE] if study.outcome else study.rules,
            outcome=self.loaded.subject.outcome,
            groups=items.groups,
            sign=items.sign,
            pairs=items.pairs,
            shared_answers=items.shared_answers,
            seed=study.seed,
        )

    def successes(self, condition: str) -> Successes:
        """What the probes of rungs 3 and 4 predict."""
        items, label = self.plan.target, self.study.label
        surface = {name: labels(items.table, name) for name in self.study.families}
        known = partial(Successes, groups=items.groups, surface=surface)
        if label:
            return known(correct=self.loaded.on_first, label=label)
        correct = self.scores(condition).table["correct"].to_numpy()
        if self.study.outcome:
            return known(correct=correct)
        right = np.array(cell_texts(self.loaded.answered(), self.study.answer))
        if not items.shared_answers:
            # No probe can be fitted for each of these, so it has to do better than they do.
            if items.sides:
                surface["side"] = labels(items.table, "side")
            if 2 * len(set(right)) <= len(set(items.groups)):
                surface["the right answer"] = right
        return known(correct=correct, sides=right if items.shared_answers else None)

    def activations(self, condition: str) -> Activations:
        """Every cell that a probe, a reference or an intervention reads under a condition."""
        if condition not in self._captures:
            if parts := unlike(self.model, other := self.models[condition]):
                raise NotTestable(
                    f"{self.model.name} and {other.name} differ in {' and '.join(parts)}, so their "
                    "activations do not correspond. Use models of one shape."
                )
            wanted = {*self.plan.positions[condition], "last", self.study.intervention.at}
            # One position follows the given answers and the others a response: two sequences.
            apart = wanted.intersection(GENERATED) if "decision" in wanted else set()
            acts = self._capture(f"activations.{condition}.h5", condition, sorted(wanted - apart))
            if apart:
                more = self._capture(f"generated.{condition}.h5", condition, sorted(apart))
                acts = join([acts, more])
            self._captures[condition] = acts
        return self._captures[condition]

    def inputs(self, condition: str) -> list[Any]:
        """What a step that reads a condition's activations and successes depends on."""
        items = contents_of(self.plan.items[condition][0])
        study, rubric = self.study, self.rubric
        outcome = rubric and [rubric.describe(), study.judge and study.judge.model_dump()]
        scoring = [study.rules[0], outcome, study.label, self.loaded.sides]
        return [items, study.conditions[condition].weights, scoring, study.families, self._response]

    def captured(self) -> dict[str, Any]:
        """Which activations the probes and edits use, for the manifest."""
        sites = [site for site, _ in parse_sites(self.study.probe.site)]
        positions = self.plan.positions[self.study.target]
        return {
            "probe": {
                "sites": {site: {"after_final_norm": site == "final_norm"} for site in sites},
                "layers": self.plan.probe_layers,
                "positions": {at: describe_position(at) for at in positions},
                "normalization": "each feature standardized on the training rows",
            },
            "intervention": {
                "sites": {EDIT_SITE: {"after_final_norm": False}},
                "layers": self.plan.edit_layers,
                "positions": {self.study.intervention.at: {"aggregation": None}},
                "normalization": None,
            },
        }

    def _keyed(self, name: str, inputs: Any) -> tuple[str, Source]:
        return self.prefix + name, Source(self._model_now, [self.study.seed, inputs])

    @cached_property
    def _model_now(self) -> ModelNow:
        # Some changes, such as a sliding window, show only late in a prompt.
        longest = {
            model: max((prompt.stem for prompt in self.plan.items[name][0].prompts), key=len)
            for name, model in self.models.items()
        }
        return ModelNow(longest)

    def _score_together(self, condition: str, steps: dict[str, Items]) -> list[Scores]:
        """Score the same prompts with several sets of answers, running each prompt once."""
        model, rule, seed = self.models[condition], self.study.rules[0], self.study.seed
        how = [rule, self.study.conditions[condition].weights]
        keyed = {
            name: self._keyed(name, [contents_of(items), how]) for name, items in steps.items()
        }
        due = [name for name in steps if not self.steps.has(*keyed[name])]
        if due:
            for name in due:  # `measure` sees only the first's
                steps[name].join.run(model)
            joint = measure(model, interleaved([steps[name] for name in due]))[0]

        def scores(name: str) -> Scores:
            rows = slice(due.index(name), None, len(due))
            measured = Measured(
                joint.sums[rows], joint.lengths[rows], joint.top1[rows], joint.wrongs
            )
            settings = {**steps[name].settings, "rule": rule, "edits": [], "seed": seed}
            manifest = new_manifest("score", model=model.describe(), **settings)
            return Scores.of(steps[name], measured, manifest, rule, seed)

        return [self.steps.get(*keyed[name], partial(scores, name)) for name in steps]

    @property
    def _response(self) -> int:
        averaged = "response_mean" in self.plan.positions[self.study.target]
        return self.study.audit.max_new_tokens if averaged else 1

    def _capture(self, name: str, condition: str, positions: Sequence[str]) -> Activations:
        study, plan = self.study, self.plan
        sites = [site for site, _ in parse_sites(study.probe.site)]
        return capture(
            self.models[condition],
            self.loaded.answered(),
            text=self.loaded.text,
            site=list(dict.fromkeys([*sites, EDIT_SITE])),
            layers=sorted({0, self.model.n_layers - 1, *plan.probe_layers, *plan.edit_layers}),
            at=positions,
            answers=(study.answer, study.wrong),
            max_new_tokens=self._response,
            out=self.steps.folder / f"{self.prefix}{name}",
            overwrite=True,
            **self.loaded.framings[condition],
        )
