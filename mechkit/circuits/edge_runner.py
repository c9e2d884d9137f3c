"""A model's graph, joined to the pairs that it is run on."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.circuits.graph import Graph
from mechkit.circuits.masked_run import Donors, MaskedRun
from mechkit.hooks.stream import NEEDED, Stream, stream_of
from mechkit.interchange.patcher import Patcher, Raw
from mechkit.interchange.trial import Trial
from mechkit.messages import MechkitError
from mechkit.metrics.measurement import Values

EDITABLE = ("head", "pattern", "neuron", "mlp_out", "final_norm")  # no edge carries past these
TOKENS_TOGETHER = 256  # with fewer in a pass, reading the weights takes longer than using them
FLOATS_TOGETHER = 2**24


class EdgeRunner:
    """A patcher that knows what each writer adds and each reader reads."""

    def __init__(self, patcher: Patcher) -> None:
        model = patcher.model
        self.patcher, self.model = patcher, model
        patcher.need_one_token("a circuit")
        try:
            for site in NEEDED:
                model.site_width(site, range(model.n_layers))
            shared = len(model.head_columns("k"))
        except MechkitError as error:
            raise MechkitError(f"{model.name} cannot be split into edges. {error}") from None
        for edit in patcher.setup.edits:
            if others := {site for site, _, _ in edit.places(model)} - set(EDITABLE):
                raise MechkitError(
                    f"Edges carry values past an edit of {others.pop()}. Edit one of: "
                    f"{', '.join(EDITABLE)}."
                )
        parallel = "resid_mid" not in model.sites
        self.graph = Graph(model.n_layers, model.n_heads, shared, parallel, model.width)
        sites = ["resid_pre", "head", "mlp_out", *([] if parallel else ["resid_mid"])]
        self._spots = [*model.cells(sites), ("resid_post", model.n_layers - 1)]

    @cached_property
    def stream(self) -> Stream:
        pair = self.patcher.pairs.pairs[0]
        return stream_of(self.model, pair.clean.stem, pair.clean_writes)

    def batches(self, only: Iterable[int] | None = None) -> Iterator[list[Trial]]:
        """Pairs with their baselines. An ablation's corrupted run has every writer ablated."""
        for trials in self.patcher.batches(self._spots, only=only):
            if self.patcher.setup.ablates:
                for trial in trials:
                    self._add_up(trial)
                nothing = self._run(trials, [np.zeros_like(self.graph.every)])
                for trial, values in zip(trials, nothing, strict=True):
                    for name, value in values.items():
                        trial.baselines[name][1] = value[0]
            yield trials

    def changes(self, trials: list[Trial]) -> Float[Tensor, "writer token width"]:
        """The donor's output of each writer minus the base run's, at the patched tokens."""
        parts = []
        with torch.no_grad():
            for site, layer in [
                ("resid_pre", 0),
                *sorted(self.model.cells(["head", "mlp_out"]), key=lambda spot: spot[1]),
            ]:
                base = torch.cat([trial.own[site, layer] for trial in trials])
                given = torch.cat([trial.given[site, layer] for trial in trials])
                if site == "head":
                    parts.append(self.stream.change(layer, given, base))
                else:
                    parts.append((given - base)[None])
        return torch.cat(parts)

    def run(
        self,
        masks: list[np.ndarray],
        only: Iterable[int] | None = None,
        advance: Callable[[int], None] = lambda _: None,
        among: Collection[int] | None = None,
    ) -> Raw:
        """Each pair's metrics with only the edges of each mask kept.

        `among` takes some of the pairs in `only`, and keeps the baselines of all for a later call.
        """
        parts: list[Raw] = []
        for batch in self.batches(only):
            if not (trials := [t for t in batch if among is None or t.pair.index in among]):
                continue
            parts += map(Raw.of, trials, self._run(trials, masks, advance))
            if among is not None and len(parts) == len(among):
                break
        return Raw.joined(parts)

    def _together(self, masks: list[np.ndarray], tokens: int) -> Iterator[list[np.ndarray]]:
        """The masks that share a pass. Each holds the output of all its writers at every token."""
        some, floats = list[np.ndarray](), 0
        for mask in masks:
            held = _writers(mask) * tokens * self.graph.width
            full = (len(some) + 1) * tokens > TOKENS_TOGETHER or floats + held > FLOATS_TOGETHER
            if some and full:
                yield some
                some, floats = [], 0
            some.append(mask)
            floats += held
        yield some

    def _run(
        self,
        trials: list[Trial],
        masks: list[np.ndarray],
        advance: Callable[[int], None] = lambda _: None,
    ) -> list[Values]:
        tokens, donors = sum(len(trial.live) for trial in trials), Donors(trials)
        passes = list(self._together(masks, tokens))
        # All passes share this. Mapping so much memory afresh would take as long as a pass.
        shape = max(sum(map(_writers, some)) for some in passes), tokens * self.graph.width
        space, by_pass = torch.empty(shape, dtype=torch.float32, device=self.model.device), []
        for some in passes:
            counts = list(map(_writers, some))
            by_mask = [
                MaskedRun(self.graph, self.stream, mask, donors, own).writes()
                for mask, own in zip(some, space[: sum(counts)].split(counts), strict=True)
            ]
            by_pass.append(self.patcher.evaluate(trials, zip(*by_mask, strict=True)))
            advance(len(trials) * len(some))
        return [
            {name: torch.cat([run[name] for run in runs]) for name in runs[0]}
            for runs in zip(*by_pass, strict=True)
        ]

    def _add_up(self, trial: Trial) -> None:
        """No run gives an ablation's residuals, so they are made from the ablated writers."""
        so_far = self.changes([trial]).cumsum(0)
        for port in self.graph.ports:
            spot = self.stream.source(port.site, port.layer)
            if spot != ("resid_pre", 0):
                trial.given[spot] = trial.own[spot] + so_far[port.upstream - 1]


def _writers(mask: np.ndarray) -> int:
    return int(mask.any(1).sum())
