"""Generation under writes: token by token through `run`, or in batches on a key-value cache."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.data import shared_start
from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.attention import grouped
from mechkit.hooks.backends.names import parts_of
from mechkit.hooks.backends.wiring import Point
from mechkit.hooks.decoding import Decoding, Until, Watcher
from mechkit.hooks.engine.float32_logits import float32_logits
from mechkit.hooks.engine.planner import Job
from mechkit.hooks.engine.same_rows import SameRows, numbered
from mechkit.hooks.engine.taps import Taps
from mechkit.hooks.engine.vocabulary import ReusedLogits
from mechkit.hooks.request import Activation, Distribution, Request
from mechkit.messages import MechkitError
from mechkit.runtime.kernels import Packed

RETIRE_AT = 0.9  # of the rows in a batch

# From each unfinished row's newest token, or at first from nothing: those rows' logits, and what a
# watcher reads of their new tokens.
Step = Callable[[dict[int, int] | None], tuple[Float[Tensor, "row vocab"], Sequence[Tensor]]]


def decode(
    step: Step,
    rows: Sequence[int],
    decoding: Decoding,
    stops: Collection[int],
    watcher: Watcher | None = None,
    until: Until | None = None,
) -> list[tuple[int, ...]]:
    """Each row's response, with its stop token. A row's luck depends on its number alone."""
    steps = decoding.max_new_tokens
    luck = np.stack([np.random.default_rng([decoding.seed, row]).random(steps) for row in rows])
    responses: list[list[int]] = [[] for _ in rows]
    going, chosen = list(range(len(rows))), None
    for turn in range(steps + bool(watcher)):  # a watcher must see the last token read, too
        logits, seen = step(chosen)
        if watcher:
            halts = [
                watcher.see(rows[n], x, prompt=not turn) for n, x in zip(going, seen, strict=True)
            ]
        if turn == steps:
            break
        if logits.sum().isnan() and logits.isnan().any():
            raise MechkitError("The model gave NaN. Lower the edit's strength, or use float32.")
        tokens = decoding.choose(logits, torch.from_numpy(luck[going, turn])).tolist()
        chosen = {n: tokens[i] for i, n in enumerate(going) if not (watcher and halts[i])}
        for n, token in chosen.items():
            responses[n].append(token)
        chosen = {n: token for n, token in chosen.items() if token not in stops}
        if until:
            chosen = {n: token for n, token in chosen.items() if not until(rows[n], responses[n])}
        if not (going := list(chosen)):
            break
    return [tuple(response) for response in responses]


def rerunning(
    run: Callable[[list[Request]], Any], requests: Sequence[Request], read: Activation | None = None
) -> Step:
    """A step that asks for the whole sequence again. It needs nothing of the model's cache."""
    current = dict(enumerate(requests))

    def grow(request: Request, token: int) -> Request:
        end = (len(request.tokens),)
        writes = (
            replace(w, positions=w.positions + end) if w.generated else w for w in request.writes
        )
        return Request((*request.tokens, token), tuple(writes))

    def step(tokens: dict[int, int] | None) -> tuple[Tensor, Sequence[Tensor]]:
        nonlocal current
        if tokens is not None:
            current = {row: grow(current[row], token) for row, token in tokens.items()}
        asked = []
        for request in current.values():
            end = len(request.tokens)
            new = _reading(read, range(0 if tokens is None else end - 1, end))
            asked.append(replace(request, reads=(Distribution((end - 1,)), *new)))
        answered = list(run(asked))
        return torch.cat([answers[0] for answers in answered]), [
            x[0] for answers in answered for x in answers[1:]
        ]

    return step


class Cached:
    """A step on the model's own key-value cache, with prompts padded on the left."""

    def __init__(
        self,
        architecture: Architecture,
        requests: Sequence[Request],
        new_tokens: int,
        read: Activation | None = None,
    ) -> None:
        self.architecture, self.requests, self._watched = architecture, requests, read
        self._name = architecture.cache_keyword
        self._cache = architecture.new_cache(max(len(r.tokens) for r in requests) + new_tokens)
        self._mask: Tensor
        self._copies: Packed = {}
        self._head = ReusedLogits(architecture)
        self._same = SameRows(architecture, requests, read)
        self._hold(list(range(len(requests))))

    def __call__(self, tokens: dict[int, int] | None) -> tuple[Tensor, Sequence[Tensor]]:
        if tokens is None:
            return self._prefill()
        slots = [slot for slot, row in enumerate(self._held) if row in tokens]
        # Dropping rows copies the cache, so it waits for a few. A recurrent state is left whole.
        if self.architecture.packable and len(slots) <= RETIRE_AT * len(self._held):
            self._cache.reorder_cache(kept := torch.tensor(slots, device=self._mask.device))
            self._mask, slots = self._mask[kept], list(range(len(slots)))
            self._hold(list(tokens))
        self._mask = torch.cat([self._mask, torch.ones_like(self._mask[:, :1])], dim=1)
        fed = {row: tokens.get(row, 0) for row in self._held}
        with self._same.once_each(fed):
            column = torch.tensor([[token] for token in fed.values()], device="cpu")
            logits, seen = self._advance(column, self._later, slots)
        return logits, [seen[slot][0] for slot in slots if seen[slot]]

    def _hold(self, rows: list[int]) -> None:
        """Let the batch be these rows."""
        self._held, jobs = rows, []
        for row in rows:
            writes = (replace(w, positions=(0,)) for w in self.requests[row].writes if w.generated)
            later = Request((0,), tuple(writes), _reading(self._watched, range(1)))
            jobs.append(Job.whole(later, self.architecture.n_layers))
        self._later = Taps(self.architecture, jobs, lambda slot, _: slot, self.architecture.exit)

    def _prefill(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Read the prompts in stretches, each once for all the rows that are alike so far."""
        requests, device = self.requests, self.architecture.device
        begins, slots = [0] * len(requests), [0] * len(requests)
        self._mask = torch.zeros(1, 0, dtype=torch.long, device=device)
        parts: list[list[Tensor]] = [[] for _ in requests]
        for ends, alike in self._stretches():
            leaders = list({slot: row for row, slot in enumerate(alike)}.values())
            parents = torch.tensor([slots[row] for row in leaders], device=device)
            if self._cache is not None:
                self._cache.reorder_cache(parents)
            self._mask = self._mask[parents]
            logits, seen = self._read([(requests[row], begins[row], ends[row]) for row in leaders])
            for part, slot in zip(parts, alike, strict=True):
                part += seen[slot]
            begins, slots = ends, alike
        return logits, [torch.cat(part) for part in parts if part]

    def _stretches(self) -> Iterator[tuple[list[int], list[int]]]:
        """Where each row's stretch ends, and a number that the rows which are alike share.

        Sharing pays up to two points: the end of a common start, such as a system prompt, and the
        last token, where many edits of one prompt may fall.
        """
        architecture, requests = self.architecture, self.requests
        # It puts padding in the middle, which a sliding window would count.
        if (
            architecture.packable
            and not any(architecture.windows)
            and not any(r.has_whole for r in requests)
        ):
            common = len(shared_start([request.tokens[:-1] for request in requests]))
            done = [0] * len(requests)
            for ends in ([common] * len(requests), [len(r.tokens) - 1 for r in requests]):
                alike = numbered(map(Request.start, requests, ends))
                if ends != done and len(set(alike)) < len(requests):
                    yield (done := ends), alike
        yield [len(request.tokens) for request in requests], list(range(len(requests)))

    def _read(
        self, stretches: Sequence[tuple[Request, int, int]]
    ) -> tuple[Tensor, list[list[Tensor]]]:
        architecture, width = self.architecture, max(end - begin for _, begin, end in stretches)
        fresh = [request.tokens[begin:end] for request, begin, end in stretches]
        mask = torch.tensor(
            [[0] * (width - len(row)) + [1] * len(row) for row in fresh], device="cpu"
        )
        self._mask = torch.cat([self._mask, mask.to(self._mask)], dim=1)
        jobs = [
            Job(
                replace(r, reads=_reading(self._watched, range(begin, end))),
                r.tokens[:end],
                r.writes,
                architecture.n_layers,
                first_edit=begin,
            )
            for r, begin, end in stretches
        ]

        def place(row: int, position: int) -> int:
            return (row + 1) * width - len(jobs[row].tokens) + position

        tokens = torch.tensor([(0,) * (width - len(row)) + row for row in fresh], device="cpu")
        return self._advance(tokens, Taps(architecture, jobs, place, architecture.exit))

    def _advance(
        self, tokens: Tensor, taps: Taps, going: list[int] | None = None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """The last token's logits in the rows that are `going`, and what each row reads."""
        architecture, new = self.architecture, tokens.shape[1]
        inputs = {self._name: self._cache, "use_cache": True, "attention_mask": self._mask}
        if self._name == "cache_params" or not architecture.n_heads:
            # A recurrent model masks only the tokens that it is given.
            inputs["attention_mask"] = self._mask[:, -new:]
        if architecture.accepts("position_ids"):
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        rows = slice(None) if going is None or len(going) == len(tokens) else going
        attentions = [parts_of(block)[0] for block in architecture.blocks]
        with (
            grouped(attentions if new == 1 and architecture.backend == "transformers" else []),
            taps.attached(),
            Point(self._head.module, "input").watch(lambda x: x[rows, -1:]),
            float32_logits(architecture, self._copies),
            self._head.attached(),
            architecture.quick_blocks(),
        ):
            output = architecture.forward(tokens, **inputs)
        taps.check_served()
        self._cache = output[self._name]
        return output.logits[:, -1].float(), taps.drain()


def _reading(read: Activation | None, positions: range) -> tuple[Activation, ...]:
    return (replace(read, positions=tuple(positions)),) if read and positions else ()
