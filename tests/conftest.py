import functools
import gc
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import mechkit as mk
from mechkit.hooks import loading
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Workers that each take every core spend their time waiting for one another.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.get_closest_marker, ("real", "long"))) or "browser" in item.fixturenames:
            item.add_marker("slow")
    # A file stays on one worker, so slow ones go first: none is then left for the very end.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slow, item.path.name != "test_examples.py"))
    # Each full collection would walk all of torch and transformers again.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device():
    """Tiny models run on the GPU where there is one, so the whole suite tests it."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def model(device):
    return mk.load(tiny_model().to(device), tokenizer=tiny_tokenizer())


@pytest.fixture(scope="session", params=FAMILIES)
def any_model(request, device):
    return mk.load(tiny_model(request.param).to(device), tokenizer=tiny_tokenizer())


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def load_once():
    """`mk.load` for a real model, which each worker then loads only once."""
    return functools.cache(loading.load)


@pytest.fixture(scope="session")
def gpt2(load_once):
    return load_once("openai-community/gpt2")


@pytest.fixture(scope="session")
def smol(load_once):
    return load_once("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    firefox = os.environ.get("MECHKIT_FIREFOX")
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if not (program := firefox or next(found, None)):
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        kind, channel = (driver.firefox, "moz-firefox") if firefox else (driver.chromium, None)
        yield kind.launch(executable_path=program, channel=channel)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the `mechkit` command in this process."""
    from mechkit.cli import main

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mechkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stopped.value.code or 0, out=out, err=err)

    return call


@pytest.fixture
def four_threads():
    """As on a machine of four cores, whatever this one has."""
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)
