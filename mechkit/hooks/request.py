"""The one thing a model is ever asked: these tokens, with these writes, read these values.

Everything here is plain data. Positions and layers count from 0 and are never negative.
"""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Shift:
    """Add `value`; if `relative`, add it times the norm of the activation that it meets."""

    value: Float[Tensor, "*position width"]
    relative: bool = False


@dataclass(frozen=True, eq=False)
class Put:
    """Overwrite with `value`."""

    value: Float[Tensor, "*position width"]


@dataclass(frozen=True, eq=False)
class LowRank:
    """Map x to `x + (x @ read + bias) @ write`: projection, clamping and LEACE all are this."""

    read: Float[Tensor, "width rank"]
    bias: Float[Tensor, "rank"]
    write: Float[Tensor, "rank width"]


Change = Shift | Put | LowRank


@dataclass(frozen=True, eq=False)
class Write:
    """A change at one site and layer.

    Requests that hold the same `Write` object share the work that follows it. `columns` narrows
    the change to a part of the width, such as one head. With `generated`, it also falls on every
    token that generation appends.
    """

    site: str
    layer: int
    positions: tuple[int, ...]
    change: Change
    columns: range | None = None
    generated: bool = False


@dataclass(frozen=True)
class Activation:
    """Read a site, after any write to it: [layer, position, width], or one position if `mean`."""

    site: str
    layers: tuple[int, ...]
    positions: tuple[int, ...]
    mean: bool = False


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
