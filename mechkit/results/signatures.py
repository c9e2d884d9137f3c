"""Signatures that show each keyword of a group, for `help` and the reference."""

import inspect
from typing import TypeVar, get_args

from mechkit.options import DEFAULTS, InheritedFraming

Function = TypeVar("Function")


class _Inherited:
    def __repr__(self) -> str:
        return "<inherited>"


def spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """The signature with each keyword of its `**options: Unpack[Group]`."""
    *named, last = signature.parameters.values()
    if last.kind != last.VAR_KEYWORD:
        return signature
    (group,) = get_args(last.annotation)
    for name, annotation in group.__annotations__.items():
        default = _Inherited() if group is InheritedFraming else DEFAULTS.get(name)
        named.append(
            inspect.Parameter(name, last.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return signature.replace(parameters=named)


def showing_keywords(function: Function) -> Function:
    vars(function)["__signature__"] = spelled_out(inspect.signature(function))  # type: ignore[arg-type]
    return function
