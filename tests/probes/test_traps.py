"""Ways in which a probe seems to find something that is not there."""

import numpy as np
import pytest
import torch

import mechkit as mk
from mechkit.probes.permutations import permute
from mechkit.probes.readout import Readout
from mechkit.probes.target import NotTestable
from tests.probes.planted import layered, planted

QUICK = {"penalties": 1, "folds": 3, "permutations": 19}


def null_study(rng, layout):
    """Labels that owe nothing to activations, in groups whose rows resemble each other."""
    group, side = np.arange(80) // 4, np.arange(80) % 2
    unit = 2 * group + side if layout == "reworded pairs" else group
    arrays = [rng.normal(size=(40, 6))[unit] + 0.3 * rng.normal(size=(80, 6)) for _ in range(3)]
    label = {
        "constant": rng.permutation(np.arange(20) % 2)[group],
        "reworded pairs": side,
        "sides": rng.random(80) < np.where(side, 0.75, 0.25),
    }[layout]
    if layout == "sides":
        arrays = [x + 3 * side[:, None] for x in arrays]
    return layered(arrays), label, {"group": group, "within": side if layout == "sides" else None}


@pytest.mark.parametrize("layout", ["constant", "reworded pairs", "sides"])
@pytest.mark.slow
def test_random_labels_pass_the_corrected_test_about_once_in_twenty(layout):
    rng = np.random.default_rng(0)
    studies = (null_study(rng, layout) for _ in range(80))
    found = [mk.probe(a, y, **more, **QUICK).best for a, y, more in studies]
    ps = np.array([best.p_adjusted for best in found])
    assert np.mean([best.low <= 0.5 <= best.high for best in found]) > 0.89
    assert np.mean(ps <= 0.05) < 0.1 and 0.43 < ps.mean() < 0.62


@pytest.mark.slow
def test_the_headline_is_not_flattered_by_picking_the_best_of_many_layers():
    rng = np.random.default_rng(0)
    studies = [layered(rng.normal(size=(15, 60, 4)), label=np.arange(60) % 2) for _ in range(15)]
    sweeps = [mk.probe(acts, penalties=1, permutations=0) for acts in studies]
    assert np.mean([sweep.table["score"].max() for sweep in sweeps]) > 0.63
    assert np.mean([sweep.best.score for sweep in sweeps]) == pytest.approx(0.5, abs=0.06)


def test_rows_of_one_item_never_fall_on_both_sides_of_a_split():
    rng = np.random.default_rng(0)
    item = np.arange(200) // 2
    x, y = rng.normal(size=(100, 150))[item], rng.integers(2, size=100)[item]
    assert mk.probe(x, y, permutations=0).best.score > 0.85
    assert mk.probe(x, y, group=item, permutations=0).best.score < 0.62
    assert mk.probe(layered([x], Group=item), y, permutations=0).best.score < 0.62
    assert mk.probe(layered([x], group=y), "group", permutations=0).best.score > 0.85
    same_text = layered([x], texts=[f"item {i}" for i in item])
    assert mk.probe(same_text, y, permutations=0, surface=False).best.score < 0.62


def test_folds_follow_the_groups_and_the_seed_and_never_the_labels():
    x, y = planted()
    asked = [(y, 0), (np.sort(y), 0), (y, 1)]
    folds = [mk.probe(x, label, seed=seed, **QUICK).predictions["fold"] for label, seed in asked]
    assert folds[0].equals(folds[1]) and not folds[0].equals(folds[2])


def test_a_success_probe_that_reads_the_side_is_at_chance_within_sides():
    x, side = planted(300, gap=8)
    success = np.random.default_rng(1).random(300) < np.where(side, 0.85, 0.15)
    pooled = mk.probe(x, success, baselines={"side": side}, permutations=39)
    assert pooled.best.score > 0.75 and pooled.baselines["p"][0] > 0.05
    assert mk.probe(x, success, within=side, permutations=39).best.p_adjusted > 0.05
    with pytest.raises(NotTestable, match="`within` level"):
        mk.probe(x, side, within=side)


def test_success_that_points_opposite_ways_on_the_two_sides_needs_a_probe_for_each():
    x, accepts = planted(200, gap=4)
    side = np.array(["no", "yes"])[np.arange(200) % 2]
    success = accepts == (side == "yes")
    assert mk.probe(x, success, permutations=0).best.score < 0.62
    sweep = mk.probe(x, success, within=side, permutations=0)
    assert sweep.breakdown.set_index("level")["low"][["no", "yes"]].min() > 0.85
    assert sweep.direction(level="yes").vector[0] > 0 > sweep.direction(level="no").vector[0]
    with pytest.raises(mk.MechkitError, match="Name one: no, yes"):
        sweep.direction()


def test_a_probe_that_reads_length_or_a_word_does_not_beat_those_baselines():
    x, y = planted(gap=6)
    texts = [
        f"case {i:03} " + ("is really quite fine" if label else "is bad")
        for i, label in enumerate(y)
    ]
    sweep = mk.probe(layered([x], texts), y, **QUICK)
    assert sweep.best.p_adjusted == 0.05
    assert "does not clearly beat length (AUC 1.00) or bag of words" in sweep.reason
    plain = mk.probe(layered([x], [f"case {i:03}" for i in range(120)]), y, **QUICK)
    assert (plain.baselines["p"] < 0.001).all()


@pytest.mark.slow
def test_a_probe_that_only_restates_a_baseline_beats_it_about_once_in_twenty():
    rng = np.random.default_rng(0)
    side, options, ps = np.arange(120) % 2, QUICK | {"permutations": 0, "folds": 5}, []
    for _ in range(100):
        x = rng.normal(size=(120, 8)) + 20 * side[:, None] * np.eye(8)[0]
        success = rng.random(120) < np.where(side, 0.8, 0.2)
        ps.append(mk.probe(x, success, baselines={"side": side}, **options).baselines["p"][0])
    assert 0 < np.mean(np.array(ps) <= 0.05) < 0.1


@pytest.mark.parametrize("crossed", [True, False])
def test_a_code_private_to_each_family_does_not_survive_holding_families_out(crossed):
    rng = np.random.default_rng(0)
    row = np.arange(320)
    y, family, group = row % 2, row // 2 % 4, row // (8 if crossed else 2)
    x = rng.normal(size=(320, 5))
    x[row, family] += 4 * (y - 0.5)
    acts = layered([x], label=y, family=family, item=group)
    assert mk.probe(acts, group="item", **QUICK).best.score > 0.85
    unseen = mk.probe(acts, group="item", holdout="family", **QUICK | {"folds": 4})
    assert unseen.best.score < 0.62 and not unseen.untestable
    shared = mk.probe(layered([x + y[:, None]]), y, group=group, holdout=family, **QUICK)
    assert shared.best.p_adjusted == 0.05 and len(shared.breakdown) == 4


def test_a_perfect_score_that_luck_can_match_is_no_evidence_against_the_probe():
    """On one dimension, half of all probes point the right way."""
    row = np.arange(160)
    y, family = row % 2, row // 2 % 4
    x = (y + np.random.default_rng(0).normal(0, 0.01, 160))[:, None]
    found = mk.probe(x, y, holdout=family, **QUICK | {"permutations": 199})
    assert found.best.score == 1 and found.best.p_adjusted > 0.05
    assert found.verdict.status == "not_testable" and "perfect as well" in found.verdict.reason


def test_holding_out_a_wording_holds_out_its_items_too():
    rng = np.random.default_rng(0)
    item, wording = np.arange(240) // 3, np.arange(240) % 3
    x, y = rng.normal(size=(80, 120))[item], rng.integers(2, size=80)[item]
    assert mk.probe(x, y, holdout=wording, **QUICK).best.score > 0.9
    assert mk.probe(x, y, holdout=wording, group=item, **QUICK).best.score < 0.65


def test_a_cue_word_is_listed_only_if_it_crosses_the_split():
    x, y = planted(share=0.3)
    family = np.arange(120) % 3
    texts = [f"the {i} " + f"signed only{family[i]}" * y[i] for i in range(120)]
    cues = mk.probe(layered([x], texts), y, holdout=family, **QUICK).cue_words
    assert cues.to_numpy().tolist() == [["signed", "1", 1.0, 3]]


def test_too_few_distinct_permutations_is_no_test_and_not_a_null():
    x, _ = planted(60)
    group = np.arange(60) // 10
    sweep = mk.probe(x + 50 * (group % 2)[:, None], group % 2, group=group, folds=3)
    assert sweep.best.score == 1 and sweep.table[["p", "p_adjusted"]].isna().all(axis=None)
    assert "Cannot be tested. Too few distinct permutations" in sweep.summary()


def test_a_token_that_all_prompts_share_is_at_chance_whatever_its_rounding():
    x, y = planted()
    noisy = x[:1] + 2e-5 * y[:, None].astype(np.float32)
    assert mk.probe(noisy, y, **QUICK).table[["score", "p"]].to_numpy().tolist() == [[0.5, 1]]


@pytest.mark.parametrize("kind", ["ridge", "logistic", "mean_difference"])
def test_pairs_read_before_they_part_are_at_chance_whatever_their_rounding(kind):
    rng = np.random.default_rng(0)
    pair, y = np.arange(80) // 2, np.arange(80) % 2
    x = rng.normal(size=(2, 16))[pair % 2] + 2e-6 * y[:, None] * rng.normal(size=16)
    best = mk.probe(x, y, group=pair, kind=kind, permutations=0).best
    assert best.score == pytest.approx(0.5, abs=1e-12)


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
def test_equal_rows_tie_where_a_matrix_product_rounds_each_place_its_own_way(kind, monkeypatch):
    exact = Readout.__call__

    def by_place(readout, rows):
        values = exact(readout, rows)
        return values + 1e-6 * values.abs() * torch.arange(len(rows), device=rows.device)

    monkeypatch.setattr(Readout, "__call__", by_place)
    pair, y = np.arange(80) % 40, np.arange(80) // 40
    x = np.random.default_rng(0).normal(size=(40, 16))[pair]
    sweep = mk.probe(x, y, group=pair, kind=kind, permutations=19, baselines={"twin": x})
    assert [sweep.best.score, *sweep.baselines["score"]] == pytest.approx([0.5, 0.5], abs=1e-12)
    assert sweep.table["p"].tolist() == [1]
    matrix = mk.transfer({"a": x, "b": x + 1}, y, group=pair, kind=kind, permutations=0)
    assert matrix.values == pytest.approx(0.5, abs=1e-12)


def test_permutations_move_labels_with_their_group_and_keep_them_on_their_side():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(12), [2, 4, 4] * 4)
    none, side = np.zeros(40, int), np.arange(40) % 2
    constant = permute(group % 3, group, none, count=30, seed=0)
    assert (constant == constant[:, np.searchsorted(group, group)]).all()
    assert len(np.unique(constant, axis=0)) > 25

    y = rng.integers(2, size=40)
    drawn = permute(y, group, side, count=30, seed=0)
    blocks = [
        sorted(zip(*(np.bincount(group, row * (side == s)) for s in (0, 1)), strict=True))
        for row in drawn
    ]
    assert (drawn[0] == y).all() and all(block == blocks[0] for block in blocks)
    assert len(np.unique(drawn, axis=0)) > 25
