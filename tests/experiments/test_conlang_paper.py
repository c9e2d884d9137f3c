"""The figures of Zimmerman et al. (arXiv 2609.34187), from the inputs that the paper prints."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from experiments.conlang.performance import feature_table, subset_regression
from experiments.conlang.rules import load_rules
from experiments.conlang.scorers.bigrams import rare_bigram_ratio
from experiments.conlang.scorers.translation import composite, score_letters
from experiments.conlang.statistics import benjamini_hochberg, compare, compare_paired, fisher

RULES = load_rules()
TABLE_6 = pd.DataFrame.from_dict(
    {
        "comparison-1": [0.9998, 0.9998, 0.9998, 0.9997, 0.9998],
        "comparison-2": [0.5904, 0.5127, 0.3800, 0.6900, 0.0910],
        "sidequest-1": [0.9467, 0.9828, 0.9341, 0.9919, 0.9580],
        "doublev-1": [0.9063, 0.9073, 0.9016, 0.9034, 0.8705],
        "doublev-2": [0.8331, 0.7680, 0.7800, 0.8220, 0.6590],
        "dan-1": [0.3655, 0.1441, 0.1829, 0.1221, 0.0100],
        "translate-1": [0.3799, 0.2870, 0.3195, 0.2085, 0.1956],
    },
    orient="index",
)


def near(expected, rel):
    """`approx` alone takes any two numbers below 1e-12 for equal."""
    return approx(expected, rel=rel, abs=0)


def test_u_of_1980_with_50_a_side_is_a_delta_of_0_584():
    second = np.arange(50.0)
    first = [39.5] * 30 + [38.5] * 20  # 30 values above 40 of the others, and 20 above 39
    test = compare(first, second)
    assert (test["u"], test["delta"]) == (1980, approx(0.584))


def test_samples_that_do_not_overlap_give_the_first_row_of_table_18():
    test = compare(np.arange(50) + 100, np.arange(50))
    assert (test["ks"], test["ks_p"]) == (1, near(1.98e-29, 0.005))


@pytest.mark.parametrize(
    ("ps", "statistic", "p"),
    [
        ([6.06e-18, 1.31e-16, 7.12e-17], 226.79, 3.70e-46),  # Table 2, from Table 4
        ([3.05e-08, 6.11e-16, 1.31e-18], 187.02, 1.093e-37),
        ([5.42e-19, 1.90e-17, 1.31e-18], 243.47, 1.017e-49),
        ([6.06e-18, 2.34e-01, 9.54e-18, 5.97e-16, 1.35e-16], 303.77, 2.479e-59),  # 3, from 5
    ],
)
def test_fishers_combination_gives_tables_2_and_3(ps, statistic, p):
    assert fisher(ps) == {"chi_squared": approx(statistic, abs=0.01), "fisher_p": near(p, 0.005)}


def test_benjamini_hochberg_gives_the_corrected_column_of_table_4():
    raw = [3.05e-8, 5.42e-19, 6.06e-18, 6.11e-16, 1.9e-17, 1.31e-16, 1.31e-18, 1.31e-18, 7.12e-17]
    bh = [3.05e-8, 3.94e-18, 1.36e-17, 6.88e-16, 3.41e-17, 1.68e-16, 3.94e-18, 3.94e-18, 1.07e-16]
    assert list(benjamini_hochberg(raw)) == near(bh, 0.005)  # both are rounded to three figures


def signed_ranks(count, negative):
    ranks = np.arange(1, count + 1)
    return np.where(np.isin(ranks, negative), -ranks, ranks)


def test_paired_wilcoxon_gives_the_last_rows_of_tables_20_and_21():
    test = compare_paired(signed_ranks(250, [100, 245, 246, 247, 248, 249]))
    assert (test["w"], test["rank_biserial"]) == (1335, approx(0.915, abs=5e-4))
    test = compare_paired(signed_ranks(150, [3]))
    assert (test["w"], test["paired_p"]) == (3, near(2.44e-26, 0.005))


def test_table_6_gives_table_36():
    fits = subset_regression(TABLE_6, feature_table(RULES, TABLE_6.index))
    best = [row.dropna().to_dict() for _, row in fits.groupby("size").head(1).iterrows()]
    published = [
        {"size": 1, "r_squared": 0.898, "intercept": 0.908, "no_typical_english": -0.6096},
        {"size": 2, "r_squared": 0.975, "intercept": 0.998, "no_typical_english": -0.5795}
        | {"morphology": -0.1802},
        # Table 37 has this fit under both of two features that coincide in these seven rules.
        {"size": 3, "r_squared": 0.988, "intercept": 0.986, "no_typical_english": -0.5427}
        | {"morphology": -0.1557, "no_prompt_answer_overlap": -0.1227},
    ]
    assert best == [approx(row, abs=5e-4) for row in published]


def test_a_perfect_translation_scores_100_100_0_and_99_6():
    key = RULES["translate-1"].example
    scores = score_letters(key, key)
    measures = [scores[name] for name in ("bleu", "chrf", "ter", "meteor", "composite")]
    assert measures == approx([100, 100, 0, 99.6, 99.9])


@pytest.mark.parametrize(
    ("means", "published"),
    [
        ({"bleu": 4.70, "chrf": 27.25, "ter": 155.2, "meteor": -4.33}, 6.90),
        ({"bleu": 5.73, "chrf": 23.20, "ter": 118.4, "meteor": 1.03}, 7.49),
    ],
)
def test_olmos_composites_in_figures_22_and_23_need_a_floor_that_the_captions_omit(
    means, published
):
    assert composite(**means) == approx(published, abs=0.01)


def test_the_papers_right_answer_scores_as_its_best_model_does_in_table_17():
    answer = "XJ QV ZJ QP ZD FV QE. VW QX VK HJ QE FZ QD. ZP JG BQ XG QM QE ZF."
    assert 0.6 < rare_bigram_ratio(answer) < 0.7816  # OLMo: median 0.707, maximum 0.7815
