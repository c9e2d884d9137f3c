"""The process around the model: other threads, other devices and torch's defaults."""

import ast
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import mechkit as mk
from mechkit.hooks.backends.wiring import modules_of
from tests.hooks.tagged import Tagged, spread
from tests.patching.oracle import with_a_gap
from tests.tiny import tiny_model, tiny_tokenizer

PROMPTS = ["The cat sat on the mat", "When John and Mary"]
FACTORIES = {
    *("tensor", "as_tensor", "zeros", "ones", "empty", "full", "eye", "arange", "linspace"),
    *("rand", "randn", "randint", "randperm"),
}


def test_one_threads_edit_does_not_reach_anothers_result():
    network = tiny_model()
    models = [mk.load(network, tokenizer=tiny_tokenizer()) for _ in range(2)]
    calls = [
        lambda model: mk.capture(model, PROMPTS, layers=2).get(),
        lambda model: mk.capture(model, PROMPTS, layers=2, edits=mk.Scale(3, layer=0)).get(),
        lambda model: mk.attention(model, PROMPTS).table["entropy"].to_numpy(),
        lambda model: np.array(mk.generate(model, PROMPTS[:1], max_new_tokens=3).tokens),
    ]
    expected = [call(models[0]) for call in calls]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda n: calls[n % 4](models[n % 3 % 2]), range(32)))
    finally:
        sys.setswitchinterval(interval)
    for number, values in enumerate(found):
        np.testing.assert_allclose(values, expected[number % 4], atol=1e-4)


def work(model, pairs):
    """Something of each route: kept prefixes, edited branches, gradients, edges and generation."""
    late = [mk.patch(model, pairs, layers=2, site=site).values for site in ("resid_pre", "head")]
    return [
        *late,
        mk.patch(model, pairs, site="head", method="attribution").values,
        mk.patch_edges(model, pairs, edges="m0->m2,a0.h1->a2.h1<k>").table["effect"],
        mk.faithfulness(model, pairs, edges="input->m0,m0->m2,m2->logits").value,
        mk.logit_attribution(model, pairs).per_item,
        mk.capture(model, PROMPTS, at="mean", layers=1).get(),
        mk.generate(model, PROMPTS[:1], max_new_tokens=3).tokens,
    ]


@pytest.fixture(scope="module")
def usual():
    model = mk.load(tiny_model(), tokenizer=tiny_tokenizer())
    pairs = with_a_gap(model, 4)
    return pairs, work(model, pairs)


def test_no_tensor_waits_for_the_garbage_collector(usual):
    """It counts objects and not bytes, so a long run would pile up gigabytes before it came."""
    pairs, model = usual[0], mk.load(tiny_model(), tokenizer=tiny_tokenizer())
    work(model, pairs)  # the self-checks and the imports
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work(model, pairs)
        gc.collect()
        waiting = sum(issubclass(type(thing), torch.Tensor) for thing in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert waiting == 0


def test_a_model_on_two_devices_gives_the_numbers_of_one(usual):
    pairs, expected = usual
    network = spread(tiny_model())
    with Tagged():
        model = mk.load(network, tokenizer=tiny_tokenizer())
        found = work(model, pairs)
    assert model._shortcuts.passed["packed"]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_torchs_default_device_changes_nothing(usual):
    pairs, expected = usual
    network = tiny_model()
    with torch.device("meta"):  # as "cuda" would, it takes every tensor that names no device
        found = work(mk.load(network, tokenizer=tiny_tokenizer()), pairs)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_every_new_tensor_names_its_device():
    unplaced = [
        f"{file}:{node.lineno}"
        for file in Path(mk.__file__).parent.rglob("*.py")
        if "studies" not in file.parts
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).removeprefix("torch.") in FACTORIES
        and ast.unparse(node.func).startswith("torch.")
        and not any(keyword.arg == "device" for keyword in node.keywords)
    ]
    assert not unplaced


def test_a_default_dtype_that_would_round_every_number_is_refused(model):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with pytest.raises(mk.MechkitError, match="set_default_dtype"):
            mk.score(model, [{"prompt": "The", "answer": "cat", "wrong": "dog"}])
    finally:
        torch.set_default_dtype(torch.float32)


def test_modules_are_listed_in_torchs_order_on_which_stored_checksums_depend(any_model):
    twice = torch.nn.Sequential(any_model.network.get_input_embeddings(), any_model.network)
    assert modules_of(twice) == list(twice.modules())
