"""The three ways to run a chunk of jobs. They give the same answers, within rounding.

`plain` is the oracle: each request alone, through the model's own forward. `padded` batches by
length, stops early and unembeds only what is read. `packed` also computes shared work once.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.traced import Traced
from mechkit.hooks.backends.wiring import Point, Stop, stop, swapped
from mechkit.hooks.engine.float32_logits import float32_logits
from mechkit.hooks.engine.last_block import only_for
from mechkit.hooks.engine.memory import Memory
from mechkit.hooks.engine.planner import Budget, Job
from mechkit.hooks.engine.taps import Taps
from mechkit.hooks.engine.tree import Tree
from mechkit.hooks.engine.vocabulary import Unembed, read_vocabulary, unembed
from mechkit.hooks.request import Activation, Request
from mechkit.runtime.kernels import quick_gelu, quick_products
from mechkit.runtime.memory import batches_by_length

Answers = tuple[Tensor, ...]


def plain(architecture: Architecture, request: Request) -> Answers:
    jobs = [Job.whole(request, architecture.n_layers)]
    if isinstance(architecture, Traced):
        with nullcontext() if architecture.remote else float32_logits(architecture):
            positions, values = architecture.run(request)
        rank = {position: index for index, position in enumerate(positions)}
        unwritten = [Job.whole(replace(request, writes=()), architecture.n_layers)]
        taps = Taps(architecture, unwritten, lambda _, position: rank[position], "logits")
        for (site, layer), value in values.items():
            taps.visit(site, layer, value)
    else:
        taps = Taps(architecture, jobs, lambda _, position: position, "logits")
        with taps.attached(), float32_logits(architecture):
            output = architecture.forward(torch.tensor([request.tokens], device="cpu"))
        if taps.exit.slots:
            taps.visit("logits", architecture.n_layers - 1, output.logits)

    def pick(logits: Tensor, tokens: Tensor | None) -> Tensor:
        return logits if tokens is None else logits[:, tokens.to(logits.device)]

    return _answers(taps, jobs, pick, len(request.tokens))[0]


def padded(architecture: Architecture, jobs: Sequence[Job], budget: Budget) -> list[Answers]:
    lengths = [len(job.tokens) for job in jobs]
    batches = batches_by_length(lengths, budget.batch_tokens)
    order = [(index, lengths[batch[0]]) for batch in batches for index in batch]
    starts = accumulate((length for _, length in order), initial=0)
    begins = {index: start for (index, _), start in zip(order, starts, strict=False)}
    taps = Taps(
        architecture, jobs, lambda index, position: begins[index] + position, architecture.exit
    )
    depth = max(job.depth for job in jobs)
    for batch in batches:
        longest = lengths[batch[0]]
        tokens = torch.tensor(
            [jobs[i].tokens + (0,) * (longest - lengths[i]) for i in batch], device="cpu"
        )
        # Padding is on the right, where a causal model cannot see it.
        inputs = {}
        if not architecture.causal:
            real = (
                torch.arange(longest, device="cpu")
                < torch.tensor([lengths[i] for i in batch], device="cpu")[:, None]
            )
            inputs["attention_mask"] = real.long().to(architecture.device)
        _forward(taps, begins[batch[0]], depth, tokens, inputs)
    return _unembedded(taps, jobs, budget)


def packed(
    architecture: Architecture,
    jobs: Sequence[Job],
    budget: Budget,
    memory: Memory,
    *,
    remember: bool = False,
    in_place: Callable[[int], bool] = lambda _: False,
    at_heads: Callable[[], bool] = lambda: False,
) -> list[Answers]:
    """The two functions allow a further shortcut each, and are asked only where it would serve.

    `in_place` says whether a shared start of some length is attended to where it is stored, and
    `at_heads` whether a run may begin after its first layer's attention.
    """
    from mechkit.hooks.engine.packed import (
        PackedBatch,  # opening a result must not import transformers
    )

    if (latest := architecture.latest_start) is not None:
        jobs = [replace(job, first_layer=min(job.first_layer, latest)) for job in jobs]
    if any(job.first_layer % 1 for job in jobs) and not at_heads():
        jobs = [replace(job, first_layer=int(job.first_layer)) for job in jobs]
    tree = Tree(jobs, memory.root, remember=remember)
    try:
        shared = tree.unread_trunk()
        if len(jobs) == 1 or jobs[0].request.has_pattern or not in_place(len(shared)):
            shared = []
        elif shared[-1].store is None:
            start = tuple(node.token for node in shared)
            keep(architecture, [start], tree.depth, budget, memory)
            tree.release()
            tree = Tree(jobs, memory.root, remember=remember)
            shared = list(takewhile(lambda node: node.store, tree.unread_trunk()))
        lengths = [len(job.tokens) for job in jobs]
        slots = sum(len(b) * lengths[b[0]] for b in batches_by_length(lengths, budget.batch_tokens))
        if not remember and 1.1 * tree.work > slots * tree.depth:  # too little is shared to pay
            return padded(architecture, jobs, budget)
        lasting = tree.unedited() if remember else tree.trunk()
        lasting = [] if torch.is_grad_enabled() else lasting  # it would keep autograd's graph
        for node in lasting:
            node.keep = node.store is None
        length, batches = tree.batches(budget.batch_tokens, len(shared))
        taps = Taps(
            architecture, jobs, lambda i, position: tree.paths[i][position].place, architecture.exit
        )
        for rows in batches:
            batch = PackedBatch(architecture, rows, length, tree.depth, shared)
            if any(taps.touches("pattern", layer) for layer in range(tree.depth)):
                taps.keys = batch.attended(rows)
            with batch.attached():
                _forward(taps, batch.first, tree.depth, batch.tokens, batch.inputs())
        answers = _unembedded(taps, jobs, budget)
        memory.add(tree, lasting, budget.kept_tokens)
        return answers
    finally:
        tree.release()


def keep(
    architecture: Architecture,
    starts: Iterable[tuple[int, ...]],
    depth: int,
    budget: Budget,
    memory: Memory,
) -> None:
    """See that `memory` holds these unedited tokens, as far as it has room."""
    requests = [
        Request(tokens, (), (Activation("resid_post", (depth - 1,), (len(tokens) - 1,)),))
        for tokens in dict.fromkeys(starts)
        if not memory.holds(tokens, depth)
    ]
    if requests:
        jobs = [Job.trimmed(request, architecture.n_layers, causal=True) for request in requests]
        packed(architecture, jobs, budget, memory, remember=True)


def _forward(taps: Taps, first: int, depth: int, tokens: Tensor, inputs: dict[str, Any]) -> None:
    """Run `depth` layers. In the last, only the tokens that are read do more than offer keys."""
    architecture, last = taps.architecture, depth - 1
    taps.first = first
    read = taps.places_read(last) - first
    read = read[(read >= 0) & (read < tokens.numel())]
    to_norm = taps.touches("final_norm", last)
    end = architecture.points["final_norm"][last] if to_norm else Point(architecture.blocks[last])
    with (
        ExitStack() as stack,
        architecture.quick_blocks(),
        suppress(Stop),
    ):
        stack.enter_context(taps.attached())
        stack.enter_context(end.watch(stop))
        for activation in architecture.slow_gelus():
            stack.enter_context(swapped(activation, quick_gelu))
        # The self-check runs every layer, so it vouches only for the last block's kind.
        if (
            2 * len(read) < tokens.numel()
            and architecture.is_like_last(last)
            and not torch.is_grad_enabled()
        ):
            neurons = taps.touches("neuron", last) or taps.touches("router", last)
            stack.enter_context(only_for(architecture, last, read, tokens.shape, neurons=neurons))
        architecture.forward(tokens, **inputs)


def _unembedded(taps: Taps, jobs: Sequence[Job], budget: Budget) -> list[Answers]:
    architecture = taps.architecture
    step = max(1, budget.read_floats // (5 * architecture.vocab))
    with quick_products(architecture.device, architecture.packed):
        return _answers(taps, jobs, partial(unembed, architecture, architecture.exit), step)


def _answers(taps: Taps, jobs: Sequence[Job], logits_of: Unembed, step: int) -> list[Answers]:
    taps.check_served()
    pairs = [
        list(zip(job.request.reads, where, strict=True))
        for job, where in zip(jobs, taps.where, strict=True)
    ]
    wanted: Any = [pair for own in pairs for pair in own if not isinstance(pair[0], Activation)]
    scores = iter(read_vocabulary(wanted, taps.exit.values()[0], logits_of, step) if wanted else ())
    fetched: dict[Any, Tensor] = {}

    def answer(where: Any) -> Tensor:
        if isinstance(where, list):
            return next(scores)
        reader, slots = where
        if reader not in fetched:
            fetched[reader] = reader.values().cpu()
        return fetched[reader][:, slots]

    return [tuple(answer(where) for _, where in pair) for pair in pairs]
