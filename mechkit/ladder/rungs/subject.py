"""What a study's claim is about. The rules are the same for all; this chooses their words."""

from dataclasses import dataclass
from typing import Literal

Contrast = Literal["prompt", "model", "concept"]


@dataclass(frozen=True)
class Subject:
    contrast: Contrast = "prompt"  # what differs: the prompt, the weights, or the items' label
    label: str = ""  # a concept's column
    outcome: str = ""  # the score of generated text; empty for a forced choice
    disrupts: bool = False  # rung 5 asks whether successes need what the edit removes
    behaves: bool = True  # a concept with no answers has only rungs 3 and 4

    @property
    def first_rung(self) -> int:
        return 1 if self.behaves else 3
