"""Tokens as running text."""

from collections.abc import Sequence
from functools import cache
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
        self._text = cache(self._decoded)

    def __call__(self, tokens: Sequence[int]) -> list[str]:
        """A character that takes several tokens goes to the last of them."""
        texts = list(map(self._text, tokens))
        for first in (place for place, text in enumerate(texts) if BROKEN in text):
            for end in range(first + 2, min(first + 2 * LONGEST_CHARACTER, len(texts)) + 1):
                if BROKEN not in (whole := self._text(*tokens[first:end])):
                    texts[first:end] = [*[""] * (end - first - 1), whole]
                    break
        return texts

    def _decoded(self, *tokens: int) -> str:
        text = self._tokenizer.decode([*self._lead, *tokens], clean_up_tokenization_spaces=False)
        return text[self._skip :]
