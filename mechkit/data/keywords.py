"""Shows `help()` and completion the keywords that a function takes as `**name: Unpack[...]`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args

Function = TypeVar("Function", bound=Callable[..., Any])


class Inherited:
    """Stands for a default that comes from another argument, such as a probe's own framing."""

    def __repr__(self) -> str:
        return "<inherited>"


FRAMING: Mapping[str, Any] = {
    "system": None,
    "prefix": None,
    "chat": False,
    "bos": None,
    "answer_sep": None,
    "template_args": None,
    "literal": False,
}
INHERITED_FRAMING: Mapping[str, Any] = dict.fromkeys(FRAMING, Inherited())


def spelled_out(defaults: Mapping[str, Any]) -> Callable[[Function], Function]:
    """Give a function a signature that lists its unpacked keywords. Calls are as they were."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        (keywords,) = get_args(rest.annotation)
        listed = [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=defaults[name], annotation=hint)
            for name, hint in keywords.__annotations__.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *listed])
        return function

    return decorate
