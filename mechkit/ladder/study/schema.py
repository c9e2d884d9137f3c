"""What a study file may say. It needs `model`, `items`, and `conditions` or a `label`."""

import os
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, model_validator

from mechkit.ladder.study.fields import (
    DISTINCT,
    LIST,
    LOWERED,
    File,
    Layers,
    Model,
    Name,
    Null,
    Section,
    Setting,
    Table,
    Word,
    beside,
)
from mechkit.messages import suggest

Role = Literal["target", "control", "paraphrase", "baseline"]
Candidate = Literal[
    "steer_condition", "steer_probe", "steer_success", "ablate", "ablate_everywhere", "patch"
]
Along = Literal["condition", "probe", "success"]
Metric = Literal["margin", "accuracy", "top1", "mass", "D", "M", "both_right", "outcome"]
BATTERIES = ("factuality", "corrections", "instructions", "refusal", "usefulness")
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
RANDOM = "random"  # as an adapter: the target's change to the weights, in random directions


class ModelSource(NamedTuple):
    """With no `model`, it is the study's."""

    model: str | None
    revision: str | None
    adapter: str | None


class Condition(Section):
    """One way to ask every item: with a prefix, with a system prompt, or of other weights."""

    role: Annotated[Role, LOWERED]
    prefix: str | None = None
    prefix_file: File | None = None
    system: str | None = None
    system_file: File | None = None
    chat: bool | None = None  # by default, on where any condition has a system prompt or chat
    template_args: dict[str, Setting] = {}
    model: Model | None = None
    revision: Word | None = None
    adapter: Model | None = None

    @model_validator(mode="after")
    def _says_each_thing_once(self, info: ValidationInfo) -> Self:
        for key in ("prefix", "system"):
            if getattr(self, key) is not None and getattr(self, f"{key}_file"):
                raise ValueError(f"give {key} or {key}_file, not both")
            text = getattr(self, key) or ""
            is_file = os.path.isfile(beside(text.strip(), info))  # noqa: PTH113
            if is_file or re.fullmatch(r"\S+\.(txt|md|xml)", text):
                raise ValueError(f"{key} is the text itself. For a file, write {key}_file")
        if self.revision and not self.model:
            raise ValueError("revision is that of the condition's own model. Name the model too")
        if self.adapter == RANDOM and (self.role != "control" or self.model):
            raise ValueError("a random adapter is a control, and takes no model")
        return self

    @property
    def weights(self) -> ModelSource:
        return ModelSource(self.model, self.revision, self.adapter)

    @property
    def is_chat(self) -> bool:
        return bool(self.chat or self.system_file or self.system is not None)


class Probe(Section):
    """Where rungs 3 and 4 look for success. `transfer` names columns, such as `side`, whose probe
    is trained under each condition and tested under each other."""

    site: Word = "resid_post"
    layers: Layers = "all"
    at: Annotated[tuple[Word, ...], LIST, DISTINCT, Field(min_length=1)] = ("last",)
    permutations: int = Field(default=199, ge=19, le=9999)
    transfer: Annotated[tuple[Word, ...], LIST, DISTINCT] = ()


class Intervention(Section):
    """What rung 5 chooses among. Without `layers`, five are spread over the model's depth."""

    candidates: Annotated[tuple[Candidate, ...], LIST, DISTINCT, Field(min_length=1)] = (
        "steer_condition",
        "steer_probe",
        "ablate",
        "patch",
    )
    layers: Layers | None = None
    strengths: Annotated[tuple[float, ...], LIST, DISTINCT, Field(min_length=1)] = (1.0, 2.0, 4.0)
    at: Literal["last", "decision"] = "last"
    placebos: int = Field(default=39, ge=19, le=9999)
    expect: Annotated[Literal["corrects", "disrupts"], LOWERED] = "corrects"
    ablate_along: Annotated[tuple[Along, ...], LIST, DISTINCT, Field(min_length=1)] = (
        "condition",
        "probe",
    )


class OutcomeSettings(Section):
    """The score of generated text that takes the forced choice's place. `name` may stand alone."""

    name: Word  # of one of `scorers`, or of a judge's criterion
    threshold: float = 0.5
    max_new_tokens: int | None = Field(default=None, ge=1, le=8192)  # by default, the audit's


class Audit(Section):
    """The checks shown beside rung 2, made on a seeded sample of `groups` groups.

    `label_swap` follows each item's text, with its two answers as {A} and {B}, in both orders;
    empty, it turns that check off. `repeats` above 1 samples at `temperature` to measure churn.
    """

    groups: int = Field(default=16, ge=0)
    label_swap: str = "\nA. {A}\nB. {B}\nAnswer with A or B:"
    max_new_tokens: int = Field(default=16, ge=1, le=8192)
    repeats: int = Field(default=1, ge=1, le=100)
    temperature: float = Field(default=0.7, gt=0)

    @model_validator(mode="after")
    def _offers_both_labels(self) -> Self:
        if self.label_swap and not ("{A}" in self.label_swap and "{B}" in self.label_swap):
            raise ValueError("label_swap must hold {A} and {B}, or be empty")
        return self


class JudgeSettings(Section):
    """A model that answers yes-or-no `criteria` about each response, blind to its condition."""

    model: Model
    revision: Word | None = None
    criteria: dict[Name, Word] = Field(min_length=1)


class Specificity(Section):
    """Rung 6. `batteries` replaces built-in batteries, by name, or adds to them."""

    margin: float = Field(default=0.10, gt=0, lt=1)
    kl: float = Field(default=1.0, gt=0)
    batteries: dict[Name, File] = {}
    skip: Annotated[tuple[Name, ...], LIST, DISTINCT] = ()  # such as the very skill that is removed
    neutral_file: File | None = None


class Criterion(Section):
    """What would show the hypothesis false: a `rung` that is not supported, or a `metric` of a
    `condition` (less that of `minus`) that is `below` or `above` a value."""

    says: Word
    rung: int | None = Field(default=None, ge=1, le=6)
    metric: Metric | None = None
    condition: Word | None = None
    minus: Word | None = None
    below: float | None = None
    above: float | None = None

    @model_validator(mode="after")
    def _can_be_decided(self) -> Self:
        if self.rung is not None:
            if self.model_fields_set != {"says", "rung"}:
                raise ValueError("a criterion with a rung takes no other key but says")
        elif self.metric is None or (self.below is None) == (self.above is None):
            raise ValueError("give a rung, or a metric with one of below and above")
        return self


class Study(Section):
    """A whole study file."""

    title: str = ""
    hypothesis: str = ""
    task: str = ""
    interpretation: str = ""
    falsified_if: tuple[Criterion, ...] = ()

    model: Model
    revision: Word | None = None
    replicate: Model | None = None

    items: Table
    text: str = Field(default="prompt", min_length=1)
    answer: Word = "answer"
    wrong: Word = "wrong"
    outcome: OutcomeSettings | None = None
    label: Word | None = None
    group: Word | None = None
    families: Annotated[tuple[Word, ...], LIST, DISTINCT] = ()
    sides: Annotated[tuple[Word, Word], LIST, DISTINCT] | None = None
    verbalizers: tuple[dict[Word, Word], ...] = Field(default=(), max_length=20)
    ask: str = ""  # follows each item, with {SIDE} for the verbalizer's phrase for that side
    third_outcome: Word | None = None
    rules: Annotated[tuple[Literal["mean", "sum"], ...], LIST, DISTINCT, Field(min_length=1)] = (
        "mean",
        "sum",
    )

    conditions: dict[Name, Condition] = Field(max_length=50)
    bos: bool | None = None
    answer_sep: str | None = None

    rungs: Annotated[tuple[Annotated[int, Field(ge=1, le=6)], ...], LIST, Field(min_length=1)] = (
        1,
        2,
        3,
        4,
        5,
        6,
    )
    audit: Audit = Audit()
    scorers: dict[Name, Word] = {}
    judge: JudgeSettings | None = None
    probe: Probe = Probe()
    intervention: Intervention = Intervention()
    specificity: Specificity = Specificity()
    seed: int = Field(default=0, ge=0, lt=2**32)

    def named(self, role: Role) -> list[str]:
        """The conditions that have `role`, in the file's order."""
        return [name for name, condition in self.conditions.items() if condition.role == role]

    @property
    def target(self) -> str:
        return self.named("target")[0]

    @property
    def reference(self) -> str:
        """What rung 1 compares the target with: the baseline, or else the first control."""
        return [*self.named("baseline"), *self.named("control"), self.target][0]

    @property
    def contrast(self) -> Literal["prompt", "model", "concept"]:
        """What the claim sets against what."""
        ours, theirs = (self.conditions[name].weights for name in (self.target, self.reference))
        return "concept" if self.label else "prompt" if ours == theirs else "model"

    @property
    def control_models(self) -> list[str]:
        """The controls that are not the model from before the change."""
        base = self.conditions[self.reference].weights
        return [name for name in self.named("control") if self.conditions[name].weights != base]

    @property
    def disrupts(self) -> bool:
        return self.intervention.expect == "disrupts"

    @property
    def host(self) -> str:
        """The condition under which rung 5 edits. A fine-tune's change is given to its base."""
        return self.reference if self.contrast == "model" and not self.disrupts else self.target

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The kinds of edit that were asked for, or else those that suit the claim."""
        if "candidates" not in self.intervention.model_fields_set:
            if self.disrupts:
                return ("ablate",)
            if self.contrast == "model":
                return ("steer_condition", "patch")
        return self.intervention.candidates

    @property
    def strengths(self) -> tuple[float, ...]:
        """A concept's items are moved just to the other label's mean, unless more is asked."""
        given = "strengths" in self.intervention.model_fields_set
        return self.intervention.strengths if given or not self.label else (1.0,)

    @property
    def max_new_tokens(self) -> int:
        return (self.outcome and self.outcome.max_new_tokens) or self.audit.max_new_tokens

    @model_validator(mode="before")
    @classmethod
    def _takes_short_forms(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if type(given.get("outcome")) is str:
            given = given | {"outcome": {"name": given["outcome"]}}
        if type(given.get("label")) is str and not isinstance(given.get("conditions"), dict | list):
            given = given | {"conditions": {"plain": {"role": "target"}}}
        return given

    @model_validator(mode="before")
    @classmethod
    def _may_call_a_condition_null(cls, given: Any) -> Any:
        """Where a condition has that name, a criterion's `minus: null` refers to it."""
        match given:
            case {"conditions": dict(conditions), "falsified_if": list(criteria)}:
                for criterion in (
                    criterion for criterion in criteria if isinstance(criterion, dict)
                ):
                    for key in ("condition", "minus"):
                        if isinstance(criterion.get(key), Null) and criterion[key] in conditions:
                            criterion[key] = str(criterion[key])
        return given

    @model_validator(mode="after")
    def _has_a_comparison(self) -> Self:
        if (targets := len(self.named("target"))) != 1:
            raise ValueError(f"conditions: exactly one must have the role target, not {targets}")
        if len(self.named("baseline")) > 1:
            raise ValueError("conditions: only one may have the role baseline")
        if not self.label and not self.named("baseline") + self.named("control"):
            raise ValueError("conditions: add one with the role control or baseline")
        if len({name.casefold() for name in self.conditions}) < len(self.conditions):
            raise ValueError("conditions: two names differ only in case")
        return self

    @model_validator(mode="after")
    def _makes_one_claim(self) -> Self:
        given = self.model_fields_set | self.intervention.model_fields_set
        if self.outcome:
            if unused := given & {"label", "verbalizers", "sides", "third_outcome", "rules"}:
                raise ValueError(f"{min(unused)}: a study of generated text has none. Leave it out")
            late = {"first_generated", "response_mean", "decision"}
            if late & {*self.probe.at, self.intervention.at}:
                raise ValueError("at: an outcome is predicted from the prompt. Use last, or a span")
        if self.label and (unused := given & {"candidates", "expect", "ablate_along", "at"}):
            raise ValueError(
                f"intervention.{min(unused)}: a concept's items are moved along its probe, at the "
                "probed position. Leave it out"
            )
        random = [
            name for name, condition in self.conditions.items() if condition.adapter == RANDOM
        ]
        if random and (self.contrast != "model" or self.reference in random):
            raise ValueError(
                f"conditions.{random[0]}: a random adapter mimics the change from the baseline's "
                "weights to the target's. Give a baseline, and a target with a model or an adapter"
            )
        return self

    @model_validator(mode="after")
    def _verbalizes_every_outcome(self) -> Self:
        if not self.verbalizers:
            if self.third_outcome:
                raise ValueError("third_outcome: it needs verbalizers that give its phrase")
            if self.ask:
                raise ValueError("ask: it names the phrases of verbalizers. Add some, or use text")
            return self
        third = {self.third_outcome} if self.third_outcome else set()
        sides = set(self.sides or self.verbalizers[0]) - third
        if len(sides) != 2:
            raise ValueError(
                "verbalizers: give phrases for two sides; name a third in third_outcome"
            )
        for index, phrases in enumerate(self.verbalizers):
            if set(phrases) != sides | third:
                wanted = ", ".join(sorted(sides | third))
                raise ValueError(f"verbalizers[{index}]: its keys must be {wanted}")
            if len(set(phrases.values())) < len(phrases):
                raise ValueError(f"verbalizers[{index}]: two outcomes have the same phrase")
        if self.ask and set(PLACEHOLDER.findall(self.ask)) != sides | third:
            wanted = ", ".join(f"{{{name}}}" for name in sorted(sides | third))
            raise ValueError(
                f"ask: it must offer each answer, and nothing else in braces: {wanted}"
            )
        return self

    @model_validator(mode="after")
    def _refers_to_what_exists(self) -> Self:
        for index, criterion in enumerate(self.falsified_if):
            for key in ("condition", "minus"):
                name = getattr(criterion, key)
                if name is not None and name not in self.conditions:
                    raise ValueError(
                        f'falsified_if[{index}].{key}: there is no condition "{name}". '
                        + suggest(name, self.conditions)
                    )
        if 6 in self.rungs and 5 not in self.rungs:
            raise ValueError("rungs: rung 6 tests the intervention that rung 5 chooses; add 5")
        batteries = [*BATTERIES, *self.specificity.batteries]
        for name in self.specificity.skip:
            if name not in batteries:
                raise ValueError(
                    f'specificity.skip: there is no battery "{name}". {suggest(name, batteries)}'
                )
        if set(batteries) == set(self.specificity.skip):
            raise ValueError("specificity.skip: no battery is left. Leave out rung 6 instead")
        if (self.scorers or self.judge) and not (self.audit.groups or self.outcome):
            raise ValueError("audit.groups: scorers and a judge need responses; set it above 0")
        return self
