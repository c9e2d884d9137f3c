"""What can be asked of a model without running it: its size, its sites and its heads."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import torch

from mechkit.data import Prompt
from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.attention import LATENT, is_latent
from mechkit.hooks.backends.names import gain_of, parts_of
from mechkit.hooks.limits import check_context
from mechkit.hooks.request import Spot
from mechkit.hooks.sites import SITES, Layers, in_layers, parse_layers, parse_sites
from mechkit.messages import MechkitError, notice


class ModelShape:
    def __init__(self, architecture: Architecture, name: str) -> None:
        self._architecture, self.name = architecture, name
        self.n_heads, self.context = architecture.n_heads, architecture.context
        self.causal, self.width = architecture.causal, architecture.width("resid_post")
        self._thread = threading.local()  # the layout of patterns that each thread's verb chose

    @property
    def network(self) -> Any:
        """The torch module that is run."""
        return self._architecture.network

    @property
    def n_layers(self) -> int:
        return self._architecture.n_layers

    @property
    def device(self) -> torch.device:
        return self._architecture.device

    @property
    def dtype(self) -> torch.dtype:
        return self._architecture.dtype

    @property
    def block_flops(self) -> float:
        """Roughly what one block takes for one token."""
        return 2.0 * sum(weight.numel() for weight in self._architecture.blocks[-1].parameters())

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keep other threads off the network, since one's hooks would act on another's run."""
        with self._architecture.lock:
            self._architecture.fit_patterns(*getattr(self._thread, "patterns", (0, False)))
            yield

    @property
    def sites(self) -> list[str]:
        """The sites that this model has."""
        return [site for site in SITES if site in self._architecture.widths]

    def site_width(self, site: str, layers: int | Iterable[int] = ()) -> int:
        """The width of a site in `layers`, which must all have it alike; by default, its widest."""
        # Only a pattern's depends on the verb.
        with self.exclusively() if site == "pattern" else nullcontext():
            return self._architecture.width(site, [layers] if isinstance(layers, int) else layers)

    def layers_of(self, site: str, layers: Layers = "all") -> list[int]:
        """Those of `layers` that have a site. One that is named alone must."""
        self.site_width(site)
        named, own = parse_layers(layers, self.n_layers), self._architecture.layer_widths[site]
        if not (found := [layer for layer in named if layer in own]):
            listed = ",".join(map(str, own))
            raise MechkitError(f'In {self.name}, only the layers {listed} have the site "{site}".')
        return found

    def alike(self, site: str, layers: Layers = "all") -> list[tuple[int, ...]]:
        """Those layers in runs of one width, each of which one read can take."""
        runs = groupby(self.layers_of(site, layers), partial(self.site_width, site))
        return [tuple(run) for _, run in runs]

    def head_columns(self, site: str, layers: Layers = "all") -> list[range]:
        """Each head's part of the width of a site that has heads, in these layers."""
        chosen = (
            [layers] if isinstance(layers, int) and layers >= 0 else self.layers_of(site, layers)
        )
        width = self.site_width(site, chosen)
        counts = {layer: self._architecture.heads(site, layer) for layer in chosen}
        if len(set(counts.values())) > 1:
            raise MechkitError(
                f"The layers of {self.name} differ in their number of heads: {in_layers(counts)}. "
                "Name layers of one kind."
            )
        each = width // counts[chosen[0]]
        return [range(first, first + each) for first in range(0, width, each)]

    def carried(self, source: Spot, target: Spot) -> float:
        """What the residual is multiplied by between two places. In most models that is 1."""
        first, stop = (layer + (site == "resid_post") for site, layer in (source, target))
        return prod(map(gain_of, self._architecture.blocks[first:stop]))

    def fit_patterns(self, length: int, *, tight: bool = False) -> None:
        """Give each head of the site "pattern" a column for so many tokens, until the next verb.

        Unless `tight`, it keeps at least the usual number, which stored patterns have.
        """
        self._thread.patterns = length, tight

    def cells(self, site: str | Iterable[str], layers: Layers = "all") -> list[tuple[str, int]]:
        """Each (site, layer) that the arguments name. `final_norm` counts as in the last layer."""
        cells = []
        for name, pinned in parse_sites(site):
            wanted = -1 if name == "final_norm" else layers if pinned is None else pinned
            wanted = parse_layers(wanted, self.n_layers)
            if len(found := self.layers_of(name, wanted)) < len(wanted):
                notice(f'Of these layers, only {",".join(map(str, found))} have the site "{name}".')
            if name in ("k", "v") and is_latent(parts_of(self._architecture.blocks[found[0]])[0]):
                notice(LATENT)
            cells += [(name, layer) for layer in found]
        return list(dict.fromkeys(cells))

    def check_fits(self, prompts: Iterable[Prompt], new_tokens: int = 0) -> None:
        """Refuse, before any work, a prompt that would run past the model's context."""
        longest = check_context(self.name, self.context, prompts, new_tokens)
        with self.exclusively():
            self.fit_patterns(max(longest, self._architecture.pattern_keys))
