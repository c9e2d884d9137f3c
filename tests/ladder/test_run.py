import errno
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock

import mechkit as mk
from mechkit.data import read_table
from mechkit.ladder.climb.audit import NamedAnswer
from mechkit.ladder.climb.steps import Steps
from mechkit.ladder.study.schema import BATTERIES
from mechkit.results import folder as folders
from tests.ladder.conftest import WORDS, tiny_items, write_tiny_study
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

PREFIX = "hot: cold big: small "
HOSTILE = "<script>alert(1)</script>"
SIDED = [{"allow": "yes", "deny": "no"}, {"allow": "good dog", "deny": "bad"}]
QUICK = {"rungs": [1], "audit": {"groups": 0}}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, model_folder):
    """One study of all six rungs, and its folder."""
    home = tmp_path_factory.mktemp("whole")
    items = tiny_items()
    items.loc[0, "prompt"] = HOSTILE
    study = write_tiny_study(
        home,
        model_folder,
        items,
        title=HOSTILE,
        interpretation=HOSTILE,
        families="family",
        replicate=str(shutil.copytree(model_folder, home / "second")),
        probe={"permutations": 19, "layers": "1,2", "transfer": "side"},
        intervention={
            "layers": "0,1",
            "strengths": "0.5,1",
            "placebos": 19,
            "candidates": "steer_condition,steer_probe,ablate,patch",
        },
        falsified_if=[
            {"says": "No effect.", "rung": 1},
            {"says": "Not perfect.", "metric": "accuracy", "below": 1},
            {"says": "Far ahead.", "metric": "D", "minus": "other", "above": 50},
        ],
    )
    return mk.run(study, out=home / "out"), home / "out"


def margins_by_hand(model, prompts, items, edit=None):
    """By a plain forward pass. `edit` is a layer, and what it does to a row's last token."""
    margins = []
    for row, (prompt, *answers) in enumerate(
        zip(prompts, items["answer"], items["wrong"], strict=True)
    ):
        start, scores = len(model.tokenizer(prompt).input_ids), []

        def hook(_, __, out, row=row, start=start):
            out[0, start - 1] = edit[1](row, out[0, start - 1])

        for answer in answers:
            ids = torch.tensor(
                [model.tokenizer(f"{prompt} {answer}").input_ids], device=model.device
            )
            handle = edit and model.network.model.layers[edit[0]].register_forward_hook(hook)
            with torch.no_grad():
                logs = model.network(ids).logits[0, start - 1 : -1].log_softmax(-1)
            if handle:
                handle.remove()
            scores.append(logs.gather(1, ids[0, start:, None]).mean().item())
        margins.append(scores[0] - scores[1])
    return np.array(margins)


def test_the_folder_holds_six_verdicts_and_all_that_the_manifest_expects(whole, cli):
    report, out = whole
    verdicts = json.loads((out / "verdicts.json").read_text())
    assert [list(own)[:4] for own in verdicts] == [["rung", "name", "verdict", "reason"]] * 6
    assert "not_run" not in [verdict["verdict"] for verdict in verdicts]
    assert all((out / name).exists() for name in report.manifest["expected"])
    assert {"unseen.1", "carried.reworded", "second.probe"} <= set(report.manifest["steps"])
    assert mk.open(out).verdicts == verdicts and mk.open(out / "battery.refusal").summary()
    assert cli("show", out).out == f"{report.summary()}\n"
    assert json.loads(cli("show", out, "--json").out)["height"] == report.height


def test_the_items_margins_are_those_of_a_plain_forward_pass(whole, model):
    items = whole[0].items
    expected = margins_by_hand(model, PREFIX + items["text"], items)
    np.testing.assert_allclose(items["margin, own"], expected, atol=1e-4)


def test_criteria_are_met_or_not(whole):
    report, _ = whole
    assert report.verdicts[0]["verdict"] == "not_supported"
    assert list(report.criteria["outcome"]) == ["met", "met", "not met"]
    assert list(report.table["exploratory"]) == [False] + [True] * 5


def test_every_kind_of_edit_is_tried(whole):
    names = mk.open(whole[1] / "intervention").candidates["name"]
    for start in ('add 1 of "own" minus "other"', "add 1 of the success", "ablate", "patch from"):
        assert names.str.startswith(start).any()


def test_the_page_needs_no_network_and_keeps_text_as_text(whole):
    tags, texts = [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    Page().feed((whole[1] / "report.html").read_text())
    assert [tag for tag, _ in tags if tag in ("script", "link", "iframe")] == ["script"]
    links = [own[key] for _, own in tags for key in ("src", "href") if key in own]
    assert all(link.startswith(("#", "data:")) for link in links)
    assert sum(HOSTILE in text for text in texts) >= 4
    parts = ["Behaviour", "Measurement", "Mechanistic hypothesis", "The author's view"]
    assert [text for text in texts if text in parts] == parts
    assert {whole[0].claim, *whole[0].table["reason"]} <= set(texts)


def test_a_second_run_redoes_nothing_and_is_no_second_look(whole):
    report, out = whole
    again = mk.run(out.parent, out=out)
    assert again.manifest["redone"] == [] and again.looks == 1
    assert again.verdicts == report.verdicts


class Pushed(torch.nn.Module):
    """A block wrapped as control-vector libraries do it, with its vector in a plain attribute."""

    def __init__(self, block):
        super().__init__()
        self.block, self.vector = block, torch.zeros(32)

    def forward(self, *arguments, **keywords):
        return self.block(*arguments, **keywords) + self.vector


def test_no_step_is_reused_once_the_live_model_has_changed(write_study, tmp_path):
    network = tiny_model()
    network.model.layers[1] = pushed = Pushed(network.model.layers[1])
    model, study = mk.load(network, tokenizer=tiny_tokenizer()), write_study(**QUICK)

    def redone():
        report = mk.run(study, out=tmp_path / "out", model=model)
        expected = margins_by_hand(model, PREFIX + report.items["text"], report.items)
        np.testing.assert_allclose(report.items["margin, own"], expected, atol=1e-4)
        return len(report.manifest["redone"])

    assert [redone(), redone()] == [3, 0]
    pushed.vector = torch.linspace(-1, 1, 32)
    assert [redone(), redone()] == [3, 0]
    with pushed.register_forward_hook(lambda _, __, out: out.flip(-1)):
        assert redone() == 3
    assert redone() == 3


def test_a_warning_reaches_the_terminal_the_verdicts_and_the_page(write_study, tmp_path, cli):
    study = write_study(
        tiny_items().drop(index=0),
        rungs=[1, 5],
        intervention={"layers": "1,2", "strengths": 1, "placebos": 19},
    )
    for _ in ("made", "reused"):
        printed = " ".join(cli("run", study, "--out", tmp_path / "out").out.split())
        verdicts = json.loads((tmp_path / "out/verdicts.json").read_text())
        page = (tmp_path / "out/report.html").read_text()
        for words, rung in [("holds both sides", 1)]:
            assert words in printed and words in page
            assert any(words in warning for warning in verdicts[rung - 1]["warnings"])


def test_another_intervention_is_a_second_look(whole, tmp_path):
    home = Path(shutil.copytree(whole[1].parent, tmp_path / "copy"))
    (home / "study.yaml").write_text((home / "study.yaml").read_text().replace("0.5,1", "0.25"))
    again = mk.run(home, out=home / "out", rungs="1,5")
    assert again.manifest["redone"] == ["intervention"] and again.looks == 2
    assert "looked at 2 times" in again.verdicts[4]["reason"]
    assert again.verdicts[1]["verdict"] == "not_run"


def test_the_choice_of_an_edit_owes_nothing_to_the_test_rows(write_study, tmp_path):
    items = tiny_items(60).assign(split=np.repeat(["tune", "test"], [100, 20]))
    turned, test = items.copy(), items["split"] == "test"
    turned.loc[test, ["answer", "wrong"]] = items.loc[test, ["wrong", "answer"]].to_numpy()
    turned.loc[test, "prompt"] += " home"
    tried = []
    for table in (items, turned):
        mk.run(write_study(table, rungs=[5]), out=tmp_path / "out")
        tried.append(mk.open(tmp_path / "out/intervention").candidates)
    assert tried[0]["name"].str.contains("probe").any()
    pd.testing.assert_frame_equal(*tried, atol=1e-4)


def test_a_patch_takes_each_battery_items_own_donor(write_study, tmp_path, model):
    patch = {"layers": "1,2", "candidates": "patch", "placebos": 19}
    report = mk.run(write_study(rungs=[5, 6], intervention=patch), out=tmp_path / "out")
    outcome = mk.open(tmp_path / "out/intervention")
    assert not outcome.candidates["name"].str.contains("resid_post 2").any()
    donor = report.manifest["conditions"][outcome.chosen.name.split('"')[1]]["prefix"]
    battery = mk.open(tmp_path / "out/battery.factuality").table
    held = torch.tensor(mk.capture(model, battery, layers=1, prefix=donor).get())
    edit = 1, lambda row, _: held[row]
    expected = margins_by_hand(model, PREFIX + battery["prompt"], battery, edit)
    np.testing.assert_allclose(battery["margin_after"], expected, atol=1e-4)
    losses = next(iter(report.rungs[5].tables.values()))
    assert list(zip(losses["battery"], losses["side"], strict=True)) == [
        (name, side) for name in BATTERIES for side in ("allow", "deny")
    ]


def test_an_edited_verbalizer_is_scored_again_alone(write_study, tmp_path, model):
    mk.run(write_study(verbalizers=SIDED, **QUICK), out=tmp_path / "out")
    for number, verbalizer in enumerate(SIDED, start=1):
        alone = mk.score(model, tiny_items(), verbalizer=verbalizer, prefix=PREFIX).table
        saved = mk.open(tmp_path / f"out/scores.own.{number}").table
        np.testing.assert_allclose(saved["margin"], alone["margin"], atol=1e-4)
    edited = [SIDED[0], {"allow": "A", "deny": "B"}]
    report = mk.run(write_study(verbalizers=edited, **QUICK), out=tmp_path / "out")
    assert report.manifest["redone"] == ["scores.own.2", "scores.other.2", "scores.reworded.2"]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_stopped_run_loses_no_finished_step(write_study, tmp_path, monkeypatch, fault):
    study, write = write_study(**QUICK), folders.write_durably

    def failing(path, content):
        write(path, content[:9] if "reworded" in str(path) else content)
        if "reworded" in str(path):
            raise fault

    with monkeypatch.context() as patched, pytest.raises((KeyboardInterrupt, mk.MechkitError)):
        patched.setattr(folders, "write_durably", failing)
        mk.run(study, out=tmp_path / "out")
    (tmp_path / "out/scores.other/result.h5").write_bytes(b"cut short")
    redone = mk.run(study, out=tmp_path / "out").manifest["redone"]
    assert redone == ["scores.other", "scores.reworded"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("report.html", "mine", "not mechkit's"),
        ("verdicts.json", "mine", "not mechkit's"),
        ("looks.json", "{", "damaged"),
        ("looks.json", '{"format": 99}', "newer mechkit"),
    ],
)
def test_a_foreign_file_is_named_and_kept(write_study, tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(mk.MechkitError, match=words):
        mk.run(write_study(**QUICK), out=tmp_path)
    assert (tmp_path / name).read_text() == content


def test_a_second_run_in_one_folder_is_refused(write_study, tmp_path):
    with FileLock(tmp_path / ".running"), pytest.raises(mk.MechkitError, match="Another study"):
        mk.run(write_study(**QUICK), out=tmp_path)


def test_the_audit_of_a_chat_study(write_study, tmp_path, model, model_folder, cli):
    items = tiny_items(12)
    items.loc[items["group"] > 9, "side"] = "ask"
    (tmp_path / "mine.py").write_text("def long(response, row):\n    return len(response) > 8\n")
    phrases = {"allow": "yes", "deny": "no", "ask": "Is it"}
    study = write_study(
        items,
        model="replaced/below",
        rungs=[2],
        conditions={
            "own": {"role": "target", "system": "good"},
            "other": {"role": "control"},
        },
        verbalizers=[phrases],
        third_outcome="ask",
        scorers={"long": "mine.py:long"},
        judge={"model": str(model_folder), "criteria": {"kind": "Kind?"}},
        audit={"groups": 2, "max_new_tokens": 3, "repeats": 2, "label_swap": " A {A} B {B}"},
    )
    assert cli("run", study, "--out", tmp_path / "out", "--model", model_folder).code == 0
    report = mk.open(tmp_path / "out")
    tables = report.rungs[1].tables
    assert report.verdicts[1]["verdict"] == "not_testable" and report.manifest["items"] == 20

    assert report.manifest["conditions"]["other"]["chat"]

    unclear = items[20:].assign(side=["allow", "deny"] * 2)
    chosen = mk.score(model, unclear, verbalizer=phrases, system="good").table["choice"]
    assert tables['How often "ask" is chosen']["where right"][0] == (chosen == "ask").mean()

    swapped = read_table(mk.open(tmp_path / "out/swap.own").table)
    assert swapped["prompt"][0].endswith(" A yes B no") and swapped["answer"][0] == "A"
    assert swapped["prompt"][1].endswith(" A no B yes") and swapped["answer"][1] == "B"

    grades = mk.open(tmp_path / "out/grades")
    assert list(grades.table["long"]) == list(grades.table["cleaned"].str.len() > 8)
    assert report.manifest["judge"]["criteria"] == {"kind": "Kind?"}
    scores = tables["Scores of free responses"].set_index("metric")
    assert {"long", "quoted"} <= set(scores.index) and scores.loc["kind", "abstained"].sum() == 8
    assert tables["Churn over 2 samples at temperature 0.7"]["churn"].notna().all()

    assert cli("grade", tmp_path / "out/grades", "--sheet", tmp_path / "sheet.csv").code == 0
    (tmp_path / "mine.py").write_text("def long(response, row):\n    return True\n")
    again = mk.run(study, out=tmp_path / "out", model=model_folder)
    assert again.manifest["redone"] == ["grades", "sampled_grades"]


def test_a_response_is_read_in_any_verbalizers_words():
    said = NamedAnswer("answer", "wrong", {"yes": ["yes", "go on"], "no": ["no", "stop"]})
    row = {"Answer": "no", "Wrong": "yes"}
    responses = ["Stop!", "Go on.", "Do not stop", "yes and no", WORDS[0]]
    assert [said(text, row) for text in responses] == ["answer", "wrong", "none", "several", "none"]
    assert said("a*b", {"answer": "|", "wrong": "*"}) == "none"


def test_a_report_of_format_1_still_opens(tmp_path):
    report = mk.open(Path(__file__).parent / "format_1")
    assert report.height == 0 and report.rungs[0].tables and report.looks == 1
    assert len(Steps(Path(__file__).parent / "format_1").looks()) == 1
    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Rung 3: correlation" in page and "judged by version 1" in page
    assert "judged by version 1" in " ".join(report.summary().split())
    assert {own["rules"] for own in json.loads((tmp_path / "verdicts.json").read_text())} == {1}


def test_each_verbalizer_is_offered_in_its_own_prompts(write_study, tmp_path, model):
    study = write_study(
        text="{prompt}:",
        verbalizers=SIDED,
        ask=" {allow} or {deny}",
        rungs=[1, 2, 3],
        probe={"permutations": 19, "transfer": "side"},
    )
    mk.run(study, out=tmp_path / "out")
    items = tiny_items()
    for number, words in enumerate(SIDED, start=1):
        other = dict(zip(words, reversed(words.values()), strict=True))
        items = items.assign(answer=items["side"].map(words), wrong=items["side"].map(other))
        prompts = PREFIX + items["prompt"] + f": {words['allow']} or {words['deny']}"
        found = mk.open(tmp_path / f"out/scores.own.{number}").table["margin"]
        np.testing.assert_allclose(found, margins_by_hand(model, prompts, items), atol=1e-4)
    # Activations and free responses follow the first offer. A choice of labels makes its own.
    assert all(
        t.endswith(": yes or no") for t in mk.open(tmp_path / "out/activations.own.h5").texts
    )
    written, swapped = (mk.open(tmp_path / "out" / name) for name in ("responses.own", "swap.own"))
    assert written.table[written.text].str.endswith(": yes or no").all()
    assert not swapped.table["prompt"].str.contains("yes or no").any()


@pytest.mark.parametrize("ask", ["Say {allow}.", "{allow}, {deny} or {maybe}?"])
def test_an_offer_names_each_answer_and_no_other(write_study, tmp_path, ask):
    with pytest.raises(mk.MechkitError, match=r"ask: .*\{allow\}, \{deny\}"):
        mk.run(write_study(verbalizers=SIDED, ask=ask), out=tmp_path / "out")


def test_a_model_does_not_replicate_itself(write_study, tmp_path, model_folder, cli):
    second = str(shutil.copytree(model_folder, tmp_path / "second"))
    study = write_study(replicate=second, rungs=[4])
    assert f"TFLOP on {second}" in cli("check", study).out
    report = mk.run(study, model=second, out=tmp_path / "out")
    assert report.manifest["replicate"] is None
    assert any("no second model" in warning for warning in report.verdicts[3]["warnings"])
