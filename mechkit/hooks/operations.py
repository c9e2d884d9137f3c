"""What each kind of write does to activations `x[token, width]`, for every back end.

A remote model is sent this file's source, so it may need nothing but torch.
"""

from typing import Any


def shift(x: Any, value: Any, relative: bool) -> Any:
    return x + value * (x.norm(dim=-1, keepdim=True) if relative else 1.0)


def put(x: Any, value: Any) -> Any:
    return value.expand_as(x)


def low_rank(x: Any, read: Any, bias: Any, write: Any) -> Any:
    return x + (x @ read + bias) @ write


def bounded(x: Any, read: Any, low: float, high: float, write: Any) -> Any:
    along = x @ read
    return x + (along.clamp(low, high) - along)[:, None] * write


def keyed(x: Any, value: Any, function: Any) -> Any:
    return function(x, value[:, 0].long())


def call(x: Any, function: Any, whole: bool, earlier: Any) -> Any:
    return function(x, *earlier)
