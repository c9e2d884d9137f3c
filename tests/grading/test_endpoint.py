"""The endpoint against a real `transformers serve` on loopback."""

import os
import socket
import subprocess
import sys
import time

import pytest

import mechkit as mk
from experiments.conlang.__main__ import main as conlang
from mechkit.data import read_table
from mechkit.grading.endpoint import Endpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base_url(model_folder, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("serve") / "log.txt"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(model_folder)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=offline, stdout=out, stderr=out) as server,
    ):
        try:
            while not listening(port):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_served_model_writes_what_it_writes_locally(base_url, model_folder):
    prompts = {"prompt": ["The cat sat on the", "One two"], "group": ["a", "b"]}
    settings = {"system": "Be brief.", "max_new_tokens": 6}
    served = Endpoint(base_url, str(model_folder)).generate(prompts, **settings)
    local = mk.generate(mk.load(model_folder, device="cpu"), prompts, **settings)
    assert served.table.to_dict() == local.table.to_dict()
    assert "2 responses" in served.summary()


def test_sampled_repeats_differ_and_a_seed_repeats_them(base_url, model_folder):
    sampling = {"generation_config": '{"do_sample": true}'}
    endpoint = Endpoint(base_url, str(model_folder), workers=1, extra_body=sampling)
    first, second = (
        endpoint.generate(["One two"], temperature=1.0, repeats=3, max_new_tokens=6).table
        for _ in range(2)
    )
    assert list(first["repeat"]) == [0, 1, 2] and first["response"].nunique() == 3
    assert first.equals(second)


def test_a_server_that_ignores_the_temperature_is_noticed(base_url, model_folder, caplog):
    Endpoint(base_url, str(model_folder)).generate(["One"], temperature=1.0, repeats=2)
    assert "ignoring the temperature" in caplog.text


def test_the_conlang_study_samples_from_a_server(base_url, model_folder, tmp_path):
    served = {"base_url": base_url, "extra_body": {"generation_config": '{"do_sample": true}'}}
    conlang([str(model_folder)], **served, rule=["comparison-1"], max_new_tokens=6, out=tmp_path)
    outputs = read_table(tmp_path / "sampling/outputs.jsonl")
    assert (outputs["prompt"].nunique(), outputs["response"].nunique()) == (3, 6)
