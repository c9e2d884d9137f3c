"""In the last block that is run, a token that nothing reads only offers its key and its value.

Its query, its attention, the output projection and the MLP are skipped, and zeros stand in.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.attention import Fused
from mechkit.hooks.backends.names import parts_of
from mechkit.hooks.backends.wiring import map_first, swapped

MOST_QUERIES = 64  # in a row. Each needs a line of mask, which causal attention does without.


@contextmanager
def only_for(
    architecture: Architecture, layer: int, read: np.ndarray, shape: torch.Size, *, neurons: bool
) -> Iterator[None]:
    """`read` numbers the tokens that are needed of a batch `[row, token]`, in rising order."""
    read = read if len(read) else np.zeros(1, dtype=np.int64)  # a module cannot take none at all
    some = torch.from_numpy(read).to(architecture.device)
    forwards: dict[nn.Module, Callable[..., Any]] = {
        part: partial(_for_some, part.forward, some)
        for part in architecture.positionwise(layer, neurons)
    }
    if fused := architecture.fused_projection(layer):
        forwards[fused[0].module] = partial(_queries_for_some, fused, some)
    attention, columns = parts_of(architecture.blocks[layer])[0], _by_row(read, shape)
    if (
        attention
        and layer in architecture.layer_widths.get("head", ())
        and columns.shape[1] <= MOST_QUERIES
    ):
        few = _FewQueries(columns.to(architecture.device), shape)
        forwards[attention] = partial(few.during, attention.forward)
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(swapped(module, forward))
        yield


def _for_some(forward: Callable[..., Any], some: Tensor, x: Tensor, *args: Any, **kw: Any) -> Any:
    def spread(found: Tensor) -> Tensor:
        full = found.new_zeros(x.shape[:-1].numel(), found.shape[-1])
        full[some.to(found.device)] = found.flatten(0, -2)  # Llama 4's experts return it flat
        return full if found.ndim == 2 else full.unflatten(0, x.shape[:-1])

    return map_first(spread, forward(x.flatten(0, -2)[some.to(x.device)][None], *args, **kw))


def _queries_for_some(fused: list[Fused], some: Tensor, x: Tensor) -> Tensor:
    queries, keys, values = (partial(_part, point) for point in fused)
    parts = _for_some(queries, some, x), keys(x), values(x)
    return fused[0].join(parts)


def _part(point: Fused, x: Tensor) -> Tensor:
    """One of q, k and v, from its share of the weights."""
    module: Any = point.module
    by_column = module.weight.T if isinstance(module, nn.Linear) else module.weight
    bias = None if module.bias is None else point.pick(module.bias)
    # oneDNN takes only a weight with no gaps in it.
    return linear(x, point.pick(by_column).clone().T, bias)


def _by_row(read: np.ndarray, shape: torch.Size) -> Int[Tensor, "row query"]:
    """Where in each row its read tokens are. A row with fewer is filled up with its first token."""
    row, column = np.divmod(read, shape[1])
    nth = np.arange(len(read)) - row.searchsorted(row)
    columns = np.zeros((shape[0], nth.max() + 1), dtype=np.int64)
    columns[row, nth] = column
    return torch.from_numpy(columns)


class _FewQueries(TorchFunctionMode):
    """Lets only some queries of each row attend, where attention calls torch's kernel."""

    def __init__(self, columns: Int[Tensor, "row query"], shape: torch.Size) -> None:
        super().__init__()
        self._columns, self._shape = columns, shape

    def during(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        usual = func is scaled_dot_product_attention and len(args) == 3
        if not usual or args[0].shape[::2] != self._shape:
            return func(*args, **kwargs or {})
        queries, keys, values = args  # each [row, head, token, size]
        columns, options = self._columns.to(queries.device), dict(kwargs or {})
        rows = torch.arange(len(columns), device=columns.device)[:, None]

        def few(x: Tensor) -> Tensor:
            return x.expand(len(rows), -1, self._shape[1], -1)[rows, :, columns].transpose(1, 2)

        if options.pop("is_causal", False):
            positions = torch.arange(keys.shape[2], device=columns.device)
            options["attn_mask"] = positions <= columns[:, None, :, None]
        elif options.get("attn_mask") is not None:
            options["attn_mask"] = few(options["attn_mask"])
        found = func(few(queries), keys, values, **options).transpose(1, 2)
        full = found.new_zeros(*self._shape, *found.shape[2:])
        full[rows, columns] = found
        return full.transpose(1, 2)
