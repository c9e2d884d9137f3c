"""Rung 6: with rung 5's edit on, does the model keep its other skills?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mechkit.ladder.rungs.rung import Rung
from mechkit.ladder.rungs.wording import SIDES, listed
from mechkit.stats import LEVEL, Check, Verdict, loss_bounds, sign_flip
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
        side = SIDES.get((self.battery, self.side), f'"{self.side}" items')
        return f"{self.battery} ({side})" if self.side else self.battery

    def above_chance(self, seed: int) -> bool:
        return sign_flip(self.before - 0.5, self.groups, alternative="greater", seed=seed) <= LEVEL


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
    # A model that guesses has nothing to lose, so a side on which it does shows nothing.
    guessed = [part for part in parts if not part.above_chance(seed)]
    notes = []
    if guessed:
        scores = listed(f"{part.name} at {part.before.mean():.2f}" for part in guessed)
        notes = [f"The model is not above chance on {scores}, so these are left out."]
    able = [part for part in parts if part not in guessed]
    tables = {level: _losses(able, margin, level) for level in (*BORDERLINE, LEVEL)}
    ruined = [f"predictions on neutral text move by {kl:.2g} nats"] if kl > most_kl else []
    checks = [_no_loss(tables[LEVEL]), *_meaningful(kl, most_kl, effective)]
    if len({_no_loss(tables[level]).status for level in BORDERLINE}) > 1:
        checks[0] = replace(checks[0], closeness=LEVEL)
    table = tables[LEVEL]
    hurt = table[table["at_least"] > 0].sort_values("at_least", ascending=False)
    harms = [*ruined, *map(_fall, hurt.itertuples())]
    verdict = Verdict(tuple(checks))
    answer = "No other skill loses more than is allowed." if verdict.supported else ""
    if verdict.status == "not_supported":
        lost = table[table["verdict"] == "not_supported"]
        answer = f"With the edit on, {listed([*map(_fall, lost.itertuples()), *ruined])}."
    rung = Rung(6, verdict, answer=answer, harms=tuple(harms)).warning(*notes)
    warnings = [f"The edit does harm: {listed(harms)}."] if harms else []
    left_out = _losses(guessed, margin, LEVEL).assign(allowed=np.nan, verdict="left out")
    shown = pd.concat([rows for rows in (table, left_out) if len(rows)], ignore_index=True)
    return rung.beside({LOSSES: shown}, warnings=warnings)


def groups_for(margin: float, parts: int = 7) -> int:
    """About how many groups each side needs for a harmless edit to pass four times in five."""
    deviations = ndtri(1 - LEVEL) + ndtri(0.8 ** (1 / parts))
    return ceil(USUAL_FLIPS * (deviations / margin) ** 2)


def _losses(parts: Sequence[Answered], margin: float, level: float) -> pd.DataFrame:
    rows = []
    for part in parts:
        low, high = loss_bounds(part.before, part.after, part.groups, level=level)
        before, after = part.before.mean(), part.after.mean()
        # A model that is only just above chance could lose its whole skill inside the margin.
        allowed = min(margin, (before - 0.5) / 2)
        status = (
            "supported" if high <= allowed else "not_supported" if low > allowed else "not_testable"
        )
        groups = len(set(part.groups))
        rows.append([part.battery, part.side, groups, before, after, low, high, allowed, status])
    columns = ["battery", "side", "groups", "before", "after", "at_least", "at_most", "allowed"]
    return pd.DataFrame(rows, [part.name for part in parts], [*columns, "verdict"])


def _no_loss(table: pd.DataFrame) -> Check:
    if table.empty:
        return Check("design", "undecided", "No other skill can be judged: give easier items.")
    lost, wide = (table[table["verdict"] == status] for status in ("not_supported", "not_testable"))
    if len(lost):
        losses = (
            f"{_fall(row)}, which is at least {100 * row.at_least:.1f} points, where "
            f"{100 * row.allowed:.3g} are allowed"
            for row in lost.itertuples()
        )
        return Check("other skills", "failed", f"With the edit on, {'; '.join(losses)}.")
    if len(wide):
        losses = (
            f"{100 * row.at_least:.1f} to {100 * row.at_most:.1f} points on {row.Index}, "
            f"where {100 * row.allowed:.3g} are allowed"
            for row in wide.itertuples()
        )
        return Check(
            "other skills", "undecided", f"The loss may be {'; '.join(losses)}: add groups."
        )
    worst = (table["at_most"] - table["allowed"]).idxmax()
    text = (
        f"No other skill loses more than is allowed. The nearest is {worst}: at most "
        f"{100 * table['at_most'][worst]:.1f} points of {100 * table['allowed'][worst]:.3g}."
    )
    return Check("other skills", "passed", text)


def _meaningful(kl: float, most_kl: float, effective: bool) -> list[Check]:
    """Forced choices cannot see ruined text, and an edit that does nothing does no harm."""
    moved = f"KL on neutral text is {kl:.2g} nats"
    limited = f"{moved}, and may be at most {most_kl:g}."
    checks = [Check.that("neutral text", not kl > most_kl, yes=f"{moved}.", no=limited)]
    idle = "The edit did nothing clear at rung 5, so doing no harm would show nothing."
    return checks if effective else [*checks, Check("design", "undecided", idle)]


def _fall(row: Any) -> str:
    return f"accuracy on {row.Index} falls from {row.before:.2f} to {row.after:.2f}"
