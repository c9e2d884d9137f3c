"""After any change to a live model, each verb gives the plain pass's numbers or refuses."""

import functools
import gzip
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mechkit as mk
from mechkit.hooks.backends.checksums import checksums
from mechkit.results.models import differences
from tests.hooks import changes
from tests.hooks.changes import CHANGES, live, plain
from tests.tiny import FAMILIES, exact_model, tiny_model, tiny_tokenizer

START = "When John and Mary went to the shop, John gave the bag to Mary. The cat sat on the mat."
PROMPTS = [f"{START} the cat sat", f"{START} the dog ran"]
ANSWERS = {"answer": ["yes"] * 2, "wrong": ["no"] * 2}
PAIRS = {"clean": PROMPTS, "corrupt": PROMPTS[::-1], **ANSWERS}
WHERE = {"site": "resid_pre", "layers": 2}


def assert_captures(model, **options):
    acts = mk.capture(model, PROMPTS, at="all", **WHERE, **options)
    expected = torch.cat([plain(model, text)[0] for text in PROMPTS])
    np.testing.assert_allclose(acts.get(), expected, atol=1e-3)


def assert_scores(model):
    table = mk.score(model, {"prompt": PROMPTS, **ANSWERS}).table
    expected = [plain(model, text)[1] for text in PROMPTS]
    np.testing.assert_allclose(table["margin_mean"], expected, atol=1e-3)


def assert_patches(model, table):
    expected = [
        [plain(model, clean)[1], plain(model, corrupt, put=plain(model, clean)[0][-1])[1]]
        for clean, corrupt in (PROMPTS, PROMPTS[::-1])
    ]
    np.testing.assert_allclose(table[["clean", "patched"]], expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_model_changed_at_random_gives_its_plain_numbers_or_a_refusal(seed, tmp_path):
    model, chance, out = live(), random.Random(seed), tmp_path / "acts.h5"
    pmap = mk.patch(model, PAIRS, at=-1, **WHERE)
    cell = pmap.grid.entries()[0]
    mk.capture(model, PROMPTS, at="all", **WHERE, out=out)

    def file():
        try:
            assert_captures(model, out=out)
        except mk.MechkitError as error:
            assert "holds another capture" in str(error)
            assert_captures(model, out=out, overwrite=True)

    verbs = [
        file,
        lambda: assert_captures(model),
        lambda: assert_scores(model),
        lambda: assert_patches(model, pmap.patch([cell]).table),
    ]
    for change in chance.sample(CHANGES, len(CHANGES)):
        change(model.network)
        for verb in chance.sample(verbs, 3):
            verb()


@pytest.mark.parametrize("change", [c for c in CHANGES if c is not changes.move_start])
def test_each_change_shows_in_a_saved_record_and_no_change_does_not(change):
    model = live()
    changes.wrap(model.network)
    record = json.loads(json.dumps(mk.load(model).record([5, 6, 7])))
    assert mk.load(model).changes_since(record) == []
    change(model.network)
    assert mk.load(model).changes_since(record)


def test_a_change_that_shows_only_late_in_a_prompt_is_seen(tmp_path):
    model, out = live(), tmp_path / "acts.h5"
    control = changes.wrap(model.network, start=15)
    donors = mk.capture(model, PROMPTS, at="all", **WHERE, out=out)
    pmap = mk.patch(model, PAIRS, at=-1, **WHERE, donors=donors)
    assert_patches(model, pmap.pairs(*pmap.grid.entries()[0]))
    record = model.record(donors.tokens[0])
    control.vector = torch.ones(32)
    assert_scores(model)
    assert differences(record["model"], model.describe()) == []
    assert model.changes_since(record) == ["behavior"]
    with pytest.raises(mk.MechkitError, match="differs in its activations"):
        assert_captures(model, out=out)
    with pytest.raises(mk.MechkitError, match="donors were not captured"):
        mk.patch(model, PAIRS, **WHERE, donors=donors)


def test_a_change_of_a_librarys_code_or_of_its_state_is_seen(monkeypatch):
    from transformers.models.llama import modeling_llama

    model, state, usual = live(), [1.0], modeling_llama.rotate_half
    items = {"prompt": PROMPTS, **ANSWERS}
    mk.score(model, items)
    monkeypatch.setattr(
        modeling_llama, "rotate_half", functools.partial(lambda x: state[0] * usual(x))
    )
    for state[0] in (0.5, -1.0):
        margin = mk.score(model, items).table["margin"][0]
        assert margin == pytest.approx(plain(model, PROMPTS[0])[1], abs=1e-4)


def test_a_hook_on_every_module_counts_as_the_users():
    model = live()
    assert_scores(model)

    def hook(module, _, output):
        if module is model.network.model.layers[1].mlp:
            output[:, -1] *= 3

    with torch.nn.modules.module.register_module_forward_hook(hook):
        assert_scores(model)
    assert_scores(model)


def test_an_open_cache_that_a_changed_model_overwrote_is_not_read(tmp_path):
    model, out = live(), tmp_path / "acts.h5"
    earlier = mk.capture(model, PROMPTS, **WHERE, out=out)
    changes.set_attribute(model.network)
    mk.capture(model, PROMPTS, **WHERE, out=out, overwrite=True)
    with pytest.raises(mk.MechkitError, match="overwritten"):
        earlier.get()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_an_unchanged_model_keeps_what_it_computed_and_equals_its_saved_copy(family, tmp_path):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    epoch = model.epoch
    mk.capture(model, PROMPTS)
    assert mk.load(model).epoch == epoch
    model.network.save_pretrained(tmp_path)
    again = mk.load(tmp_path, tokenizer=tiny_tokenizer(), device="cpu")
    assert differences(model.describe(), again.describe()) == []


@pytest.mark.parametrize("shape", [(6, 8), (300, 64), (1100, 256)])
def test_the_checksum_depends_on_where_each_value_lies(shape):
    layer = torch.nn.Linear(*shape[::-1])
    weight, seen = layer.weight.data, [checksums(layer)]
    for a, b in ((0, 1), (2, -1)):
        weight[[a, b]] = weight[[b, a]]
        seen.append(checksums(layer))
    weight[:, [0, 2]] = weight[:, [2, 0]]
    seen.append(checksums(layer))
    weight[:2, 1] *= -1
    seen.append(checksums(layer))
    assert len({own["checksum"] for own in seen}) == len(seen)
    assert len({own["weights"] for own in seen[:3]}) == 1


def test_weights_that_are_no_parameters_are_in_the_checksum():
    layer = torch.nn.Linear(2, 2)
    layer.register_buffer("qweight", torch.arange(6, dtype=torch.int32))
    layer.experts = type("Tensor", (), {"__module__": "triton_kernels.tensor"})()
    layer.experts.storage = SimpleNamespace(data=torch.arange(6, dtype=torch.uint8))
    seen = {checksums(layer)["checksum"]}
    for packed in (layer.qweight, layer.experts.storage.data):
        packed[0] = 9
        seen.add(checksums(layer)["checksum"])
    assert len(seen) == 3


def test_a_direction_outlives_a_hook_but_not_shuffled_weights():
    model = live()
    edit = mk.Add(mk.direction(*(mk.capture(model, [text], **WHERE) for text in PROMPTS)))
    changes.toggle_hook(model.network)
    moved = mk.capture(model, PROMPTS[1:], **WHERE, edits=edit).get()[0]
    expected = plain(model, PROMPTS[1])[0][-1].numpy() + edit.direction.vector
    np.testing.assert_allclose(moved, expected, atol=1e-4)
    changes.shuffle_rows(model.network)
    with pytest.raises(mk.MechkitError, match="other weights"):
        mk.capture(model, PROMPTS, edits=edit)


@pytest.fixture
def released(tmp_path):
    """A cache, a direction and a probe of `exact_model`, from before there was a `checksum`."""
    for packed in (Path(__file__).parent / "released").iterdir():
        (tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return tmp_path


def resume(network, folder):
    model = mk.load(network, tokenizer=tiny_tokenizer())
    prompts = ["The cat sat", "The dog ran"]
    return model, mk.capture(model, prompts, layers=1, at="all,last", out=folder / "cache.h5")


def test_older_files_are_accepted_by_the_model_that_made_them(released):
    model, acts = resume(exact_model(), released)
    assert "checksum" not in acts.model
    edit = mk.Add(mk.open(released / "direction.h5"))
    moved = mk.capture(model, acts.texts[1:], layers=1, edits=edit).get()
    np.testing.assert_allclose(moved[0], acts.get(position="last")[0], atol=1e-4)
    readings = mk.open(released / "probe.h5").predict(acts.texts, model=model)
    assert len(readings.table) == 2
    pair = {"clean": acts.texts, "corrupt": acts.texts[::-1], **ANSWERS}
    stored, fresh = (
        mk.patch(model, pair, site="resid_post", layers=1, donors=d).table for d in (acts, None)
    )
    np.testing.assert_allclose(stored["raw_effect"], fresh["raw_effect"], atol=1e-3)


def test_an_older_cache_is_refused_by_a_model_with_the_same_sum_of_weights(released):
    shuffled = exact_model()
    changes.shuffle_rows(shuffled)
    for network in (shuffled, exact_model(rope_theta=100.0)):
        with pytest.raises(mk.MechkitError, match="differs in its activations"):
            resume(network, released)
