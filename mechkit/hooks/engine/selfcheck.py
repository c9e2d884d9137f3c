"""A small trial of each shortcut against the plain path, made once for a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.survey import disturbance
from mechkit.hooks.backends.wiring import MODEL_ERRORS, raised_by_model
from mechkit.hooks.engine import routes
from mechkit.hooks.engine.generation import Cached, rerunning
from mechkit.hooks.engine.memory import Memory
from mechkit.hooks.engine.planner import Budget, Job
from mechkit.hooks.request import Activation, Logits, LogProbs, Read, Request, Shift, Write
from mechkit.messages import MechkitError
from mechkit.results.models import FULL_ROUNDING
from mechkit.runtime.kernels import precision

# Of the values' scale, by the precision of matrix products.
FULL_TOLERANCE = 1e-4
TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 6e-2}

_SMALL = Budget(batch_tokens=16, kept_tokens=64, read_floats=2**24)
_ONE_BATCH = replace(_SMALL, batch_tokens=32)


class SelfCheck:
    """Ragged prompts with a shared start, and edits at several layers and positions."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self._expected: list[routes.Answers] = []
        random = torch.Generator().manual_seed(0)
        ids = (
            torch.randint(100, 1000, (12,), generator=random, device="cpu") % architecture.vocab
        ).tolist()
        long, short = tuple(ids[:9]), (*ids[:4], *ids[9:])
        last = architecture.n_layers - 1

        def request(tokens: tuple[int, ...], *spots: tuple[int, int]) -> Request:
            end = len(tokens) - 1
            reads: list[Read] = [Activation("resid_post", (last,), (end - 1, end))]
            if architecture.causal and architecture.unembedding is not None:
                reads += [Logits((end,) * 12, tuple(ids)), LogProbs((end - 1,) * 12, tuple(ids))]
            noise = torch.randn(architecture.widths["resid_post"], generator=random, device="cpu")
            shift = Shift(0.5 * noise / noise.norm(), relative=True)
            writes = (
                Write("resid_post", layer, (at,), shift, generated=True) for layer, at in spots
            )
            return Request(tokens, tuple(writes), tuple(reads))

        self.requests = [
            request(short),
            request(long, (0, 5)),
            request(long, (last // 2, 2), (last, 8)),
        ]

    def failure(self, shortcut: str) -> str | None:
        """What went wrong when `shortcut` was tried, if anything did."""
        try:
            return None if getattr(self, shortcut)() else "gave other numbers"
        except MechkitError:
            return "found that a hook did not fire once for each token"
        except MODEL_ERRORS as error:
            if not raised_by_model(error):
                raise
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            return f"raised {type(error).__name__} in the model" + (f" ({cause})" if cause else "")

    def padded(self) -> bool:
        return self._passes(lambda jobs: routes.padded(self.architecture, jobs, _ONE_BATCH))

    def packed(self) -> bool:
        memory = Memory()  # the second time, the unedited tokens come from here
        return self._passes(
            lambda jobs: routes.packed(self.architecture, jobs, _SMALL, memory, remember=True)
        )

    def in_place(self) -> bool:
        route = partial(
            routes.packed, self.architecture, budget=_SMALL, in_place=bool, remember=True
        )
        return self._passes(lambda jobs: route(jobs, memory=Memory()))

    def at_heads(self) -> bool:
        """One batch, in which the first row attends and the second does not."""
        architecture, like = self.architecture, self.requests[1]
        shift = Shift(disturbance(architecture.width("head", [0])) / 10)
        requests = [replace(like, writes=(Write("head", 0, (at,), shift),)) for at in (1, 2)]
        jobs = [Job.trimmed(request, architecture.n_layers, causal=True) for request in requests]
        found = routes.packed(
            architecture, jobs, _ONE_BATCH, Memory(), remember=True, at_heads=lambda: True
        )
        return all(map(self._close, found[-1], routes.plain(architecture, requests[-1])))

    def cached(self) -> bool:
        def run(requests: list[Request]) -> list[routes.Answers]:
            return [routes.plain(self.architecture, request) for request in requests]

        requests = self.requests  # the last two have the same tokens, and so share work
        first, second = requests[0].tokens[:2]
        steps = Cached(self.architecture, requests, 2), rerunning(run, requests)
        return all(
            self._close(*(step(tokens)[0].cpu().log_softmax(-1) for step in steps))
            for tokens in (None, {0: first, 1: second, 2: second}, {1: first})
        )

    def _passes(self, route: Callable[[Sequence[Job]], list[routes.Answers]]) -> bool:
        architecture = self.architecture
        self._expected = self._expected or [routes.plain(architecture, r) for r in self.requests]
        # With no LogProbs in a chunk only the chosen tokens are unembedded, so both ways are tried.
        return all(
            self._close(got, wanted)
            for count in (3, 2)
            for answers, expected in zip(route(self._jobs(count)), self._expected, strict=True)
            for got, wanted in zip(answers, expected, strict=False)
        )

    def _jobs(self, reads: int) -> list[Job]:
        cut = (replace(request, reads=request.reads[:reads]) for request in self.requests)
        return [
            Job.trimmed(r, self.architecture.n_layers, causal=self.architecture.causal) for r in cut
        ]

    def _close(self, got: Tensor, wanted: Tensor) -> bool:
        error = _error(got, wanted)
        if half := TOLERANCE.get(precision(self.architecture.device, self.architecture.dtype)):
            return error <= half
        return error <= FULL_TOLERANCE or error <= min(10 * self._own_rounding, FULL_ROUNDING)

    @cached_property
    def _own_rounding(self) -> float:
        """How far the plain path moves when its input is changed in the last few bits.

        A few models magnify rounding, as Pythia does with its very large queries and keys.
        """
        width = self.architecture.widths["resid_pre"]
        noise = torch.randn(width, generator=torch.Generator().manual_seed(0), device="cpu")
        nudge = Shift(1e-6 * noise / noise.norm(), relative=True)
        errors = []
        for request in self.requests:
            write = Write("resid_pre", 0, tuple(range(len(request.tokens))), nudge)
            both = request, replace(request, writes=(write, *request.writes))
            errors += list(map(_error, *(routes.plain(self.architecture, run) for run in both)))
        return max(errors)


def _error(got: Tensor, wanted: Tensor) -> float:
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))
