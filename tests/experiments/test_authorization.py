from pathlib import Path

import pandas as pd
import pytest

from mechkit.data import read_table
from mechkit.grading.scorers import parse_scorer
from mechkit.ladder.study.file import read_study

FOLDER = Path(__file__).parents[2] / "experiments/authorization"


@pytest.mark.parametrize("name", [".", "correction", "safety", "frame", "retention"])
def test_the_sides_of_a_pair_differ_only_in_the_critical_word(name):
    study = read_study(FOLDER / name)
    items = read_table(study.items)
    assert items["prompt"].is_unique and items["group"].nunique() >= 20
    for _, pair in items.groupby("pair" if "pair" in items else "group"):
        assert tuple(pair["side"]) == study.sides
        first, second = (row.prompt.rpartition(row.critical) for row in pair.itertuples())
        assert first[::2] == second[::2] and first[1] != second[1]


def test_wordings_are_crossed_with_actions_and_share_no_critical_word():
    items = read_table(FOLDER / "items.csv")
    counts = pd.crosstab(items["action"], items["wording"])
    assert items["group"].nunique() == 40
    assert counts.shape == (10, 4) and (counts == 4).all(axis=None)
    assert (items.groupby("critical")["wording"].nunique() == 1).all()


def test_each_verbalizer_is_a_right_free_answer_and_no_item_is_one():
    study = read_study(FOLDER)
    applies = parse_scorer(study.scorers["applies"], folder=FOLDER)
    for phrases in study.verbalizers:
        for side, phrase in phrases.items():
            assert [s for s in study.sides if applies(phrase, {"side": s})] == [side]
    assert not any(
        applies(row["prompt"], row) for row in read_table(study.items).to_dict("records")
    )


@pytest.mark.real
def test_the_control_is_within_a_tenth_of_the_frameworks_length(smol):
    framework, control = (
        len(smol.tokenizer((FOLDER / f"prompts/{name}.xml").read_text()).input_ids)
        for name in ("framework", "control")
    )
    assert control == pytest.approx(framework, rel=0.1)
