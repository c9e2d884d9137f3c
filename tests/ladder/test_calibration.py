"""A quick, seeded part of benchmarks/calibration.py."""

from dataclasses import replace

import pytest

from benchmarks.calibration import most_by_chance, supported
from benchmarks.simulation import CONFOUNDS, NULL, STRONG, Simulated
from mechkit.ladder.verdict import height


@pytest.mark.parametrize(
    ("rung", "studies"), [(1, 100), (2, 20), (3, 8), (4, 4), (5, 200), (6, 60)]
)
def test_a_null_is_seldom_supported(rung, studies):
    assert supported(NULL, rung, studies) <= most_by_chance(studies)


def test_planted_effects_climb_every_rung():
    study = Simulated(STRONG, seed=0, permutations=39)
    assert height([study.rung(number) for number in range(1, 7)]) == 6


@pytest.mark.parametrize("name", CONFOUNDS)
def test_a_confound_stops_at_its_own_rung(name):
    truth, stop = CONFOUNDS[name]
    study = Simulated(truth, seed=0, permutations=39)
    verdicts = [study.rung(number).verdict for number in range(1, stop + 1)]
    assert verdicts == ["supported"] * (stop - 1) + ["not_supported"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("one verbalizer only", 'under "plain"'),
        ("a cue word", "not clearly better than by bag of words"),
        ("a steer that is an offset", "do not beat a constant offset"),
        ("a steer that damages the rest", "battery 0"),
    ],
)
def test_the_reason_names_the_confound(name, words):
    truth, stop = CONFOUNDS[name]
    assert words in Simulated(truth, seed=0, permutations=39).rung(stop).reason


def test_the_label_confound_would_fool_a_probe_that_pooled_the_sides():
    study = Simulated(CONFOUNDS["a probe that reads the label"][0], seed=0)
    pooled = replace(study.successes("target"), sides=None)
    assert pooled.sweep(study.activations("target"), permutations=39).best.p_adjusted <= 0.05
