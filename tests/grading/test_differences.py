"""The interval of a paired difference between two rates."""

import numpy as np
import pytest
from scipy.stats import binomtest

import mechkit as mk
from mechkit.grading.differences import paired_differences


def interval(first, second):
    count = len(first)
    table = paired_differences(
        {"right": np.array([*first, *second], dtype=float)},
        np.repeat(["a", "b"], count),
        np.tile(np.arange(count), 2),
        [""] * 2 * count,
        seed=0,
    )
    return table.loc[0, ["low", "high"]].tolist()


def test_a_difference_of_rates_is_at_most_one():
    low, high = interval([0] * 16, [1] * 15 + [0])
    assert 0.5 < low < 15 / 16 and high == 1


def test_pairs_that_all_agree_leave_room_for_those_not_drawn():
    unseen = binomtest(0, 16).proportion_ci().high
    assert interval([0] * 16, [0] * 16) == pytest.approx([-unseen, unseen])
    assert interval([0] * 16, [1] * 16) == pytest.approx([1 - 2 * unseen, 1])


def test_changes_that_cancel_in_every_group_leave_room_too():
    outputs = {"response": ["yes", "no", "no", "yes"] * 6, "prompt": ["a", "b"] * 12}
    outputs |= {"level": ["x", "x", "y", "y"] * 6, "group": np.repeat(range(6), 4)}
    outputs["prompt"] = [
        f"{p}{g}" for p, g in zip(outputs["prompt"], outputs["group"], strict=True)
    ]
    row = mk.grade(outputs, {"yes": "contains:yes"}, by="level").differences.iloc[0]
    assert row["difference"] == 0 and row["high"] == pytest.approx(
        binomtest(0, 6).proportion_ci().high
    )
