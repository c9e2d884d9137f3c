"""What a probe predicts: one of some classes, or a number."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mechkit.data.tables import PLAIN_NUMBER, label_key, labels, numbers
from mechkit.messages import MechkitError, notice, suggest

METRICS = {"auc": "AUC", "r2": "R²"}
MOST_NUMBERED_CLASSES = 10
MOST_CLASSES = 100


class NotTestable(MechkitError):
    """The rows are well formed, but too few or too alike for a probe to be scored on them."""


@dataclass(frozen=True)
class Target:
    """A label's name and classes. Of two classes the second is positive; a number has none."""

    name: str
    classes: tuple[str, ...]

    @property
    def metric(self) -> str:
        return "auc" if self.classes else "r2"

    @property
    def chance(self) -> float:
        return 0.5 if self.classes else 0.0

    @property
    def outputs(self) -> tuple[str, ...]:
        """What each of the probe's values speaks for."""
        return self.classes[1:] if len(self.classes) == 2 else self.classes or (self.name,)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Labels `[..., row]` as `[..., output, row]`: the number, or whether it is each class."""
        if not self.classes:
            return values[..., None, :]
        return values[..., None, :] == np.arange(len(self.classes))[-len(self.outputs) :, None]

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        """The index of the class that `predictions[output, row]` favour."""
        return predictions.argmax(0) if len(predictions) > 1 else (predictions[0] > 0).astype(int)

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        """`predictions[output, row]` as the columns of a table."""
        names = ["value"] if len(predictions) == 1 else [f"value_{c}" for c in self.classes]
        columns = dict(zip(names, predictions, strict=True))
        if self.classes:
            columns["predicted"] = np.array(self.classes)[self.decide(predictions)]
        return columns

    def describe(self) -> str:
        if len(self.classes) == 2:
            pair = f'"{self.classes[1]}" against "{self.classes[0]}"'
            # The column that tells a row's texts apart is mechkit's own, and means nothing by name.
            if self.name == "which":
                return re.sub(r"\{[^{}]+\}", "…", pair)  # a template's place for the row's text
            return f"{self.name} ({pair})"
        return f"{self.name} ({len(self.classes)} classes)" if self.classes else self.name


def find_level(value: object, levels: tuple[str, ...], what: str) -> int:
    """The index of `value` among `levels`, however it is spelt."""
    keys = [label_key(level) for level in levels]
    if label_key(value) not in keys:
        raise MechkitError(f'There is no {what} "{value}". {suggest(str(value), levels)}')
    return keys.index(label_key(value))


def is_numeric(levels: np.ndarray) -> bool:
    return all(PLAIN_NUMBER.fullmatch(level.replace(",", ".").lstrip("\u2212")) for level in levels)


def read_target(
    table: pd.DataFrame, name: str, *, positive: object, continuous: bool | None
) -> tuple[Target, np.ndarray]:
    """The target in column `name`, and each row's number or class index."""
    levels, codes = np.unique(labels(table, name), return_inverse=True)
    if len(levels) < 2:
        raise NotTestable(
            f'Every row has {name} = "{levels[0]}", so there is nothing to tell apart. '
            "Add rows of another class, or choose another label."
        )
    if continuous is None and len(levels) > 2 and is_numeric(levels):
        whole = all(label_key(level).lstrip("-").isdigit() for level in levels)
        continuous = len(levels) > MOST_NUMBERED_CLASSES or not whole
        if whole:
            reading = "a quantity" if continuous else "classes"
            notice(f'The numbers in "{name}" are read as {reading}; `continuous` overrides that.')
    if positive is not None and (continuous or len(levels) > 2):
        raise MechkitError(f'`positive` names one of two classes, which "{name}" is not. Drop it.')
    if continuous:
        return Target(name, ()), numbers(table, name)
    if len(levels) > MOST_CLASSES:
        raise MechkitError(
            f'"{name}" has {len(levels):,} different values, and a probe takes at most '
            f"{MOST_CLASSES} classes. Merge some, or choose another label."
        )
    classes = tuple(map(str, levels))
    if positive is not None and find_level(positive, classes, "class") == 0:
        return Target(name, classes[::-1]), 1 - codes
    return Target(name, classes), codes
