"""Keys, values and residuals of tokens that are computed once and needed again."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from mechkit.hooks.engine.tree import Node, Remembered, Tree

KEYS_AND_VALUES = "keys and values"


@dataclass(eq=False)
class StateStore:
    """The state of some tokens: their keys and values, `heads` and `residuals`, by layer."""

    state: dict[tuple[str, int], Tensor] = field(default_factory=dict)


class Memory:
    """Unedited tokens that later calls may reuse. Past its limit it starts afresh."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.root = Remembered()
        self._stores: dict[StateStore, int] = {}

    def holds(self, tokens: Iterable[int], depth: int) -> bool:
        """Whether the first `depth` layers of all these tokens are here."""
        known: Remembered | None = self.root
        return all(
            (known := known and known.children.get(t)) and known.depth >= depth for t in tokens
        )

    def add(self, tree: Tree, nodes: Iterable[Node], limit: int) -> None:
        """Remember `nodes`, each of which comes after its parent."""
        for node in nodes:
            assert node.parent and node.parent.remembered
            known = node.parent.remembered.children.setdefault(node.token, Remembered())
            node.remembered = known
            if known.depth < tree.depth:
                known.store, known.index, known.depth = node.store, node.index, tree.depth
                self._stores[node.store] = len(node.store.state[KEYS_AND_VALUES, 0])
        if sum(self._stores.values()) > limit:
            self.clear()
