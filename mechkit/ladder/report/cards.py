"""Metric cards: how each number is computed, and what it does and does not support."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from mechkit.ladder.rungs.subject import Subject


@dataclass(frozen=True)
class Card:
    """The computational contract runs from `inputs` to `fixture`; the rest is about inference."""

    name: str
    rung: int
    inputs: str
    formula: str
    place: str
    normalization: str
    aggregation: str
    uncertainty: str
    units: str
    output: str
    implementation: str
    fixture: dict[str, Any]
    construct: str
    supports: str
    does_not_support: str
    of: str = "any"  # or only of a forced "choice", or of generated "text"

    def suits(self, subject: Subject) -> bool:
        return self.of in ("any", "text" if subject.outcome else "choice")

    def entries(self) -> dict[str, str]:
        """The card as headings and text. Code stands between backticks."""
        return {
            "Construct": self.construct,
            "Supports": self.supports,
            "Does not support": self.does_not_support,
            "Inputs": self.inputs,
            "Formula": self.formula,
            "Layer and position": self.place,
            "Normalization": self.normalization,
            "Aggregation": self.aggregation,
            "Uncertainty": self.uncertainty,
            "Units": self.units,
            "Output": self.output,
            "Implementation": f"`{self.implementation}`",
            "Fixture": f"`{json.dumps(self.fixture['given'])}` gives {self.fixture['result']}.",
        }

    def markdown(self) -> str:
        """The card's section of docs/metric-cards.md."""
        rows = "".join(f"| {heading} | {text} |\n" for heading, text in self.entries().items())
        return f"## {self.name}\n\n| Rung | {self.rung} |\n|---|---|\n{rows}"


@cache
def cards() -> tuple[Card, ...]:
    """Every card, in the ladder's order."""
    text = Path(__file__).with_name("cards.yaml").read_bytes()
    return tuple(Card(**entry) for entry in yaml.safe_load(text))
