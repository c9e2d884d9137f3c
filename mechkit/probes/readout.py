"""A fitted probe, or a stack of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, eq=False)
class Readout:
    """Maps activations as they are to values. Tensors while it is fitted, arrays once kept."""

    center: Any  # [width]
    weights: Any  # [..., unit, width]
    bias: Any  # [..., unit, 1]
    head: Any = None  # an MLP's second layer [..., output, unit + 1], its bias last

    def __call__(self, activations: Any) -> Any:
        """`[row, width]` to `[..., output, row]`."""
        return finish(self.weights @ (activations - self.center).T + self.bias, self.head)

    def map(self, change: Callable[[Any], Any]) -> "Readout":
        """Change the stacked parameters alike, as to pick some of the probes."""
        head = None if self.head is None else change(self.head)
        return replace(self, weights=change(self.weights), bias=change(self.bias), head=head)


def finish(units: Any, head: Any) -> Any:
    """A linear probe's units are its outputs; an MLP's pass through softsign and its head."""
    return units if head is None else head[..., :-1] @ (units / (1 + abs(units))) + head[..., -1:]
