"""`geometry.fit_lens`: the Jacobian lens (Gurnee et al. 2026).

A layer's matrix is the Jacobian of the last residual, summed over this and later positions, by that
layer's residual; averaged over positions, and then over texts. One backward pass gives one row of
it for every layer at once, so a text costs as many as the model is wide.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from mechkit.data import Prompter
from mechkit.data.corpus import stream_texts, window_size, windows
from mechkit.data.ids import token_id
from mechkit.data.task import corpus_of
from mechkit.geometry.fitted_lens import FittedLens
from mechkit.messages import MechkitError, counted, notice
from mechkit.options import Framing
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.memory import free_memory
from mechkit.runtime.shards import run_shards

if TYPE_CHECKING:
    from mechkit.hooks import HookedModel

ROWS_IN_A_SHARD = 64  # of the matrix, which share a forward pass
SHARDS = 16  # at least, where the texts allow

Text = tuple[int, ...]


@verb("Looking inside")
def fit_lens(
    model: Any,
    texts: Any,
    *,
    layers: Any = "all",
    tokens: str | int | Sequence[str | int] = (),
    text: str | None = None,
    limit: int = 100,
    max_tokens: int = 128,
    skip: int = 16,
    checkpoint: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **framing: Unpack[Framing],
) -> FittedLens:
    """Fit a Jacobian lens: how each layer's residual moves the last one's, on average.

    Args:
        texts: Ordinary text: a table, a list, a `.txt` file with a text on each line, or a stream.
        tokens: Fit only these tokens' directions, at one backward pass a text for each.
        limit: Read only so many texts.
        max_tokens: Each text is cut to this length.
        skip: So many tokens at a text's start are left out, as is its last.

    Notes:
        Late layers agree between halves because each is near the identity, so `beyond_logit_lens`
        takes that away first. The lens is refused on other weights, under an adapter, and on
        weights that TransformerLens has processed.

    Example:
        >>> from mechkit import geometry
        >>> texts = ["We went to the shop", "It rained all day"]
        >>> fitted = geometry.fit_lens(model, texts, layers=10, tokens=[" Paris"], skip=1)
        >>> fitted.direction(" Paris", 10).vector.shape
        (768,)
    """
    from mechkit.hooks import linear, load
    from mechkit.hooks.workers import model_checkpoint, model_pool

    if limit < 1 or not 0 <= skip < max_tokens - 1:
        raise MechkitError("Give a limit of 1 or more, and a skip from 0 to under max_tokens - 1.")
    model = load(model)
    chosen = [n for _, n in model.cells("resid_post", layers) if n < model.n_layers - 1]
    if not chosen:
        raise MechkitError("The last layer needs no lens. Name an earlier one.")
    named = [tokens] if isinstance(tokens, str | int) else tokens
    ids = list(dict.fromkeys(token_id(model.tokenizer, token) for token in named))
    with model.weights() as architecture:
        rows = (
            linear.readouts(architecture, ids).numpy()
            if ids
            else np.eye(model.width, dtype=np.float32)
        )
    if (need := 4 * 5 * len(chosen) * rows.size) > (free := free_memory()):
        raise MechkitError(
            f"This fit needs about {need / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} are "
            "free. Name some layers, or some tokens."
        )
    texts, text, framing = corpus_of(texts, text, framing, model.tokenizer)
    prompter = Prompter(model.tokenizer, **framing)
    cut = windows(
        islice(stream_texts(texts, text)[0], limit),
        prompter,
        window_size(min(max_tokens, model.context or max_tokens), model.context),
    )
    used = _long_enough([window.tokens for window in cut if not window.start], skip)

    blocks = [slice(n, n + ROWS_IN_A_SHARD) for n in range(0, len(rows), ROWS_IN_A_SHARD)]
    distinct = list(dict.fromkeys(used))  # copies of a text share a half
    count = min(len(distinct), 2 * max(1, SHARDS // 2 // len(blocks)))
    parts = [[one for one in used if distinct.index(one) % count == n] for n in range(count)]
    shards = list(product(parts, blocks))
    identity = {"texts": used, "settings": [chosen, ids, skip]}
    saved = (
        model_checkpoint(checkpoint, model, (), np.zeros((1, 1)), **identity)
        if checkpoint
        else None
    )
    with model_pool(model, workers=workers, scheduler=scheduler) as pool:
        answers = run_shards(
            partial(_summed, chosen, skip),
            shards,
            label="Fitting the lens",
            sizes=[len(some) * len(rows[block]) for some, block in shards],
            pool=pool,
            checkpoint=saved,
            send=lambda shard: (shard[0], rows[shard[1]]),
        )
    halves = np.zeros((2, len(chosen), *rows.shape), np.float32)
    for (part, block), answer in zip(product(range(count), blocks), answers, strict=True):
        halves[part % 2, :, block] += answer["sums"]
    if not np.isfinite(halves).all():
        raise MechkitError("The gradients hold NaN or infinity. Use float32 or bfloat16.")
    matrices, table = halves.sum(0) / len(used), pd.DataFrame({"layer": chosen})
    if count > 1:
        one, other = (halves[n] / sum(map(len, parts[n::2])) for n in (0, 1))
        table["agreement"] = list(map(_cosine, one, other))
        table["beyond_logit_lens"] = [
            _cosine(a - rows, b - rows) for a, b in zip(one, other, strict=True)
        ]
    return FittedLens(
        table=table.assign(norm=list(map(np.linalg.norm, matrices))),
        manifest=new_manifest(
            "fit_lens", model=model.describe(), texts=len(used), framing=prompter.describe()
        ),
        method="jacobian",
        matrices=matrices,
        depth=model.n_layers,
        model=model.describe(),
        ids=ids or None,
        _model=model,
    )


def _long_enough(texts: list[Text], skip: int) -> list[Text]:
    kept = [text for text in texts if len(text) > skip + 1]
    if not kept:
        raise MechkitError(
            f"No text has more than {skip + 1} tokens, and the first {skip} and the last are left "
            "out. Give longer texts, or lower skip."
        )
    if short := len(texts) - len(kept):
        notice(f"{counted(short, 'text')} of {skip + 1} tokens or fewer had no part in the lens.")
    return kept


def _summed(
    layers: list[int], skip: int, model: "HookedModel", shard: tuple[list[Text], np.ndarray]
) -> dict[str, np.ndarray]:
    """`[layer, row, width]`: some rows times each layer's Jacobian, summed over texts."""
    import torch

    from mechkit.hooks.request import Activation, Request, Shift, Write

    texts, rows = shard[0], torch.from_numpy(shard[1])
    # A shift at all positions has the sum of their gradients, and the mean read divides that.
    shift, requests = Shift(torch.zeros(model.width, device="cpu")), []
    for tokens in texts:
        positions = tuple(range(skip, len(tokens) - 1))
        writes = tuple(Write("resid_post", layer, positions, shift) for layer in layers)
        read = Activation("resid_post", (model.n_layers - 1,), positions, mean=True)
        requests.append(Request(tokens, writes, (read,)))
    found = model.gradient(requests, lambda _, answers: rows @ answers[0][0, 0])
    total: Any = sum(torch.stack(by_layer) for by_layer in found)
    return {"sums": total.numpy()}


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or np.nan))
