"""The interval of a paired difference between two rates."""

import numpy as np
import pytest
from scipy.stats import binomtest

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
