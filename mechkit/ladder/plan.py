"""A study as tokens, positions and layers. It needs a tokenizer and a config, but no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from mechkit._messages import MechkitError
from mechkit.behavior import Items, prepare
from mechkit.data import Prompt, parse_positions
from mechkit.hooks import HookedModel
from mechkit.hooks.loading import load_tokenizer
from mechkit.hooks.sites import parse_layers, parse_sites
from mechkit.ladder.material import Material, blame
from mechkit.steering._steer import _tune_rows as tune_rows
from mechkit.steering.intervention import check_design

LAYERS_TRIED = 5


@dataclass(frozen=True)
class Blueprint:
    """What is known of a model before its weights are loaded."""

    name: str
    tokenizer: Any
    config: Any

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> "Blueprint":
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise MechkitError(
                f'Cannot find the model "{name}": {str(error).strip().splitlines()[0]} Give a hub '
                "name such as openai-community/gpt2, or a folder with config.json."
            ) from None
        return cls(name, load_tokenizer(name, revision), config.get_text_config())

    @property
    def n_layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def context(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def check_fits(self, prompts: Sequence[Prompt], new_tokens: int = 0) -> None:
        HookedModel.check_fits(cast(HookedModel, self), prompts, new_tokens)


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """Every prompt that the rungs will run, and where they will look."""

    material: Material
    items: dict[str, list[Items]]  # for each condition, one for each verbalizer
    positions: dict[str, list[str]]  # those of the probe's that each condition has
    lengths: dict[str, int]  # of each condition's own text, in tokens
    probe_layers: list[int]
    edit_layers: list[int]
    tune: np.ndarray
    batteries: dict[str, Items]

    @property
    def target(self) -> Items:
        """The items under the target and the first verbalizer, which rungs 3 to 5 use."""
        return self.items[self.material.study.target][0]


def make_plan(material: Material, model: Blueprint | HookedModel) -> Plan:
    """Tokenize the study, and refuse what this model could not run."""
    study, path = material.study, material.path
    tokenize = partial(prepare, cast(HookedModel, model))
    asked = parse_positions(study.probe.at)
    items, positions, lengths = {}, {}, {}
    for name, framing in material.framings.items():
        own = [text for text in (framing["system"], framing["prefix"]) if isinstance(text, str)]
        lengths[name] = sum(len(model.tokenizer.tokenize(text)) for text in own)
        bare = not lengths[name] and name != study.target
        positions[name] = [at for at in asked if not (bare and at == "system_end")]
        with blame(path, f"conditions.{name}"):
            items[name] = [
                tokenize(
                    material.table,
                    **study.columns,
                    sides=material.sides,
                    verbalizer=verbalizer,
                    at=positions[name],
                    **framing,
                )
                for verbalizer in study.verbalizers or (None,)
            ]
        with blame(path, "audit.max_new_tokens"):
            if study.audit.groups and 2 in study.rungs:
                model.check_fits(items[name][0].prompts, study.audit.max_new_tokens)
    target = items[study.target][0]
    _check_criteria(material, target)

    with blame(path, "probe.layers"):
        pinned = [layer for _, layer in parse_sites(study.probe.site) if layer is not None]
        probe_layers = parse_layers(pinned or study.probe.layers, model.n_layers)
    with blame(path, "intervention.layers"):
        spread = [i * model.n_layers // (LAYERS_TRIED + 1) for i in range(1, LAYERS_TRIED + 1)]
        edit_layers = parse_layers(study.intervention.layers or spread, model.n_layers)
    tune, batteries = np.zeros(len(target), dtype=bool), {}
    if 5 in study.rungs:
        with blame(path, "items"):
            tune = tune_rows(target, study.seed)
            check_design(target, tune, study.intervention.placebos)
    for name, table in material.batteries.items() if 6 in study.rungs else ():
        with blame(path, f"specificity.batteries.{name}"):
            batteries[name] = tokenize(table, **material.framings[study.target])
    return Plan(
        material=material,
        items=items,
        positions=positions,
        lengths=lengths,
        probe_layers=probe_layers,
        edit_layers=edit_layers,
        tune=tune,
        batteries=batteries,
    )


def contents_of(items: Items) -> dict[str, Any]:
    """All that a step's result can owe to these items, for its key."""
    return {
        "table": items.table.to_dict("split"),
        "tokens": [(prompt.tokens, prompt.answers) for prompt in items.prompts],
        "settings": items.settings,
    }


def _check_criteria(material: Material, target: Items) -> None:
    lacking = {"both_right": "matched pairs"} if (target.pairs < 0).all() else {}
    lacking |= {} if target.sides else {"D": "sides", "M": "sides"}
    for index, criterion in enumerate(material.study.falsified_if):
        with blame(material.path, f"falsified_if[{index}].metric"):
            if criterion.metric in lacking:
                needed = lacking[criterion.metric]
                raise MechkitError(f"{criterion.metric} needs {needed}, and the items have none.")
