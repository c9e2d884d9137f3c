"""`mk.explain`: which parts of a prompt caused the reply."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mechkit.data import TokenIds, shared_start
from mechkit.data.neutral import NEUTRAL_TEXT
from mechkit.data.spans import occurrences
from mechkit.data.text_files import text_or_file
from mechkit.explaining.context import Context, sentences
from mechkit.explaining.explanation import Corruption, Explanation
from mechkit.explaining.sources import SourceSearch, suspects_of
from mechkit.explaining.transcript import Transcript, read_prompt
from mechkit.explaining.variants import Variants
from mechkit.hooks import HookedModel, load
from mechkit.messages import MechkitError, check_seed, choose
from mechkit.options import TranscriptOptions
from mechkit.results import new_manifest
from mechkit.results.verbs import verb

MOST_SPANS = 2000
FEWEST_NEUTRAL = 10


@verb("One transcript")
def explain(
    model: HookedModel | str,
    prompt: Any,
    response: str | None = None,
    *,
    about: str | None = None,
    by: str = "sentence",
    spans: str | Sequence[str] = (),
    filler: str | Path | None = None,
    max_new_tokens: int = 64,
    seed: int = 0,
    **options: Unpack[TranscriptOptions],
) -> Explanation:
    """Find the parts of a prompt that caused a reply, by removing each in turn.

    Args:
        about: The part of the reply to explain, where it first stands. By default, all of it.
        by: What is removed at a time: a "message", a "sentence" or a "word".
        spans: Your own pieces of the prompt, in place of `by`. The rest always stays.
        filler: Ten or more sentences that bear on nothing, or their file. By default, everyday
            English. Give your own for code or another language.
        max_new_tokens: The most in a reply that the model writes here.
        seed: Of the choice of fillers.

    Notes:
        Neutral text is inserted 20 times. The tail of those effects is taken to be exponential, and
        the level of 0.05 is shared among the spans: with 20 spans the threshold is 7 times their
        mean size. It is never under 0.01 nats. To find `redundant` spans, those that give most
        `alone` are removed together and put back one at a time, against insertions made afresh.

        Turns and tool calls stay in place, since many chat templates need them, so removing a
        message empties it. A call's arguments, a message's reasoning and a tool's description are
        spans as words are; `start` and `end` count through those, a line each, after the words. A
        `system` prompt is message 0. A `prefix` is never removed.

    Example:
        >>> prompt = "It rained all day. The cat is called Zorblax. We stayed in. The cat is called"
        >>> found = mk.explain(model, prompt, " Zorblax")
        >>> found.table.nlargest(1, "filler")["text"].tolist()
        ['The cat is called Zorblax.']
    """
    content, framing = read_prompt(prompt, dict(options))
    if isinstance(content, TokenIds):
        raise MechkitError("Spans are found in text, and this prompt is token ids. Decode them.")
    choose(by, ("message", "sentence", "word"), 'value of "by"')
    neutral, seed = _neutral(filler), check_seed(seed)
    model = load(model)
    transcript = Transcript.of(model, content, framing, response, max_new_tokens)
    context = Context(transcript.content)  # type: ignore[arg-type]
    phrases = [spans] if isinstance(spans, str) else list(spans)
    chosen = context.find(phrases) if phrases else context.spans(by)
    if not 0 < len(chosen) <= MOST_SPANS:
        raise MechkitError(
            f"The prompt has {len(chosen):,} spans, and it takes 1 to {MOST_SPANS:,}. Choose "
            'another "by", or name some spans.'
        )
    tokens = _tokens_of(about, transcript.spelled)
    variants = Variants(model, transcript, context, neutral, seed)
    search = SourceSearch(
        variants, chosen, {span: variants.filler(span) for span in chosen}, tokens
    )

    log_probs, single, tops = search.single()
    threshold = single.threshold(tokens, len(chosen))
    marked, alone = single.least(tokens) > threshold, search.alone()
    suspects = suspects_of(alone, single.least(tokens), marked)
    backed_up, redundant = np.full(len(chosen), np.nan), np.zeros(len(chosen), bool)
    whole = float(log_probs[tokens].sum())
    if len(suspects) > 1 and (joint := search.without_others(suspects, whole, threshold)):
        backed_up[suspects] = joint.least(tokens)
        clear = backed_up > joint.threshold(tokens, len(chosen))
        redundant = clear & (clear.sum() > 1) & (backed_up > 2 * single.least(tokens))

    changes = [{span: search.fillers[span]} for span in chosen]
    lost = single.filled.copy()
    if redundant.any():
        together = {
            span: text for n in np.flatnonzero(redundant) for span, text in changes[n].items()
        }
        ((scores, top),) = variants.run([together])
        changes = [together if both else own for own, both in zip(changes, redundant, strict=True)]
        lost[redundant], tops[redundant] = log_probs - scores, top
    table = pd.DataFrame(chosen).assign(
        text=list(map(context.text, chosen)),
        effect=single.removed[:, tokens].sum(1),
        filler=single.filled[:, tokens].sum(1),
        alone=alone,
        without_others=backed_up,
        source=marked | redundant,
        redundant=redundant,
        role=[context.roles[span.message] for span in chosen],
        filler_text=list(search.fillers.values()),
    )
    return Explanation(
        table=table,
        manifest=new_manifest(
            "explain",
            model=model.describe(),
            by="span" if phrases else by,
            framing=transcript.prompter.describe(),
        ),
        reply=transcript.spelled,
        about=(tokens.start, tokens.stop),
        log_probs=log_probs,
        removals=single,
        threshold=threshold,
        roles=context.roles,
        fields=[(f.message, f.label, f.start, f.text) for f in context.fields],
        tokens=np.array(transcript.prompt.tokens + transcript.reply),
        corruptions=[
            _corruption(
                transcript, variants.tokens(one), tokens.start + int(loss[tokens].argmax()), top
            )
            for one, loss, top in zip(changes, lost, tops, strict=True)
        ],
    )


def _neutral(filler: str | Path | None) -> list[str]:
    text = text_or_file(NEUTRAL_TEXT if filler is None else filler) or ""
    found = list(dict.fromkeys(text[start:end] for start, end in sentences(text)))
    if len(found) < FEWEST_NEUTRAL:
        raise MechkitError(
            f"The filler has {len(found)} sentences, and the controls must differ from one "
            f"another. Give {FEWEST_NEUTRAL} or more."
        )
    return found


def _tokens_of(about: str | None, spelled: list[str]) -> slice:
    if about is None:
        return slice(0, len(spelled))
    reply = "".join(spelled)
    if not about.strip() or not (places := occurrences(about.strip(), reply, 0)):
        raise MechkitError(
            f'"{about}" is not in the reply, which is {reply[:300]!r}. Quote a part.'
        )
    ends = np.cumsum([len(token) for token in spelled])
    first, last = (int(ends.searchsorted(at)) for at in (places[0][0] + 1, places[0][1]))
    while first and not spelled[first - 1]:  # the first bytes of a character
        first -= 1
    return slice(first, last + 1)


def _corruption(
    transcript: Transcript, tokens: tuple[int, ...], position: int, tops: np.ndarray
) -> Corruption:
    clean = transcript.prompt.tokens
    start = len(shared_start([clean, tokens]))
    tail = len(shared_start([clean[start:][::-1], tokens[start:][::-1]]))
    wrong = next(int(token) for token in tops[position] if token != transcript.reply[position])
    return Corruption(
        start, len(clean) - tail, list(tokens[start : len(tokens) - tail]), position, wrong
    )
