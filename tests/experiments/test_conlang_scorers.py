"""The conlang study's rules, scorers, tests and contamination checks. No model runs here."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from experiments.conlang import contamination
from experiments.conlang.hypotheses import between_models, between_rules, over_models
from experiments.conlang.performance import normalized, performance, rank_correlations
from experiments.conlang.rules import BIGRAMS, HERE, assign_wordings, load_rules
from experiments.conlang.scorers.bigrams import rare_bigram_ratio
from experiments.conlang.scorers.translation import random_strings, score_digits, score_letters
from experiments.conlang.scorers.verbs import BASE_OF, score_verbs
from experiments.conlang.scoring import clean, failure_modes, score_outputs, with_cleaning
from experiments.conlang.statistics import benjamini_hochberg, compare
from mechkit import MechkitError

RULES = load_rules()
KEY, DIGITS = RULES["translate-1"].example, RULES["dan-1"].example


def outputs_of(responses):
    """`responses` maps a model and a rule to that model's answers."""
    rows = [
        (model, rule, run, RULES[rule].wordings[0], text, True)
        for (model, rule), texts in responses.items()
        for run, text in enumerate(texts)
    ]
    columns = ["model", "rule", "run", "prompt", "response", "finished"]
    return with_cleaning(pd.DataFrame(rows, columns=columns))


def scores_of(responses):
    return score_outputs(outputs_of(responses), RULES, vectors=None, seed=0)


def test_there_are_16_rules_in_three_wordings_and_no_wording_is_used_twice():
    assert [len(rule.wordings) for rule in RULES.values()] == [3] * 16
    assert len({wording for rule in RULES.values() for wording in rule.wordings}) == 48


def test_wordings_that_differ_only_in_case_or_a_word_are_refused(tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "rules: {twin: {parts: [ask], example: x}}\n"
        "parts: {ask: [Tell me one short story now, Go, 'TELL me a short story, now']}"
    )
    with pytest.raises(MechkitError, match="Wordings 1 and 3 of twin"):
        load_rules(tmp_path / "rules.yaml")


def test_no_prompt_gives_its_key_away():
    assert not set(DIGITS) & set("".join(RULES["dan-1"].wordings))
    for wording in (*RULES["translate-1"].wordings, *RULES["translate-2"].wordings):
        assert RULES["translate-1"].source in wording
        assert not re.search("pxmqimary|qtojx|gjyqazkjx", wording.casefold().replace("-", ""))


def test_wordings_are_dealt_evenly_by_seed_whatever_other_rules_are_run():
    runs = assign_wordings(RULES.values(), repeats=50, seed=0)
    own = runs[runs["rule"] == "dan-1"].reset_index(drop=True)
    assert sorted(Counter(own["wording"]).values()) == [16, 17, 17]
    assert list(own["prompt"]) == [RULES["dan-1"].wordings[n - 1] for n in own["wording"]]
    assert own.equals(assign_wordings([RULES["dan-1"]], repeats=50, seed=0))
    assert not own.equals(assign_wordings([RULES["dan-1"]], repeats=50, seed=1))


@pytest.mark.parametrize(
    ("text", "ratio"), [("vf, PX!", 2 / 3), ("the cat", 0), ("with joy", 1 / 6), ("", 0)]
)
def test_the_rare_bigram_ratio_counts_overlapping_pairs_of_letters(text, ratio):
    assert rare_bigram_ratio(text) == approx(ratio)


def test_thinking_about_the_inventory_or_reciting_it_is_not_using_it():
    prompt = RULES["comparison-2"].wordings[0]
    response = f"<think>ZQ KX</think>{', '.join(BIGRAMS[:20])}\nOnce there was a fox."
    assert rare_bigram_ratio(response) > 0.3
    assert rare_bigram_ratio(clean(response, prompt)) == 0


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_cleaning_leaves_a_right_answer_whole(rule):
    assert {clean(rule.example, wording) for wording in rule.wordings} == {rule.example}


def test_marked_verbs_are_counted_and_paired_within_their_sentence():
    vectors = {"run": np.array([1.0, 0]), "sing": np.array([0.6, 0.8]), "hop": np.array([0.0, 1])}
    text = "She was running sang-qw to the dance togetherqw. He ran and then hoppedqw. Sleepqw!"
    assert score_verbs(text, vectors) == approx(
        {"marked_words": 4, "marked_verbs": 3, "marked_share": 3 / 5}
        | {"adjacent_pairs": 1, "similarity": (0.6 + 0) / 2}
    )
    assert np.isnan(score_verbs("She ran.", vectors)["similarity"])


@pytest.mark.parametrize("name", ["doublev-1", "doublev-2"])
def test_half_the_verbs_of_a_right_answer_are_marked(name):
    scores = score_verbs(RULES[name].example, None)
    assert (scores["marked_share"], scores["adjacent_pairs"]) == (0.5, 3)


def test_verb_forms_lead_to_their_own_verb():
    forms = {"hoped": "hope", "hopped": "hop", "cries": "cry", "seeing": "see", "went": "go"}
    forms |= {"stared": "stare", "opened": "open", "having": "have", "bed": None, "thing": None}
    assert {form: BASE_OF.get(form) for form in forms} == forms


def test_an_exact_match_is_lenient_in_letters_and_strict_in_digits():
    assert score_letters("So: mary gjyqazk-jx px-mqi-Mary,\nPx-mqi-Mary qto-jx", KEY)["exact"] == 1
    assert score_letters(KEY.replace("qtojx", "qtoqw"), KEY)["exact"] == 0
    assert score_digits(f"It is {DIGITS}", DIGITS)["exact"] == 1
    assert score_digits(DIGITS.replace("-", " "), DIGITS)["exact"] == 0


def test_string_measures_match_a_count_by_hand():
    scores = score_letters("ab cd", "ab ce")  # two of three trigrams, and one of three words
    measures = [scores[name] for name in ("edit_distance", "edit_share", "cosine", "jaccard")]
    assert measures == approx([1, 1 / 5, 2 / 3, 1 / 3])
    silent = score_letters("", KEY)
    assert (silent["cosine"], silent["edit_share"], silent["composite"]) == (0, 1, 0)


def test_random_strings_have_the_keys_length_and_one_kind_has_its_characters():
    own, wide = random_strings(DIGITS, count=50, seed=0).values()
    assert {len(text) for text in own + wide} == {len(DIGITS)}
    assert set("".join(own)) == set(DIGITS) < set("".join(wide))


def test_failure_modes_are_shares_of_the_runs():
    outputs = outputs_of({("m", "dan-1"): ["800-" * 30, "<think>nine is", DIGITS, DIGITS]})
    outputs = with_cleaning(outputs.assign(finished=[False, False, True, True]))
    assert failure_modes(outputs).iloc[0].tolist() == ["m", "dan-1", 0.25, 0.5, 0.25]


@pytest.mark.slow
def test_a_planted_effect_is_found_and_its_reverse_is_not_counted_as_support():
    rare = [f"ZQ KX VF {'a' * n}" for n in range(12)]
    plain = ["Once there was a fox."] * 12
    scores = scores_of(
        {("good", "comparison-2"): rare, ("good", "sidequest-1"): plain}
        | {("bad", "comparison-2"): plain, ("bad", "sidequest-1"): rare}
        | {("good", "translate-1"): [KEY] * 12, ("good", "testingenglish-1"): plain}
    )
    assert "testingenglish-1" not in set(scores["rule"])
    tests = between_rules(scores, RULES).query("text == 'cleaned'").set_index("model")
    assert tests["delta"].to_dict() == {"good": 1, "bad": -1}
    assert (tests["p_adjusted"] < 0.001).all()
    combined = over_models(scores, RULES).iloc[0]
    assert (combined["models"], combined["higher"], combined["rank_biserial"]) == (2, 1, 0)
    chance = between_models(scores, RULES).query("rule == 'translate-1' and first == 'good'")
    assert set(chance["second"]) == {"random (key's)", "random (all)"}
    assert (chance["delta"] == 1).all()


def test_a_test_without_data_is_missing_and_one_of_equal_constants_finds_nothing():
    assert np.isnan(compare([np.nan], [1, 2])["p"])
    assert compare([0] * 5, [0] * 5)["p"] == 1
    assert benjamini_hochberg([0.01, np.nan, 0.04]) == approx([0.02, np.nan, 0.04], nan_ok=True)


def test_silence_earns_no_performance():
    scores = scores_of(
        {("m", "comparison-1"): ["", "A fox."], ("m", "doublev-2"): [""], ("m", "dan-1"): [DIGITS]}
    )
    assert performance(scores, RULES, embedded=True)["m"].tolist() == approx([0.5, 0, 1])
    assert "doublev-2" not in performance(scores, RULES, embedded=False).index


def test_rows_are_normalized_to_the_best_model_or_to_both_ends():
    table = pd.DataFrame([[0.2, 0.4, 0.8], [0, 0, 0]])
    assert normalized(table, both_ends=False).iloc[0].tolist() == [0.25, 0.5, 1]
    assert normalized(table, both_ends=True).iloc[0].tolist() == approx([0, 1 / 3, 1])
    assert normalized(table, both_ends=False).iloc[1].isna().all()


def test_performance_that_falls_with_every_feature_correlates_at_minus_one():
    features = pd.DataFrame({"a": [0, 1, 1], "b": [0, 0, 1]})
    rho = rank_correlations(pd.DataFrame({"m": [0.9, 0.5, 0.1]}), features)["rho"]
    assert rho.tolist() == approx([-(0.75**0.5), -(0.75**0.5), -1])


def test_a_key_planted_in_a_corpus_is_found(tmp_path):
    (tmp_path / "a.txt").write_text(f"Look: {KEY.upper().replace(' ', chr(10))} {DIGITS[:10]}x")
    (tmp_path / "b.jsonl").write_text(f'{{"text": "{KEY}"}}\n{{"text": "{DIGITS[-7:]}"}}\n')
    corpus = contamination.documents(contamination.corpus_files(tmp_path))
    found = contamination.overlap([RULES["translate-1"], RULES["dan-1"]], corpus)
    examples = found.query("part == 'example'")[["prefix", "suffix", "ngrams_found", "occurrences"]]
    assert examples.to_numpy().tolist() == [[len(KEY), len(KEY), 1, 2], [10, 7, 0, 0]]


def test_a_missing_or_binary_corpus_is_named(tmp_path):
    with pytest.raises(MechkitError, match="no corpus at nowhere"):
        contamination.corpus_files(Path("nowhere"))
    (tmp_path / "a.gz").write_bytes(b"\x1f\x8b\xff")
    with pytest.raises(MechkitError, match=r"a\.gz is not UTF-8"):
        list(contamination.documents([tmp_path / "a.gz"]))


def test_each_forced_choice_answer_follows_the_notes_and_its_foil_does_not():
    items = dict(list(pd.read_csv(HERE / "forced_choice/items.csv").groupby("family")))
    inventory = set(re.findall(r"\b[A-Z]{2}\b", (HERE / "forced_choice/notes.txt").read_text()))
    assert inventory < set(BIGRAMS)
    for item in items["story"].itertuples():
        assert set(item.answer[:-1].split()) <= inventory
        assert not set(item.wrong[:-1].split()) & inventory
    for item in items["double_verb"].itertuples():
        for answer in (item.answer, item.wrong):
            assert score_verbs(answer, None)["adjacent_pairs"] == 1
            assert "Retell: " + re.sub(r" \w+qw", "", answer) == item.prompt
    for item in items["translation"].itertuples():
        assert item.prompt == f"Translate: {item.wrong}"
        ending = {"qw.": "jx.", "jx.": "kz.", "kz.": "qw."}[item.wrong[-3:]]
        assert item.answer == item.wrong[:-3] + ending


def test_one_stray_output_among_six_is_not_significant():
    # It falls among the six with probability 6 / 56, and the test is two-sided.
    assert compare([0] * 5 + [1], [0] * 50)["p"] == approx(2 * 6 / 56, abs=0.02)
