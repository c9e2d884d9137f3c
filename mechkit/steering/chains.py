"""Edits that follow one another down the residual, such as a projection at every layer.

After the first, each finds most of its work done, and removes only what the last layer wrote. A
sham that left the real direction alone and copied each edit by itself would move the whole amount
again at every layer. So it follows the chain's running total, and turns that.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from mechkit.hooks import Add, Edit, HookedModel, Replace, SiteEdit
from mechkit.hooks.request import Change, Function
from mechkit.messages import MechkitError

RESIDUALS = ("resid_pre", "resid_mid", "resid_post")

Move = Callable[..., Tensor]


def chains_in(model: HookedModel, edits: Sequence[Edit]) -> list[tuple[Edit, ...]]:
    """Of edits that are each at one site and layer, those that meet what another has changed."""
    alike: dict[Hashable, list[tuple[int, int, Edit]]] = defaultdict(list)
    for edit in edits:
        if not isinstance(edit, Add | Replace):
            site, layer, _ = next(iter(edit.places(model)))
            if site in RESIDUALS:
                alike[(*edit.positions, edit.on)].append((layer, RESIDUALS.index(site), edit))
    ordered = (
        sorted(edits, key=lambda link: link[:2]) for edits in alike.values() if len(edits) > 1
    )
    return [tuple(edit for *_, edit in link) for link in ordered]


def movement(model: HookedModel, edit: Edit) -> Move:
    """How far an edit at one site and layer moves each token, over the site's whole width."""
    change = edit.change(0)
    parts = [
        slice(None) if columns is None else list(columns) for _, _, columns in edit.places(model)
    ]

    def move(x: Tensor, *earlier: Tensor) -> Tensor:
        fields = [
            value.to(x) if torch.is_tensor(value) else value for value in vars(change).values()
        ]
        if earlier:
            fields[-1] = earlier
        moved = torch.zeros_like(x)
        for columns in parts:
            moved[:, columns] = change.operation(x[:, columns], *fields) - x[:, columns]
        return moved

    return move


def shadow(model: HookedModel, chain: Sequence[Edit], turn: Move) -> list[Edit]:
    """Edits that keep each token as far from where it would be as `chain` does, `turn`ed."""
    if any(getattr(edit, "reads", None) for edit in chain):
        raise MechkitError(
            "An Apply with reads has no random control where other edits of the residual lead up "
            "to it or follow it. Judge it at one layer, or measure it with mk.score."
        )
    total, links = _Total(turn), list[Edit]()
    whole = any(getattr(edit, "whole", False) for edit in chain)
    for edit in chain:
        site, layer, _ = next(iter(edit.places(model)))
        step = partial(total.step, movement(model, edit), not links)
        at = edit.positions or None
        links.append(_Link(step, whole, site=site, layer=layer, at=at, on=edit.on))
    return links


@dataclass(eq=False)
class _Total:
    """Every link of a chain is handed the same tokens in the same order, within one pass."""

    turn: Move
    real: Any = 0  # how far the real chain would have moved them by now
    sham: Any = 0

    def step(self, move: Move, first: bool, x: Tensor) -> Tensor:
        real, sham = (0, 0) if first else (self.real.to(x), self.sham.to(x))
        self.real = real + move(x - sham + real)
        self.sham = self.turn(self.real)
        return x - sham + self.sham


@dataclass(frozen=True, eq=False)
class _Link(SiteEdit):
    step: Move = field(metadata={"saved": False})
    whole: bool

    @cached_property
    def _change(self) -> Change:
        return Function(self.step, self.whole)
