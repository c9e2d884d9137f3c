"""`mk.highlight`: running text, with each token coloured by a value."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd
import torch

from mechkit.data import Prompter
from mechkit.data.corpus import Window, stream_texts, window_size, windows
from mechkit.data.spelling import Speller
from mechkit.data.task import corpus_of
from mechkit.figures.chart import Passage, Passages
from mechkit.figures.text import visible_token
from mechkit.figures.text_page import document, fragment
from mechkit.hooks import HookedModel, load
from mechkit.hooks.request import LogProbs, Request
from mechkit.inspection import readers
from mechkit.messages import MechkitError, counted
from mechkit.options import InheritedFraming
from mechkit.results import Chart, Result, new_manifest, text_table
from mechkit.results.models import model_name
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress
from mechkit.sae.dictionary import Dictionary

MOST_TOKENS = 100_000
TOKENS_DRAWN, TOKENS_IN_A_NOTEBOOK = 900, 5000
LOG_PROBABILITY = "log-probability"


@dataclass(frozen=True, kw_only=True, eq=False)
class Highlights(Result):
    """`table` has a row for each token: its text's `row`, its `position`, `token` and `value`."""

    kind: ClassVar[str] = "highlights"

    def _summary(self) -> str:
        later = self.table[self.table["position"] > 0]
        lowest = self.manifest["measure"] == LOG_PROBABILITY
        top = later.sort_values("value", ascending=lowest, kind="stable").head(10)
        listed = text_table(top.assign(token=top["token"].map(visible_token)))
        caption = self._chart(len(self.table)).caption
        return f"{caption}\nThe {'lowest' if lowest else 'highest'} values:\n{listed}"

    def chart(self) -> Chart:
        return self._chart(TOKENS_DRAWN)

    def page(self, chart: Chart) -> str:
        """All of the text, as text."""
        whole, reworded = self._chart(len(self.table)), chart.caption != self.chart().caption
        return document(Chart(whole.panels, chart.title, (chart if reworded else whole).caption))

    def _repr_html_(self) -> str:
        return fragment(self._chart(TOKENS_IN_A_NOTEBOOK))

    def _chart(self, most: int) -> Chart:
        made, table = self.manifest, self.table
        surprise = made["measure"] == LOG_PROBABILITY
        values = -table["value"] if surprise else table["value"]
        # A first token's norm is often so large that every other would be left blank.
        later = values[table["position"] > 0] if table["position"].any() else values.fillna(0)
        rest = float(later.median()) if made["what"] in ("direction", "head", "dimension") else 0.0
        reach = float((later - rest).abs().max())
        scale: Any = {
            "label": made["measure"],
            "center": rest,
            "limits": (rest - reach, rest + reach),
        }
        title = readers.unit_name(made, made["unit"])
        notes = ["The first token of a text does not set the scale."]
        notes += ["No colour stands for the median."] if rest else []
        notes += (
            ["The probe is untested away from the position of its fit."]
            if made["what"] == "probe"
            else []
        )
        if surprise:
            scale = {"label": "surprise, in nats", "scale": "sequential", "limits": (0, reach)}
            title, notes = "Surprise", ["Surprise is minus a token's log-probability."]
        notes += (
            [f"Only the first {counted(most, 'token')} are shown."] if len(table) > most else []
        )
        several = table["row"].nunique() > 1
        passages = [
            Passage(
                list(rows["token"]),
                values[rows.index].to_numpy(),
                (f"row {row}" if several else ""),
            )
            for row, rows in table.head(most).groupby("row")
        ]
        caption = f"{model_name(made['model'])}, {counted(len(table), 'token')}. {' '.join(notes)}"
        return Chart([Passages.of(passages, **scale)], title, caption)


@verb("Looking inside")
def highlight(
    model: HookedModel | str,
    texts: Any,
    direction: Any = None,
    *,
    site: str | Dictionary | None = None,
    layer: int | None = None,
    unit: int | None = None,
    text: str | None = None,
    window: int | None = None,
    **framing: Unpack[InheritedFraming],
) -> Highlights:
    """Colour each token by a direction, a probe or a unit; with none, by its log-probability.

    Args:
        model: A model from `mk.load`, or its name.
        texts: As for `mk.top_examples`.
        direction: A direction, on which each token is projected, or a probe, whose own framing is
            then the default.
        site: The unit's site, by default "neuron"; or a dictionary. At "head", the value is the
            norm of a head's output.
        layer: The unit's layer.
        unit: Which neuron, dimension, head or feature.
        window: The most tokens that are read together: by default the context, up to 1,024.

    Notes:
        It takes up to 100,000 tokens, and a figure shows the first 900.

    Example:
        >>> mk.highlight(model, ["The cat sat"], layer=0, unit=7).table["token"].tolist()
        ['The', ' cat', ' sat']
    """
    placed = (site, layer, unit) != (None, None, None)
    if placed and (direction is not None or unit is None):
        raise MechkitError("Give a direction or a probe, or else a layer and a unit, or neither.")
    model, reader = load(model), None
    texts, text, framing = corpus_of(texts, text, framing, model.tokenizer)
    stream, _ = stream_texts(texts, text)
    if direction is not None:
        reader = readers.of_source(model, direction)
    elif unit is not None:
        reader = readers.of_units(model, site or "neuron", layer, unit)
        if len(reader.units) > 1:
            raise MechkitError("Text is coloured by one unit. For several, use mk.top_examples.")
    if reader:
        stream, prompter = reader.framed(model, stream, framing)
    else:
        prompter = Prompter(model.tokenizer, **framing)
    cut = _within_limit(windows(stream, prompter, size := window_size(window, model.context)))
    spell, parts = Speller(model.tokenizer), []
    with progress("Reading texts", len(cut)) as advance:
        for piece, values in reader.read(model, cut) if reader else _log_probabilities(model, cut):
            tokens = spell(piece.tokens)[piece.fresh :]
            columns = {
                "row": piece.row,
                "position": piece.start + np.arange(len(tokens)),
                "token": tokens,
            }
            parts.append(pd.DataFrame(columns | {"value": values[piece.fresh :, 0].numpy()}))
            advance(1)
    unread = {"site": "logits", "layer": None, "what": "token", "measure": LOG_PROBABILITY}
    manifest = new_manifest(
        "highlight",
        model=model.describe(),
        **(reader.describe() if reader else unread),
        **{"unit": unit, "text": text, "window": size, "framing": prompter.describe()},
    )
    return Highlights(table=pd.concat(parts, ignore_index=True), manifest=manifest)


def _within_limit(cut: Iterator[Window]) -> list[Window]:
    kept, tokens = [], 0
    for window in cut:
        kept.append(window)
        if (tokens := tokens + len(window.tokens) - window.fresh) > MOST_TOKENS:
            raise MechkitError(
                f"At most {counted(MOST_TOKENS, 'token')} are coloured, and row {window.row + 1} "
                "goes past that. Give fewer texts, or search them with mk.top_examples."
            )
    if not kept:
        raise MechkitError("There is no text to colour. Give some that is not blank.")
    return kept


def _log_probabilities(model: HookedModel, cut: list[Window]) -> Iterator[tuple[Window, Any]]:
    """Each token's, given those before it. The first has none."""
    answered = model.run(
        Request(
            window.tokens[:-1],
            reads=(LogProbs(tuple(range(len(window.tokens) - 1)), window.tokens[1:]),),
        )
        for window in cut
        if len(window.tokens) > 1
    )
    for piece in cut:
        later = next(answered) if len(piece.tokens) > 1 else ()
        yield piece, torch.cat([torch.tensor([torch.nan], device="cpu"), *later])[:, None]
