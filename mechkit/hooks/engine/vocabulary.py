"""From final hidden states to next-token scores, through the model's own tail."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.wiring import swapped
from mechkit.hooks.engine.float32_logits import float32_linear, float32_logits
from mechkit.hooks.request import Distribution, Divergence, Logits, LogProbs, Read, Top
from mechkit.messages import MechkitError
from mechkit.runtime.kernels import likeliest
from mechkit.runtime.memory import LARGEST_REUSED

FEWEST_ROWS = 64  # with fewer, a product waits for its weights

Unembed = Callable[[Tensor, Tensor | None], Tensor]


def unembed(
    architecture: Architecture,
    site: str,
    hidden: Float[Tensor, "row width"],
    tokens: Tensor | None = None,
) -> Float[Tensor, "row vocab"]:
    """The logits of `tokens` (or of all) for states that leave the last layer's `site`.

    Families cap, scale or project their logits in their own ways, so the model itself is run,
    with every block doing nothing and `hidden` handed in where they end.
    """
    head = architecture.unembedding
    if head is None:
        raise MechkitError("This model does not predict tokens. Use it for capture and probes.")
    with ExitStack() as stack:
        for block in architecture.blocks:
            stack.enter_context(swapped(block, architecture.hand_back))
        stack.enter_context(architecture.points[site][-1].watch(lambda x: hidden[:, None].to(x)))
        if tokens is not None and type(head) is nn.Linear and not head.weight.is_meta:
            chosen = tokens.to(head.weight.device)
            weight = head.weight[chosen].float()
            bias = None if head.bias is None else head.bias[chosen]
            stack.enter_context(swapped(head, lambda x: float32_linear(x.to(weight), weight, bias)))
            tokens = None
        else:
            stack.enter_context(float32_logits(architecture))
        logits = architecture.forward(
            torch.zeros(len(hidden), 1, dtype=torch.long, device="cpu")
        ).logits[:, 0]
    return (logits if tokens is None else logits[:, tokens.to(logits.device)]).float()


class ReusedLogits:
    """Lets each step of generation write its logits over those of the last.

    On a CPU, a large tensor's pages are mapped afresh each time, which takes as long as filling it.
    """

    def __init__(self, architecture: Architecture) -> None:
        assert architecture.unembedding is not None
        self.module, self._logits = architecture.unembedding, torch.empty(0, device="cpu")
        self._rows = max(FEWEST_ROWS, LARGEST_REUSED // (5 * architecture.vocab))

    def attached(self) -> AbstractContextManager[None]:
        return swapped(self.module, partial(self._in_parts, self.module.forward))

    def _in_parts(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if not x.is_cpu or len(x) <= self._rows:
            return forward(x)
        for first in range(0, len(x), self._rows):
            part = forward(x[first : first + self._rows])
            if len(self._logits) < len(x):
                self._logits = part.new_empty(len(x), *part.shape[1:])
            self._logits[first : first + len(part)] = part
        return self._logits[: len(x)]


def read_vocabulary(
    reads: Sequence[tuple[Read, list[int]]], final: Tensor, logits_of: Unembed, step: int
) -> list[Tensor]:
    """Answer reads whose positions are the given rows of `final`, unembedding `step` at a time."""
    paired = [(read, rows) for read, rows in reads if isinstance(read, Logits | LogProbs)]
    rows = np.array([row for _, rows in paired for row in rows], dtype=np.int64)
    tokens = np.array([token for read, _ in paired for token in read.tokens], dtype=np.int64)
    logged = np.array(
        [isinstance(read, LogProbs) for read, rows in paired for _ in rows], dtype=bool
    )
    subset = None
    if all(isinstance(read, Logits) for read, _ in reads):
        distinct, tokens = np.unique(tokens, return_inverse=True)
        subset, step = torch.from_numpy(distinct), max(step, 1024)
    k = max((read.k for read, _ in reads if isinstance(read, Top)), default=0)
    whole: dict[int, list[tuple[int, int, Read]]] = defaultdict(list)
    for index, (read, places) in enumerate(reads):
        if isinstance(read, Distribution | Divergence):
            for nth, row in enumerate(places):
                whole[row].append((index, nth, read))

    picked = final.new_zeros(len(rows))
    tops, pieces = [], {}
    for first in range(0, len(final), step):
        logits = logits_of(final[first : first + step], subset).to(final.device)
        log_probs = logits.log_softmax(-1) if subset is None else logits
        here = np.flatnonzero((rows >= first) & (rows < first + step))
        at = torch.from_numpy(np.stack([here, rows[here] - first, tokens[here], logged[here]]))
        slot, row, token, log = at.to(final.device)
        picked[slot] = torch.where(log.bool(), log_probs[row, token], logits[row, token])
        if k:
            ids = likeliest(logits)[:, None] if k == 1 else logits.topk(k).indices
            tops.append(torch.stack([log_probs.gather(1, ids), ids.float()], dim=1))
        for i in range(len(logits)):
            for index, nth, read in whole.get(first + i, ()):
                pieces[index, nth] = _reduce(read, nth, log_probs[i])

    answers = iter(picked.cpu().split([len(rows) for _, rows in paired]))
    top = torch.cat(tops).cpu() if tops else picked

    def answer(index: int, read: Read, rows: list[int]) -> Tensor:
        if isinstance(read, Logits | LogProbs):
            return next(answers)
        if isinstance(read, Top):
            return top[rows, :, : read.k]
        return torch.stack([pieces[index, nth] for nth in range(len(rows))]).cpu()

    return [answer(index, read, rows) for index, (read, rows) in enumerate(reads)]


def _reduce(read: Read, nth: int, log_probs: Float[Tensor, "vocab"]) -> Tensor:
    if not isinstance(read, Divergence):
        return log_probs.clone()  # a view would keep all the other rows
    reference = read.reference[nth].to(log_probs.device)
    return torch.where(reference.isneginf(), 0.0, reference.exp() * (reference - log_probs)).sum()
