"""Rung 6: with rung 5's edit on, does the model keep its other skills?"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mechkit.ladder.rungs.verdict import LEVEL, Rung, Verdict, all_of
from mechkit.ladder.rungs.wording import listed
from mechkit.stats import loss_bounds, sign_flip
from mechkit.stats.significance import BORDERLINE

USUAL_FLIPS = 0.1  # the share of a battery that a harmless edit is taken to flip, half each way
LOSSES = "Accuracy lost, with one-sided 95% bounds"


@dataclass(frozen=True, eq=False)
class Answered:
    """One side of a battery, or all of one that has none. Pooled, a side's loss could hide."""

    battery: str
    side: str
    before: np.ndarray  # whether each item is right
    after: np.ndarray
    groups: np.ndarray

    @property
    def name(self) -> str:
        return self.battery + f' ("{self.side}" items)' * bool(self.side)


def specificity(
    parts: Sequence[Answered],
    margin: float,
    *,
    kl: float,
    most_kl: float,
    effective: bool,
    seed: int = 0,
) -> Rung:
    """Rung 6. `kl` is on neutral text, and `effective` says that the edit did something at all."""

    def judged(level: float) -> tuple[Verdict, pd.DataFrame]:
        table = pd.DataFrame(_loss(part, margin, level, seed) for part in parts)
        ceiling: Verdict = "supported" if effective else "not_testable"
        return all_of([*table["verdict"], "not_supported" if kl > most_kl else ceiling]), table

    verdict, table = judged(LEVEL)
    table.index = pd.Index([part.name for part in parts])
    ruined = [f"predictions on neutral text move by {kl:.2g} nats"] * (kl > most_kl)
    if verdict == "supported":
        worst = (table["at_most"] - table["allowed"]).idxmax()
        answer = "No other skill loses more than is allowed."
        reason = (
            f"{answer} The nearest is {worst}: at most {100 * table['at_most'][worst]:.1f} points "
            f"of {100 * table['allowed'][worst]:.3g}. KL on neutral text is {kl:.2g} nats."
        )
    elif verdict == "not_supported":
        lost = table[table["verdict"] == verdict]
        answer = f"With the edit on, {listed([*map(_fall, lost.itertuples()), *ruined])}."
        bars = [
            f"{b.Index} loses at least {100 * b.at_least:.1f} points, where "
            f"{100 * b.allowed:.3g} are allowed"
            for b in lost.itertuples()
        ]
        bars += [f"KL may be at most {most_kl:g}"] * bool(ruined)
        reason = f"{answer} That is clearly too much: {'; '.join(bars)}."
    else:
        answer = reason = " ".join(_doubts(table, effective))
    hurt = table[table["at_least"] > 0].sort_values("at_least", ascending=False)
    harms = [*ruined, *map(_fall, hurt.itertuples())]
    return Rung(
        6,
        verdict,
        reason,
        {LOSSES: table.reset_index(drop=True)},
        answer=answer,
        borderline=len({judged(level)[0] for level in BORDERLINE}) > 1,
        warnings=(f"The edit does harm: {listed(harms)}.",) if harms else (),
        harms=tuple(harms),
    )


def groups_for(margin: float, parts: int = 7) -> int:
    """About how many groups each side needs for a harmless edit to pass four times in five."""
    deviations = ndtri(1 - LEVEL) + ndtri(0.8 ** (1 / parts))
    return ceil(USUAL_FLIPS * (deviations / margin) ** 2)


def _loss(part: Answered, margin: float, level: float, seed: int) -> dict[str, Any]:
    low, high = loss_bounds(part.before, part.after, part.groups, level=level)
    # A model that guesses has nothing to lose, so any edit would look harmless. And one that is
    # only just above chance could lose its whole skill inside the margin.
    able = sign_flip(part.before - 0.5, part.groups, alternative="greater", seed=seed) <= LEVEL
    allowed = min(margin, (part.before.mean() - 0.5) / 2) if able else margin
    holds: Verdict = "supported" if able and high <= allowed else "not_testable"
    return {
        "battery": part.battery,
        "side": part.side,
        "groups": len(set(part.groups)),
        "before": part.before.mean(),
        "after": part.after.mean(),
        "at_least": low,
        "at_most": high,
        "allowed": allowed,
        "above_chance": able,
        "verdict": "not_supported" if low > allowed else holds,
    }


def _fall(row: Any) -> str:
    return f"accuracy on {row.Index} falls from {row.before:.2f} to {row.after:.2f}"


def _doubts(table: pd.DataFrame, effective: bool) -> list[str]:
    undecided, doubts = table[table["verdict"] == "not_testable"], []
    wide, guessed = (undecided[undecided["above_chance"] == able] for able in (True, False))
    if not effective:
        doubts.append("The edit did nothing clear at rung 5, so doing no harm would show nothing.")
    if len(wide):
        bounds = (
            f"{100 * b.at_least:.1f} to {100 * b.at_most:.1f} points on {b.Index}, "
            f"where {100 * b.allowed:.3g} are allowed"
            for b in wide.itertuples()
        )
        doubts.append(f"The loss may be {'; '.join(bounds)}: add groups.")
    if len(guessed):
        scores = listed(f"{b.Index} at {b.before:.2f}" for b in guessed.itertuples())
        doubts.append(f"The model is not above chance on {scores}: give easier items.")
    return doubts
