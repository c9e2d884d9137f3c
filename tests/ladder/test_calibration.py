"""A quick, seeded part of benchmarks/calibration."""

from dataclasses import replace
from functools import partial

import pytest

import mechkit as mk
from benchmarks.calibration import arrays, claims, count, edits, most_by_chance
from benchmarks.calibration.network import Wiring
from benchmarks.calibration.studies import CONFOUNDS, NULL, STRONG, Simulated, climbs
from mechkit.ladder.rungs.rung import height

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("rung", "studies"), [(1, 100), (2, 30), (5, 200), (6, 30)])
def test_a_null_is_seldom_supported(rung, studies):
    assert count(partial(climbs, NULL, rung), studies) <= most_by_chance(studies) <= studies / 4


def test_planted_effects_climb_every_rung():
    study = Simulated(STRONG, seed=0, permutations=39)
    assert height([study.rung(number) for number in range(1, 7)]) == 6


NAMED = {
    "less harm than the control does": 'less harm: against "baseline" it moves D by -',
    "one verbalizer only": 'under "plain"',
    "a cue word": "not clearly beat bag of words",
    "one family of four at chance": 'half of its lead over chance on "0"',
    "a steer that is an offset": "do not beat a constant offset",
    "a steer that damages the rest": "battery 0",
}


@pytest.mark.parametrize("name", CONFOUNDS)
def test_a_confound_passes_the_rung_below_its_own_and_is_named_there(name):
    truth, stop = CONFOUNDS[name]
    below, own = map(Simulated(truth, seed=0, permutations=39).rung, (stop - 1, stop))
    assert below.verdict.supported and not own.verdict.supported
    assert NAMED.get(name, "") in own.reason


def test_the_label_confound_would_fool_a_probe_that_pooled_the_sides():
    study = Simulated(CONFOUNDS["a probe that reads the label"][0], seed=0)
    pooled = replace(study.successes("target"), sides=None)
    assert pooled.sweep(study.activations("target"), permutations=39).best.p_adjusted <= 0.05


@pytest.mark.parametrize("axis", ["family", "paraphrase"])
def test_a_probe_that_points_the_right_way_by_luck_seldom_generalizes(axis):
    truth, studies = CONFOUNDS[f"a signal for each {axis}"][0], 20
    lucky = sum(Simulated(truth, seed, 39).unseen_p(axis) <= 0.05 for seed in range(studies))
    assert lucky <= most_by_chance(studies)


def test_the_best_of_many_random_directions_is_seldom_supported():
    assert count(edits.FALSE["The best of 10 random directions"], 8) <= 1


@pytest.mark.parametrize("name", [name for name in edits.FALSE if "best of" not in name])
def test_a_false_claim_about_an_edit_is_not_supported(name):
    assert not edits.FALSE[name](0)


@pytest.mark.parametrize("name", edits.TRUE)
def test_a_true_claim_about_an_edit_is_supported(name):
    assert edits.TRUE[name](0)


@pytest.mark.parametrize(
    ("study", "truth", "rung"),
    [
        (claims.about_text, {"ramble": 9}, 2),
        (claims.about_a_concept, {"cued": True}, 3),
        (claims.about_two_models, {"yes": 1}, 2),
    ],
)
def test_the_confound_of_each_other_claim_passes_one_rung_and_not_its_own(study, truth, rung):
    assert study([rung - 1, rung], 0, **truth) == ["supported", "not_supported"]


def test_a_concept_that_nothing_reads_is_decodable_and_not_used():
    found = claims.about_a_concept([1, 3, 5], 0, unused=2)
    assert found == ["not_supported", "supported", "not_supported"]


@pytest.mark.parametrize("name", claims.TRUE)
def test_a_true_claim_of_each_other_kind_is_supported(name):
    assert claims.TRUE[name](0)


@pytest.mark.parametrize("expect", ["corrects", "disrupts"])
def test_an_edit_that_only_ruins_the_text_is_not_supported(expect):
    assert not claims.ruining(0, expect=expect)


def test_a_strong_concept_is_found_though_shams_flip_as_many_answers():
    assert claims.about_a_concept([5], 0, used=4) == ["supported"]


def test_scaled_logits_are_not_said_to_improve_the_answers():
    assert not claims.scaled(0)


@pytest.mark.parametrize("name", arrays.FALSE)
def test_a_false_claim_about_arrays_is_seldom_supported(name):
    studies = 20 if "words" in name else 200
    assert count(arrays.FALSE[name], studies) <= most_by_chance(studies)


@pytest.mark.parametrize("name", arrays.TRUE)
def test_a_true_claim_about_arrays_is_mostly_supported(name):
    assert count(arrays.TRUE[name], 20) >= 16


@pytest.mark.parametrize(
    ("name", "studies", "least"),
    [("Mean, exponential", 400, 0.92), ("Share of 0.9", 400, 0.92), ("AUC of 0.95", 40, 0.9)],
)
def test_intervals_cover_at_8_groups(name, studies, least):
    assert count(partial(arrays.COVERED[name], 8), studies) >= least * studies


def test_a_target_with_no_failures_is_given_to_its_control(tmp_path):
    model = edits.write_study(tmp_path, Wiring(effort=6), 0)
    report = mk.run(tmp_path, out=tmp_path / "out", model=model, rungs="5,6")
    assert (report.items["margin, try"] > 0).all()
    assert report.rungs[4].status == "supported"
    assert 'under the control "idle"' in report.rungs[4].reason
