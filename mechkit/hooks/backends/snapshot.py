"""All that a network computes with, beside its weights, where all of it can be seen."""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn

_KNOWN = {
    *("torch", "transformers", "huggingface_hub", "safetensors", "typing_extensions", "mechkit"),
    *sys.stdlib_module_names,
}
# Code that a forward pass calls, beside that of the files in which its modules are defined.
_CALLED = (
    *("torch", "torch.nn.functional", "transformers.masking_utils", "transformers.activations"),
    *("transformers.modeling_rope_utils", "transformers.integrations.sdpa_attention"),
)
_ELSEWHERE = {*vars(nn.Module()), "generation_config"}  # weights, hooks and children; no part


class Snapshot:
    """Equal to another only if no setting or function differs, and none is a stranger's.

    Anything that it cannot look into makes it equal to nothing.
    """

    def __init__(self, network: nn.Module) -> None:
        self._clear, self._configs = True, dict[int, Any]()
        modules = list(network.modules())
        self._settings = [
            (name, self._plain(value))
            for module in modules
            for name, value in vars(module).items()
            if name not in _ELSEWHERE
        ]
        self._code = list(_code({type(module): None for module in modules}))
        self._clear &= all(_is_known(one) for one in self._code if type(one) is FunctionType)

    def matches(self, other: "Snapshot | None") -> bool:
        if other is None or not (self._clear and other._clear):
            return False
        same_code = list(map(id, self._code)) == list(map(id, other._code))
        return same_code and self._settings == other._settings

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str, BuiltinFunctionType):
            return value
        if kind in (list, tuple, set):
            return list(map(self._plain, value))
        if kind is dict:
            return [(key, self._plain(entry)) for key, entry in value.items()]
        if kind.__module__.startswith("transformers.") and hasattr(value, "to_dict"):
            if id(value) not in self._configs:
                self._configs[id(value)] = self._plain(vars(value))
            return self._configs[id(value)]
        self._clear &= kind.__name__ == "dtype" or (kind is FunctionType and _is_known(value))
        return value if self._clear else None


def _code(kinds: dict[type, None]) -> Iterator[Any]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    classes = dict.fromkeys(parent for kind in kinds for parent in kind.__mro__)
    files = dict.fromkeys([*(kind.__module__ for kind in kinds), *_CALLED])
    for holder in (*classes, *filter(None, map(sys.modules.get, files))):
        yield from vars(holder).values()
    yield from ALL_ATTENTION_FUNCTIONS.values()


def _is_known(function: Any) -> bool:
    """By where it was written, which `functools.wraps` cannot hide."""
    return function.__globals__.get("__name__", "").partition(".")[0] in _KNOWN
