"""A parameter as an argument or a flag of the shell."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from mechkit.declarations import Parameter

# Where a shell gives a file, or text, in place of an object.
MEANINGS = {
    "system": "A file with a system prompt. It implies --chat.",
    "prefix": "A file whose text goes before each row's.",
    "edits": "A saved result of `steer` or `dose-response`, or an exported edit.",
    "direction": "A saved direction or probe sweep.",
    "monitor": "A saved monitor.",
    "sweep": "A saved probe sweep; for a monitor, also a direction.",
    "baseline": "A prompt that asks for the same thing, or its file, to compare the edit with.",
    "donors": "A cache that was captured --at all.",
    "template_args": "NAME=VALUE, for the chat template.",
    "verbalizer": "SIDE=PHRASE, in place of the answer columns.",
    "model": "A hub name or a folder.",
    "tokenizer": "A hub name or a folder. By default, the model's own.",
    "remote": "Run on nnsight's hosted service.",
    "fast": "Take the shortcuts that pass their self-check.",
    "checkpoint": "A folder from which a killed run goes on. By default, OUT.checkpoint.",
}


class Argument(click.Argument):
    """An argument that the help describes, as it does flags."""

    def __init__(self, name: str, meaning: str, **settings: Any) -> None:
        super().__init__([name], **settings)
        self.help = meaning

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return str(self.name).upper(), self.help or ""


def as_flag(parameter: Parameter) -> click.Parameter:
    """It has no default of its own, so that only what is typed reaches the function."""
    name, required = parameter.name, parameter.default is None
    meaning = MEANINGS.get(name) or re.sub(r"^A `Task`, (or )?a", "A", parameter.meaning)
    kinds = alternatives(parameter)
    if parameter.argument:
        count = -1 if parameter.annotation.startswith("list[") else 1
        return Argument(name, meaning, type=_type(kinds), nargs=count, required=required)
    flag = name.replace("_", "-")
    if repeats(parameter):
        meaning += " It may be repeated."
    with suppress(ValueError):
        if default := ast.literal_eval(parameter.default or "None"):
            meaning += f"  [default: {default}]"
    if "bool" in kinds:
        both = f"--{flag}" if name == "json" else f"--{flag}/--no-{flag}"
        return click.Option([both], is_flag=True, default=None, help=meaning)
    settings: dict[str, Any] = {"required": required, "multiple": repeats(parameter)}
    return click.Option([f"--{flag}"], type=_type(kinds), help=meaning, **settings)


def alternatives(parameter: Parameter) -> set[str]:
    """The types in its annotation, such as `str` and `Sequence[str | int]`."""
    return set(re.findall(r"[\w.]+(?:\[.*?\]+)?", parameter.annotation)) - {"None"}


def repeats(parameter: Parameter) -> bool:
    """Whether it takes several values that its function cannot read from one text."""
    kinds = alternatives(parameter)
    if "str" in kinds:
        kinds -= {"Sequence[int]", "Sequence[float]"}
    return any(kind.startswith(("Sequence", "Mapping", "Baselines")) for kind in kinds)


def _type(kinds: set[str]) -> Any:
    if any("Path" in kind for kind in kinds):
        return click.Path(path_type=Path, readable=False)
    if kinds == {"int"}:
        return int
    return float if kinds <= {"float", "Sequence[float]"} else str
