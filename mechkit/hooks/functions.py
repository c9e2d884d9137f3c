"""A user's function, held to what the fast path assumes of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mechkit.messages import MechkitError


@dataclass(eq=False)
class Checked:
    """Calls `function`, and refuses what it returns if that could be a silently wrong number."""

    function: Callable[[Tensor], Tensor]
    label: str
    tried: bool  # whether it is known not to mix tokens, or is allowed to

    def __call__(self, x: Tensor) -> Tensor:
        if not self.tried:
            self._refuse_mixing(x.detach())
            self.tried = True
        new = self._shaped(x)
        if not new.isfinite().all() and x.isfinite().all():
            raise MechkitError(f"{self.label} returned NaN or infinity. Let it return numbers.")
        return new

    def _shaped(self, x: Tensor) -> Tensor:
        new = self.function(x.clone())
        if not isinstance(new, Tensor) or new.shape != x.shape:
            got = f"shape {list(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
            raise MechkitError(
                f"{self.label} was given shape {list(x.shape)}, [token, width], and returned "
                f"{got}. Let it return a tensor of the same shape."
            )
        return new.to(x)

    def _refuse_mixing(self, x: Tensor) -> None:
        """A batch holds tokens of many prompts in no set order, so none may depend on another."""
        one, other = x[-1], x[0].roll(1)
        rows, decoys = torch.stack([one, 2 * other, -one]), torch.stack([-other, one / 2, other])

        def seeded(some: Tensor, seed: int = 0) -> Tensor:
            with torch.random.fork_rng([x.device] if x.is_cuda else []), torch.no_grad():
                torch.default_generator.manual_seed(seed)
                if x.is_cuda:
                    torch.cuda.default_generators[x.device.index].manual_seed(seed)
                return self._shaped(some).nan_to_num()

        together = seeded(rows)
        if _differ(together, seeded(rows)):
            return  # it has a state or random numbers of its own, so two calls cannot be compared
        if _differ(together, seeded(rows, 1)):  # random numbers follow the shape, so that stays
            masks = torch.eye(3, dtype=torch.bool, device=x.device)[..., None]
            apart = [seeded(rows.where(mask, decoys))[row] for row, mask in enumerate(masks)]
        else:
            apart = [seeded(row[None])[0] for row in rows]
        if _differ(together, torch.stack(apart)):
            raise MechkitError(
                f"{self.label} mixes tokens: what it returns for one depends on the others or on "
                "their order, and it is given those of many prompts at once. Pick tokens with at=, "
                "or give whole=True to have one prompt's at a time."
            )


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() > 1e-4 * a.norm())
