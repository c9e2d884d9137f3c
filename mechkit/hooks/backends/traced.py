"""The nnsight back end: a request as one trace, run here or on a server.

Locally the trace is the plain path, and the shortcuts are checked against it. A remote model
takes no shortcuts, and even the survey of its sites goes through a trace.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from mechkit.hooks import operations
from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.checksums import digest
from mechkit.hooks.backends.survey import disturbance
from mechkit.hooks.backends.trace import Step, trace
from mechkit.hooks.backends.wiring import Point
from mechkit.hooks.functions import Checked
from mechkit.hooks.request import Activation, Put, Request, Shift, Spot, Write
from mechkit.hooks.sites import STAGES

Remote = bool | str


class Traced(Architecture):
    """The architecture of the model inside an nnsight wrapper."""

    backend = "nnsight"

    def __init__(self, wrapper: Any, blocks: str | None = None, remote: Remote = False) -> None:
        import nnsight

        nnsight.register(operations)
        self.wrapper, self.remote = wrapper, remote
        self._session = uuid4().hex
        if remote is not True and not getattr(wrapper, "dispatched", True):
            wrapper.dispatch()
        super().__init__(wrapper._module, blocks)

    def survey(self) -> None:
        self._envoys = {id(envoy._module): envoy for envoy in self.wrapper.modules()}
        super().survey()

    def identity(self) -> dict[str, str | None]:
        if self.remote is True:  # the server's weights cannot be read
            named = [getattr(self.wrapper, key, None) for key in ("repo_id", "revision", "peft")]
            found: dict[str, str | None] = {"weights": digest(named), "processing": None}
        else:
            found = super().identity()
        if edits := self.wrapper._edits:  # they are code, so they match only themselves
            found["processing"] = f"nnsight edits {digest([self._session, *map(id, edits)])}"
        return found

    def _survey_inside(self) -> None:
        """A trace reaches only what modules take and give."""

    def has_user_hooks(self) -> bool:
        return bool(self.wrapper._edits) or super().has_user_hooks()

    def run(self, request: Request) -> tuple[list[int], dict[Spot, Tensor]]:
        """Trace one request: the positions that it reads, and their values at each spot."""
        last = self.n_layers - 1
        positions = sorted({position for read in request.reads for position in read.positions})
        read = {
            spot
            for read in request.reads
            for spot in (
                [(read.site, layer) for layer in read.layers]
                if isinstance(read, Activation)
                else [("logits", last)]
            )
        }
        end = len(request.tokens)  # a write on generated tokens may reach past a short answer
        writes = [
            replace(w, positions=tuple(p for p in w.positions if p < end)) for w in request.writes
        ]
        values = self._trace(torch.tensor([request.tokens], device="cpu"), writes, read, positions)
        return positions, values

    def lens(self, residuals: Tensor) -> Tensor:
        """The logits of states that leave the last block, each as a prompt of one token."""
        rows, last = tuple(range(len(residuals))), self.n_layers - 1
        put = Write("resid_post", last, rows, Put(residuals))
        tokens = torch.zeros(len(rows), 1, dtype=torch.long, device="cpu")
        return self._trace(tokens, [put], {("logits", last)}, rows)["logits", last]

    def _trace(
        self, tokens: Tensor, writes: Sequence[Write], read: set[Spot], rows: Sequence[int]
    ) -> dict[Spot, Tensor]:
        shown = {spot for write in writes for spot in write.reads}
        spots = read | shown | {(write.site, write.layer) for write in writes}
        for layer in [layer for site, layer in spots if site == "resid_mid"]:
            spots |= {("resid_pre", layer), ("attn_out", layer)}
        # nnsight serves values only in the order in which the model computes them.
        ordered = sorted(spots, key=lambda spot: (spot[1], STAGES[spot[0]]))
        steps = []
        for site, layer in ordered:
            step = self._step(site, layer)
            step["rows"] = list(rows) if (site, layer) in read else None
            step["shown"] = (site, layer) in shown
            step["writes"] = [
                _plain(write, index, list(map(ordered.index, write.reads)), remote=self.remote)
                for index, write in enumerate(writes)
                if (write.site, write.layer) == (site, layer) and write.positions
            ]
            steps.append(step)
        values = [getattr(write.change, "value", torch.zeros((), device="cpu")) for write in writes]
        found = _RemoteGradient.apply(self._send, tokens, steps, *values)
        return dict(zip([spot for spot in ordered if spot in read], found, strict=True))

    def _send(self, *arguments: Any) -> list[Tensor]:
        where = {"remote": self.remote} if self.remote else {}
        return trace(self.wrapper, self._defaults | where, *arguments)

    def _step(self, site: str, layer: int) -> Step:
        if site == "logits":
            step = {**self._at(Point(self.network)), "side": "logits", "head": None}
            if self.remote and self.dtype.itemsize < 4 and type(self.unembedding) is nn.Linear:
                step["head"] = self._envoys[id(self.unembedding)]
            return step
        branch = site in ("attn_out", "resid_mid", "mlp_out")
        point = self.points["attn_out" if site == "resid_mid" else site][layer]
        return {**self._at(point), "site": site, "scale": self.branch_scale if branch else 1.0}

    def _at(self, point: Point) -> Step:
        envoy = self._envoys[id(point.module)]
        return {"envoy": envoy, "side": point.side, "site": "", "scale": 1.0, "writes": []}

    def _observe(
        self, points: Sequence[Point], disturb: tuple[Point, int] | None = None
    ) -> dict[Point, Tensor]:
        if not self.remote:
            return super()._observe(points, disturb)
        tokens, steps, values = self._trial_tokens, [], []
        every = tuple(range(tokens.numel()))
        if disturb:
            values = [disturbance(disturb[1])]
            write = _plain(Write("", 0, every, Put(values[0])), 0, [], remote=self.remote)
            steps.append({**self._at(disturb[0]), "rows": None, "writes": [write]})
        steps += [{**self._at(point), "rows": list(every)} for point in points]
        found = self._send(tokens, steps, values)
        return dict(zip(points, found, strict=True))


class _RemoteGradient(torch.autograd.Function):
    """A trace whose backward pass is a second trace, so that the objective can stay here."""

    @staticmethod
    def forward(
        context: Any, send: Callable[..., Any], tokens: Tensor, steps: list[Step], *values: Tensor
    ) -> tuple[Tensor, ...]:
        detached = [value.detach() for value in values]
        context.trace = partial(send, tokens, steps, detached)
        return tuple(context.trace())

    @staticmethod
    def backward(context: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            return None, None, None, *context.trace(list(weights))


def _plain(write: Write, index: int, earlier: list[int], *, remote: Remote) -> dict[str, Any]:
    """A write as plain data. If it has a value, that travels apart, as value number `index`.

    `earlier` numbers the steps that its function reads.
    """
    change, fields = write.change, [*vars(write.change).values()]
    if remote and isinstance(fields[0], Checked):
        import nnsight

        fields[0] = fields[0].function
        if not (home := getattr(fields[0], "__module__", None) or "torch").startswith("torch"):
            nnsight.register(home)  # the server lacks the user's module, so it is sent as source
    apart = isinstance(change, Put | Shift)
    return {
        "operation": change.operation,
        "index": index if apart else None,
        "fields": fields[apart:],
        "earlier": earlier,
        "rows": list(write.positions),
        "columns": write.index,
    }
