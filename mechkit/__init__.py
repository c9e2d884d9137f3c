"""Probes, steering and activation patching that say how far the evidence goes."""

from importlib import import_module
from typing import Any

from mechkit._messages import MechkitError

# torch takes seconds to import, so each name waits in its module until it is used.
_HOMES = {
    "load": "hooks",
    "Add": "hooks",
    "ProjectOut": "hooks",
    "Replace": "hooks",
    "Clamp": "hooks",
    "Erase": "hooks",
    "score": "behavior",
    "generate": "behavior",
    "grade": "behavior.grade",
    "turns": "behavior.conversations",
    "factorial": "behavior.two_by_two",
    "dissect": "behavior.dissection",
    "capture": "cache",
    "probe": "probes",
    "transfer": "probes",
    "direction": "steering",
    "steer": "steering",
    "patch": "patching",
    "run": "ladder",
    "open": "_open",
}

__all__ = ["MechkitError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mechkit' has no attribute {name!r}")
    return getattr(import_module(f"mechkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
