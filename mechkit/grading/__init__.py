"""Scores for generated text: rules, a judge, and how far the judge agrees with a person."""

from mechkit.grading.cleaning import loops, without_echo, without_quotes, without_thinking
from mechkit.grading.phrases import affirmed
from mechkit.grading.scorers import Choice

# What a scorer of your own can build on. The verbs are in `mechkit` itself.
__all__ = ["Choice", "affirmed", "loops", "without_echo", "without_quotes", "without_thinking"]
