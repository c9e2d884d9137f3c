import json

import pytest

import mechkit as mk
from mechkit.ladder.study.file import STUDIES
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow


def test_the_starter_climbs_all_six_rungs_on_any_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A word is one token, so that the run is quick.
    texts = [own.read_text() for own in STUDIES.parent.rglob("*") if own.suffix in (".csv", ".txt")]
    tokenizer = tiny_tokenizer().train_new_from_iterator(texts, 4000, show_progress=False)
    tokenizer.save_pretrained("tiny")
    tiny_model(vocab_size=len(tokenizer), num_hidden_layers=2).save_pretrained("tiny")
    done = cli("run", "--model", "tiny")
    verdicts = json.loads((tmp_path / "runs/starter/verdicts.json").read_text())
    assert done.code == 0 and "not_run" not in [own["verdict"] for own in verdicts]
    assert mk.open("runs/starter").height < 2  # random weights learn nothing from examples


@pytest.mark.real
def test_the_starters_first_rung_is_as_the_docs_say(smol, tmp_path):
    report = mk.run(out=tmp_path, model=smol, rungs=1)
    accuracy = (report.items.filter(like="margin, ") > 0).mean().round(2)
    assert report.height == 1 and list(accuracy) == [0.66, 0.03, 0.25]
