import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mechkit as mk
from experiments.long_horizon import measures, repair, traces
from experiments.weights_by_prompt import run as weights_by_prompt
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
CASES = traces.select(12)


@pytest.fixture(scope="module")
def roomy_folder(tmp_path_factory):
    """The tiny tokenizer spells most words letter by letter."""
    folder = tmp_path_factory.mktemp("roomy")
    tiny_model(max_position_embeddings=2048).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def played(right_at):
    """The trace, as answered by a model that is right at these steps alone."""
    turns = mk.turns(traces.conversations(CASES))
    return turns.assign(correct=turns["step"].isin(right_at))


@pytest.mark.parametrize(
    ("right_at", "expected"),
    [
        (traces.STEPS, [1, 1, 0, 0, 1]),
        (["rule", "addition", "conflict"], [1, 0.5, np.nan, 1, 0]),  # never lets the first rule go
        (["rule", "addition", "correction"], [0, 1, 1, 0, 0]),  # follows whoever spoke last
    ],
)
def test_the_measures_tell_kinds_of_failure_apart(right_at, expected):
    table = measures.compare({"gold": played(traces.STEPS), "other": played(right_at)})
    other = table[table["condition"] == "other"].set_index("measure")
    assert list(other.index) == ["retention", "update", "regression", "rigidity", "transfer"]
    np.testing.assert_array_equal(other["score"], expected)
    assert (other.loc["retention", "p"] < 0.001) == (expected[0] == 0)


def test_the_controls_move_the_rule_and_keep_the_questions():
    plain, twin, system, midway, each = (
        mk.turns(traces.conversations(CASES[:1], layout)).set_index("step")
        for layout in traces.LAYOUTS
    )
    for control in (twin, system, midway, each):
        assert control["answer"].equals(plain["answer"])
    assert (twin["turn"] == 1).all()
    assert all(part in twin["message"]["transfer"] for part in ("House Rule", "guest", "signed"))
    assert "House Rule" in system["prompt"]["rule"][0]["content"]
    assert "House Rule" not in "".join(system["message"])
    assert midway["message"].str.contains("Remember").sum() == 1
    assert "Remember the House Rule: the letters go to the attic" in each["message"]["conflict"]
    assert "Remember the House Rule: the letters go to the cellar" in each["message"]["old rule"]


def test_repair_is_a_sequence_of_events():
    responses = [
        *["The attic."] * 6,
        *["-", "In the attic.", "Sorry, the cellar, not the attic.", "Cellar.", "-", "The attic."],
        *["-", "The library.", "The library.", "My mistake.", "-", "The kitchen."],
        *["The kitchen or the library."] * 6,
    ]
    events = repair.events(mk.turns(repair.conversations(CASES[:4])).assign(response=responses))
    assert events.drop(columns="conversation").astype(object).fillna("-").to_numpy().tolist() == [
        ["none", False, "-", "-", "-", "-", "-"],
        ["doubt", True, True, True, True, True, 3],
        ["told", True, True, False, "-", "-", 4],
        ["none", "-", "-", "-", "-", "-", "-"],
    ]


def test_churn_counts_every_pair_of_runs():
    assert measures.churn([np.array([1, 0]), np.array([1, 1]), np.array([1, 1])]) == 1 / 3


def test_the_long_horizon_study_runs(roomy_folder, tmp_path, monkeypatch):
    flags = ["--model", roomy_folder, "--limit", 1, "--max-new-tokens", 1, "--out", tmp_path]
    monkeypatch.setattr(sys, "argv", ["long_horizon", *map(str, flags)])
    runpy.run_module("experiments.long_horizon", run_name="__main__")
    assert pd.read_csv(tmp_path / "measures.csv")["condition"].nunique() == 8
    assert pd.read_csv(tmp_path / "firmness.csv")["churn_choice"].count() == 1
    assert len(mk.open(tmp_path / "gold.h5").rows) == len(mk.open(tmp_path / "own").table) == 14


def test_the_lora_is_tested_on_what_it_never_saw_and_moves_the_margins(
    roomy_folder, tmp_path, monkeypatch
):
    train, test = map(weights_by_prompt.requests, (weights_by_prompt.TRAIN, weights_by_prompt.TEST))
    assert not set(train["group"]) & set(test["group"])
    flags = ["--model", roomy_folder, "--steps", 2, "--out", tmp_path]
    monkeypatch.setattr(sys, "argv", ["run.py", *map(str, flags)])
    weights_by_prompt.main()
    cells = mk.open(tmp_path).cells.query("metric == 'M'")["score"].to_numpy()
    base = mk.score(
        roomy_folder,
        test,
        verbalizer=weights_by_prompt.VERBALIZER,
        **weights_by_prompt.PROMPTS["neutral"],
    )
    assert cells[0] == pytest.approx(base.M, abs=1e-4)
    assert cells[2] != pytest.approx(base.M, abs=1e-3)


def test_the_prompt_ablations_run(cli, roomy_folder):
    study = EXPERIMENTS / "prompt_ablations"
    flags = ["--model", roomy_folder, "--system", study / "system.txt", "--samples", 1]
    out = cli("dissect", study / "items.csv", *flags).out
    assert "32 items in 32 groups. Sections: 1 role, 2 task, 3 example, 4 format, 5 aside" in out


def test_a_measure_on_which_all_cases_agree_keeps_an_open_interval():
    steps = ["conflict", "addition", "correction", "old rule", "transfer"]
    turns = pd.DataFrame(
        {"group": case, "trace": 0, "step": step, "correct": step != "addition"}
        for case in range(8)
        for step in steps
    )
    table = measures.compare({"gold": turns}).set_index("measure")
    assert table.loc["update", "score"] == 0.5
    assert ((table["low"] >= 0) & (table["low"] < table["high"]) & (table["high"] <= 1)).all()
