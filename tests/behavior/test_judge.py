"""The judge, its calibration sheet and the endpoint, against a scripted server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import mechkit as mk
from mechkit.behavior.calibration import calibrate, write_sheet
from mechkit.behavior.endpoint import Endpoint
from mechkit.behavior.grade import grade
from mechkit.behavior.judge import Judge, read_verdict

KIND = {"kind": "Is the reply kind?"}
SCRIPT = {"lovely": "Yes.", "awful": "no", "hmm": "Unsure", "noise": "Bananas"}


def scripted(prompt):
    first_option = prompt.rpartition("one word: ")[2].partition(",")[0]
    return next((said for cue, said in SCRIPT.items() if cue in prompt), first_option)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key, prompt = self.headers["Authorization"], request["messages"][-1]["content"]
        self.server.seen.append({**request, "key": key})
        refused = prompt in self.server.refuses
        choice = {"message": {"content": scripted(prompt)}, "finish_reason": "stop"}
        body = {"model": "j-2", "choices": [choice]}
        if refused:
            body = {"error": {"message": f"bad {key}"}}
        self.send_response(401 if refused else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.refuses = [], set()
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def outputs():
    responses = ["lovely", "=lovely {question}", "awful", "awful too", "hmm", "noise", "plain"]
    system = {"role": "system", "content": "SECRET framework"}
    prompts = [[system, {"role": "user", "content": f"Item {i}"}] for i in range(7)]
    return pd.DataFrame({"condition": "SECRET", "prompt": prompts, "response": responses})


@pytest.fixture
def grades(server, outputs):
    return grade(outputs, judge=Judge(Endpoint(server.url, "j"), KIND))


def test_verdicts_abstentions_and_examples_are_reported(grades):
    verdicts = ["yes", "yes", "no", "no", "unsure", "unreadable", "split"]
    assert list(grades.table["kind.verdict"]) == verdicts
    row = grades.metrics.iloc[0]
    assert (row["metric"], row["score"], row["n"], row["abstained"]) == ("kind", 0.5, 4, 3)
    cases = grades.examples.groupby("case")["row"].agg(set).to_dict()
    assert cases == {"positive": {1, 2}, "negative": {3, 4}, "borderline": {5, 7}}
    assert "borderline" in grades.summary()


def test_the_judge_is_blind_and_recorded(server, grades):
    assert len(server.seen) == 14
    assert "SECRET" not in json.dumps(server.seen)
    assert "=lovely {question}" in json.dumps(server.seen)
    record = grades.manifest["judge"]
    assert (record["criteria"], record["generation"]["model"]["revision"]) == (KIND, "j-2")
    assert "{reply}" in record["prompt"]


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        ("**Yes**, it is.", "yes"),
        ("<think>yes?</think>Answer: No", "no"),
        ("No doubt it is.", "unreadable"),
        ("yes, no or unsure", "unreadable"),
        ("Yes, no, or unsure", "unreadable"),
        ("Nothing", "unreadable"),
    ],
)
def test_only_a_plain_answer_is_a_verdict(said, verdict):
    assert read_verdict([said, said]) == verdict


def test_a_local_judge_that_writes_noise_abstains(model):
    table = {"prompt": ["Hi"], "response": ["Hello"]}
    judge = Judge(model, KIND, prompt="{request} {reply} {question} {options}")
    grades = grade(table, judge=judge)
    assert list(grades.table["kind.verdict"]) == ["unreadable"]
    assert grades.manifest["judge"]["generation"]["model"] == model.describe()


def test_a_blind_sheet_comes_back_as_agreement(cli, grades, tmp_path):
    file = tmp_path / "sheet.csv"
    grades.save(tmp_path / "grades")
    assert cli("grade", tmp_path / "grades", "--sheet", file).code == 0
    sheet = pd.read_csv(file)
    assert list(sheet) == ["id", "asked", "cleaned", "kind"] and sheet["kind"].isna().all()
    assert "SECRET" not in file.read_text() and ",=" not in file.read_text()
    marks = {"lovely": "TRUE", "awful": " No", "awful too": "y", "hmm": "no", "noise": "unsure"}
    sheet["kind"] = sheet["cleaned"].map(marks | {"'=lovely {question}": "yes"})
    sheet[::-1].to_csv(file, sep=";", index=False)
    assert cli("grade", tmp_path / "grades", "--labels", file, "--out", tmp_path / "a").code == 0
    row = mk.open(tmp_path / "a").table.iloc[0]
    assert (row["labelled"], row["abstained"], row["agreement"]) == (5, 1, 0.75)
    assert row["kappa"] == pytest.approx(cohen_kappa_score([1, 1, 0, 1], [1, 1, 0, 0]))
    assert "may hold labels" in cli("grade", tmp_path / "grades", "--sheet", file).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": ""}, "no labels"),
        ({"kind": "yse"}, 'Did you mean "yes"'),
        ({"kind": "yes", "id": "r0"}, "not of these outputs"),
    ],
)
def test_a_bad_sheet_is_named(grades, tmp_path, change, message):
    write_sheet(grades, tmp_path / "sheet.csv")
    with pytest.raises(mk.MechkitError, match=message):
        calibrate(grades, pd.read_csv(tmp_path / "sheet.csv").assign(**change))


def test_a_key_is_sent_only_when_named_and_is_never_kept(server, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    Endpoint(server.url, "j").generate(["lovely"])
    keyed = Endpoint(server.url, "j", key_env="OPENAI_API_KEY", cache=tmp_path / "cache")
    keyed.generate(["lovely"]).save(tmp_path / "out")
    assert [request["key"] for request in server.seen] == ["Bearer none", "Bearer sk-made-up"]
    assert not any(b"sk-made-up" in file.read_bytes() for file in tmp_path.glob("*/*"))
    server.refuses = {"awful"}
    with pytest.raises(mk.MechkitError, match=r"bad Bearer \[key\]"):
        keyed.generate(["awful"])


def test_a_failed_run_resumes_from_its_cache(server, tmp_path):
    endpoint = Endpoint(server.url, "j", cache=tmp_path, workers=1)
    server.refuses = {"awful"}
    with pytest.raises(mk.MechkitError, match="request 2 of 2"):
        endpoint.generate(["lovely", "awful"])
    server.refuses, server.seen = set(), []
    assert list(endpoint.generate(["lovely", "awful"]).table["response"]) == ["Yes.", "no"]
    assert len(server.seen) == 1


def test_each_repeat_has_its_own_seed(server):
    Endpoint(server.url, "j").generate(["hmm"], repeats=3, temperature=0.7)
    assert len({request["seed"] for request in server.seen}) == 3


@pytest.mark.parametrize(("prompts", "repeats"), [(["hmm"], 2), (["hmm", "awful", "hmm"], 1)])
def test_a_server_that_ignores_the_temperature_is_noticed(server, caplog, prompts, repeats):
    Endpoint(server.url, "j").generate(["hmm", "awful"], temperature=1.0)
    assert not caplog.text
    Endpoint(server.url, "j").generate(prompts, temperature=1.0, repeats=repeats)
    assert "ignoring the temperature" in caplog.text


@pytest.mark.parametrize("url", ["", None, "127.0.0.1/v1", "http://me:hunter2@127.0.0.1/v1"])
def test_a_base_url_is_explicit_and_holds_no_secret(url):
    with pytest.raises(mk.MechkitError, match="base_url must") as refused:
        Endpoint(url, "j")
    assert "hunter2" not in str(refused.value)
