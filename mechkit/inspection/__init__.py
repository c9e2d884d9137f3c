"""A first look inside: attention, direct shares of a logit, and what a unit responds to."""

from mechkit.inspection.attending import attention
from mechkit.inspection.attribution import Attribution, logit_attribution
from mechkit.inspection.examples import TopExamples
from mechkit.inspection.highlights import Highlights, highlight
from mechkit.inspection.patterns import Attention
from mechkit.inspection.ranking import top_examples

__all__ = [
    "Attention",
    "Attribution",
    "Highlights",
    "TopExamples",
    "attention",
    "highlight",
    "logit_attribution",
    "top_examples",
]
