"""Gradients in the values of writes, by any of the routes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, takewhile

import torch
from torch import Tensor

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.engine import routes
from mechkit.hooks.engine.memory import Memory
from mechkit.hooks.engine.planner import Budget, Job
from mechkit.hooks.engine.routes import Answers
from mechkit.hooks.request import Request, Shift

Objective = Callable[[int, Answers], Tensor]


def fitting(
    architecture: Architecture, requests: Iterable[Request], route: str, budget: Budget
) -> int:
    """How many of the first requests fit in one backward pass, for which every layer is held."""

    def share(request: Request) -> float:
        tokens: float = len(request.tokens)
        if route == "packed":
            job = Job.trimmed(request, architecture.n_layers, causal=True)
            tokens = (tokens - job.first_edit) * (1 - job.first_layer / architecture.n_layers)
        return max(4 * tokens / budget.batch_tokens, 2 * len(request.tokens) / budget.kept_tokens)

    return max(1, len(list(takewhile(lambda total: total <= 1, accumulate(map(share, requests))))))


def gradients(
    architecture: Architecture,
    batch: dict[int, Request],
    objective: Objective,
    route: str,
    budget: Budget,
    memory: Memory,
) -> list[Answers]:
    """For each request, the gradient of its objective in the value of each `Shift`."""
    requests, leaves = zip(*map(_with_leaves, batch.values()), strict=True)
    depth = architecture.n_layers
    if route == "packed":
        jobs = [Job.trimmed(request, depth, causal=True) for request in requests]
        starts = (job.tokens if job.first_layer else job.tokens[: job.first_edit] for job in jobs)
        routes.keep(architecture, starts, depth, budget, memory)  # with no gradient
    with torch.enable_grad():
        if route == "packed":
            answered = routes.packed(architecture, jobs, budget, memory, remember=True)
        elif route == "padded":
            answered = routes.padded(architecture, [Job.whole(r, depth) for r in requests], budget)
        else:
            answered = [routes.plain(architecture, request) for request in requests]
        total = torch.stack(list(map(objective, batch, answered))).sum(0)
        found = iter(_backward(total, [leaf for leave in leaves for leaf in leave]))
    return [tuple(islice(found, len(leave))) for leave in leaves]


def _backward(total: Tensor, leaves: list[Tensor]) -> Sequence[Tensor]:
    """A vector takes a backward pass for each entry, and gives each gradient a first axis."""
    if not total.requires_grad:  # every write comes after all that is read
        return [leaf.new_zeros(*total.shape, *leaf.shape) for leaf in leaves]
    grad = partial(torch.autograd.grad, inputs=leaves, materialize_grads=True)
    if not total.ndim:
        return grad(total)
    return [
        torch.stack(rows) for rows in zip(*(grad(x, retain_graph=True) for x in total), strict=True)
    ]


def _with_leaves(request: Request) -> tuple[Request, list[Tensor]]:
    """The request with a value of its own, which autograd follows, in each `Shift`."""
    writes, leaves = [], []
    for write in request.writes:
        if isinstance(write.change, Shift):
            leaves.append(write.change.value.detach().clone().requires_grad_())
            write = replace(write, change=replace(write.change, value=leaves[-1]))
        writes.append(write)
    return replace(request, writes=tuple(writes)), leaves
