"""A transcript's prompt with spans removed, replaced or added, and the reply's score after each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, cycle, islice

import numpy as np

from mechkit.explaining.context import Context, Span
from mechkit.explaining.transcript import Transcript
from mechkit.hooks import HookedModel
from mechkit.hooks.request import LogProbs, Request, Top
from mechkit.messages import MechkitError

Changes = Mapping[Span, str]
FITTING_TRIES = 6


class Variants:
    """Makes prompts that differ from the transcript's, with neutral text drawn from `neutral`."""

    def __init__(
        self,
        model: HookedModel,
        transcript: Transcript,
        context: Context,
        neutral: Sequence[str],
        seed: int,
    ) -> None:
        self._model, self._transcript, self._context = model, transcript, context
        self._rng = np.random.default_rng(seed)
        self._neutral = [self._ids(f" {text.strip()}") for text in neutral]
        self._length = len(transcript.prompt.tokens)
        self._room = (model.context or 2**31) - self._length - len(transcript.reply) - FITTING_TRIES
        if self._room < 1:
            raise MechkitError(
                f"The prompt and the reply fill the context of {model.name}, which leaves no room "
                "to insert text as a control. Shorten the prompt."
            )

    def tokens(self, changes: Changes) -> tuple[int, ...]:
        return self._transcript.tokens_with(self._context.rewritten(changes))

    def filler(self, span: Span) -> str:
        """Neutral text that leaves the prompt with as many tokens as it had."""
        old, tried = self._context.text(span), dict[str, int]()
        size, stream = self._size(span), self._draw(old)
        for attempt in range(FITTING_TRIES):
            if attempt == FITTING_TRIES // 2:  # these words may merge with their neighbours
                stream = self._draw(old)
            text = self._spelled(stream, size, old)
            tried[text] = len(self.tokens({span: text})) - self._length
            if not tried[text]:
                break
            size = max(1, size - tried[text])
        return min(tried, key=lambda text: abs(tried[text]))

    def insertions(self, spans: Sequence[Span], draws: int) -> list[dict[Span, str]]:
        """Neutral text before a span and as long as it. A long span is drawn more often."""
        sizes = np.array([self._size(span) for span in spans])
        marks = (np.arange(draws) + self._rng.random()) * sizes.sum() / draws
        found = []
        for index in sizes.cumsum().searchsorted(marks):
            span = spans[index]
            old = self._context.text(span)
            text = self._spelled(self._draw(old), min(sizes[index], self._room), old)
            found.append({span._replace(end=span.start): f"{text} "})
        return found

    def run(self, variants: Iterable[Changes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each, the log-probability of each token of the reply, and the two likeliest there."""
        requests = (self._request(self.tokens(changes)) for changes in variants)
        for log_probs, top in self._model.run(requests):
            yield log_probs.numpy(), top[:, 1].long().numpy()

    def remember(self) -> None:
        """Keep the whole prompt's run, so that each variant begins where it first differs."""
        next(self._model.run([self._request(self._transcript.prompt.tokens)], remember=True))

    def _request(self, tokens: tuple[int, ...]) -> Request:
        reply = self._transcript.reply
        positions = tuple(islice(count(len(tokens) - 1), len(reply)))
        return Request(tokens + reply[:-1], reads=(LogProbs(positions, reply), Top(positions, 2)))

    def _ids(self, text: str) -> list[int]:
        return self._model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _size(self, span: Span) -> int:
        return max(1, len(self._ids(f" {self._context.text(span)}")))

    def _draw(self, old: str) -> list[int]:
        """Sentences in a random order. In place of a few words, they begin at a random one."""
        tokens = [t for n in self._rng.permutation(len(self._neutral)) for t in self._neutral[n]]
        if old[0].isupper() and old[-1] in ".!?":
            return tokens
        pieces = (self._model.tokenizer.decode(tokens[n - 1 : n + 1]) for n in range(1, 40))
        starts = [n for n, two in enumerate(pieces, 1) if " " in two[1:] and two.islower()]
        starts = [n for n in starts if self._spelled(tokens[n:], 1, "").lower() not in old.lower()]
        return tokens[self._rng.choice(starts or [0]) :]

    def _spelled(self, stream: list[int], size: int, old: str) -> str:
        """So many tokens as text, which ends with a full stop if `old` ends a sentence."""
        stop = "." if size > 1 and old[-1:] in tuple(".!?") else ""
        text = self._model.tokenizer.decode(list(islice(cycle(stream), size - len(stop))))
        return (text.replace("\ufffd", "").strip() or "and") + stop
