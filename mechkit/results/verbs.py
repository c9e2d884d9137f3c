"""`@verb` declares a public function once. Its help, command and record follow from that."""

import functools
import inspect
import os
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, get_args

import numpy as np

from mechkit.messages import MechkitError, choose, collecting_notices
from mechkit.options import MEANINGS, Framing, documented_arguments
from mechkit.results.manifest import new_manifest
from mechkit.results.result import Result
from mechkit.results.signatures import spelled_out

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

# For each simple annotation, what it lets through and how a refusal names that.
SIMPLE_TYPES: dict[Any, tuple[Any, str]] = {
    bool: (Integral | np.bool_, "True or False"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str | os.PathLike, "a text"),
    NoneType: (NoneType, "None"),
}
# They say where the work ran, or are on record in another form.
UNRECORDED = {"workers", "scheduler", "checkpoint", "out", "remote", *Framing.__annotations__}


def verb(
    command: str | None = None,
) -> Callable[[Callable[Arguments, Returned]], Callable[Arguments, Returned]]:
    """Check a function's arguments, and give its result its caveats and a whole manifest.

    With `command`, it is also a command of the shell, which `mechkit --help` lists under that job.
    """

    def declare(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        signature = spelled_out(inspect.signature(function))

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
            given = _checked(function.__name__, signature, args, kwargs)
            with collecting_notices() as notices:
                result: Any = function(*args, **kwargs)
            if isinstance(result, Result):
                manifest = new_manifest(function.__name__) | _settings(signature, given)
                manifest |= _task_name(given)
                inherited = (getattr(value, "notices", ()) for value in given.values())
                every = [*(notice for some in inherited for notice in some), *notices]
                result = replace(
                    result,
                    manifest=manifest | result.manifest,
                    notices=tuple(dict.fromkeys([*every, *result.notices])),
                )
            return result

        vars(call)["__signature__"] = signature
        call.__doc__ = _completed(inspect.getdoc(function) or "", signature)
        return call

    return declare


def _completed(docstring: str, signature: inspect.Signature) -> str:
    """The docstring, with the shared meaning of each argument that it does not describe."""
    meanings = MEANINGS | documented_arguments(docstring)
    entries = (
        textwrap.fill(f"{name}: {meanings[name]}", 96, subsequent_indent="    ")
        for name in signature.parameters
        if name in meanings
    )
    section = textwrap.indent("\n".join(entries), "    ")
    text = re.sub(r"^Args:\n(?:    .*\n?)+\n?", "", docstring, flags=re.M)
    opening, *rest = re.split(r"^(?=(?:Notes|Raises|Example):$)", text, maxsplit=1, flags=re.M)
    return "\n\n".join([opening.rstrip(), f"Args:\n{section}", *rest])


def _checked(
    name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Mapping[str, Any]:
    for keyword in kwargs:
        choose(keyword, signature.parameters, "option")
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise MechkitError(f"{name} cannot be called so: {error}. See its help().") from None
    for keyword, value in given.items():
        annotation = signature.parameters[keyword].annotation
        types = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        if all(one in SIMPLE_TYPES for one in types):
            allowed, words = zip(*(SIMPLE_TYPES[one] for one in types), strict=True)
            if not isinstance(value, allowed):
                raise MechkitError(f"{keyword} must be {' or '.join(words)}, not {value!r:.60}.")
    return given


def _task_name(given: Mapping[str, Any]) -> dict[str, str]:
    """Of a built-in task or of the table's file, without its folder, for a page's title."""
    for name in ("items", "pairs", "prompts", "texts"):
        table = given.get(name)
        table = getattr(table, "source", table)
        if isinstance(table, str | Path) and re.fullmatch(r"\S+|.*\.\w+", str(table)):
            return {"task_name": Path(table).name}
    return {}


def _settings(signature: inspect.Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """Each keyword that is a number, a flag or a name."""
    values = {
        name: given.get(name, parameter.default)
        for name, parameter in signature.parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY and name not in UNRECORDED
    }
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, str) and not re.search(r"[/\\]", value))
    }
