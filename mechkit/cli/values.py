"""From what was typed to what a verb takes: tables, models and saved results."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mechkit as mk
from mechkit.cli.flags import alternatives, repeats
from mechkit.declarations import Parameter, declared
from mechkit.messages import MechkitError

Loader = Any  # a `partial` of `load_model`, which a verb calls when it needs the model

TABLES = {"items", "pairs", "prompts", "table", "texts", "controls", "positives", "corpus", "nodes"}
OTHER_MODELS = {"corrupt_model", "model_b", "tuned"}


def model_flags() -> list[Parameter]:
    """The arguments of `mk.load`."""
    parameters = declared("mechkit.hooks.loading", "load").parameters
    return [replace(one, argument=False, default=one.default or "None") for one in parameters]


def load_model(model: str | None = None, **flags: Any) -> Any:
    if model is None:
        raise MechkitError("Name a model with --model, such as openai-community/gpt2.")
    return mk.load(model, **flags)


@dataclass(frozen=True)
class FlagReader:
    model: Loader | None
    ids: str

    def read(self, parameter: Parameter, typed: Any) -> Any:
        name, kinds = parameter.name, alternatives(parameter)
        if name in TABLES:
            return read_table(typed, self.ids)
        if name in OTHER_MODELS and self.model:
            return partial(self.model, model=typed, revision=None)
        if kinds == {"Mapping[str, str]"} or name == "template_args":
            return _mapping(typed, name)
        if name == "direction" and not any("Direction" in kind for kind in kinds):
            return _open_probe_or_direction(typed)
        if name == "edits":
            return open_edits(typed, self.model)
        if name == "stop_strings":  # a shell passes \n as two characters
            return [end.replace("\\n", "\n") for end in typed]
        if kinds == {"Result"}:
            return mk.open(typed)
        if name == "sweep" and "Direction" in kinds:
            return _open_probe_or_direction(typed)
        read = OPENERS.get(name, lambda value: value)
        if not isinstance(typed, tuple):
            return read(typed)
        alone = repeats(parameter) and len(typed) == 1 and kinds & {"str", "MetricLike"}
        return read(typed[0]) if alone else [read(value) for value in typed]


def read_table(source: str | Path, ids: str = "") -> Any:
    """A built-in task's name is left to the verb, and a file of lines is left to stream."""
    from mechkit.data.built_in import is_built_in

    streams = Path(source).suffix.lower() == ".txt" and Path(source).is_file() and not ids
    return source if streams or is_built_in(source) else mk.read_table(source, ids=ids)


def open_kind(kind: str, noun: str, saved: str | Path) -> Any:
    if getattr(result := mk.open(saved), "kind", None) != kind:
        made_by = "probe" if kind == "sweep" else kind
        raise MechkitError(f"{saved} holds no {noun}. Make one with `mechkit {made_by}`.")
    return result


def open_direction(saved: str | Path) -> Any:
    """A saved direction, or the one that a saved sweep found."""
    result = mk.open(saved)
    found = getattr(result, "direction", result)
    found = found() if callable(found) else found
    if getattr(found, "kind", None) != "direction":
        raise MechkitError(f"{saved} holds no direction. Give a saved direction or probe sweep.")
    return found


def _open_probe_or_direction(saved: str) -> Any:
    result = mk.open(saved)
    return result if hasattr(result, "token_reader") else open_direction(saved)


def open_edits(saved: str, model: Any) -> Any:
    """Those of a saved result, or of a file that `export-edits` or another tool wrote."""
    if not Path(saved, "result.h5").exists():
        return mk.load_edits(saved, model)
    if not (edits := getattr(mk.open(saved), "edits", None)):
        raise MechkitError(f"{saved} holds no edit. Give a result of `mechkit steer`.")
    return edits() if callable(edits) else edits


def _mapping(typed: tuple[str, ...], name: str) -> dict[str, Any]:
    """From JSON, or from NAME=VALUE. A template's value is true or 3 where JSON reads it so."""
    found: dict[str, Any] = {}
    for entry in typed:
        with suppress(ValueError, TypeError):
            found |= dict(json.loads(entry))
            continue
        parts = entry.split(",")
        for part in parts if all("=" in part for part in parts) else [entry]:
            key, sign, value = part.partition("=")
            if not sign or not key.strip():
                raise MechkitError(f'Write --{name.replace("_", "-")} as NAME=VALUE, not "{part}".')
            found[key.strip()] = value
            if name == "template_args":
                with suppress(ValueError):
                    found[key.strip()] = json.loads(value.lower())
    return found


OPENERS: dict[str, Callable[[Any], Any]] = {
    "direction": open_direction,
    "monitor": partial(open_kind, "monitor", "monitor"),
    "sweep": partial(open_kind, "sweep", "probe"),
}
