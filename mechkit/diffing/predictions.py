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
    ours, theirs, parts = finals(base, windows), finals(tuned, windows), []
    for some in _slices(base, len(ours)):
        both = (
            model.lens(x[some]).split(ROWS_IN_A_CACHE)
            for model, x in ((base, ours), (tuned, theirs))
        )
        for old, new in (
            (a.log_softmax(-1), b.log_softmax(-1)) for a, b in zip(*both, strict=True)
        ):
            parts.append((_kl(new.exp(), new, old), *_likeliest(old), *_likeliest(new)))
    kl, *tops = (np.concatenate(column) for column in zip(*parts, strict=True))
    columns: dict[str, object] = {"kl": kl}
    for name, (ids, chances) in (("base", tops[:2]), ("tuned", tops[2:])):
        columns |= {
            name: [spell([token])[0] for token in ids.tolist()],
            f"{name}_probability": chances,
        }
    return columns


def _likeliest(log_probs: Tensor) -> tuple[np.ndarray, np.ndarray]:
    values = log_probs.numpy()
    ids = values.argmax(-1)
    return ids, np.exp(values[range(len(ids)), ids])


def _kl(chances: Tensor, log_probs: Tensor, other: Tensor) -> Tensor:
    return torch.linalg.vecdot(chances, log_probs - other).clamp(min=0)


def _slices(model: HookedModel, count: int) -> Iterator[slice]:
    size = max(1, LOGITS_AT_ONCE // len(model.tokenizer))
    return (slice(first, first + size) for first in range(0, count, size))
