"""What a caller of `HookedModel.generate` says: how tokens are chosen, and who watches them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechkit.hooks.request import Activation
from mechkit.messages import MechkitError, check_seed
from mechkit.runtime.kernels import likeliest


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen. Nothing else shapes them: a model's own presets are not applied."""

    max_new_tokens: int = 32
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise MechkitError(
                "Give max_new_tokens of 1 or more, a temperature of 0 or more, and top_p in (0, 1]."
            )
        check_seed(self.seed)

    def choose(self, logits: Float[Tensor, "row vocab"], luck: Tensor) -> Int[Tensor, "row"]:
        """Each row's next token, given a uniform number for each."""
        if self.temperature == 0:
            return likeliest(logits)
        chances = (logits.float() / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances = chances.scatter(1, order, ranked * (ranked.cumsum(-1) - ranked < self.top_p))
        totals = chances.cumsum(-1)
        return torch.searchsorted(totals, (1 - luck.to(totals))[:, None] * totals[:, -1:])[:, 0]


# Whether a row, by its number and its tokens so far, has said enough.
Until = Callable[[int, Sequence[int]], bool]


class Watcher(Protocol):
    """Is shown what `read` gives for each token, as soon as the model has read that token."""

    @property
    def read(self) -> Activation: ...

    def see(self, row: int, values: Tensor, *, prompt: bool) -> bool:
        """Whether the row should stop."""
