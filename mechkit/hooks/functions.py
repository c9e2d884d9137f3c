"""A user's function, refused where what it does would be a silently wrong number."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechkit.messages import MechkitError

# The ways in which a value leaves autograd's sight.
_EXITS = {
    *(Tensor.detach, Tensor.detach_, torch.detach, torch.tensor, Tensor.data.__get__),  # type: ignore[attr-defined]
    *(Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.tolist, Tensor.__float__),
}


def check_parameters(function: Callable[..., Any], names: tuple[str, ...], label: str) -> None:
    """Refuse a function that cannot be called with one value for each of `names`."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a function written in C may not say
        return
    try:
        signature.bind(*names)
    except TypeError:
        raise MechkitError(
            f"{label} takes {signature}, and is called with ({', '.join(names)}). "
            "Give it just those parameters."
        ) from None


def keeping_gradient(x: Tensor, label: str) -> AbstractContextManager[Any]:
    """A context for calling a function on `x`, in which cutting its gradient is refused."""
    return _GradientGuard(label) if x.requires_grad and torch.is_grad_enabled() else nullcontext()


class _GradientGuard(TorchFunctionMode):
    """The result alone cannot tell: `x + through_numpy(x)` still has a gradient, a wrong one."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        followed = any(isinstance(arg, Tensor) and arg.grad_fn is not None for arg in args)
        if followed and func in _EXITS:
            raise self._refusal()
        result = func(*args, **kwargs or {})
        if followed and not torch.is_grad_enabled() and isinstance(result, Tensor):
            raise self._refusal()
        return result

    def _refusal(self) -> MechkitError:
        return MechkitError(
            f"{self._label} has no gradient to follow: it takes a value out of torch, as numpy, "
            ".detach(), .item() and no_grad do. Write it in torch alone, or use "
            'method="exact", which needs no gradient.'
        )


@dataclass(eq=False)
class Checked:
    """Calls the function of an `Apply`, and checks what it returns."""

    function: Callable[..., Tensor]
    label: str
    tried: bool  # whether it is known not to mix tokens, or is allowed to

    def __call__(self, x: Tensor, *earlier: Tensor) -> Tensor:
        if not self.tried:
            widths = [part.shape[1] for part in (x, *earlier)]
            self._refuse_mixing(torch.cat([x, *earlier], dim=1).detach(), widths)
            self.tried = True
        new = self._shaped(x, *earlier)
        if not new.isfinite().all() and x.isfinite().all():
            raise MechkitError(f"{self.label} returned NaN or infinity. Let it return numbers.")
        return new

    def _shaped(self, x: Tensor, *earlier: Tensor) -> Tensor:
        with keeping_gradient(x, self.label):
            new = self.function(x.clone(), *earlier)
        if not isinstance(new, Tensor) or new.shape != x.shape:
            got = f"shape {list(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
            raise MechkitError(
                f"{self.label} was given shape {list(x.shape)}, [token, width], and returned "
                f"{got}. Let it return a tensor of the same shape."
            )
        return new.to(x)

    def _refuse_mixing(self, x: Tensor, widths: list[int]) -> None:
        """A batch holds tokens of many prompts in no set order, so none may depend on another.

        `x` is all of the function's arguments side by side, which have these `widths`.
        """
        one, other = x[-1], x[0].roll(1)
        rows = torch.cat([torch.stack([one, 2 * other, -one]), x])
        decoys = rows.roll(1, dims=1) / 2

        def seeded(some: Tensor, seed: int = 0) -> Tensor:
            with torch.random.fork_rng([x.device] if x.is_cuda else []), torch.no_grad():
                torch.default_generator.manual_seed(seed)
                if x.is_cuda:
                    torch.cuda.default_generators[x.device.index].manual_seed(seed)
                return self._shaped(*some.clone().split(widths, dim=1)).nan_to_num()

        together, tried = seeded(rows), [0, 1, 2, len(rows) - 1]
        if _differ(together, seeded(rows)):
            return  # it has a state or random numbers of its own, so two calls cannot be compared
        if _differ(together, seeded(rows, 1)):  # random numbers follow the shape, so that stays
            numbers = torch.arange(len(rows), device=x.device)[:, None]
            apart = [seeded(rows.where(numbers == row, decoys))[row] for row in tried]
        else:
            apart = [seeded(rows[row][None])[0] for row in tried]
        if _differ(together[tried], torch.stack(apart)):
            raise MechkitError(
                f"{self.label} mixes tokens: what it returns for one depends on the others or on "
                "their order, and with whole=False it is given those of many prompts at once. "
                "Leave that out, to have one prompt's at a time."
            )


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() > 1e-4 * a.norm())
