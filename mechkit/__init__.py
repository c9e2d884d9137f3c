"""Probes, steering and activation patching that say how far the evidence goes.

The public names are those here, in `mechkit.geometry` and in `mechkit.patching`.
"""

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
    "Judge": "behavior.judge",
    "Endpoint": "behavior.endpoint",
    "write_sheet": "behavior.calibration",
    "calibrate": "behavior.calibration",
    "turns": "behavior.conversations",
    "factorial": "behavior.two_by_two",
    "dissect": "behavior.dissection",
    "capture": "cache",
    "Activations": "cache",
    "probe": "probes",
    "transfer": "probes",
    "direction": "steering",
    "Direction": "results",
    "leace": "steering",
    "mean_ablation": "steering",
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
