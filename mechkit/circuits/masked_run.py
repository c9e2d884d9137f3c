"""A run in which only some edges carry what this very run computes.

The residual stream is held at the donor's, so a reader with no kept edge sees the donor's values.
Each writer notes how far its output is from the donor's, and a reader with kept edges is given the
donor's residual plus those differences.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.circuits.graph import Graph, Port
from mechkit.hooks.request import Keyed, Write
from mechkit.hooks.stream import Spot, Stream
from mechkit.interchange.trial import Trial

Step = Callable[[Tensor, Tensor], Tensor]


class Donors:
    """Some pairs' donors, end to end. Every set of edges that is run on those pairs shares them."""

    def __init__(self, trials: list[Trial]) -> None:
        self.trials, self._joined = trials, dict[Spot, Tensor]()

    def __call__(self, site: str, layer: int) -> Tensor:
        if (spot := (site, layer)) not in self._joined:
            self._joined[spot] = torch.cat([t.given[spot] for t in self.trials if t.live])
        return self._joined[spot]


class MaskedRun:
    """The writes of one set of edges, for some pairs. A token's key is its row among the donors."""

    def __init__(
        self, graph: Graph, stream: Stream, mask: np.ndarray, donors: Donors, space: Tensor
    ) -> None:
        """`space` is its own to write in: a row for each writer that has an edge."""
        self._graph, self._stream, self._donors, self._space = graph, stream, donors, space
        self._writing = np.flatnonzero(mask.any(1))
        self._mask = torch.from_numpy(mask[self._writing]).float()
        # [writing writer, token, width], for one forward pass
        self._differences = torch.zeros(0, device="cpu")

    def writes(self) -> Iterator[tuple[Write, ...]]:
        """Those of each pair."""
        steps, first = list(self._steps()), 0
        for trial in self._donors.trials:
            places = trial.places(0)
            keys = torch.arange(first, first := first + len(places), device="cpu")[:, None]
            yield tuple(Write(*spot, places, Keyed(keys, step)) for spot, step in steps if places)

    def _steps(self) -> Iterator[tuple[Spot, Step]]:
        graph = self._graph
        yield ("resid_pre", 0), partial(self._begin, self._donors("resid_pre", 0))
        for layer in range(graph.n_layers):
            first = graph.first_head(layer)
            for site, writers in (
                ("head", (first, first + graph.n_heads)),
                ("mlp_out", (first + graph.n_heads, first + graph.n_heads + 1)),
            ):
                rows = slice(*self._writing.searchsorted(writers))
                if heads := (self._writing[rows] - first).tolist():
                    yield (site, layer), partial(self._note, site, layer, rows, heads)
            if layer + 1 < graph.n_layers:
                yield ("resid_post", layer), partial(_restore, self._donors("resid_pre", layer + 1))
        for port in graph.ports:
            heads = self._mask[:, port.readers].any(0).nonzero()[:, 0].tolist()
            # Within a block the residual is not the donor's, so an MLP is always written to.
            if heads or port.site not in "qkv":
                donors = self._donors(*self._stream.source(port.site, port.layer))
                yield (port.site, port.layer), partial(self._show, port, heads or [0], donors)

    def _begin(self, donors: Tensor, x: Tensor, keys: Tensor) -> Tensor:
        given = _restore(donors, x, keys)
        self._differences = self._space[:, : x.numel()].unflatten(1, x.shape)
        if 0 in self._writing:
            self._differences[0] = x - given
        return given

    def _note(
        self, site: str, layer: int, rows: slice, heads: list[int], x: Tensor, keys: Tensor
    ) -> Tensor:
        given = _restore(self._donors(site, layer), x, keys)
        change = self._stream.change(layer, x, given, heads) if site == "head" else x - given
        self._differences[rows] = change.to(self._differences.device)
        return x

    def _show(
        self, port: Port, heads: list[int], donors: Tensor, x: Tensor, keys: Tensor
    ) -> Tensor:
        upstream = self._writing.searchsorted(port.upstream)
        added = _sums(self._mask[:upstream, port.readers][:, heads].T, self._differences[:upstream])
        residuals = added.to(x.device).add_(_restore(donors, x, keys))
        seen = self._stream.read(port.site, port.layer, residuals, heads)
        x.view(len(x), -1, seen.shape[-1])[:, heads] = seen.transpose(0, 1)
        return x


def _sums(
    edges: Float[Tensor, "reader writer"], differences: Float[Tensor, "writer token width"]
) -> Float[Tensor, "reader token width"]:
    """What each reader's edges bring. A circuit has few, so a CPU need not read most writers."""
    edges = edges.to(device := differences.device)
    with torch.autocast(device.type, enabled=False):
        if device.type != "cpu" or edges.sum() > 2 * len(differences):
            return (edges @ differences.transpose(0, 1)).transpose(0, 1)
        sums = torch.sparse.mm(edges.to_sparse(), differences.flatten(1))
    return sums.unflatten(1, differences.shape[1:])


def _restore(donors: Tensor, x: Tensor, keys: Tensor) -> Tensor:
    return donors.to(x.device).index_select(0, keys)
