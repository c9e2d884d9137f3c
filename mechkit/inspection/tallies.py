"""What is kept of a corpus as it streams by. None of it grows with the corpus."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.data.corpus import Window
from mechkit.runtime.threads import side_by_side

BEFORE, AFTER = 16, 6  # tokens of context around an example
BINS = 128
IN_A_CACHE = 2**21  # values
SAMPLE = 4096  # tokens, from which examples at lower quantiles are drawn

Read = tuple[Window, Float[Tensor, "token unit"]]


@dataclass(frozen=True)
class Examples:
    """Each field is `[example, unit, ...]`. Context past the end of a window has the id -1."""

    value: Tensor
    row: Tensor
    position: Tensor
    ids: Tensor
    context: Tensor  # the unit's values on those tokens

    def best(self, other: "Examples", k: int) -> "Examples":
        """For each unit the k largest of both, with the earlier first among equals."""
        both = [
            torch.cat(pair) for pair in zip(vars(self).values(), vars(other).values(), strict=True)
        ]
        order = both[0].sort(dim=0, descending=True, stable=True).indices[:k]
        return Examples(*(part[order, torch.arange(order.shape[1], device="cpu")] for part in both))


class Batch:
    """Some windows end to end. `values` holds only the tokens that count."""

    def __init__(self, reads: Sequence[Read], first: bool) -> None:
        windows = [window for window, _ in reads]
        lengths = torch.tensor([len(window.tokens) for window in windows], device="cpu")
        self._every = torch.cat([values for _, values in reads])
        self._ids = torch.tensor(
            [token for window in windows for token in window.tokens], device="cpu"
        )
        self._window = torch.repeat_interleave(lengths)
        facts = [(w.row, w.start - w.fresh, max(w.fresh, not first)) for w in windows]
        self._rows, shift, fresh = torch.tensor(facts, device="cpu")[self._window].T
        within = (
            torch.arange(len(self._ids), device="cpu") - (lengths.cumsum(0) - lengths)[self._window]
        )
        self._positions = within + shift
        self._counted = (within >= fresh).nonzero()[:, 0]
        self.values = self._every.index_select(0, self._counted)

    def examples(self, chosen: Tensor) -> Examples:
        """`chosen[example, unit]` numbers the rows of `values`."""
        at, units = self._counted[chosen], torch.arange(chosen.shape[1], device="cpu")
        around = at[..., None] + torch.arange(-BEFORE, AFTER + 1, device="cpu")
        near = around.clamp(0, len(self._ids) - 1)
        inside = (near == around) & (self._window[near] == self._window[at][..., None])
        return Examples(
            self._every[at, units],
            self._rows[at],
            self._positions[at],
            self._ids[near].where(inside, -1).int(),
            self._every[near, units[:, None]],
        )

    def top(self, k: int, so_far: Examples | None) -> Examples:
        """For each unit the k largest, here or `so_far`."""
        chosen = self.values.topk(min(k, len(self.values)), dim=0).indices
        here = self.examples(chosen.sort(dim=0).values)
        return (so_far or Examples(*(values[:0] for values in vars(here).values()))).best(here, k)


class Histogram:
    """Exact counts for each unit. A unit's bins double in width whenever a value falls outside."""

    def __init__(self, like: Float[Tensor, "token unit"]) -> None:
        self.center = like[0].clone()
        reach = self._reach(like).maximum(1e-3 * self.center.abs()).clamp(min=1e-6)
        self.step = 2 ** (reach / BINS).log2().floor()
        self.center = (self.center / self.step).round() * self.step
        self.counts = torch.zeros(like.shape[1], BINS, dtype=torch.long, device="cpu")

    def add(self, values: Float[Tensor, "token unit"]) -> None:
        reach = self._reach(values)
        while (narrow := reach >= self.step * (BINS // 2)).any():
            merged = self.counts[narrow].unflatten(1, (-1, 2)).sum(-1)
            self.counts[narrow] = torch.nn.functional.pad(merged, (BINS // 4, BINS // 4))
            self.step[narrow] *= 2
        middles = torch.arange(len(self.step), dtype=torch.int32, device="cpu") * BINS + BINS // 2
        for some in values.split(max(1, IN_A_CACHE // len(middles))):
            bins = (some - self.center).div_(self.step).floor_().int().add_(middles)
            self.counts += bins.flatten().bincount(minlength=self.counts.numel()).view(-1, BINS)

    def _reach(self, values: Float[Tensor, "token unit"]) -> Float[Tensor, "unit"]:
        return (values.amax(0) - self.center).maximum(self.center - values.amin(0))

    @property
    def edges(self) -> np.ndarray:
        """`[unit, bin + 1]`."""
        steps = torch.arange(-BINS // 2, BINS // 2 + 1, device="cpu")
        return (self.center[:, None] + self.step[:, None] * steps).numpy()


class Sample:
    """Short stretches of the corpus, each as likely as any other to be among them."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._heap: list[tuple[float, Read]] = []
        self._tokens = 0

    def add(self, window: Window, values: Tensor) -> None:
        # Whole windows would make a sample of four texts.
        for start in range(window.fresh, len(window.tokens), 4 * BEFORE):
            luck = self._random.random()
            if self._tokens < SAMPLE or luck > self._heap[0][0]:
                part = slice(max(0, start - BEFORE), start + 4 * BEFORE)
                position = window.start + start - window.fresh
                excerpt = Window(window.row, window.tokens[part], start - part.start, position)
                heapq.heappush(self._heap, (luck, (excerpt, values[part].clone())))
                self._tokens += _fresh(excerpt)
                while self._tokens - _fresh(self._heap[0][1][0]) >= SAMPLE:
                    self._tokens -= _fresh(heapq.heappop(self._heap)[1][0])

    def at_quantiles(self, quantiles: Sequence[float], each: int, first: bool) -> Examples:
        """For each quantile in turn, the `each` sampled tokens that rank nearest to it."""
        batch = Batch([read for _, read in self._heap], first)
        count = len(batch.values)
        ranks = (
            torch.tensor(quantiles, device="cpu")[:, None] * (count - 1)
            + each // 2
            - torch.arange(each, device="cpu")
        )
        wanted = ranks.round().long().clamp(0, count - 1).flatten().numpy()

        def ranked(units: Tensor) -> np.ndarray:
            return units.T.contiguous().numpy().argpartition(wanted)[:, wanted]

        parts = batch.values.split(256, dim=1)
        chosen = np.concatenate(list(side_by_side(ranked, parts, len(parts))))
        return batch.examples(torch.from_numpy(chosen.T))


def _fresh(window: Window) -> int:
    return len(window.tokens) - window.fresh
