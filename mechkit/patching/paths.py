"""Path patching: a sender's change reaches one receiver directly, and nothing else sees it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mechkit.hooks import HookedModel
from mechkit.hooks.request import Activation, Put, Request, Shift, Write
from mechkit.interchange.patcher import Patcher, Patches
from mechkit.interchange.trial import Cell, Trial
from mechkit.messages import MechkitError
from mechkit.metrics.measurement import Values

# What each kind of sender adds to the residual.
_OUTPUT = {"head": "attn_out", "attn_out": "attn_out", "mlp_out": "mlp_out", "neuron": "mlp_out"}


def parse_receivers(to: str | Sequence[str]) -> tuple[Cell, ...]:
    """Heads' inputs written as `9.6.q`, and MLPs as `9.mlp`; none for "logits"."""
    names = [name.strip().lower() for name in (to.split(",") if isinstance(to, str) else to)]
    if names == ["logits"]:
        return ()
    found = [re.fullmatch(r"([0-9]+)\.(?:([0-9]+)\.([qkv])|mlp)", name) for name in names]
    if not found or not all(found):
        raise MechkitError(f'Cannot read the receiver "{to}". Write "logits", or "9.6.q,10.mlp".')
    return tuple(
        Cell(match[3] or "mlp_out", int(match[1]), head=int(match[2]) if match[2] else None)
        for match in found
        if match
    )


@dataclass(frozen=True)
class Paths:
    """The sender's change is added to the residual only where the receivers read it.

    Every head and MLP in between keeps its value in the base run.
    """

    receivers: tuple[Cell, ...] = ()  # none: the logits

    def check(self, patcher: Patcher, site: str, window: int) -> None:
        model, setup = patcher.model, patcher.setup
        if not self.receivers:
            patcher.need_one_token("a path to the logits")
        if patcher.routers:
            raise MechkitError('Frozen routing needs method="exact".')
        if site not in _OUTPUT or window != 1:
            raise MechkitError(f"A path starts in one layer, at one of: {', '.join(_OUTPUT)}.")
        if not self.receivers and not all(m.at_decision for m in setup.metrics.values()):
            raise MechkitError("A path to the logits ends at one position, and a loss reads all.")
        if any(site.startswith("resid") for e in setup.edits for site, _, _ in e.places(model)):
            raise MechkitError(
                "A path carries a change past the residual, and so past any edit of it. Edit heads "
                'or MLPs, or use method="exact".'
            )
        model.site_width(_OUTPUT[site])

    def __call__(self, patcher: Patcher, trials: list[Trial], patches: Patches) -> list[Values]:
        patcher.fetch(trials, [(_OUTPUT[cell.site], cell.layer) for p in patches for cell in p[:1]])
        return patcher.evaluate(trials, (self._writes(patcher.model, t, patches) for t in trials))

    def _writes(
        self, model: HookedModel, trial: Trial, patches: Patches
    ) -> list[tuple[Write, ...]]:
        """For each sender, the writes that give the receivers what they would get from it."""
        base, places = trial.base, trial.places(0)
        keep = slice(None) if self.receivers else slice(-1, None)  # the logits read one position

        def request(writes: tuple[Write, ...], spots: Sequence[tuple[str, int]]) -> Request:
            reads = tuple(Activation(site, (layer,), places[keep]) for site, layer in spots)
            return Request(base.prompt.stem, base.writes + writes, reads)

        changes: dict[int, Tensor] = {}
        by_layer: dict[tuple[str, int], dict[int, tuple[Write, ...]]] = defaultdict(dict)
        for index, writes in enumerate(trial.each_writes(model, patches)):
            if writes:
                cells = patches[index]
                by_layer[_OUTPUT[cells[0].site], cells[0].layer][index] = writes
        for spot, senders in by_layer.items():  # layer by layer, so that each run stops there
            asked = (request(writes, [spot]) for writes in senders.values())
            for index, (output,) in zip(senders, model.run(asked, remember=True), strict=True):
                changes[index] = output[0] - trial.own[spot][keep]

        def arriving(index: int, *spot: Any) -> Shift:
            sender = patches[index][0]
            return Shift(changes[index] * model.carried((sender.site, sender.layer), spot))

        found: list[tuple[Write, ...]] = [()] * len(patches)
        if not self.receivers:
            end = "resid_post", model.n_layers - 1
            for index in changes:
                found[index] = (Write(*end, places[keep], arriving(index, *end)),)
        stages = {(receiver.layer, _input_of(model, receiver)) for receiver in self.receivers}
        for layer, site in sorted(stages):
            here = [r for r in self.receivers if (r.layer, _input_of(model, r)) == (layer, site)]
            earlier = [index for index in changes if _precedes(patches[index][0], site, layer)]
            shifts = ((Write(site, layer, places, arriving(i, site, layer)),) for i in earlier)
            asked = (request(shift, [(r.site, layer) for r in here]) for shift in shifts)
            for index, inputs in zip(earlier, model.run(asked, remember=True), strict=True):
                for receiver, value in zip(here, inputs, strict=True):
                    columns = receiver.columns(model)
                    put = Put(value[0] if columns is None else value[0, :, columns])
                    found[index] += (Write(receiver.site, layer, places, put, columns),)
        return found


def _input_of(model: HookedModel, receiver: Cell) -> str:
    """The residual that a receiver reads. In parallel blocks the MLP reads what attention does."""
    after_attention = receiver.site == "mlp_out" and "resid_mid" in model.sites
    return "resid_mid" if after_attention else "resid_pre"


def _precedes(sender: Cell, site: str, layer: int) -> bool:
    same_block = site == "resid_mid" and _OUTPUT[sender.site] == "attn_out"
    return sender.layer < layer + same_block
