"""A fitted probe, or a stack of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mechkit.probes.pooling import first_counted, running


@dataclass(frozen=True, eq=False)
class Readout:
    """Maps activations as they are to values. Tensors while it is fitted, arrays once kept."""

    center: Any  # [width]
    weights: Any  # [..., unit, width]
    bias: Any  # [..., unit, 1]
    head: Any = None  # an MLP's second layer [..., output, unit + 1], its bias last
    pool: str | None = None  # how a text's tokens are pooled. Attention doubles the units.

    def __call__(self, activations: Any) -> Any:
        """`[row, width]` to `[..., output, row]`. Nothing is pooled: a row may be one token."""
        units = self.units(activations)
        return finish(
            units[..., : units.shape[-2] // 2, :] if self.pool == "attention" else units, self.head
        )

    def of_texts(self, texts: Iterable[np.ndarray]) -> np.ndarray:
        """`[output, text]`, pooled over each text's `[token, width]`."""
        kept = (x[first_counted(np.linalg.norm(x, axis=1)) :] for x in texts)
        pooled = [running(self.units(x), str(self.pool))[:, -1] for x in kept]
        return finish(np.stack(pooled, axis=1), self.head)

    def units(self, activations: Any) -> Any:
        return self.weights @ (activations - self.center).T + self.bias

    def map(self, change: Callable[[Any], Any]) -> "Readout":
        """Change the stacked parameters alike, as to pick some of the probes."""
        head = None if self.head is None else change(self.head)
        return replace(self, weights=change(self.weights), bias=change(self.bias), head=head)


def finish(units: Any, head: Any) -> Any:
    """A linear probe's units are its outputs; an MLP's pass through softsign and its head."""
    return units if head is None else head[..., :-1] @ (units / (1 + abs(units))) + head[..., -1:]
