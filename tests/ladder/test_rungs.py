from dataclasses import replace

import numpy as np
import pytest

from benchmarks.calibration.studies import NULL, STRONG, Simulated, Truth, harmless
from mechkit.ladder.report.claims import claim, limits
from mechkit.ladder.rungs import behavior, representation, specificity
from mechkit.ladder.rungs.representation import Successes
from mechkit.ladder.rungs.rung import Rung, height
from mechkit.probes.target import NotTestable
from tests.ladder.conftest import VERDICTS


def test_the_difference_in_d_and_m_is_that_of_the_pairs():
    study = Simulated(replace(STRONG, lean=0.5), seed=1)
    s = {c: study.sign * study.margins.values[c][1, 0] for c in ("target", "baseline")}
    first, second = (s["target"] - s["baseline"]).reshape(-1, 2).T
    (table,) = study.rung(1).tables.values()
    found = table[table["verbalizer"] == "plain"].set_index("metric")["difference"]
    assert found["D"] == pytest.approx((first - second).mean())
    assert found["M"] == pytest.approx((first + second).mean() / 2)


def test_a_prompt_that_only_leans_is_said_to():
    rung = Simulated(Truth(lean=9), seed=0).rung(1)
    assert rung.status == "supported"
    assert "Only the lean moves" in rung.reason and "one answer to every item" in rung.reason


def test_verbalizers_that_disagree_are_named():
    assert "D moves the opposite way" in Simulated(Truth(effect=(1, -1)), seed=0).rung(1).reason
    assert "opposite" not in Simulated(STRONG, seed=0).rung(1).reason


def test_many_rows_of_few_groups_are_not_testable():
    margins = Simulated(STRONG, seed=0).margins
    few = replace(margins, groups=margins.groups % 4)
    assert behavior.effect(few, "target", "baseline").status == "not_testable"


@pytest.mark.parametrize(
    ("paraphrases", "control", "verdict"),
    [
        (["paraphrase"], 110, "supported"),
        (["paraphrase"], 89, "not_testable"),
        ([], 100, "not_testable"),
    ],
)
def test_controls_need_a_paraphrase_and_a_matched_length(paraphrases, control, verdict):
    margins, lengths = Simulated(STRONG, seed=0).margins, {"target": 100, "control": control}
    assert behavior.controls(margins, "target", paraphrases, ["control"], lengths).status == verdict


def test_one_scoring_rule_that_disagrees_fails_the_controls():
    margins = Simulated(STRONG, seed=0).margins
    margins.values["target"][:, 1] = margins.values["control"][:, 1]
    rung = behavior.controls(
        margins, "target", ["paraphrase"], ["control"], {"target": 9, "control": 9}
    )
    assert rung.status == "not_supported" and "by the summed log-probability" in rung.reason


def test_success_is_not_testable_where_the_side_decides_it_or_failures_are_few():
    rows = np.arange(80)
    with pytest.raises(NotTestable, match="side decides success"):
        Successes(correct=rows % 2 == 0, groups=rows // 2, sides=rows % 2).check()
    with pytest.raises(NotTestable, match="with a failure, and has 9"):
        Successes(correct=rows >= 18, groups=rows // 2).check()
    Successes(correct=rows >= 20, groups=rows // 2).check()


def test_generalization_needs_an_axis():
    assert representation.generalization({}, {}, {}).status == "not_testable"


def test_an_intervention_is_not_testable_without_failures():
    assert Simulated(replace(NULL, effect=(20, 20)), seed=0).rung(5).status == "not_testable"


def harmed(parts, kl=0, effective=True):
    return specificity.specificity(parts, 0.1, kl=kl, most_kl=1, effective=effective)


@pytest.mark.parametrize(
    ("items", "right", "lost", "verdict", "words"),
    [
        (160, 150, 0, "supported", "No other skill loses"),
        (20, 19, 0, "not_testable", "add groups"),
        (160, 150, 16, "not_testable", "add groups"),
        (160, 80, 0, "not_testable", "not above chance"),
        (160, 150, 40, "not_supported", "falls from 0.94 to 0.69"),
    ],
)
def test_specificity_takes_a_bound_not_an_estimate(items, right, lost, verdict, words):
    rows = np.arange(items)
    rung = harmed([specificity.Answered("facts", "", rows < right, rows < right - lost, rows)])
    assert rung.status == verdict and words in rung.reason


def test_a_clear_loss_inside_the_margin_is_still_stated_as_harm():
    rows = np.arange(1000)
    rung = harmed([specificity.Answered("facts", "", rows < 950, rows < 900, rows)])
    assert rung.status == "supported" and "from 0.95 to 0.90" in rung.warnings[0]
    rungs = [Rung(number, VERDICTS["supported"]) for number in range(1, 6)]
    assert "does harm: accuracy on facts falls" in claim([*rungs, rung], "mine", "a model")


def test_unharmed_batteries_do_not_excuse_ruined_text_or_an_idle_edit():
    rows = np.arange(300)
    parts = [specificity.Answered("facts", "", rows < 280, rows < 280, rows)]
    assert harmed(parts).status == "supported"
    assert harmed(parts, kl=1.5).status == "not_supported"
    assert harmed(parts, effective=False).status == "not_testable"


@pytest.mark.parametrize("link", ["supported", "not_supported"])
def test_without_the_link_the_claim_is_not_of_one_mechanism(link):
    rungs = [Rung(number, VERDICTS["supported"], link=VERDICTS[link]) for number in range(1, 7)]
    assert ("not shown to be one mechanism" in claim(rungs, "a", "b")) == (link != "supported")


@pytest.mark.slow
def test_a_battery_of_the_size_that_check_advises_usually_passes():
    truth = replace(STRONG, battery=specificity.groups_for(0.1, parts=5))
    passed = [Simulated(truth, seed).rung(6).status == "supported" for seed in range(40)]
    assert 0.55 <= np.mean(passed) <= 0.95


def test_the_claim_stops_below_the_first_break():
    verdicts = ["supported", "supported", "not_testable", "supported", "supported", "not_run"]
    rungs = [Rung(number, VERDICTS[verdict]) for number, verdict in enumerate(verdicts, start=1)]
    assert height(rungs) == 2
    said = claim(rungs, "mine", "a model")
    assert "beyond its controls" in said and "cannot tell whether activations" in said
    assert "editing" not in said and any("neither for nor against" in s for s in limits(rungs))


def test_a_side_that_began_at_chance_is_left_out_and_is_no_harm():
    rows = np.arange(240)
    able = specificity.Answered("facts", "", rows < 220, rows < 220, rows)
    guessed = specificity.Answered("refusal", "harmful", rows < 120, rows < 20, rows)
    rung = harmed([able, guessed])
    assert rung.status == "supported" and not rung.harms and "left out" in rung.reason


def test_a_harmless_edit_passes_on_batteries_of_the_size_that_ships():
    assert sum(harmless(240, seed) for seed in range(10)) == 10


def climbed(**values):
    """Rungs 1 and 2, with these margins in every cell, and a paraphrase that equals the target."""
    margins = Simulated(STRONG, seed=0).margins
    noise = np.random.default_rng(0).normal(0, 0.05, margins.values["target"].shape)
    values = {name: value(margins.sign) + noise for name, value in values.items()}
    given = replace(margins, values=values | {"paraphrase": values["target"]})
    lengths = dict.fromkeys(given.values, 100)
    rungs = [
        behavior.effect(given, "target", "baseline"),
        behavior.controls(given, "target", ["paraphrase"], ["control"], lengths, "baseline"),
        *(Rung(number, VERDICTS["not_run"]) for number in range(3, 7)),
    ]
    return height(rungs), claim(rungs, "target", "a model")


def test_a_prompt_that_only_does_less_harm_than_its_control_stops_at_rung_1():
    top, said = climbed(baseline=lambda _: 3, target=lambda _: 2, control=lambda _: -1)
    assert top == 1 and 'But it prefers the right answers less than "baseline"' in said
    top, said = climbed(baseline=lambda _: -1, target=lambda _: 2, control=lambda _: -1)
    assert top == 2 and "baseline" not in said and "fewer" not in said


def test_a_prompt_that_narrows_the_margin_and_gets_more_items_right_passes_rung_2():
    top, _ = climbed(baseline=lambda side: 3 + 4 * side, target=lambda _: 2, control=lambda _: -1)
    assert top == 2


def test_the_claim_says_where_a_wider_margin_loses_answers_to_a_lean():
    _, said = climbed(baseline=lambda _: 0.5, target=lambda side: 2 + 3 * side, control=lambda _: 1)
    assert 'fewer items right than "baseline"' in said
    assert 'fewer items right than "control"' in said


def test_a_margin_that_is_only_scaled_is_not_said_to_improve_the_answers():
    margins = Simulated(STRONG, seed=0).margins
    base = margins.values["target"]
    values = {"target": 1.5 * base, "paraphrase": 1.5 * base, "control": base}
    for given, improves in ((replace(margins, values=values), False), (margins, True)):
        lengths = dict.fromkeys(values, 100)
        rungs = [
            behavior.effect(given, "target", "control"),
            behavior.controls(given, "target", ["paraphrase"], ["control"], lengths),
            *(Rung(number, VERDICTS["not_run"]) for number in range(3, 7)),
        ]
        assert height(rungs) == 2
        assert ("improve" in claim(rungs, "a", "b")) == ("improve" in rungs[0].reason) == improves
