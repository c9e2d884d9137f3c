"""Tensors that a model lays out in its own way, seen as one row for each token."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mechkit.hooks.backends.wiring import Point


@dataclass(frozen=True)
class Streams(Point):
    """Several residual streams along `axis`, side by side."""

    axis: int = 0

    def watch(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        def as_rows(x: Tensor) -> Tensor:
            new = change(old := x.movedim(self.axis, 2).flatten(2))
            return x if new is old else new.unflatten(2, (-1, x.shape[-1])).movedim(2, self.axis)

        return super().watch(as_rows)


@dataclass(frozen=True)
class Routing(Point):
    """The weight that each expert is given, and 0 for one that is not chosen.

    It is read from what the experts are called with, since families order top-k, softmax and
    scaling differently.
    """

    def watch(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        def as_rows(experts: Any, args: tuple[Any, ...]) -> Any:
            if len(args) != 3 or args[1].is_floating_point() or not hasattr(experts, "num_experts"):
                return None
            hidden, chosen, weights = args
            old = weights.new_zeros(len(weights), experts.num_experts).scatter_add(
                1, chosen, weights
            )
            if (new := change(old)) is old:
                return None
            # An expert that is not chosen has a gradient too, if it is run.
            count = new.shape[1] if new.requires_grad else int(new.count_nonzero(dim=1).max())
            chosen = new.abs().topk(max(count, chosen.shape[1])).indices
            return hidden, chosen, new.gather(1, chosen)

        return self.module.register_forward_pre_hook(as_rows)
