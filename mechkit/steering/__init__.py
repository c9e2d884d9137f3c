"""Directions, the edits that are fitted along them, and the controls that an edit must pass."""

from mechkit.steering.ablation import leace, mean_ablation
from mechkit.steering.directions import direction
from mechkit.steering.evidence import Evidence
from mechkit.steering.intervention import intervene
from mechkit.steering.outcome import Candidate, Outcome
from mechkit.steering.verbs import steer

__all__ = [
    "Candidate",
    "Evidence",
    "Outcome",
    "direction",
    "intervene",
    "leace",
    "mean_ablation",
    "steer",
]
