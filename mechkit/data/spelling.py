"""Tokens as running text."""

from collections.abc import Sequence
from typing import Any

BROKEN = "\ufffd"  # what a tokenizer gives for part of a character
LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Speller:
    """Gives each token the text that it adds, so that together they read as the text does."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Decoded at the very start of a text, a token may lose its leading space.
        self._lead = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._skip = len(tokenizer.decode(self._lead))
        self._known: dict[tuple[int, ...], str] = {}

    def __call__(self, tokens: Sequence[int]) -> list[str]:
        """A character that takes several tokens goes to the last of them."""
        texts, first = [self._text((token,)) for token in tokens], 0
        while first < len(texts):
            ends = range(first + 2, min(first + 2 * LONGEST_CHARACTER, len(texts)) + 1)
            for end in ends if BROKEN in texts[first] else ():
                if BROKEN not in (whole := self._text(tuple(tokens[first:end]))):
                    texts[first:end] = [*[""] * (end - first - 1), whole]
                    break
            first += 1
        return texts

    def _text(self, tokens: tuple[int, ...]) -> str:
        if tokens not in self._known:
            text = self._tokenizer.decode(
                [*self._lead, *tokens], clean_up_tokenization_spaces=False
            )
            self._known[tokens] = text[self._skip :]
        return self._known[tokens]
