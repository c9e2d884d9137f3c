"""What a study file may say. Only `model`, `items` and `conditions` have no default."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from mechkit.messages import suggest

Role = Literal["target", "control", "paraphrase", "baseline"]
Candidate = Literal["steer_condition", "steer_probe", "ablate", "patch"]
Metric = Literal["margin", "accuracy", "top1", "mass", "D", "M", "both_right"]
BATTERIES = ("factuality", "corrections", "instructions", "refusal", "usefulness")
MODEL_FILES = ("config.json", "adapter_config.json")
# Empty text means something here, so a key with nothing after it is not left out.
MAY_BE_EMPTY = ("answer_sep", "label_swap")


class Null(str):
    """YAML's `null`, `~` or nothing, as it was typed. It leaves a key at its default, and where
    there is none to take, as in a verbalizer, it is the word."""


def _beside(name: str | Path, info: ValidationInfo) -> Path:
    folder = Path((info.context or {}).get("folder", "."))
    return folder / os.path.expanduser(name)  # noqa: PTH111 - Path's raises on "~no-such-user"


def _model_name(name: str, info: ValidationInfo) -> str:
    """A model's folder beside the study wins over one in the working folder, or on the hub."""
    folder = _beside(name, info)
    if not any(os.path.isfile(folder / file) for file in MODEL_FILES):  # noqa: PTH113
        return name
    return name if Path(name).resolve() == folder.resolve() else str(folder)


def _existing_file(name: Path, info: ValidationInfo) -> Path:
    path = _beside(name, info)
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a prompt-long name
        raise ValueError(f"there is no file {path}. Paths are relative to the study file")
    return path


def _listed(value: Any) -> Any:
    """Let `a, b` stand for `[a, b]`."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _none_if_null(value: Any) -> Any:
    return None if isinstance(value, Null) else value


def _joined(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(set(values)) < len(values):
        raise ValueError("a value is given twice")
    return values


File = Annotated[Path, AfterValidator(_existing_file)]
Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Model = Annotated[Word, AfterValidator(_model_name)]
# Names become folders and column headers.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]{0,39}$")]
Layers = Annotated[Word, BeforeValidator(_joined)]
# Every scalar arrives as text, and a chat template takes the text "false" for true.
Setting = Annotated[
    int | float | bool | str | None,
    Field(union_mode="left_to_right"),
    BeforeValidator(_none_if_null),
]
LIST = BeforeValidator(_listed)
DISTINCT = AfterValidator(_distinct)


class Section(BaseModel):
    """A part of the file, in which an unknown key is a mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _knows_every_key(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                context = {"key": key, "advice": suggest(key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "there is no such key. {advice}", context)
        return {
            key: value
            for key, value in given.items()
            if not isinstance(value, Null) or (key in MAY_BE_EMPTY and not value)
        }


class Condition(Section):
    """One way to frame every item: a prefix for raw text, or a system prompt for chat."""

    role: Annotated[Role, BeforeValidator(_lowered)]
    prefix: str | None = None
    prefix_file: File | None = None
    system: str | None = None
    system_file: File | None = None
    chat: bool | None = None  # by default, on where any condition has a system prompt or chat
    template_args: dict[str, Setting] = {}

    @model_validator(mode="after")
    def _says_each_thing_once(self, info: ValidationInfo) -> Self:
        for key in ("prefix", "system"):
            if getattr(self, key) is not None and getattr(self, f"{key}_file"):
                raise ValueError(f"give {key} or {key}_file, not both")
            text = getattr(self, key) or ""
            is_file = os.path.isfile(_beside(text.strip(), info))  # noqa: PTH113
            if is_file or re.fullmatch(r"\S+\.(txt|md|xml)", text):
                raise ValueError(f"{key} is the text itself. For a file, write {key}_file")
        return self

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


class Judge(Section):
    """A model that answers yes-or-no `criteria` about each response, blind to its condition."""

    model: Model
    revision: Word | None = None
    criteria: dict[Name, Word] = Field(min_length=1)


class Specificity(Section):
    """Rung 6. `batteries` replaces built-in batteries, by name, or adds to them."""

    margin: float = Field(default=0.10, gt=0, lt=1)
    kl: float = Field(default=1.0, gt=0)
    batteries: dict[Name, File] = {}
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

    items: File
    text: str = Field(default="prompt", min_length=1)
    answer: Word = "answer"
    wrong: Word = "wrong"
    group: Word | None = None
    families: Annotated[tuple[Word, ...], LIST, DISTINCT] = ()
    sides: Annotated[tuple[Word, Word], LIST, DISTINCT] | None = None
    verbalizers: tuple[dict[Word, Word], ...] = Field(default=(), max_length=20)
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
    judge: Judge | None = None
    probe: Probe = Probe()
    intervention: Intervention = Intervention()
    specificity: Specificity = Specificity()
    seed: int = Field(default=0, ge=0, lt=2**32)

    def named(self, role: Role) -> list[str]:
        """The conditions that have `role`, in the file's order."""
        return [name for name, condition in self.conditions.items() if condition.role == role]

    @property
    def columns(self) -> dict[str, Any]:
        """The keywords that say which column of the items is which."""
        return {key: getattr(self, key) for key in ("text", "answer", "wrong", "group")}

    @property
    def target(self) -> str:
        return self.named("target")[0]

    @property
    def reference(self) -> str:
        """What rung 1 compares the target with: the baseline, or else the first control."""
        return (self.named("baseline") + self.named("control"))[0]

    @model_validator(mode="before")
    @classmethod
    def _may_call_a_condition_null(cls, given: Any) -> Any:
        """Where a condition has that name, a criterion's `minus: null` refers to it."""
        match given:
            case {"conditions": dict(conditions), "falsified_if": list(criteria)}:
                for criterion in (own for own in criteria if isinstance(own, dict)):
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
        if not self.named("baseline") + self.named("control"):
            raise ValueError("conditions: add one with the role control or baseline")
        if len({name.casefold() for name in self.conditions}) < len(self.conditions):
            raise ValueError("conditions: two names differ only in case")
        return self

    @model_validator(mode="after")
    def _verbalizes_every_outcome(self) -> Self:
        if not self.verbalizers:
            if self.third_outcome:
                raise ValueError("third_outcome: it needs verbalizers that give its phrase")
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
        if (self.scorers or self.judge) and not self.audit.groups:
            raise ValueError("audit.groups: scorers and a judge need responses; set it above 0")
        return self
