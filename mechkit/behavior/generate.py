"""`mk.generate`: what a model writes, with or without edits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np

from mechkit.behavior.items import prepare
from mechkit.data import Prompt
from mechkit.data.prompts import check_open
from mechkit.data.tables import with_columns
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import (
    Edit,
    Edits,
    HookedModel,
    as_edits,
    bind,
    load,
)
from mechkit.hooks.decoding import Decoding, Until, Watcher
from mechkit.hooks.request import Request
from mechkit.messages import MechkitError
from mechkit.options import TextOptions
from mechkit.results import Axis, Bars, Chart, Result, Series, new_manifest, text_table
from mechkit.results.verbs import verb


@dataclass(frozen=True, kw_only=True, eq=False)
class Generations(Result):
    """`table` is the prompts with `repeat`, `response`, and whether it `finished` by itself.

    A monitor adds the text's `score`, whether it was `flagged`, and `alarm_at` which token of the
    response. That is negative for a token of the prompt.
    """

    kind: ClassVar[str] = "generations"
    tokens: tuple[tuple[int, ...], ...]  # of each response, with its stop token
    token_scores: tuple[np.ndarray, ...] = ()  # by a monitor, of each response's tokens
    text: str | None = None  # the column or template of what was asked

    def _summary(self) -> str:
        shown = [name for name in (self.text, "response", "score", "flagged") if name in self.table]
        return f"{self._caption()}\n{text_table(self.table[shown].head(10))}"

    def chart(self) -> Chart:
        words = self.table["response"].str.split().str.len().to_numpy(dtype=int)
        panel = Bars([Series(y=np.bincount(words))], x=Axis("words"), y=Axis("responses"))
        return Chart([panel], "Length of responses", self._caption())

    def _caption(self) -> str:
        cut = int((~self.table["finished"]).sum())
        where = "" if self.manifest.get("stop") else " at max_new_tokens"
        return (
            f"{self.manifest['model']['name']}: {len(self.table):,} responses, "
            f"{cut:,} of them cut off{where}."
        )


@verb("Behavior")
def generate(
    model: HookedModel | str,
    prompts: TaskLike,
    *,
    edits: Edits = (),
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    top_p: float = 1.0,
    repeats: int = 1,
    stop_strings: str | Sequence[str] = (),
    seed: int = 0,
    monitor: Any = None,
    stop: bool = False,
    **options: Unpack[TextOptions],
) -> Generations:
    """Continue each prompt, greedily or, at a `temperature` above 0, by seeded sampling.

    Args:
        prompts: A `Task`, a table, or a list of texts; "ioi"; or "repeated".
        edits: An edit falls on the prompt alone unless it says `on="generated"` or `on="both"`.
        max_new_tokens: The most tokens in a response.
        temperature: 0 is greedy.
        top_p: Sample from this much of the probability.
        repeats: Samples for each prompt.
        stop_strings: A response ends before the first of these texts that it holds.
        seed: Of the sampling, and of a built-in task.
        monitor: From `mk.monitor`. It scores each response as it is written. The framing is by
            default that of its controls.
        stop: End a response at the token that raises the monitor's alarm.

    Notes:
        The model's own sampling presets are not applied. A sample's random numbers depend on the
        seed and its row, and not on its batch. `finished` is false where `max_new_tokens` cut a
        response off, and `tokens` holds each response's ids.

    Example:
        >>> mk.generate(model, ["One, two, three,"], max_new_tokens=3).table["response"][0]
        ' four, five'
    """
    if not hasattr(monitor, "live") and (stop or monitor is not None):
        raise MechkitError("monitor takes a result of mk.monitor, and stop needs one.")
    decoding = Decoding(max_new_tokens, temperature, top_p, seed)
    if repeats < 1 or (repeats > 1 and not temperature):
        raise MechkitError("Give repeats of 1, or more with a temperature: greedy runs are equal.")
    ends = as_stop_strings(stop_strings)
    task = Task.of(prompts, options).changed(answer=None, verbalizer=None)
    for row, content in enumerate(task.contents, start=1):
        try:
            check_open(content)
        except MechkitError as error:
            raise MechkitError(f"Row {row}: {error}") from None
    model = load(model)
    task = task.drawn(model.tokenizer, seed)
    if monitor:
        task = task.changed(**monitor.framing | task.framing)
    table, text = task.table, task.text
    edits = as_edits(edits, len(table), answers=False)
    items = prepare(model, task, edits=edits)
    encoded = items.prompts
    stops, rows = model.stop_tokens, np.repeat(np.arange(len(table)), repeats)
    watcher = monitor and monitor.live(model, items, rows, stop)

    def said(index: int, tokens: Sequence[int]) -> tuple[str, bool]:
        return before_any(
            ends, response_text(model.tokenizer, encoded[rows[index]].tokens, tokens, stops)
        )

    until = (lambda index, tokens: said(index, tokens)[1]) if ends else None
    responses = respond(
        model, encoded, edits, decoding, repeats=repeats, watcher=watcher, until=until
    )
    texts, stopped = zip(*(said(*numbered) for numbered in enumerate(responses)), strict=True)
    watched, token_scores = watcher.results() if watcher else ({}, ())
    columns = {
        "repeat": np.tile(np.arange(repeats), len(table)),
        "response": list(texts),
        "finished": [
            cut or not stops.isdisjoint(r[-1:]) for cut, r in zip(stopped, responses, strict=True)
        ],
        **watched,
    }
    text = f"{text}_given" if text.lower() in columns else text
    manifest = new_manifest(
        "generate",
        model=model.describe(),
        text=text,
        framing=items.prompter.describe(),
        edits=[edit.describe() for edit in edits],
        **({"stop_strings": ends} if ends else {}),
        **({"monitor": monitor.manifest} if monitor else {}),
    )
    return Generations(
        table=with_columns(table.iloc[rows].reset_index(drop=True), columns),
        manifest=manifest,
        tokens=tuple(responses),
        token_scores=token_scores,
        text=text,
    )


def respond(
    model: HookedModel,
    prompts: Sequence[Prompt],
    edits: Sequence[Edit],
    decoding: Decoding,
    *,
    repeats: int = 1,
    watcher: Watcher | None = None,
    until: Until | None = None,
) -> list[tuple[int, ...]]:
    """The tokens of each prompt's responses, in order, each with its stop token."""
    model.check_fits(prompts, decoding.max_new_tokens)
    requests = [Request(p.tokens, bind(model, edits, p, row)) for row, p in enumerate(prompts)]
    repeated = [request for request in requests for _ in range(repeats)]
    return model.generate(repeated, decoding, watcher, until)


def as_stop_strings(given: str | Sequence[str]) -> list[str]:
    ends = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(end, str) and end for end in ends):
        raise MechkitError("Each of stop_strings is a text that is not empty.")
    return ends


def before_any(ends: Sequence[str], text: str) -> tuple[str, bool]:
    """`text` up to the first of `ends`, and whether it holds one."""
    places = [text.find(end) for end in ends if end in text]
    return text[: min(places, default=None)], bool(places)


def response_text(
    tokenizer: Any, prompt: Sequence[int], response: Sequence[int], stops: Collection[int]
) -> str:
    """A response without its stop token. Decoded alone, it could lose its leading space."""
    said = [token for token in response if token not in stops]
    before, whole = tokenizer.decode([*prompt[-4:]]), tokenizer.decode([*prompt[-4:], *said])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(said)
