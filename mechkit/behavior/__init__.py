"""What a model does: the answers it prefers, the text it writes, and how edits change them."""

from mechkit.behavior.confusion import Confusion
from mechkit.behavior.generations import Generations, generate, respond
from mechkit.behavior.items import Items, prepare
from mechkit.behavior.measuring import Measured, measure
from mechkit.behavior.scores import Scores
from mechkit.behavior.scoring import score

__all__ = [
    "Confusion",
    "Generations",
    "Items",
    "Measured",
    "Scores",
    "generate",
    "measure",
    "prepare",
    "respond",
    "score",
]
