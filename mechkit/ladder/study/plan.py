"""A study as tokens, positions and layers. It needs a tokenizer and a config, but no weights."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast, get_args

import numpy as np
import pandas as pd

from mechkit.behavior.items import Items, prepare
from mechkit.data import Prompt, Prompter, parse_positions
from mechkit.hooks import HookedModel
from mechkit.hooks.sites import parse_layers, parse_sites
from mechkit.ladder.study.audits import against_third_outcome, label_swapped
from mechkit.ladder.study.blueprint import Blueprint, check_adapter
from mechkit.ladder.study.file import blame
from mechkit.ladder.study.items import LoadedStudy
from mechkit.ladder.study.schema import RANDOM, Metric, ModelSource
from mechkit.messages import MechkitError, notice
from mechkit.steering.intervention import check_design

LAYERS_TRIED = 5
MOST_ANSWERS = 4  # that a battery may choose among, for each to count as a side


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """Every prompt that the rungs will run, and where they will look."""

    loaded: LoadedStudy
    items: dict[str, list[Items]]  # for each condition, one for each verbalizer
    positions: dict[str, list[str]]  # those of the probe's that each condition has
    lengths: dict[str, int]  # of each condition's own text, in tokens
    probe_layers: list[int]
    edit_layers: list[int]
    tune: np.ndarray
    audited: np.ndarray  # the rows of the label swap and of the free responses
    swapped: dict[str, Items]  # for each condition; each audited row as A and then as B
    unclear: dict[str, list[Items]]  # as `items`; each row's third outcome against either side
    batteries: dict[str, Items]
    neutral: dict[str, list[Prompt]]  # for each condition

    @property
    def target(self) -> Items:
        """The items under the target and the first verbalizer, which rungs 3 and 4 use."""
        return self.items[self.loaded.study.target][0]

    @property
    def hosted(self) -> Items:
        """The same, under the condition in which rung 5 edits."""
        return self.items[self.loaded.study.host][0]

    def battery_sides(self, battery: str) -> dict[str, np.ndarray]:
        """The rows of each side: by the column `side`, or by which of a few answers is right."""
        table = self.loaded.batteries[battery]
        few = table["answer"].nunique() <= MOST_ANSWERS and set(table["answer"]) >= {
            *table["wrong"]
        }
        sides = np.array(table.get("side", table["answer"] if few else [""] * len(table)))
        return {str(side): sides == side for side in dict.fromkeys(sides)}


def plan_study(
    loaded: LoadedStudy, model: str | HookedModel, revision: str | None = None
) -> tuple[Plan, Plan | None]:
    """The plan for the study's model, and for its second model if it has one."""
    study, path = loaded.study, loaded.path
    with blame(path, "model") if model == study.model else nullcontext():
        known = Blueprint.of(model, revision) if isinstance(model, str) else model
    plan, second = make_plan(loaded, known), None
    if study.judge and (2 in study.rungs or study.outcome):
        with blame(path, "judge.model"):
            Prompter(
                Blueprint.of(study.judge.model, study.judge.revision).tokenizer, chat=True
            ).encode("?")
    if study.replicate == getattr(model, "name", model) and 4 in study.rungs:
        notice(f"The study is run on {study.replicate} itself, so no second model is tested.")
    elif study.replicate and 4 in study.rungs:
        with blame(path, "replicate"):
            other = Blueprint.of(study.replicate)
        unchanged = ModelSource(None, None, None)._asdict()
        conditions = {
            n: condition.model_copy(update=unchanged) for n, condition in study.conditions.items()
        }
        again = study.model_copy(update={"rungs": (3,), "conditions": conditions})
        second = make_plan(replace(loaded, study=again), other)
    return plan, second


def _known(
    loaded: LoadedStudy, name: str, default: Blueprint | HookedModel
) -> Blueprint | HookedModel:
    """What is known of a condition's model. An adapter has its base's tokens and shape."""
    study = loaded.study
    condition = study.conditions[study.target if study.conditions[name].adapter == RANDOM else name]
    with blame(loaded.path, f"conditions.{name}"):
        if condition.adapter:
            check_adapter(condition.adapter)
        return Blueprint.of(condition.model, condition.revision) if condition.model else default


def make_plan(loaded: LoadedStudy, base: Blueprint | HookedModel) -> Plan:
    """Tokenize the study, and refuse what its models could not run."""
    study, path = loaded.study, loaded.path
    models = {name: cast(HookedModel, _known(loaded, name, base)) for name in study.conditions}
    columns: Any = loaded.columns | ({} if loaded.has_answers else {"answer": None})
    asked = parse_positions(study.probe.at)
    items, positions, lengths = {}, {}, {}
    for name, framing in loaded.framings.items():
        model = models[name]
        texts = [text for text in (framing["system"], framing["prefix"]) if isinstance(text, str)]
        lengths[name] = sum(len(model.tokenizer.tokenize(text)) for text in texts)
        bare = not lengths[name] and name != study.target
        positions[name] = [at for at in asked if not (bare and at == "system_end")]
        with blame(path, f"conditions.{name}"):
            items[name] = [
                prepare(
                    model,
                    loaded.asking(loaded.table, verbalizer),
                    **columns,
                    sides=loaded.sides,
                    verbalizer=verbalizer,
                    at=positions[name],
                    **framing,
                )
                for verbalizer in study.verbalizers or (None,)
            ]
        with blame(path, "audit.max_new_tokens"):
            if study.outcome or (study.audit.groups and 2 in study.rungs):
                model.check_fits(items[name][0].prompts, study.max_new_tokens)
    target, model = items[study.target][0], models[study.target]
    if study.outcome:
        with blame(path, "outcome"):
            loaded.rubric().check(target)
    _check_criteria(loaded, target)

    with blame(path, "probe.layers"):
        pinned = [layer for _, layer in parse_sites(study.probe.site) if layer is not None]
        probe_layers = parse_layers(pinned or study.probe.layers, model.n_layers)
    with blame(path, "intervention.layers"):
        spread = [i * model.n_layers // (LAYERS_TRIED + 1) for i in range(1, LAYERS_TRIED + 1)]
        edit_layers = parse_layers(study.intervention.layers or spread, model.n_layers)
        edit_layers = [layer for layer in edit_layers if layer < model.n_layers - 1]
        if not edit_layers and 5 in study.rungs:
            raise MechkitError(
                "An edit after the last layer is a bias on the logits. Name an earlier layer."
            )
    tune = np.zeros(len(target), dtype=bool)
    if 5 in study.rungs:
        with blame(path, "items"):
            tune = target.task.split(seed=study.seed).tune
            check_design(target, tune, study.intervention.placebos, searched=True)
    groups = np.random.default_rng(study.seed).permutation(np.unique(target.groups))
    audited = np.isin(target.groups, groups[: study.audit.groups if 2 in study.rungs else 0])

    def framed(key: str, table: pd.DataFrame) -> dict[str, Items]:
        with blame(path, key):
            framings = loaded.framings if len(table) else {}
            return {
                name: prepare(models[name], table, **framing) for name, framing in framings.items()
            }

    third = [framed("third_outcome", rows) for rows in against_third_outcome(loaded)]
    with blame(path, "specificity.neutral_file"):
        neutral = {
            name: list(map(Prompter(models[name].tokenizer, **framing).encode, loaded.neutral))
            for name, framing in (loaded.framings if 6 in study.rungs else {}).items()
        }
        for name, prompts in neutral.items():
            models[name].check_fits(prompts)
    return Plan(
        loaded=loaded,
        items=items,
        positions=positions,
        lengths=lengths,
        probe_layers=probe_layers,
        edit_layers=edit_layers,
        tune=tune,
        audited=audited,
        swapped=framed("audit.label_swap", label_swapped(loaded, audited)),
        unclear={
            name: [by_condition[name] for by_condition in third]
            for name in (third[0] if third else ())
        },
        batteries={
            name: side_items(loaded, models[study.host], name, study.host)
            for name in (loaded.batteries if 6 in study.rungs else ())
        },
        neutral=neutral,
    )


def side_items(
    loaded: LoadedStudy, model: Blueprint | HookedModel, battery: str, condition: str
) -> Items:
    """One of rung 6's batteries under one condition."""
    with blame(loaded.path, f"specificity.batteries.{battery}"):
        # A battery's sides are only counted apart. They need not be two, nor matched.
        table = loaded.batteries[battery].drop(columns="side", errors="ignore")
        return prepare(cast(HookedModel, model), table, **loaded.framings[condition])


def contents_of(items: Items) -> dict[str, Any]:
    """All that a step's result can owe to these items, for its key."""
    return {
        "table": items.table.to_dict("split"),
        "tokens": [(prompt.tokens, prompt.answers) for prompt in items.prompts],
        "settings": items.settings,
    }


def _check_criteria(loaded: LoadedStudy, target: Items) -> None:
    lacking = {"both_right": "matched pairs"} if (target.pairs < 0).all() else {}
    lacking |= {} if target.sides else {"D": "sides", "M": "sides"}
    if not loaded.has_answers:
        lacking = dict.fromkeys(get_args(Metric), "answers")
    lacking["outcome"] = "" if loaded.study.outcome else "an outcome"
    for index, criterion in enumerate(loaded.study.falsified_if):
        with blame(loaded.path, f"falsified_if[{index}].metric"):
            if needed := lacking.get(str(criterion.metric)):
                raise MechkitError(f"{criterion.metric} needs {needed}, and the study has none.")
