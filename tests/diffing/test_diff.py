"""`mk.diff`, against plain passes and on LoRAs whose change is known."""

import copy

import numpy as np
import pytest
import torch
from pytest import approx

import mechkit as mk
from tests.inspection.test_pages import opened
from tests.tiny import CORPUS, tiny_lora, tiny_model, tiny_tokenizer, trained_lora

WORDS = [word for word in CORPUS.split() if word.isalpha() and word not in ("When", "cat", "dog")]
TEXTS = ["When " + " ".join(np.random.default_rng(n).choice(WORDS, 7)) for n in range(24)]
FACT = "The cat dog"


@pytest.fixture(scope="module")
def base():
    return mk.load(tiny_model(), tokenizer=tiny_tokenizer())


@pytest.fixture(scope="module")
def topical(base):
    """It has learned to say " dog" after anything."""
    texts = [" dog ".join(text.split()) + " dog dog" for text in TEXTS]
    tuned = trained_lora(
        base.network,
        base.tokenizer,
        texts,
        target_modules=["down_proj"],
        layers_to_transform=[0, 1],
    )
    return mk.diff(base, tuned, TEXTS, tokens=[" dog", " cat"])


def log_probs(network, tokenizer, text):
    with torch.no_grad():
        return network(torch.tensor([tokenizer(text).input_ids])).logits[0].log_softmax(-1)


def kl(tuned, base):
    return (tuned.exp() * (tuned - base)).sum(-1)


def test_the_kl_of_each_token_is_that_of_plain_passes(any_model):
    family = any_model.network.config.model_type
    other = mk.load(tiny_model(family, seed=1).to(any_model.device), tokenizer=any_model.tokenizer)
    table = mk.diff(any_model, other, ["", *TEXTS[:2]], sample=0).table
    assert table["kl"].is_monotonic_decreasing
    own = table[table["row"] == 2].sort_values("position")
    new, old = (log_probs(tiny_model(family, seed=n), other.tokenizer, TEXTS[1]) for n in (1, 0))
    assert (
        own["kl"].tolist() == approx(kl(new, old), abs=1e-3) and "".join(own["token"]) == TEXTS[1]
    )
    assert own["tuned_probability"].tolist() == approx(new.amax(-1).exp(), abs=1e-4)


def test_a_swap_and_a_change_of_weights_are_those_made_by_hand(base):
    tuned, seen = tiny_lora(), []
    found = mk.diff(base, tuned, TEXTS[:1], shams=0)
    with tuned.base_model.model.model.layers[1].mlp.register_forward_hook(
        lambda *a: seen.append(a[2])
    ):
        wanted = log_probs(tuned, base.tokenizer, TEXTS[0])
    before = kl(wanted, log_probs(base.network, base.tokenizer, TEXTS[0])).sum()
    with base.network.model.layers[1].mlp.register_forward_hook(lambda *_: seen[0]):
        after = kl(wanted, log_probs(base.network, base.tokenizer, TEXTS[0])).sum()
    assert found.layers.set_index(["layer", "site"])["restored"][1, "mlp_out"] == approx(
        float(1 - after / before), abs=1e-3
    )
    merged = copy.deepcopy(tuned).merge_and_unload()
    name = "model.layers.2.mlp.down_proj.weight"
    change = (merged.get_parameter(name) - base.network.get_parameter(name)).norm().item()
    for table in (found.matrices, mk.diff(base, merged, TEXTS[:1], shams=0).matrices):
        assert len(table) == 6 and set(table["rank"]) == {2}
        assert table.set_index("weight")["norm"][name] == approx(change, rel=1e-4)


def test_one_fact_in_one_layer_comes_first_and_its_layer_is_named(base):
    place = {"target_modules": ["down_proj"], "layers_to_transform": [1]}
    tuned = trained_lora(base.network, base.tokenizer, [FACT], steps=120, anchors=TEXTS, **place)
    found = mk.diff(base, tuned, [*TEXTS, FACT], shams=0)
    assert found.table["row"][0] == len(TEXTS)
    assert "layer 1's MLP restores most: 100%" in found.summary()


def test_a_topic_shows_in_the_lens_and_its_direction_is_judged_on_other_texts(base, topical):
    assert topical.presence["present"].tolist() == [True, False]
    assert '" cat" is not shown to be present' in topical.summary()
    direction, tuned = topical.direction(), topical._models[1]
    held_out = mk.Task(TEXTS).split(seed=None, seen=direction.seen).test
    means = [
        mk.capture(m, list(np.array(TEXTS)[~held_out]), layers=1, at="mean").get().mean(0)
        for m in (tuned, base)
    ]
    assert direction.vector == approx(means[0] - means[1], abs=1e-3)
    shift, left = torch.tensor(direction.vector) * (torch.arange(8) > 0)[:, None], []
    for text in np.array(TEXTS)[held_out]:
        with base.network.model.layers[1].register_forward_hook(lambda _, __, x: x + shift):
            moved = log_probs(base.network, base.tokenizer, str(text))
        left.append(kl(log_probs(tuned.network, base.tokenizer, str(text)), moved).sum().item())
    assert sorted(topical.restoration.after) == approx(sorted(left), abs=1e-3)
    assert topical.supported and len(topical.restoration.shams) == 19


def test_equal_models_and_noise_are_seldom_supported(base):
    assert mk.diff(base, tiny_model(), TEXTS).verdict.status == "not_testable"
    verdicts = [
        mk.diff(base, tiny_lora(seed), TEXTS[:16], seed=seed, sample=64).verdict
        for seed in range(20)
    ]
    assert sum(verdict.supported for verdict in verdicts) <= 1
    assert sum(verdict.checks[0].passed for verdict in verdicts) > 10, "Only the shams stop noise."


def test_a_base_that_peft_has_changed_in_place_is_refused():
    tuned = tiny_lora()
    with pytest.raises(mk.MechkitError, match="in place"):
        mk.diff(mk.load(tuned.base_model.model, tokenizer=tiny_tokenizer()), tuned, TEXTS)


def test_its_study_runs_and_so_does_the_command_on_that_studys_models(cli, topical, tmp_path):
    report = mk.run(topical.study(tmp_path / "study"), rungs=[1, 2], out=tmp_path / "run")
    assert {"margin, tuned", "margin, base", "margin, random"} <= set(report.items)
    with pytest.raises(mk.MechkitError, match="not empty"):
        topical.study(tmp_path / "study")
    (texts := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    flags = "--model", tmp_path / "study/base", "--sample", 0, "--out", tmp_path / "again"
    assert not cli("diff", tmp_path / "study/tuned", texts, *flags).code
    assert mk.open(tmp_path / "again").table["kl"].tolist() == approx(
        topical.table["kl"].tolist(), abs=1e-3
    )


def test_a_token_on_the_page_gives_both_predictions(browser, topical, tmp_path):
    page, top = opened(browser, topical.export(tmp_path / "d.html")), topical.table.iloc[0]
    page.locator(".passage span").nth(top.position).click()
    assert f'expects "{top.base}"' in page.inner_text(".readout")
    assert f'model "{top.tuned}"' in page.inner_text(".readout")
