"""Rungs 5 and 6: does an edit of the activations correct failures, and leave the rest alone?"""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mechkit.ladder.verdict import LEVEL, Rung, Verdict, all_of, too_few_groups
from mechkit.probes import NotTestable
from mechkit.stats import loss_bounds, sign_flip
from mechkit.steering import Evidence

USUAL_FLIPS = 0.1  # the share of a battery that a harmless edit is taken to flip, half each way

Answered = tuple[np.ndarray, np.ndarray, np.ndarray]  # right before, right after, groups


def check_failures(correct: np.ndarray, groups: np.ndarray, tune: np.ndarray) -> None:
    """Raise `NotTestable` where even an edit that corrected every failure could not pass."""
    on_tune, on_test = (len(set(groups[~correct & half])) for half in (tune, ~tune))
    if not on_tune or too_few_groups(on_test):
        raise NotTestable(
            f"Too few groups have a failure to choose a correction and test it: {on_tune} on tune "
            f"and {on_test} on test. Add groups, or harder items."
        )


def intervention(name: str | None, evidence: Evidence | None, looks: int = 1) -> Rung:
    """Rung 5, from the evidence on test for the candidate that was chosen on tune, if one was."""
    if evidence is None:
        return Rung(5, "not_supported", "Every candidate lowers top-1 accuracy on tune.")
    reason = f"Chosen on tune: {name}. {evidence.reason}"
    if looks > 1:
        reason += f" The test split has been looked at {looks} times, so these p are too small."
    return Rung(5, "supported" if evidence.supported else "not_supported", reason)


def specificity(batteries: Mapping[str, Answered], margin: float, seed: int = 0) -> Rung:
    """Rung 6: with the intervention on, no battery loses more than `margin` of its accuracy."""
    table = pd.DataFrame(
        {"battery": name, **_loss(*answered, margin, seed)} for name, answered in batteries.items()
    )
    verdict = all_of(table["verdict"])
    deciding = table[table["verdict"] == verdict]
    points = f"{100 * margin:g} points"
    if verdict == "supported":
        worst = next(table.nlargest(1, "at_most").itertuples())
        reason = (
            f"No battery loses more than {points}. The highest bound is "
            f"{100 * worst.at_most:.1f}, for {worst.battery}."
        )
    elif verdict == "not_supported":
        falls = (f"{b.battery} ({b.before:.2f} to {b.after:.2f})" for b in deciding.itertuples())
        reason = f"Accuracy clearly falls by more than {points} on {', '.join(falls)}."
    else:
        reason = f"A loss of more than {points} is neither shown nor ruled out."
        wide, guessed = (deciding[deciding["above_chance"] == able] for able in (True, False))
        if len(wide):
            bounds = (
                f"{100 * b.at_least:.1f} to {100 * b.at_most:.1f} on {b.battery}"
                for b in wide.itertuples()
            )
            reason += f" It may be {', '.join(bounds)}; add groups."
        if len(guessed):
            scores = ", ".join(f"{b.battery} ({b.before:.2f})" for b in guessed.itertuples())
            reason += f" The model is not above chance on {scores}; give easier items."
    return Rung(6, verdict, reason, {"Accuracy lost, with one-sided 95% bounds": table})


def groups_for(margin: float, batteries: int = 5) -> int:
    """About how many groups each battery needs for a harmless edit to pass four times in five."""
    deviations = ndtri(1 - LEVEL) + ndtri(0.8 ** (1 / batteries))
    return ceil(USUAL_FLIPS * (deviations / margin) ** 2)


def _loss(
    before: np.ndarray, after: np.ndarray, groups: np.ndarray, margin: float, seed: int
) -> dict[str, Any]:
    low, high = loss_bounds(before, after, groups, level=LEVEL)
    # A model that guesses has nothing to lose, so any edit would look harmless.
    able = sign_flip(before - 0.5, groups, alternative="greater", seed=seed) <= LEVEL
    holds: Verdict = "supported" if able and high <= margin else "not_testable"
    return {
        "groups": len(set(groups)),
        "before": before.mean(),
        "after": after.mean(),
        "at_least": low,
        "at_most": high,
        "above_chance": able,
        "verdict": "not_supported" if low > margin else holds,
    }
