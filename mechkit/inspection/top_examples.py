"""`mk.top_examples`: what a neuron, a head or a direction responds to."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mechkit.data.corpus import stream_texts, window_size, windows
from mechkit.data.spelling import Speller
from mechkit.data.task import corpus_of
from mechkit.hooks import HookedModel, load
from mechkit.hooks.sites import Layers
from mechkit.inspection import readers
from mechkit.inspection.promotion import promoted_tokens
from mechkit.inspection.tallies import BEFORE, Batch, Examples, Histogram, Read, Sample
from mechkit.inspection.top_examples_result import Contexts, TopExamples
from mechkit.messages import MechkitError, check_seed
from mechkit.options import InheritedFraming
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress
from mechkit.sae.dictionary import Dictionary

QUANTILES, AT_EACH = (0.99, 0.9, 0.5), 2
MOST_EXAMPLES = 1_000_000
FLOATS_AT_ONCE = 2**23


@verb("Looking inside")
def top_examples(
    model: HookedModel | str,
    texts: Any,
    *,
    site: str | Dictionary = "neuron",
    layer: int | None = None,
    units: Layers = "all",
    direction: Any = None,
    k: int = 10,
    text: str | None = None,
    limit: int | None = None,
    window: int | None = None,
    first: bool = False,
    promotes: int = 8,
    seed: int = 0,
    **framing: Unpack[InheritedFraming],
) -> TopExamples:
    """Find the `k` tokens of a corpus on which each neuron or other unit is largest.

    The corpus is read in constant memory.

    Args:
        model: A model from `mk.load`, or its name.
        texts: A `Task`, a table, a list, a `.txt` file with a text on each line, or a stream of
            rows; "ioi"; or "repeated".
        site: The units' site, or a dictionary. At "head" the units are heads, and the value is the
            norm of a head's output.
        layer: The units' layer.
        units: Which neurons, dimensions, heads or features.
        direction: A direction or a probe, in place of those three.
        k: How many examples are kept for each unit.
        limit: Read only so many texts.
        window: The most tokens that are read together: by default the context, up to 1,024.
        first: Count each text's first token too. Its norm is often far above the others'.
        promotes: How many tokens to list whose logits each unit raises, and lowers, directly.
        seed: Of the sample from which the examples at lower quantiles come.

    Notes:
        A longer text is read in windows, each of which begins with an eighth of a window from
        before it, so a token there has less context than in the whole text. `lower` has examples at
        the 99th, 90th and 50th percentiles of a sample of 4,096 tokens, and `counts` and `edges` a
        histogram of every token. A head's `promoted` tokens are those of its top example. A figure
        shows two units, and a page 24.

        A row with no text is passed over, unless it fills a column that no row with a text does:
        that is how a text under another key looks.

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> found = mk.top_examples(model, ["It was bad", "It was good"], direction=up, k=1)
        >>> found.table["token"].tolist()
        [' good']
    """
    if k < 1 or promotes < 0 or (limit is not None and limit < 1):
        raise MechkitError("Give a k and a limit of 1 or more, and promotes of 0 or more.")
    if direction is not None and (layer is not None or site != "neuron" or str(units) != "all"):
        raise MechkitError("A direction knows its own place. Leave out site, layer and units.")
    model = load(model)
    texts, text, framing = corpus_of(texts, text, framing, model.tokenizer)
    stream, rows = stream_texts(texts, text)
    if direction is None:
        reader = readers.of_units(model, site, layer, units)
    else:
        reader = readers.of_source(model, direction)
    if k * len(reader.units) > MOST_EXAMPLES:
        raise MechkitError(f"At most {MOST_EXAMPLES:,} examples are kept. Lower k, or name units.")
    stream, prompter = reader.framed(model, stream, framing)
    cut = windows(islice(stream, limit), prompter, size := window_size(window, model.context))

    top = histogram = None
    sample, seen = Sample(check_seed(seed)), 0
    with progress("Reading texts", min(filter(None, [rows, limit]), default=None)) as advance:
        for reads in _batches(reader.read(model, cut)):
            advance(begun := sum(not window.start for window, _ in reads))
            seen += begun
            if len((batch := Batch(reads, first)).values):
                top, histogram = batch.top(k, top), histogram or Histogram(batch.values)
                histogram.add(batch.values)
                for read in reads:
                    sample.add(*read)
    if top is None or histogram is None:
        raise MechkitError("No text has a token after its first. Give longer texts, or first=True.")

    spell, lower = Speller(model.tokenizer), sample.at_quantiles(QUANTILES, AT_EACH, first)
    ranks = {"rank": np.arange(len(top.value)) + 1}
    manifest = new_manifest(
        "top_examples",
        model=model.describe(),
        **reader.describe(),
        **{"texts": seen, "tokens": int(histogram.counts[0].sum()), "text": text},
        **{"window": size, "first": first, "seed": seed, "framing": prompter.describe()},
    )
    table, contexts = _tabulated(top, reader.units, ranks, spell)
    quantiles = {"quantile": np.repeat(QUANTILES, AT_EACH)}
    lower_table, lower_contexts = _tabulated(lower, reader.units, quantiles, spell)
    return TopExamples(
        table=table,
        manifest=manifest,
        lower=lower_table,
        promoted=promoted_tokens(model, reader, top, promotes, spell),
        counts=histogram.counts.numpy(),
        edges=histogram.edges,
        contexts=(contexts, lower_contexts),
    )


def examples_of_each(
    model: HookedModel, some: Sequence[readers.TokenReader], texts: readers.Texts, k: int
) -> pd.DataFrame:
    """The top examples alone, of several readers at once. `unit` counts through all of theirs."""
    texts, prompter = max(some, key=lambda reader: bool(reader.dictionary)).framed(model, texts, {})
    cut, top = windows(texts, prompter, window_size(None, model.context)), None
    with progress("Reading texts", None) as advance:
        for reads in _batches(readers.read_together(model, some, cut)):
            advance(len(reads))
            if len((batch := Batch(reads, first=False)).values):
                top = batch.top(k, top)
    if top is None:
        raise MechkitError("No text has a token after its first. Give longer texts.")
    count, units = top.value.shape
    return _tabulated(
        top, [*range(units)], {"rank": np.arange(count) + 1}, Speller(model.tokenizer)
    )[0]


def _batches(reads: Iterable[Read]) -> Iterator[list[Read]]:
    batch, floats = list[Read](), 0
    for read in reads:
        batch.append(read)
        if (floats := floats + len(read[1]) * max(read[1].shape[1], 1024)) >= FLOATS_AT_ONCE:
            yield batch
            batch, floats = [], 0
    yield from filter(None, [batch])


def _tabulated(
    found: Examples, units: list[int], order: dict[str, np.ndarray], spell: Speller
) -> tuple[pd.DataFrame, Contexts]:
    value, row, position, ids, context = (
        values.transpose(0, 1).flatten(0, 1).numpy() for values in vars(found).values()
    )
    # Many units share an example, so each stretch of text is spelled once.
    _, firsts, which = np.unique(row << 32 | position, return_index=True, return_inverse=True)
    ids = ids[firsts]
    texts = np.full(ids.shape, "", dtype=object)
    texts[ids >= 0] = [text for token in ids for text in spell(token[token >= 0].tolist())]
    codes, pieces = pd.factorize(texts.ravel())
    before, after = (
        np.array(list(map("".join, side.tolist())), dtype=object)[which]
        for side in (texts[:, :BEFORE], texts[:, BEFORE + 1 :])
    )
    table = pd.DataFrame(
        {
            "unit": np.repeat(units, len(found.value)),
            **{name: np.tile(ranks, len(units)) for name, ranks in order.items()},
            **{"row": row, "position": position, "value": value, "token": texts[which, BEFORE]},
            **{"before": before, "after": after},
        }
    )
    codes = np.where(ids >= 0, codes.reshape(ids.shape), -1)[which].astype(np.int32)
    return table, Contexts(list(pieces), codes, context, BEFORE)
