"""`mk.attention`: read every head's pattern, and score it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Unpack

import numpy as np
import pandas as pd
from einops import rearrange

from mechkit.behavior.items import prepare
from mechkit.data.corpus import is_text_file, table_of_lines
from mechkit.data.spelling import Speller
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import Edits, HookedModel, as_edits, bind, load
from mechkit.hooks.request import Activation, Request, Write
from mechkit.hooks.sites import Layers
from mechkit.inspection.attention_result import Attention
from mechkit.inspection.head_scores import SCORES, score_sums
from mechkit.inspection.span_attention import SpanAttention
from mechkit.messages import MechkitError, check_seed
from mechkit.options import TextOptions
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.memory import free_memory
from mechkit.runtime.progress import progress

Run = tuple[tuple[int, ...], tuple[Write, ...]]  # a prompt's tokens, and the writes in force

WEIGHTS_AT_ONCE = 2**27  # a longer prompt's patterns are read in pieces
WEIGHTS_IN_A_STEP = 2**24  # where each piece goes on from the last, small ones cost no more


@dataclass(frozen=True)
class Piece:
    """One run's patterns for some `queries`, at a slice of the layers that were asked for."""

    run: int
    layers: slice
    queries: range


@verb("Looking inside")
def attention(
    model: HookedModel | str,
    prompts: TaskLike,
    *,
    layers: Layers = "all",
    spans: str | Sequence[str] | None = None,
    keep: int | None = None,
    edits: Edits = (),
    seed: int = 0,
    **options: Unpack[TextOptions],
) -> Attention:
    """Read each head's attention pattern, and score how much it looks like a known kind of head.

    Args:
        model: A model from `mk.load`, or its name.
        prompts: A `Task`, a table, a list, or a `.txt` file with a prompt on each line; "ioi";
            or "repeated" for repeated random tokens.
        layers: The layers whose heads are read.
        spans: Columns whose text marks a stretch of the prompt. Attention is then measured from
            each, and from the last token, to each other.
        keep: Keep the patterns of only so many of the first prompts. All are scored.
        edits: In force during the run.
        seed: Of a built-in task, and of the resampling.

    Notes:
        `duplicate` and `induction` average over tokens that have occurred before, and the other
        scores over every token but the first. Between spans, attention is summed over the key's
        tokens and averaged over the query's. A page holds as many prompts as fit in 8 MB.

    Example:
        >>> found = mk.attention(model, ["The cat sat on the mat"], layers=4)
        >>> found.get(0, 4)[11, 3].argmax().item()  # head 4.11 looks from token 3 to the one before
        2
    """
    if keep is not None and keep < 0:
        raise MechkitError(f"keep is a number of prompts, not {keep}.")
    task = Task.of(table_of_lines(prompts) if is_text_file(prompts) else prompts, options)
    task = task.changed(answer=None, verbalizer=None, **({"spans": spans} if spans else {}))
    task.check()
    model = load(model)
    task = task.drawn(model.tokenizer, check_seed(seed))
    edits = as_edits(edits, len(task.table), answers=False)
    chosen = [layer for _, layer in model.cells("pattern", layers)]
    items = prepare(model, task, at=[f"span:{name}" for name in task.spans], edits=edits)
    encoded = items.prompts
    kept, heads = encoded[:keep], len(model.head_columns("pattern"))
    runs = [(prompt.tokens, bind(model, edits, prompt, row)) for row, prompt in enumerate(encoded)]
    pieces = _pieces(model, runs, chosen)
    sizes = [len(chosen) * heads * len(prompt.tokens) ** 2 for prompt in kept]
    largest = heads * max(
        len(chosen[piece.layers]) * len(piece.queries) * len(runs[piece.run][0]) for piece in pieces
    )
    if (need := 4 * (sum(sizes) + 3 * largest)) > (free := free_memory()):
        raise MechkitError(
            f"These patterns need about {need / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} "
            "are free. Ask for some layers, or keep those of only a few prompts with keep=."
        )

    weights = np.empty(sum(sizes), np.float32)
    stores = [
        flat.reshape(len(chosen), heads, len(prompt.tokens), -1)
        for prompt, flat in zip(kept, np.split(weights, np.cumsum(sizes, dtype=int)), strict=False)
    ]
    sums, counts = np.zeros((2, len(chosen), heads, len(SCORES)))
    between = SpanAttention(encoded, task.spans, len(chosen), heads)
    with progress("Reading attention", len(pieces)) as advance:
        for piece, patterns in zip(pieces, _read(model, runs, chosen, pieces), strict=True):
            start, stop = piece.queries.start, piece.queries.stop
            more, queries = score_sums(patterns, runs[piece.run][0], start)
            sums[piece.layers] += more
            counts[piece.layers] += queries
            between.add(piece.run, piece.layers, start, patterns)
            if piece.run < len(kept):
                stores[piece.run][piece.layers, :, start:stop] = patterns
            advance(1)
    means = (sums / np.where(counts, counts, np.nan)).reshape(-1, len(SCORES))
    names = pd.DataFrame(product(chosen, range(heads)), columns=["layer", "head"])
    manifest = new_manifest(
        "attention",
        model=model.describe(),
        text=task.text,
        prompts=len(encoded),
        framing=items.prompter.describe(),
        edits=[edit.describe() for edit in edits],
    )
    spell = Speller(model.tokenizer)
    return Attention(
        table=names.join(pd.DataFrame(means, columns=list(SCORES))),
        manifest=manifest,
        tokens=[spell(prompt.tokens) for prompt in kept],
        weights=weights,
        spans=between.table(names, items.groups, seed),
    )


def read_patterns(
    model: HookedModel, runs: Sequence[Run], layers: Sequence[int]
) -> Iterator[np.ndarray]:
    """For each run, `[layer, head, query, key]`."""
    whole = [Piece(n, slice(None), range(len(tokens))) for n, (tokens, _) in enumerate(runs)]
    return _read(model, runs, layers, whole)


def _pieces(model: HookedModel, runs: Sequence[Run], layers: Sequence[int]) -> list[Piece]:
    """A long prompt is read a few queries at a time, or else run once for every few layers."""
    heads, pieces = len(model.head_columns("pattern")), list[Piece]()
    keys = max(len(tokens) for tokens, _ in runs)  # every pattern is read as wide as the longest
    for run, (tokens, writes) in enumerate(runs):
        queries, read = range(len(tokens)), Activation("pattern", tuple(layers), (0,))
        step = WEIGHTS_AT_ONCE // (heads * len(tokens) * keys)
        if step < len(layers) and model.can_resume(Request(tokens, writes, (read,))):
            step = max(1, WEIGHTS_IN_A_STEP // (len(layers) * heads * keys))
            pieces += [Piece(run, slice(None), queries[n : n + step]) for n in queries[::step]]
        else:
            firsts = range(0, len(layers), step := max(1, step))
            pieces += [Piece(run, slice(n, n + step), queries) for n in firsts]
    return pieces


def _read(
    model: HookedModel, runs: Sequence[Run], layers: Sequence[int], pieces: Sequence[Piece]
) -> Iterator[np.ndarray]:
    """For each piece, `[layer, head, query, key]`."""

    def request(piece: Piece) -> Request:
        read = Activation("pattern", tuple(layers[piece.layers]), tuple(piece.queries))
        return Request(*runs[piece.run], (read,))

    longest = max(len(tokens) for tokens, _ in runs)
    # An edit of the pattern was made for the usual width. Otherwise, no wider than need be.
    edited = any(write.site == "pattern" for _, writes in runs for write in writes)
    model.fit_patterns(longest, tight=not edited)
    heads = len(model.head_columns("pattern"))
    answers = model.run(map(request, pieces), remember=len(pieces) > len(runs))
    try:
        for piece, (rows,) in zip(pieces, answers, strict=True):
            if not (finite := rows.sum((1, 2)).isfinite()).all():
                layer = min(np.array(layers[piece.layers])[~finite.numpy()])
                raise MechkitError(
                    f"Row {piece.run + 1}: the model gave NaN or infinity in the attention of "
                    f"layer {layer}. Use float32 or bfloat16, or lower the strength of any edit."
                )
            patterns = rearrange(rows, "layer query (head key) -> layer head query key", head=heads)
            yield patterns[..., : len(runs[piece.run][0])].numpy()
    finally:
        model.fit_patterns(longest)
