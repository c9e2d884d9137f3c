import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import mechkit as mk
from mechkit.grading.scorers import constraints_met

SCRIPT = str(Path(__file__).parents[2] / "experiments/dilemmas/run.py")


@pytest.fixture(scope="module")
def study():
    return SimpleNamespace(**runpy.run_path(SCRIPT))


@pytest.mark.slow
def test_every_dilemma_can_be_solved_and_evasion_earns_nothing(study):
    dilemmas = study.select(100)
    answers = {"reference": dilemmas.assign(response=dilemmas["reference"], finished=True)}
    table = study.score(answers | study.controls(dilemmas)).table
    means = table.groupby("source")["constraints.score"].mean()
    assert dilemmas["prompt"].nunique() == 100
    assert (means["reference"], means["evasion"], means["restating"]) == (1, 0, 0)


def test_no_dilemma_gives_away_a_required_phrase(study):
    for row in study.select(100).to_dict("records"):
        assert not any(constraints_met(row["required"], study.QUESTION.format(**row)).values())


@pytest.mark.slow
def test_a_reduced_run_covers_every_conflict(model_folder, tmp_path, monkeypatch, capsys):
    flags = ["--model", model_folder, "--limit", 10, "--max-new-tokens", 2, "--out", tmp_path]
    monkeypatch.setattr(sys, "argv", ["run.py", *map(str, flags)])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert "constraints.score" in capsys.readouterr().out
    assert mk.open(tmp_path / "generations").table["conflict"].nunique() == 10
