"""Ways to go on with a reply from the end of a sentence: here, or through an endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mechkit.behavior.generate import response_text
from mechkit.data import Content, TokenIds
from mechkit.data.chats import message_text
from mechkit.data.texts import as_messages
from mechkit.explaining.context import sentences
from mechkit.explaining.transcript import Transcript, without_reply
from mechkit.grading.endpoint import Endpoint
from mechkit.hooks import HookedModel
from mechkit.hooks.decoding import Decoding
from mechkit.hooks.request import Request
from mechkit.messages import MechkitError

WRITTEN = 256  # tokens, at most, in a reply that is written to be resampled
SLACK = 32  # tokens that a reply may run past the original's end, or half its length if more
CHARACTERS_A_TOKEN = 3  # few, since a server does not say how it counts
CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}

Replies = list[tuple[str, bool]]  # each whole, and whether it ended by itself


def _allowed(lengths: Sequence[int], max_new_tokens: int | None) -> list[int]:
    """By default every start may reach one length, or early ones would be cut short of the end."""
    total = lengths[-1] + max(SLACK, lengths[-1] // 2)
    return [max_new_tokens or total - length for length in lengths]


class LocalContinuations:
    """`starts` are the reply up to each sentence's end, after one that is empty."""

    def __init__(
        self, model: HookedModel, transcript: Transcript, max_new_tokens: int | None
    ) -> None:
        self._model, self._transcript, self.content = model, transcript, transcript.content
        spelled = transcript.spelled
        ends = np.cumsum([len(token) for token in spelled])
        cuts = (int(ends.searchsorted(end)) + 1 for _, end in sentences("".join(spelled)))
        self.lengths = [0, *dict.fromkeys(cuts)]
        self.starts = ["".join(spelled[:length]) for length in self.lengths]
        self.allowed = _allowed(self.lengths, max_new_tokens)
        model.check_fits([transcript.prompt], self.lengths[-1] + max(self.allowed))

    def describe(self) -> dict[str, Any]:
        return {"model": self._model.describe(), "framing": self._transcript.prompter.describe()}

    def sample(self, starts: Sequence[int], decoding: Decoding) -> Replies:
        model, prompt, stops = self._model, self._transcript.prompt.tokens, self._model.stop_tokens
        begun = [self._transcript.reply[: self.lengths[start]] for start in starts]
        written = model.generate(
            [Request(prompt + tokens) for tokens in begun],
            replace(decoding, max_new_tokens=max(self.allowed[start] for start in starts)),
            until=lambda row, tokens: len(tokens) >= self.allowed[starts[row]],
        )
        return [
            (response_text(model.tokenizer, prompt, old + new, stops), new[-1] in stops)
            for old, new in zip(begun, written, strict=True)
        ]


@dataclass
class ServedContinuations:
    """The same through a server, which is first shown to continue a message that is begun."""

    endpoint: Endpoint
    content: Content
    response: str | None
    framing: dict[str, Any]
    max_new_tokens: int | None

    def __post_init__(self) -> None:
        unused = {k for k, v in self.framing.items() if v} - {"chat", "template_args"}
        if unused or isinstance(self.content, TokenIds):
            raise MechkitError(
                f"An endpoint takes messages, and no {min(unused or ['token ids'])}."
            )
        self._check_continues()
        reply = None
        if self.response is None:
            self.content, reply = without_reply(self.content)
        text = self.response or (
            message_text(reply) if reply else self._ask(self.content, "", Decoding(WRITTEN))[0][0]
        )
        self.starts = ["", *(text[:end] for _, end in sentences(text))]
        self.lengths = [len(start) // CHARACTERS_A_TOKEN for start in self.starts]
        self.allowed = _allowed(self.lengths, self.max_new_tokens)

    def describe(self) -> dict[str, Any]:
        return self._described

    def sample(self, starts: Sequence[int], decoding: Decoding) -> Replies:
        replies = []
        for start in dict.fromkeys(starts):
            own = replace(decoding, max_new_tokens=self.allowed[start], seed=decoding.seed + start)
            replies += self._ask(self.content, self.starts[start], own, starts.count(start))
        return replies

    def _ask(self, content: Any, start: str, decoding: Decoding, repeats: int = 1) -> Replies:
        endpoint, messages = self.endpoint, as_messages(content)
        if start:
            endpoint = replace(endpoint, extra_body={**CONTINUING, **(endpoint.extra_body or {})})
            messages = [*messages, {"role": "assistant", "content": start}]
        written = endpoint.generate(
            [{"prompt": messages}],
            repeats=repeats,
            template_args=self.framing.get("template_args"),
            **vars(decoding),
        )
        self._described = {name: written.manifest[name] for name in ("model", "framing")}
        rows = zip(written.table["response"], written.table["finished"], strict=True)
        # Some servers give back what was begun, and some only what follows it.
        return [(start + text.removeprefix(start), finished) for text, finished in rows]

    def _check_continues(self) -> None:
        """A server that began a new reply would show a flat rate, whatever the sentences did."""
        asked = "Repeat this sentence: The quick brown fox jumps over the lazy dog."
        start = "Here it is, word for word: The quick brown fox jumps over the"
        ((reply, _),) = self._ask(asked, start, Decoding(4))
        if not reply.removeprefix(start).lstrip().lower().startswith("lazy"):
            raise MechkitError(
                f"{self.endpoint.base_url} does not continue a reply that is begun: after "
                f'"...over the" it gave {reply.removeprefix(start)[:60]!r}. Use a server that '
                "does, "
                "such as llama.cpp's or vLLM, or load the model with mk.load."
            )
