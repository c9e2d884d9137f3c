"""Temporary changes to a torch module. Each lasts for one `with`, whatever happens inside it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from threading import RLock
from traceback import walk_tb
from typing import Any, Literal
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

# Libraries hook a model for their own ends. TransformerLens also relays each hook in a hook
# point's `fwd_hooks`, of which only those from its setup are its own.
_LIBRARIES = ("transformers.", "nnsight.", "transformer_lens.")
_BRIDGE_SETUP = "transformer_lens.model_bridge.component_setup"
# Their modules keep all their state in weights, buffers and plain attributes.
_KNOWN_CODE = (
    *_LIBRARIES,
    *("torch.", "peft.", "accelerate.", "bitsandbytes.", "torchao.", "gptqmodel.", "awq."),
)

_CONV1D = "transformers.pytorch_utils.Conv1D"  # GPT-2's linear layer, with its weight transposed

# The ways in which an architecture refuses an input.
MODEL_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)

_LOCKS: "WeakKeyDictionary[nn.Module, RLock]" = WeakKeyDictionary()


class Stop(BaseException):
    """Ends a forward pass once all is read. No `except Exception` in a model can swallow it."""


@dataclass(frozen=True)
class Point:
    """Where a tensor passes: a module's first input, or its first output."""

    module: nn.Module
    side: Literal["input", "output"] = "output"

    def pick(self, x: Tensor) -> Tensor:
        """The columns of the module's tensor that belong to this point."""
        return x

    def watch(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        """Send the tensor through `change`, after any hooks that are there already."""

        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return (change(args[0]), *args[1:]), kwargs
            return args, {**kwargs, "hidden_states": change(kwargs["hidden_states"])}

        def after(_: nn.Module, __: Any, output: Any) -> Any:
            return map_first(change, output)

        if self.side == "input":
            return self.module.register_forward_pre_hook(before, with_kwargs=True)
        return self.module.register_forward_hook(after)


def map_first(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Change a module's output, which is a tensor in some families and a tuple in others."""
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def modules_of(network: nn.Module) -> list[nn.Module]:
    """`network.modules()`, without the names that take most of its time. Each verb asks often."""
    found: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = [network]
    while stack:
        if (module := stack.pop()) is not None and module not in found:
            found[module] = None
            stack.extend(reversed(module._modules.values()))
    return list(found)


def lock_for(blocks: nn.Module) -> RLock:
    """A hook acts on every thread's forward pass, so whoever sets one on these blocks holds this.

    It goes by the blocks, which two wrappers of one model share.
    """
    return _LOCKS.setdefault(blocks, RLock())


def stop(_: Tensor) -> Tensor:
    raise Stop


@contextmanager
def swapped(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's `forward`. nnsight and accelerate set their own, which is put back."""
    patched_forward = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if patched_forward is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = patched_forward


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Switch dropout off, and afterwards give each module the mode that it had."""
    training = [module for module in modules_of(network) if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def has_user_hooks(network: nn.Module) -> bool:
    """Whether someone else hooks the model. Their hooks may rely on one prompt to a row."""
    return any(_user_hooks(network))


def has_user_code(network: nn.Module) -> bool:
    """Whether some module's `forward` comes from no known library, as a wrapper's does."""
    return not all(_home(module.forward).startswith(_KNOWN_CODE) for module in modules_of(network))


def is_plain_matrix(module: Any) -> bool:
    """Whether a module is a linear layer and no more, so that part of its weight gives part of it.

    One that is quantized, adapted, offloaded or sharded is not.
    """
    kind = type(module)
    known = kind is nn.Linear or f"{kind.__module__}.{kind.__name__}" == _CONV1D
    unpatched = known and "forward" not in vars(module)
    return unpatched and type(module.weight) is nn.Parameter and not module.weight.is_meta


def raised_by_model(error: BaseException) -> bool:
    """Whether the last code to run, torch aside, was the model's. Otherwise the fault is ours."""
    homes = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return not [home for home in homes if not home.startswith("torch.")][-1].startswith("mechkit.")


@contextmanager
def without_user_hooks(network: nn.Module) -> Iterator[None]:
    """Let the user's hooks do nothing, each keeping its turn for afterwards."""
    found = [(hooks, key, hooks[key]) for hooks, key in _user_hooks(network)]
    try:
        for hooks, key, _ in found:
            hooks[key] = lambda *_: None
        yield
    finally:
        for hooks, key, hook in found:
            hooks[key] = hook


def _home(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def _user_hooks(network: nn.Module) -> Iterator[tuple[dict[int, Any], int]]:
    for hooks in (_global_forward_hooks, _global_forward_pre_hooks):
        yield from ((hooks, key) for key in hooks)
    for module in modules_of(network):
        relays = vars(module).get("fwd_hooks", ())
        relayed = [relay.hook.id for relay in relays if _home(relay.user_hook) != _BRIDGE_SETUP]
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key, hook in hooks.items():
                if key in relayed or not _home(hook).startswith(_LIBRARIES):
                    yield hooks, key
