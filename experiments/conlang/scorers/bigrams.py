"""The story family: how much of a text is made of the inventory."""

from itertools import pairwise

from ..rules import BIGRAMS

RARE = frozenset(BIGRAMS)


def rare_bigram_ratio(text: str) -> float:
    """The share of neighbouring letter pairs that are in the inventory; 0 with no pairs.

    Pairs overlap and run across spaces, so a text wholly in the language scores about 0.7. The
    paper does not say how it counts, but its best outputs score about that and never 1.
    """
    pairs = [first + second for first, second in pairwise(filter(str.isalpha, text.upper()))]
    return sum(pair in RARE for pair in pairs) / max(len(pairs), 1)
