"""From final hidden states to next-token scores, through the model's own tail."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from math import ceil
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechkit.hooks.backends.anatomy import Anatomy
from mechkit.hooks.backends.wiring import is_plain_matrix, swapped
from mechkit.hooks.request import Distribution, Divergence, Logits, LogProbs, Read, Top
from mechkit.messages import MechkitError

ROWS_AT_ONCE = 1024
FEWEST_ROWS = 256  # With fewer, a product spends much of its time on fetching the weights.
EVERY = slice(None)

Whole = Distribution | Divergence  # reads that need all of a row's logits at once
Tokens = Tensor | slice
Unembed = Callable[[Tensor, Tokens], Tensor]


def unembed(
    anatomy: Anatomy, site: str, hidden: Float[Tensor, "row width"], tokens: Tokens = EVERY
) -> Float[Tensor, "row vocab"]:
    """The logits of `tokens` for states that leave the last layer's `site`.

    Families cap, scale or project their logits in their own ways, so the model itself is run,
    with every block doing nothing and `hidden` handed in where they end.
    """
    head = anatomy.unembedding
    if head is None:
        raise MechkitError("This model does not predict tokens. Use it for capture and probes.")
    with ExitStack() as stack:
        for block in anatomy.blocks:
            stack.enter_context(swapped(block, anatomy.hand_back))
        stack.enter_context(anatomy.points[site][-1].watch(lambda x: hidden[:, None].to(x)))
        if tokens is not EVERY and type(head) is nn.Linear and not head.weight.is_meta:
            stack.enter_context(swapped(head, _only(head, tokens)))
            tokens = EVERY
        logits = anatomy.forward(torch.zeros(len(hidden), 1, dtype=torch.long)).logits[:, 0]
    return logits[:, tokens].float()


def _only(head: nn.Linear, tokens: Tokens) -> Callable[[Tensor], Tensor]:
    """Chosen tokens are unembedded in float32, and a slice in the model's own precision."""
    dtype = head.weight.dtype if isinstance(tokens, slice) else torch.float32
    weight = head.weight.detach()[tokens].to(dtype)
    bias = None if head.bias is None else head.bias.detach()[tokens].to(dtype)
    return lambda x: nn.functional.linear(x.to(weight), weight, bias)


def tiles(
    anatomy: Anatomy, reads: Iterable[Read], rows: int, floats: int
) -> tuple[int, list[slice]]:
    """How many rows to unembed at once, and by which parts of the vocabulary, to hold `floats`."""
    head: Any = anatomy.unembedding
    fitting, step = max(1, floats // anatomy.vocab), ceil(rows / ceil(rows / ROWS_AT_ONCE))
    divisible = is_plain_matrix(head) and len(head.weight) == anatomy.vocab
    if (
        fitting >= min(step, FEWEST_ROWS)
        or not divisible
        or any(isinstance(r, Whole) for r in reads)
    ):
        return fitting, [EVERY]
    # A quarter of the room is small enough for the allocator to reuse.
    width = ceil(max(floats / 4, anatomy.vocab) / step)
    return step, [slice(start, start + width) for start in range(0, anatomy.vocab, width)]


def read_vocabulary(
    reads: Sequence[tuple[Read, list[int]]],
    final: Tensor,
    logits_of: Unembed,
    step: int,
    parts: Sequence[Tokens],
) -> list[Tensor]:
    """Answer reads whose positions are the given rows of `final`.

    It unembeds `step` rows at a time, by each of the `parts` of the vocabulary in turn.
    """
    paired = [(read, rows) for read, rows in reads if isinstance(read, Logits | LogProbs)]
    rows = np.array([row for _, own in paired for row in own], dtype=np.int64)
    tokens = np.array([token for read, _ in paired for token in read.tokens], dtype=np.int64)
    logged = np.array([isinstance(read, LogProbs) for read, own in paired for _ in own], dtype=bool)
    if all(isinstance(read, Logits) for read, _ in reads):
        distinct, tokens = np.unique(tokens, return_inverse=True)
        parts, step = [torch.from_numpy(distinct)], max(step, ROWS_AT_ONCE)
    k = max((read.k for read, _ in reads if isinstance(read, Top)), default=0)
    whole: dict[int, list[tuple[int, int, Read]]] = defaultdict(list)
    for index, (read, own) in enumerate(reads):
        if isinstance(read, Whole):
            for nth, row in enumerate(own):
                whole[row].append((index, nth, read))

    picked = final.new_zeros(len(rows))
    tops, pieces = [], {}
    for first in range(0, len(final), step):
        here = np.flatnonzero((rows >= first) & (rows < first + step))
        at = torch.from_numpy(np.stack([here, rows[here] - first, tokens[here], logged[here]]))
        slot, row, token, log = at.to(final.device)
        scan = _Scan(row, token, k)
        for part in parts:
            scan.add(logits := logits_of(final[first : first + step], part).to(final.device))
        if len(here) and (highest := tokens[here].max()) >= scan.seen:
            raise MechkitError(
                f"The model gives no logit to the token id {highest:,}. Use its own tokenizer."
            )
        picked[slot] = scan.picked - torch.where(log.bool(), scan.total[row, 0], 0.0)
        if k:
            tops.append(torch.stack([scan.best - scan.total, scan.best_ids.float()], dim=1))
        for i in range(len(logits)):
            for index, nth, read in whole.get(first + i, ()):
                pieces[index, nth] = _reduce(read, nth, logits[i] - scan.total[i])

    answers = iter(picked.cpu().split([len(own) for _, own in paired]))
    top = torch.cat(tops).cpu() if tops else picked

    def answer(index: int, read: Read, own: list[int]) -> Tensor:
        if isinstance(read, Logits | LogProbs):
            return next(answers)
        if isinstance(read, Top):
            return top[own, :, : read.k]
        return torch.stack([pieces[index, nth] for nth in range(len(own))]).cpu()

    return [answer(index, read, own) for index, (read, own) in enumerate(reads)]


class _Scan:
    """Keeps from some rows' logits, shown a part at a time, only what the reads need."""

    picked: Float[Tensor, "pick"]  # the logit that `rows[i]` gives to `tokens[i]`
    total: Float[Tensor, "row 1"]  # what a logit exceeds its log-probability by
    best: Float[Tensor, "row k"]
    best_ids: Int[Tensor, "row k"]

    def __init__(self, rows: Int[Tensor, "pick"], tokens: Int[Tensor, "pick"], k: int) -> None:
        self._rows, self._tokens, self._k = rows, tokens, k
        self.seen = 0  # tokens

    def add(self, logits: Float[Tensor, "row token"]) -> None:
        start, self.seen = self.seen, self.seen + logits.shape[1]
        picked = logits[self._rows, (self._tokens - start).clamp(0, logits.shape[1] - 1)]
        total = logits.logsumexp(-1, keepdim=True)
        best, ids = self._largest(logits)
        if start:
            picked = torch.where(self._tokens < start, self.picked, picked)
            total = torch.logaddexp(self.total, total)
            best, which = self._largest(torch.cat([self.best, best], dim=1))
            ids = torch.cat([self.best_ids, start + ids], dim=1).gather(1, which)
        self.picked, self.total, self.best, self.best_ids = picked, total, best, ids

    def _largest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.max(-1, keepdim=True) if self._k == 1 else x.topk(min(self._k, x.shape[1]))


def _reduce(read: Read, nth: int, log_probs: Float[Tensor, "vocab"]) -> Tensor:
    if not isinstance(read, Divergence):
        return log_probs
    reference = read.reference[nth].to(log_probs.device)
    return torch.where(reference.isneginf(), 0.0, reference.exp() * (reference - log_probs)).sum()
