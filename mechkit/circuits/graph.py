"""The edges of a transformer, and sets of them. No tensors here.

An edge carries one *writer's* output (the embedding, a head, an MLP) into one *reader's* input (a
head's q, k or v; an MLP; the logits). A set of edges is a mask `[writer, reader]`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mechkit.messages import MechkitError


class Port(NamedTuple):
    """The readers at one site and layer, which all see the first `upstream` writers."""

    site: str
    layer: int
    readers: slice
    upstream: int


@dataclass(frozen=True)
class Graph:
    """Under grouped-query attention, the k and v readers are the `n_kv_heads` shared heads."""

    n_layers: int
    n_heads: int
    n_kv_heads: int
    parallel: bool  # an MLP does not read its own layer's heads
    width: int

    @cached_property
    def writers(self) -> list[str]:
        names = ["input"]
        for layer in range(self.n_layers):
            names += [*(f"a{layer}.h{head}" for head in range(self.n_heads)), f"m{layer}"]
        return names

    def first_head(self, layer: int) -> int:
        """The number of a layer's first writer. Its MLP follows its heads."""
        return 1 + layer * (self.n_heads + 1)

    @cached_property
    def ports(self) -> list[Port]:
        ports: list[Port] = []

        def add(site: str, layer: int, count: int, upstream: int) -> None:
            first = ports[-1].readers.stop if ports else 0
            ports.append(Port(site, layer, slice(first, first + count), upstream))

        for layer in range(self.n_layers):
            before = self.first_head(layer)
            for site in "qkv":
                add(site, layer, self.n_heads if site == "q" else self.n_kv_heads, before)
            add("mlp_in", layer, 1, before if self.parallel else before + self.n_heads)
        add("resid_post", self.n_layers - 1, 1, len(self.writers))
        return ports

    @cached_property
    def owners(self) -> list[tuple[Port, int]]:
        """Each reader's port, and its place there."""
        return [(p, n) for p in self.ports for n in range(p.readers.stop - p.readers.start)]

    @cached_property
    def readers(self) -> list[str]:
        forms = {"mlp_in": "m{0}", "resid_post": "logits"}
        return [
            forms.get(port.site, "a{0}.h{1}<{2}>").format(port.layer, head, port.site)
            for port, head in self.owners
        ]

    @cached_property
    def every(self) -> np.ndarray:
        """The set of all edges."""
        upstream = [port.upstream for port, _ in self.owners]
        return np.arange(len(self.writers))[:, None] < np.array(upstream)

    @cached_property
    def all_edges(self) -> np.ndarray:
        return self.listed(self.every)

    @cached_property
    def feeds(self) -> np.ndarray:
        """[reader, writer]: the heads or the MLP that a reader is the input of."""
        feeds = np.zeros(self.every.T.shape, dtype=bool)
        for reader, (port, head) in enumerate(self.owners[:-1]):
            first, size = self.first_head(port.layer), 1
            if port.site in ("k", "v"):
                size = self.n_heads // self.n_kv_heads
            first += self.n_heads if port.site == "mlp_in" else head * size
            feeds[reader, first : first + size] = True
        return feeds

    @cached_property
    def per_head(self) -> "Graph":
        """The graph of EAP-IG and MIB, in which every head has a k and a v of its own."""
        return replace(self, n_kv_heads=self.n_heads)

    @cached_property
    def sharers(self) -> np.ndarray:
        """[reader]: how many readers of `per_head` each stands for. They are neighbours there."""
        return self.feeds.sum(1).clip(min=1)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """`[writer, reader]` in `per_head`, where each head has the value of what it shares."""
        return np.repeat(values, self.sharers, axis=1)

    def gathered(self, values: np.ndarray) -> np.ndarray:
        """From `[writer, reader]` in `per_head`: the sum over the heads that share each reader."""
        return np.add.reduceat(values.astype(float), self.sharers.cumsum() - self.sharers, axis=1)

    def listed(self, mask: np.ndarray) -> np.ndarray:
        """[edge, (writer, reader)], reader by reader."""
        return np.argwhere(mask.T)[:, ::-1].copy()

    def mask(self, edges: np.ndarray) -> np.ndarray:
        mask = np.zeros_like(self.every)
        mask[edges[:, 0], edges[:, 1]] = True
        return mask

    def names(self, edges: np.ndarray) -> list[str]:
        writers, readers = self.writers, self.readers
        return [f"{writers[writer]}->{readers[reader]}" for writer, reader in edges.tolist()]

    def parse(self, names: Iterable[str]) -> np.ndarray:
        """[edge, (writer, reader)] for names such as "a5.h5->a8.h6<v>", each once."""
        writers, readers = (
            {name: n for n, name in enumerate(names)} for names in (self.writers, self.readers)
        )
        edges: dict[tuple[int, int], None] = {}
        for name in names:
            left, _, right = re.sub(r"\s", "", str(name)).lower().replace("→", "->").partition("->")
            if left not in writers or right not in readers:
                raise MechkitError(f'This model has no edge "{name}". {self._how_named()}')
            if not self.every[writers[left], readers[right]]:
                raise MechkitError(
                    f'There is no edge "{name}": {right} does not come after {left}. Leave it out.'
                )
            edges[writers[left], readers[right]] = None
        return np.array(list(edges), dtype=np.int64).reshape(-1, 2)

    def _how_named(self) -> str:
        shared = f", and for k and v, which they share, 0 to {self.n_kv_heads - 1}"
        return (
            'Write edges as "input->a0.h1<k>", "a0.h1->m1" or "m1->logits". Its layers are 0 to '
            f"{self.n_layers - 1} and its heads 0 to {self.n_heads - 1}"
            f"{shared * (self.n_kv_heads < self.n_heads)}."
        )

    def pruned(self, mask: np.ndarray) -> np.ndarray:
        """Only the edges that lie on a path from the input to the logits."""
        reached, needed = np.zeros((2, len(self.writers)), dtype=bool)
        reached[0], useful = True, np.zeros(len(self.readers), dtype=bool)
        for port in self.ports:
            reached |= (reached @ mask[:, port.readers]) @ self.feeds[port.readers]
        for port in reversed(self.ports):
            useful[port.readers] = port.site == "resid_post" or self.feeds[port.readers] @ needed
            needed |= mask[:, port.readers] @ useful[port.readers]
        return mask & reached[:, None] & useful

    def like(self, mask: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A random connected set with as many edges as `mask` and, where it can, as many writers.

        Paths are drawn back from the logits until they hold enough writers. The remaining edges
        are drawn among those.
        """
        size, nodes = mask.sum(), mask.any(1).sum()
        paths: set[tuple[int, int]] = set()
        while True:
            longer = paths | set(self._path(random))
            paths = paths if (stuck := len(longer) > size) else longer
            if stuck or len({writer for writer, _ in paths}) >= nodes:
                drawn = self.mask(np.array(list(paths), dtype=np.int64).reshape(-1, 2))
                used, missing = drawn.any(1), size - len(paths)
                readers = np.append((self.feeds @ used)[:-1], True)
                free = np.argwhere(self.every & np.outer(used, readers) & ~drawn)
                if len(free) >= missing:
                    return drawn | self.mask(random.permutation(free)[:missing])
            if stuck:
                paths = set()

    def _path(self, random: np.random.Generator) -> Iterator[tuple[int, int]]:
        reader = len(self.readers) - 1
        while True:
            writer = int(random.integers(self.owners[reader][0].upstream))
            yield writer, reader
            if not writer:
                return
            reader = random.choice(np.flatnonzero(self.feeds[:, writer]))
