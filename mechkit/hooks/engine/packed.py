"""The forward pass of one batch of a `Tree`: rows of branches under a mask of ancestry."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.names import parts_of
from mechkit.hooks.backends.pattern import Keys
from mechkit.hooks.backends.wiring import Point, swapped
from mechkit.hooks.engine.in_place import InPlace
from mechkit.hooks.engine.memory import KEYS_AND_VALUES, StateStore
from mechkit.hooks.engine.tree import Node, Row


class _Sources:
    """Numbers the nodes that a batch draws on: those in stores first, then the batch's own."""

    def __init__(self, nodes: Iterable[Node], first: int, device: torch.device) -> None:
        by_store: dict[StateStore, list[Node]] = defaultdict(list)
        for node in dict.fromkeys(nodes):
            if node.store is not None:
                by_store[node.store].append(node)
        stored = [node for entries in by_store.values() for node in entries]
        self._numbers = {node: number for number, node in enumerate(stored)}
        self.offset = len(stored)
        self._shift = self.offset - first
        self._picks = {
            store: torch.tensor([node.index for node in entries], device=device)
            for store, entries in by_store.items()
        }

    def number(self, node: Node) -> int:
        return self._numbers.get(node, node.place + self._shift)

    def table(self, name: str, layer: int, fresh: Tensor) -> Tensor:
        # Past a skipped block, `own` is still on the device of the last block that ran.
        held = [(store.state[name, layer], picks) for store, picks in self._picks.items()]
        parts = [_rows(state, picks).to(fresh.device) for state, picks in held]
        return torch.cat([*parts, fresh]) if parts else fresh


class PackedBatch(DynamicCache):
    """One batch. To the model it is a key-value cache, which hands each row its own context."""

    def __init__(
        self,
        architecture: Architecture,
        rows: Sequence[Row],
        length: int,
        depth: int,
        shared: Sequence[Node] = (),
    ) -> None:
        super().__init__()
        self.architecture, self.depth = architecture, depth
        self.first = rows[0].nodes[0].place
        device = architecture.device
        nodes = [node for row in rows for node in row.nodes]
        # Rows are sorted by their first layer, so those in play are always the first few.
        self._in_play = [sum(row.first_layer < layer + 1 for row in rows) for layer in range(depth)]
        self._attending = [sum(row.first_layer <= layer for row in rows) for layer in range(depth)]
        self._context = _Sources((n for row in rows for n in row.context), self.first, device)
        self._shared, self._in_place = _Sources(shared, self.first, device), InPlace()
        self._twins = _Sources((n.twin for n in nodes if n.twin), self.first, device)

        def grid(lists: list[list[Any]], width: int, fill: Any) -> Tensor:
            padded = [entries + [fill] * (width - len(entries)) for entries in lists]
            return torch.tensor(padded, dtype=torch.long, device="cpu").to(device)

        def facts(node: Node, extra: int) -> tuple[int, ...]:
            return node.position, node.enter, node.leave, extra

        nobody = (0, -1, -1, 0)
        row_facts = grid([[facts(n, n.token) for n in row.nodes] for row in rows], length, nobody)
        self.positions, self.tokens = row_facts[..., 0], row_facts[..., 3]
        twins = [[self._twins.number(n.twin) if n.twin else 0 for n in row.nodes] for row in rows]
        self._twin_index = grid(twins, length, 0).flatten()
        keys = row_facts.clone()
        keys[..., 3] = torch.arange(row_facts[..., 0].numel(), device=device).view(-1, length)
        keys[..., 3] += self._context.offset
        # Attention kernels want a multiple of 8 keys, and otherwise copy the mask at every layer.
        if width := (widest := max(len(row.context) for row in rows)) + -(widest + length) % 8:
            outside = [[facts(n, self._context.number(n)) for n in row.context] for row in rows]
            keys = torch.cat([grid(outside, width, nobody), keys], dim=1)
        self._key_index = keys[..., 3].flatten()
        self._masks = {
            window: self._mask(row_facts, keys, window) for window in set(architecture.windows)
        }
        self.mask = self._masks[architecture.windows[0]]

        self._kept = [node for node in nodes if node.keep]
        self._kept_index = grid([[n.place - self.first for n in self._kept]], len(self._kept), 0)[0]
        self._store = StateStore()
        self._layer = 0  # the one that is running

    def _mask(self, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
        query, key = queries[:, :, None], keys[:, None]
        visible = (key[..., 1] <= query[..., 1]) & (query[..., 1] < key[..., 2])
        if window is not None:
            visible &= query[..., 0] - key[..., 0] < window
        visible[:, :, -queries.shape[1] :].diagonal(dim1=1, dim2=2).fill_(True)  # padding too
        dtype = self.architecture.dtype
        mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
        return mask.masked_fill_(~visible, torch.finfo(dtype).min)[:, None]

    def attended(self, rows: Sequence[Row]) -> Keys:
        """The keys of each row: its context, and then its own nodes."""
        queries, keys = self.mask.shape[-2:]
        positions = torch.zeros(len(rows), keys, dtype=torch.long, device="cpu")
        for places, row in zip(positions, rows, strict=True):
            for first, nodes in ((0, row.context), (keys - queries, row.nodes)):
                places[first : first + len(nodes)] = torch.tensor(
                    [node.position for node in nodes], device="cpu"
                )
        return Keys(positions, self.mask == 0)

    def inputs(self) -> dict[str, Any]:
        """What the model is called with, beside `tokens`."""
        return {
            "position_ids": self.positions,
            "attention_mask": self.mask,
            self.architecture.cache_keyword: self,
            "use_cache": True,
        }

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Let each row join at its layer. Attach this first, so that taps see the rows join."""
        with ExitStack() as stack:
            if self._shared.offset:
                stack.enter_context(self._in_place)
            for layer, block in enumerate(self.architecture.blocks[: self.depth]):
                if not self._in_play[layer]:
                    stack.enter_context(swapped(block, self.architecture.hand_back))
                stack.enter_context(
                    self._narrowed(block, layer, len(self.tokens), self._in_play[layer])
                )
                if layer + 1 < self.depth:
                    stack.enter_context(Point(block).watch(self._join_block))
                    if self.architecture.splits_at_heads:
                        self._split_at_heads(stack, layer)
            yield
        self._in_place.check_taken()
        for index, node in enumerate(self._kept):
            node.store, node.index = self._store, index

    def _split_at_heads(self, stack: ExitStack, layer: int) -> None:
        """Spare attention the rows that are first edited after it."""
        # A module cannot take no rows at all. What it makes of the spare one is dropped.
        given, rows = self._in_play[layer], max(1, self._attending[layer])
        if rows < given:
            attention: Any = parts_of(self.architecture.blocks[layer])[0]
            stack.enter_context(self._narrowed(attention, layer, given, rows))
        stack.enter_context(self.architecture.points["head"][layer].watch(self._join_heads))

    def _narrowed(
        self, module: nn.Module, layer: int, given: int, rows: int
    ) -> AbstractContextManager[Any]:
        """Cut everything that a module is called with from `given` rows down to the first few."""
        cut = partial(self._cut, layer, given, rows)

        def narrow(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            self._layer = layer
            return cut(args), {name: cut(value) for name, value in kwargs.items()}

        return module.register_forward_pre_hook(narrow, with_kwargs=True)

    def _cut(self, layer: int, given: int, rows: int, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(self._cut(layer, given, rows, part) for part in value)
        if not isinstance(value, Tensor) or value.ndim < 2 or len(value) != given:
            return value
        if value.shape == self.mask.shape:
            value = self._masks[self.architecture.windows[layer]].to(value.device)
        return _first(value, rows)

    def _join_heads(self, heads: Tensor) -> Tensor:
        computed = _first(heads, self._attending[self._layer])
        return self._join("heads", computed, self._in_play[self._layer])

    def _join_block(self, hidden: Tensor) -> Tensor:
        return self._join("residuals", hidden, self._in_play[self._layer + 1])

    def _join(self, name: str, computed: Tensor, rows: int) -> Tensor:
        """Make up `rows` rows: those that were computed, and for the others their twins' values."""
        if len(computed) == rows and not self._kept:
            return computed
        flat, length = computed.flatten(0, 1), self.tokens.shape[1]
        self._keep(name, flat)
        if len(computed) == rows:
            return computed
        table = self._twins.table(name, self._layer, flat)
        joining = _rows(table, self._twin_index[len(flat) : rows * length])
        return torch.cat([computed, joining.unflatten(0, (-1, length))])

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
        """Called by attention with the rows' own keys and values; returns all that they see."""
        layer = self._layer  # attention's own number is out of date once a block is removed
        rows, seen = len(keys), self.mask.shape[-1]
        # Side by side, the two take each operation once.
        sizes = [keys.shape[-1], values.shape[-1]]
        flat = torch.cat([keys.transpose(1, 2), values.transpose(1, 2)], dim=-1).flatten(0, 1)
        self._keep(KEYS_AND_VALUES, flat)
        if self._shared.offset:
            shared = self._shared.table(KEYS_AND_VALUES, layer, flat[:0])
            self._in_place.offer(*shared.split(sizes, dim=-1))
        table = self._context.table(KEYS_AND_VALUES, layer, flat)
        both = _rows(table, _first(self._key_index, rows * seen)).unflatten(0, (rows, seen))
        all_keys, all_values = both.transpose(1, 2).split(sizes, dim=-1)
        return all_keys.to(keys.dtype), all_values.to(values.dtype)

    def _keep(self, name: str, flat: Tensor) -> None:
        if self._kept and len(flat):
            index = self._kept_index
            # A row that is not yet in play has no state, and nothing reads what stands in for it.
            if self._kept[-1].place - self.first >= len(flat):
                index = index.clamp(max=len(flat) - 1)
            self._store.state[name, self._layer] = _rows(flat, index)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.to(table.device))


def _first(x: Tensor, count: int) -> Tensor:
    """Even a slice that takes everything costs the host an operation."""
    return x if len(x) == count else x[:count]
