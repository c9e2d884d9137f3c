"""`mk.attention`: read every head's pattern, and score it."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Unpack

import numpy as np
import pandas as pd
from einops import rearrange

from mechkit.data import Framing, Prompter, TableLike, row_texts
from mechkit.data.corpus import text_column
from mechkit.data.keywords import FRAMING, spelled_out
from mechkit.data.spelling import Speller
from mechkit.data.tasks import read_task
from mechkit.hooks import Edits, HookedModel, as_edits, bind, check_edits, edit_positions, load
from mechkit.hooks.engine.room import free_memory
from mechkit.hooks.request import Activation, Request, Write
from mechkit.hooks.sites import Layers
from mechkit.inspection.head_scores import SCORES, score_sums
from mechkit.inspection.patterns import Attention
from mechkit.messages import MechkitError, check_seed, progress
from mechkit.results import new_manifest


@spelled_out(FRAMING)
def attention(
    model: HookedModel | str,
    prompts: TableLike,
    *,
    text: str | None = None,
    layers: Layers = "all",
    keep: int | None = None,
    edits: Edits = (),
    seed: int = 0,
    **framing: Unpack[Framing],
) -> Attention:
    """Read each head's attention pattern, and score how much it looks like a known kind of head.

    Args:
        model: A model from `mk.load`, or its name.
        prompts: A table or a list of prompts; or "ioi", or "repeated" for repeated random tokens.
        text: A column or a template. By default `prompt`, `text` or `clean`.
        layers: The layers whose heads are read.
        keep: Keep the patterns of only so many of the first prompts. All are scored.
        edits: In force during the run.
        seed: Of a built-in task.
        framing: How a row becomes a prompt: system, prefix, chat, bos and so on, as in `mk.score`.

    Example:
        >>> found = mk.attention(model, ["The cat sat on the mat"], layers=4)
        >>> found.get(0, 4)[11, 3].argmax().item()  # head 4.11 looks from token 3 to the one before
        2
    """
    model = load(model)
    table = read_task(prompts, model.tokenizer, check_seed(seed))
    contents = row_texts(table, text := text_column(table, text))
    check_edits(model, edits := as_edits(edits, len(table), answers=False))
    chosen = [layer for _, layer in model.cells("pattern", layers)]
    prompter = Prompter(model.tokenizer, **framing)
    encoded = prompter.encode_rows(table, contents, at=edit_positions(edits))
    model.check_fits(encoded)
    if keep is not None and keep < 0:
        raise MechkitError(f"keep is a number of prompts, not {keep}.")
    kept, heads = encoded[:keep], len(model.head_columns("pattern"))
    sizes = len(chosen) * heads * np.array([len(prompt.tokens) for prompt in encoded]) ** 2
    if (need := 4 * (sizes[:keep].sum() + 3 * sizes.max())) > (free := free_memory()):
        raise MechkitError(
            f"These patterns need about {need / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} "
            "are free. Ask for some layers, or keep those of only a few prompts with keep=."
        )

    runs = [(own.tokens, bind(model, edits, own, row)) for row, own in enumerate(encoded)]
    weights, ends = np.empty(sizes[:keep].sum(), np.float32), sizes.cumsum()
    sums, counts = np.zeros((len(chosen), heads, len(SCORES))), np.zeros(len(SCORES))
    with progress("Reading attention", len(runs)) as advance:
        for row, own in enumerate(read_patterns(model, runs, chosen)):
            more, queries = score_sums(own, encoded[row].tokens)
            sums, counts = sums + more, counts + queries
            if row < len(kept):
                weights[ends[row] - sizes[row] : ends[row]] = own.ravel()
            advance(1)
    means = (sums / np.where(counts, counts, np.nan)).reshape(-1, len(SCORES))
    names = pd.DataFrame(product(chosen, range(heads)), columns=["layer", "head"])
    manifest = new_manifest(
        "attention",
        model=model.describe(),
        text=text,
        prompts=len(encoded),
        framing=prompter.describe(),
        edits=[edit.describe() for edit in edits],
        seed=seed,
    )
    spell = Speller(model.tokenizer)
    return Attention(
        table=names.join(pd.DataFrame(means, columns=list(SCORES))),
        manifest=manifest,
        tokens=[spell(prompt.tokens) for prompt in kept],
        weights=weights,
    )


def read_patterns(
    model: HookedModel,
    runs: Sequence[tuple[tuple[int, ...], tuple[Write, ...]]],
    layers: Sequence[int],
) -> Iterator[np.ndarray]:
    """For each run's tokens and writes, `[layer, head, query, key]`."""
    longest = max(len(tokens) for tokens, _ in runs)
    # An edit of the pattern was made for the usual width. Otherwise, no wider than need be.
    model.fit_patterns(longest, tight=not any(w.site == "pattern" for _, own in runs for w in own))
    requests = (
        Request(tokens, writes, (Activation("pattern", tuple(layers), tuple(range(len(tokens)))),))
        for tokens, writes in runs
    )
    shape, heads = (
        "layer query (head key) -> layer head query key",
        len(model.head_columns("pattern")),
    )
    try:
        for (rows,) in model.run(requests):
            yield rearrange(rows, shape, head=heads)[..., : rows.shape[1]].numpy()
    finally:
        model.fit_patterns(longest)
