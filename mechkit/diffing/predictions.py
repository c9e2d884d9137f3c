"""Two models' predictions on the same tokens. Logits are made a few at a time, and never kept."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.data.corpus import Window
from mechkit.data.spelling import Speller
from mechkit.hooks import HookedModel
from mechkit.hooks.request import Activation, Request, Write
from mechkit.messages import MechkitError
from mechkit.runtime.progress import progress

LOGITS_AT_ONCE = 2**24
ROWS_IN_A_CACHE = 4  # of both models' logits, which a processor's cache holds
WINDOWS_AT_ONCE = 64

Residuals = Float[Tensor, "token width"]


def fresh(window: Window) -> tuple[int, ...]:
    """The positions that are a window's own, and not only its context."""
    return tuple(range(window.fresh, len(window.tokens)))


def finals(
    model: HookedModel, windows: Sequence[Window], writes: Iterable[tuple[Write, ...]] | None = None
) -> Residuals:
    """The last layer's residual at the windows' own tokens, end to end."""
    requests = (
        Request(
            window.tokens, own, (Activation("resid_post", (model.n_layers - 1,), fresh(window)),)
        )
        for window, own in zip(windows, writes or [()] * len(windows), strict=True)
    )
    return torch.cat([x[0] for (x,) in model.run(requests)])


def divergences(
    tuned: HookedModel, theirs: Residuals, base: HookedModel, several: Sequence[Residuals]
) -> Float[np.ndarray, "run token"]:
    """KL(tuned || base) at each token, for several runs of the base."""
    found: list[list[Tensor]] = [[] for _ in several]
    for some in _slices(base, len(theirs)):
        wanted = tuned.lens(theirs[some]).log_softmax(-1)
        chances = wanted.exp()
        for parts, ours in zip(found, several, strict=True):
            parts.append(_kl(chances, wanted, base.lens(ours[some]).log_softmax(-1)))
    return torch.stack([torch.cat(parts) for parts in found]).double().numpy()


def token_table(
    base: HookedModel, tuned: HookedModel, windows: Iterator[Window]
) -> tuple[pd.DataFrame, list[Window]]:
    """A row for each token, in the corpus's order; and the windows, whose number it has."""
    spell, tables, kept = Speller(base.tokenizer), [], list[Window]()
    with progress("Comparing", None) as advance:
        while some := list(islice(windows, WINDOWS_AT_ONCE)):
            places = [
                (number, window.row, window.start + offset, token)
                for number, window in enumerate(some, len(kept))
                for offset, token in enumerate(spell(window.tokens)[window.fresh :])
            ]
            table = pd.DataFrame(places, columns=["window", "row", "position", "token"])
            tables.append(table.assign(**_compared(base, tuned, some, spell)))
            kept += some
            advance(len(some))
    if not tables:
        raise MechkitError("There are no texts. Give some on which to compare the models.")
    table = pd.concat(tables, ignore_index=True)
    if table["kl"].isna().any():
        row = table["row"][table["kl"].isna()].iloc[0] + 1
        raise MechkitError(f"A model gives NaN on row {row}. Use float32 or bfloat16.")
    return table, kept


def _compared(
    base: HookedModel, tuned: HookedModel, windows: Sequence[Window], spell: Speller
) -> dict[str, object]:
    ours, theirs = finals(base, windows), finals(tuned, windows)
    # Made at the outset: small arrays that outlive large ones would keep those from being reused.
    kl, chances = torch.empty(len(ours), device="cpu"), torch.empty(2, len(ours), device="cpu")
    ids = np.empty((2, len(ours)), np.int64)
    for some in _slices(base, len(ours)):
        both = base.lens(ours[some]), tuned.lens(theirs[some])
        for first in range(0, len(both[0]), ROWS_IN_A_CACHE):
            old, new = (logits[first : first + ROWS_IN_A_CACHE].log_softmax(-1) for logits in both)
            rows = slice(some.start + first, some.start + first + len(old))
            for side, log_probs in enumerate((old, new)):
                ids[side, rows] = log_probs.numpy().argmax(-1)
                chances[side, rows] = log_probs.amax(-1).exp()
            kl[rows] = _kl(new.exp(), new, old)
    columns: dict[str, object] = {"kl": kl.numpy()}
    for side, name in enumerate(("base", "tuned")):
        columns[name] = [spell([token])[0] for token in ids[side].tolist()]
        columns[f"{name}_probability"] = chances[side].numpy()
    return columns


def _kl(chances: Tensor, log_probs: Tensor, other: Tensor) -> Tensor:
    return torch.linalg.vecdot(chances, log_probs - other).clamp(min=0)


def _slices(model: HookedModel, count: int) -> Iterator[slice]:
    size = max(1, LOGITS_AT_ONCE // len(model.tokenizer))
    return (slice(first, first + size) for first in range(0, count, size))
