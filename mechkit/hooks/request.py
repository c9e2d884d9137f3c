"""The one thing a model is ever asked: these tokens, with these writes, read these values.

Positions and layers count from 0 and are never negative.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from mechkit.hooks import operations

# Each kind of change names its operation, which is called with the activations and its fields.
Operation = Callable[..., Tensor]
Spot = tuple[str, int]  # a site and a layer


@dataclass(frozen=True, eq=False)
class Shift:
    """Add `value`; if `relative`, add it times the norm of the activation that it meets."""

    operation: ClassVar[Operation] = staticmethod(operations.shift)
    value: Float[Tensor, "*position width"]
    relative: bool = False


@dataclass(frozen=True, eq=False)
class Put:
    """Overwrite with `value`."""

    operation: ClassVar[Operation] = staticmethod(operations.put)
    value: Float[Tensor, "*position width"]


@dataclass(frozen=True, eq=False)
class LowRank:
    """Map x to `x + (x @ read + bias) @ write`: projection, clamping and LEACE all are this."""

    operation: ClassVar[Operation] = staticmethod(operations.low_rank)
    read: Float[Tensor, "width rank"]
    bias: Float[Tensor, "rank"]
    write: Float[Tensor, "rank width"]


@dataclass(frozen=True, eq=False)
class Bounded:
    """Move x along `write`, by as much as `x @ read` lacks to lie between `low` and `high`."""

    operation: ClassVar[Operation] = staticmethod(operations.bounded)
    read: Float[Tensor, "width"]
    low: float
    high: float
    write: Float[Tensor, "width"]


@dataclass(frozen=True, eq=False)
class Function:
    """Map x to `function(x)`: of any tokens at once or, if `whole`, of one request's in order.

    After x, it is given those tokens' values at each spot that it `reads`, after any write there.
    """

    operation: ClassVar[Operation] = staticmethod(operations.call)
    function: Callable[..., Tensor]
    whole: bool = False
    reads: tuple[Spot, ...] = ()


@dataclass(frozen=True, eq=False)
class Keyed:
    """Map x to `function(x, keys)`, where `value` gives each position a whole number as its key.

    Writes on the same positions are shown the same tokens in the same order within a forward
    pass, so a function may use what another saw earlier in that pass.
    """

    operation: ClassVar[Operation] = staticmethod(operations.keyed)
    value: Float[Tensor, "position 1"]
    function: Callable[[Tensor, Tensor], Tensor]


Valued = Shift | Put | Keyed
Change = Valued | LowRank | Bounded | Function
Columns = range | tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class Write:
    """A change at one site and layer.

    Requests whose writes have the same `effect` share the work that follows it. `columns`
    narrows the change to a part of the width, such as one head. With `generated`, it also falls
    on every token that generation appends.
    """

    site: str
    layer: int
    positions: tuple[int, ...]
    change: Change
    columns: Columns = None
    generated: bool = False

    @property
    def whole(self) -> bool:
        """Whether all its positions must be changed in one call, and no others."""
        return isinstance(self.change, Function) and self.change.whole

    @property
    def reads(self) -> tuple[Spot, ...]:
        """The earlier spots that its function is shown."""
        return self.change.reads if isinstance(self.change, Function) else ()

    @property
    def effect(self) -> Hashable:
        """Equal for two writes that do the same to a token, wherever else they fall."""
        by_position = isinstance(self.change, Valued) and self.change.value.ndim == 2
        return self if by_position else (self.site, self.layer, self.change, self.columns)

    @property
    def index(self) -> slice | list[int]:
        """Picks its columns from the last axis."""
        if isinstance(self.columns, range):
            return slice(self.columns.start, self.columns.stop)
        return slice(None) if self.columns is None else list(self.columns)


@dataclass(frozen=True)
class Activation:
    """Read a site, after any write to it: [layer, position, width], or one position if `mean`.

    `through` reduces each token's values, `[token, width]`, before they leave the device. If it
    widens them, `width` says how far, so that memory is planned for.
    """

    site: str
    layers: tuple[int, ...]
    positions: tuple[int, ...]
    mean: bool = False
    through: Callable[[Tensor], Tensor] | None = None
    width: int = 0


@dataclass(frozen=True)
class Logits:
    """Read the logit that `positions[i]` gives to `tokens[i]`. No other token is unembedded."""

    positions: tuple[int, ...]
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class LogProbs:
    """Read the log-probability that `positions[i]` gives to `tokens[i]`."""

    positions: tuple[int, ...]
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Top:
    """Read the `k` likeliest next tokens: [position, 2, k], log-probabilities and then ids."""

    positions: tuple[int, ...]
    k: int = 1


@dataclass(frozen=True)
class Distribution:
    """Read every next token's log-probability: [position, vocab]."""

    positions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Divergence:
    """Read KL(reference || this run), in nats: [position]. `reference` holds log-probabilities."""

    positions: tuple[int, ...]
    reference: Float[Tensor, "position vocab"]


Read = Activation | Logits | LogProbs | Top | Distribution | Divergence


@dataclass(frozen=True, eq=False)
class Request:
    """One run. Its answer is a float32 tensor on the CPU for each of `reads`, in their order."""

    tokens: tuple[int, ...]
    writes: tuple[Write, ...] = ()
    reads: tuple[Read, ...] = ()

    def start(self, end: int) -> Hashable:
        """Equal for two requests whose first `end` tokens are computed alike."""
        writes = ((w.effect, tuple(p for p in w.positions if p < end)) for w in self.writes)
        return self.tokens[:end], tuple(write for write in writes if write[1])

    @property
    def has_pattern(self) -> bool:
        sites = [getattr(part, "site", None) for part in self.writes + self.reads]
        return "pattern" in sites + [site for write in self.writes for site, _ in write.reads]

    @property
    def has_whole(self) -> bool:
        """Whether a function must see several of its tokens at once, so that none is shared."""
        return any(write.whole and len(write.positions) > 1 for write in self.writes)

    @property
    def may_pass_state(self) -> bool:
        """Whether a function could keep a value at one place, for use at a later one."""
        return len({(write.site, write.layer) for write in self.writes if write.whole}) > 1
