import numpy as np
import pytest
from scipy import stats as scipy_stats

from mechkit import stats


@pytest.mark.parametrize("alternative", ["two-sided", "greater"])
def test_a_sign_flip_of_few_groups_is_scipys_exact_test(alternative):
    values = np.random.default_rng(0).normal(0.4, size=(9, 3))
    expected = scipy_stats.permutation_test(
        (values.sum(1),), np.sum, permutation_type="samples", alternative=alternative
    ).pvalue
    p = stats.sign_flip(values.ravel(), np.repeat(np.arange(9), 3), alternative=alternative)
    assert p == pytest.approx(expected)


def test_fifty_rewordings_of_three_items_are_three_units():
    assert stats.sign_flip(np.ones(150), np.arange(150) % 3, alternative="greater") == 1 / 8


def test_groups_that_did_not_move_leave_a_sign_flip_exact():
    values = np.r_[np.ones(5), np.zeros(200)]
    assert stats.sign_flip(values, np.arange(205), alternative="greater") == 1 / 32
    assert stats.sign_flip(np.zeros(30), np.arange(30)) == 1


def test_rounding_does_not_break_a_tie():
    assert stats.sign_flip([0.1, 0.2, -0.3], [0, 1, 2], alternative="greater") == 5 / 8


def test_a_map_of_nulls_has_a_false_positive_about_once_in_twenty():
    rng = np.random.default_rng(0)
    maps = [stats.sign_flip_map(rng.normal(size=(10, 20)), np.arange(10)) for _ in range(300)]
    assert 0.02 < np.mean([adjusted.min() <= 0.05 for _, adjusted in maps]) < 0.08
    assert np.mean([plain.min() <= 0.05 for plain, _ in maps]) > 0.5


def test_a_large_effect_neither_hides_a_smaller_one_nor_is_hidden_by_steady_specks():
    rng = np.random.default_rng(0)
    uneven, smaller, specks = rng.exponential(5, (8, 1)), rng.normal(0.2, 0.05, (8, 1)), 1e-4
    values = np.hstack([uneven, smaller, np.zeros((8, 1)), specks * rng.normal(size=(8, 200))])
    p, adjusted = stats.sign_flip_map(values, np.arange(8))
    assert np.flatnonzero(adjusted <= 0.05).tolist() == [0, 1]
    assert p[2] == adjusted[2] == 1 and (adjusted >= p).all()


def test_holm_steps_down_in_the_order_given():
    assert stats.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_a_rank_p_counts_the_observation_and_ties():
    assert stats.rank_p(5, np.zeros(19)) == 0.05
    assert stats.rank_p(1, [0, 1, 2]) == 0.75
    assert np.isnan(stats.rank_p(np.nan, [0, 1, 2]))


def test_a_resample_takes_groups_whole():
    weights = stats.bootstrap_weights(["a", "b", "a", "c"], draws=50)
    assert (weights[:, 0] == weights[:, 2]).all() and (weights[:, 1:].sum(1) == 3).all()


def test_an_interval_covers_the_mean_with_few_groups_of_similar_rows():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(10), 5)
    values = rng.normal(size=(10, 1000))[groups] + 0.1 * rng.normal(size=(50, 1000))
    low, high = stats.mean_interval(values, groups)
    assert 0.925 < np.mean((low < 0) & (high > 0)) < 0.975


def test_one_group_gives_no_interval():
    assert np.isnan(stats.mean_interval([1.0, 2.0], [0, 0])).all()


def test_halves_keep_groups_whole_whatever_the_row_order():
    groups = np.arange(40) % 10
    tune = stats.split_half(groups, seed=3)
    assert tune.sum() == 20 and not set(groups[tune]) & set(groups[~tune])
    assert (stats.split_half(groups[::-1], seed=3) == tune[::-1]).all()


def test_a_bound_stays_open_when_nothing_flips():
    right = np.ones(150, bool)
    wilson = scipy_stats.binomtest(0, 150).proportion_ci(0.9, method="wilson").high
    assert stats.loss_bounds(right, right, np.arange(150)) == pytest.approx((-wilson, wilson))
    assert stats.loss_bounds(right, right, np.arange(150) % 10)[1] > 0.2
    assert stats.loss_bounds(right, ~right, np.arange(150))[1] == 1


def test_a_loss_at_the_margin_passes_it_about_once_in_twenty():
    rng = np.random.default_rng(0)
    outcomes = rng.choice(3, p=[0.14, 0.04, 0.82], size=(1000, 150))
    highs = [stats.loss_bounds(row != 1, row != 0, np.arange(150))[1] for row in outcomes]
    assert 0.025 < np.mean(np.array(highs) < 0.1) < 0.07
