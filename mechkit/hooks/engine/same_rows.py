"""While replies are generated, rows whose tokens agree so far are alike below the first edit.

That is the usual case among placebos, and early on among samples. There a block's MLP and its
query and output projections see each distinct row once. Every row keeps its own keys and values.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.wiring import map_first, modules_of, swapped
from mechkit.hooks.request import Activation, Request

MOST_DISTINCT = 0.85  # of the rows. With more, gathering them costs what it saves.


class SameRows:
    def __init__(
        self, architecture: Architecture, requests: Sequence[Request], read: Activation | None
    ) -> None:
        self._numbers = dict(enumerate(numbered(request.tokens for request in requests)))
        edited = (w.layer + (w.site == "resid_post") for r in requests for w in r.writes)
        # A GPU waits for operations and not for arithmetic, and this adds operations.
        suits = architecture.device.type == "cpu" and architecture.packable
        depth = min(edited, default=architecture.n_layers) if suits else 0
        hooked = {layer for r in requests for w in r.writes for _, layer in w.reads}
        hooked.update(read.layers if read else ())
        below = (architecture.positionwise(layer, layer in hooked) for layer in range(depth))
        # In a model that ties layers, a part may run again above the edit.
        self._parts = set().union(*below).difference(*map(modules_of, architecture.blocks[depth:]))

    @contextmanager
    def once_each(self, tokens: dict[int, int]) -> Iterator[None]:
        """For one step, given the token of each row of the batch, in their order."""
        numbers = numbered((self._numbers[row], token) for row, token in tokens.items())
        self._numbers = dict(zip(tokens, numbers, strict=True))
        leaders = np.unique(numbers, return_index=True)[1]
        with ExitStack() as stack:
            if len(leaders) <= MOST_DISTINCT * len(numbers):
                indices = torch.from_numpy(leaders), torch.tensor(numbers, device="cpu")
                for part in self._parts:
                    stack.enter_context(swapped(part, partial(_once, part.forward, *indices)))
            yield


def numbered(keys: Iterable[Hashable]) -> list[int]:
    """Equal keys get one number. They count from 0, in the order of their first use."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _once(
    forward: Callable[..., Any], leaders: Tensor, numbers: Tensor, x: Tensor, *args: Any, **kw: Any
) -> Any:
    found = forward(x.index_select(0, leaders.to(x.device)), *args, **kw)
    return map_first(lambda y: y.index_select(0, numbers.to(y.device)), found)
