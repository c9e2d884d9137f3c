"""A chunk of jobs as a tree of tokens, laid out in rows. No tensors here.

A node is one token in one context, so whatever jobs share is one node. An edit begins a branch.
Below the edit's layer each node of the branch equals its *twin*, the same token in the unedited
run, so the branch joins the forward pass only at that layer, from its twins' residuals. If the
edit comes after that layer's attention, the branch takes its twins' head outputs too.

Nodes are sorted by that layer and then depth first, and cut into rows of equal length wherever the
cut falls, so nothing is padded. A row attends to itself and to its nodes' other ancestors, which
lie in earlier rows, in earlier batches, or in the memory of an earlier call.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from math import ceil, sqrt
from typing import Any

from mechkit.hooks.engine.planner import Job

# Fetching one key for a row costs about as much as this many queries attending to it.
GATHER_COST = 32


@dataclass(slots=True, eq=False)
class Remembered:
    """An unedited token whose state outlives the call that computed it."""

    store: Any = None  # where the state is: a `StateStore`, and an index on it
    index: int = 0
    depth: int = 0
    children: dict[int, "Remembered"] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Node:
    token: int
    position: int
    parent: "Node | None"
    first_layer: float = 0
    twin: "Node | None" = None
    remembered: Remembered | None = None
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    store: Any = None  # set once its state is stored
    index: int = 0
    read: bool = False
    keep: bool = False  # a later batch or call needs its state
    place: int = -1  # its rank in the order of computation; -1 if it need not be computed
    enter: int = 0  # depth first, its descendants are numbered from `enter` up to `leave`
    leave: int = 0


@dataclass(frozen=True)
class Row:
    nodes: list[Node]
    context: list[Node]  # the nodes' ancestors outside the row

    @property
    def first_layer(self) -> float:
        return self.nodes[0].first_layer


class Tree:
    """The nodes of a chunk; `paths[j][p]` is the node of job j's token p."""

    def __init__(self, jobs: Sequence[Job], memory: Remembered, *, remember: bool) -> None:
        self.depth = max(job.depth for job in jobs)
        self.root = Node(0, -1, None, remembered=memory)
        self._unedited: dict[tuple[int, ...], list[Node]] = defaultdict(list)
        # Twins cost one unedited run, so they must save more layers than that, or be asked for too.
        saved: dict[tuple[int, ...], float] = defaultdict(float)
        for job in jobs:
            saved[job.tokens] += job.first_layer if job.writes else self.depth
        self.paths = [self._add(job, remember or saved[job.tokens] > self.depth) for job in jobs]
        due = [node for node in self._number() if node.store is None or node.read]
        self.order = sorted(due, key=lambda node: node.first_layer)
        for place, node in enumerate(self.order):
            node.place = place

    @property
    def work(self) -> float:
        """Tokens times the layers that each goes through."""
        return sum(self.depth - node.first_layer for node in self.order)

    def trunk(self) -> list[Node]:
        """The unedited tokens that every job begins with, such as a system prompt."""
        nodes = [self.root]
        while len(below := nodes[-1].children) == 1 and isinstance(key := next(iter(below)), int):
            nodes.append(below[key])
        return nodes[1:]

    def unread_trunk(self) -> list[Node]:
        """The part of the trunk that comes before anything is read or edited."""
        return list(takewhile(lambda node: not node.read, self.trunk()))

    def unedited(self) -> list[Node]:
        """Every unedited node, each after its parent."""
        return list(dict.fromkeys(node for path in self._unedited.values() for node in path))

    def batches(self, batch_tokens: int, shared: int = 0) -> tuple[int, list[list[Row]]]:
        """The length of a row, and the rows of each forward pass. Marks what must be kept.

        The first `shared` tokens, which are stored already, are left out of every context.
        """
        even = ceil(len(self.order) / ceil(len(self.order) / batch_tokens))
        # Even the self-check's small batches get two rows, which may join at different layers.
        longest = min(self._best_row_length(shared), ceil(batch_tokens / 2))
        length = ceil(even / ceil(even / longest))
        batches: list[list[Row]] = [[]]
        widest = 0
        for first in range(0, len(self.order), length):
            nodes = self.order[first : first + length]
            row = Row(nodes, _ancestors_outside(nodes, shared))
            widest = max(widest, len(row.context))
            rows = len(batches[-1])
            if rows and (rows * length >= even or (rows + 1) * widest > 32 * batch_tokens):
                batches.append([])
                widest = len(row.context)
            batches[-1].append(row)
            begins = batches[-1][0].nodes[0].place
            for node in (*row.context, *(node.twin for node in nodes if node.twin)):
                node.keep |= node.store is None and node.place < begins
        return length, batches

    def _add(self, job: Job, resume: bool) -> list[Node]:
        first_layer = job.first_layer if resume else 0
        unedited = self._grow(job.tokens, len(job.tokens) if first_layer else job.first_edit)
        path = unedited[: job.first_edit]
        writes: dict[int, tuple[Hashable, ...]] = defaultdict(tuple)
        for write in job.writes:
            effect = write.effect
            for position in write.positions:
                writes[position] += (effect,)
        node = path[-1] if path else self.root
        for position in range(job.first_edit, len(job.tokens)):
            token = job.tokens[position]
            key = (token, first_layer, writes[position])
            if key not in node.children:
                twin = unedited[position] if first_layer else None
                node.children[key] = Node(token, position, node, first_layer, twin)
            path.append(node := node.children[key])
        for read in job.request.reads:
            for position in read.positions:
                path[position].read = True
        return path

    def _grow(self, tokens: tuple[int, ...], length: int) -> list[Node]:
        """The unedited nodes of `tokens`, at least `length` of them."""
        path = self._unedited[tokens]
        node = path[-1] if path else self.root
        for token in tokens[len(path) : length]:
            child = node.children.get(token)
            if child is None:
                child = node.children[token] = Node(token, node.position + 1, node)
                known = child.remembered = node.remembered and node.remembered.children.get(token)
                if known and known.depth >= self.depth:
                    child.store, child.index = known.store, known.index
            path.append(node := child)
        return path

    def _number(self) -> list[Node]:
        nodes: list[Node] = []
        stack = list(reversed(self.root.children.values()))
        while stack:
            node = stack.pop()
            node.enter, node.leave = len(nodes), len(nodes) + 1
            nodes.append(node)
            stack.extend(reversed(node.children.values()))
        for node in reversed(nodes):
            if node.parent:
                node.parent.leave = max(node.parent.leave, node.leave)
        return nodes

    def _best_row_length(self, shared: int) -> int:
        """Short rows fetch a context for few queries; long rows attend to much that is masked."""
        groups = groupby(self.order, key=lambda node: node.first_layer)
        outside = sum(len(_ancestors_outside(list(nodes), shared)) for _, nodes in groups)
        context = sum(node.position - shared for node in self.order) / len(self.order)
        return ceil(sqrt(GATHER_COST * (context + GATHER_COST) / (1 + outside / len(self.order))))

    def release(self) -> None:
        """Break the cycles between parents and children, so stored state is freed at once."""
        stack = [self.root]
        while stack:
            node = stack.pop()
            stack.extend(node.children.values())
            node.children = {}


def _ancestors_outside(nodes: Sequence[Node], shared: int) -> list[Node]:
    seen = set(nodes)
    found = []
    for node in nodes:
        above = node.parent
        while above and above.position >= shared and above not in seen:
            seen.add(above)
            found.append(above)
            above = above.parent
    return found
