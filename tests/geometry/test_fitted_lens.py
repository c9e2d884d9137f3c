"""Lenses from prompts and from fits, against TransformerLens and plain forward passes."""

import json
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

import mechkit as mk
from mechkit import geometry
from mechkit.hooks.backends.bridge import build_bridge
from mechkit.runtime.checkpoint import Checkpoint
from tests.inspection.test_pages import AWKWARD, opened
from tests.tiny import FAMILIES, tiny_lora, tiny_model, tiny_tokenizer

TEXTS = [
    "When John and Mary went to the shop, John gave the bag",
    "The cat sat on the mat. Is it true",
]
PROMPT = "The cat sat on the"


def their_lens(network, tokenizer, texts, **options):
    from transformer_lens.tools.analysis import JacobianLens

    bridge = build_bridge(network, tokenizer)
    with mock.patch.object(
        bridge, "to_tokens", lambda text: torch.tensor([tokenizer(text).input_ids])
    ):
        return JacobianLens.fit(bridge, texts, corpus="own", show_progress=False, **options)


def hidden_states(model, text):
    with torch.no_grad():
        ids = torch.tensor([model.tokenizer(text).input_ids], device=model.device)
        return [x[0] for x in model.network(ids, output_hidden_states=True).hidden_states]


def read(model, x):
    with torch.no_grad():
        return model.network.lm_head(model.network.model.norm(x.to(model.device))).softmax(-1).cpu()


@pytest.fixture(scope="module")
def fitted(model):
    return geometry.fit_lens(model, TEXTS, skip=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_jacobian_lens_is_transformer_lenss(family):
    ours = geometry.fit_lens(mk.load(tiny_model(family), tokenizer=tiny_tokenizer()), TEXTS, skip=2)
    theirs = their_lens(tiny_model(family), tiny_tokenizer(), TEXTS, skip_first_positions=2)
    assert ours.layers == theirs.source_layers
    for layer in ours.layers:
        assert ours.matrix(layer) == approx(theirs.jacobians[layer].numpy(), abs=1e-3)


def test_agreement_is_the_cosine_between_the_lenses_of_two_halves(model, fitted):
    a, b = (geometry.fit_lens(model, [text], skip=2).matrix(0).ravel() for text in TEXTS)
    assert fitted.table["agreement"][0] == approx(
        a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-4
    )


def test_a_killed_fit_goes_on_where_it_stopped(model, fitted, tmp_path):
    write = Checkpoint.write

    def die(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "write", die), pytest.raises(KeyboardInterrupt):
        geometry.fit_lens(model, TEXTS, skip=2, checkpoint=tmp_path)
    with mock.patch.object(Checkpoint, "write", autospec=True, side_effect=write) as again:
        resumed = geometry.fit_lens(model, TEXTS, skip=2, checkpoint=tmp_path)
    assert again.call_count == 1 and resumed.matrices == approx(fitted.matrices, abs=1e-5)


def test_a_tokens_direction_needs_no_matrix_and_raises_that_token_most(model, fitted):
    alone = geometry.fit_lens(model, TEXTS, skip=2, tokens=[" dog", " cat"])
    assert alone.direction(" cat", 1).vector == approx(fitted.direction(" cat", 1).vector, abs=1e-4)
    weights = (
        (model.network.lm_head.weight * model.network.model.norm.weight).detach().cpu().numpy()
    )
    wanted = (weights[model.tokenizer(" cat").input_ids[0]] - weights.mean(0)) @ fitted.matrix(1)
    direction = geometry.lens(model, PROMPT, lens=fitted).direction(" cat", 1)
    assert direction.unit == approx(wanted / np.linalg.norm(wanted), abs=1e-4)
    items = [{"prompt": text, "answer": " cat", "wrong": " dog"} for text in TEXTS]
    before, after = (
        mk.score(model, items, edits=e).table["margin"].mean() for e in ((), mk.Add(direction))
    )
    assert after > before
    with pytest.raises(mk.MechkitError, match="some tokens alone"):
        geometry.lens(model, PROMPT, lens=alone)


def test_prompts_give_the_top_tokens_and_ranks_of_a_plain_pass(model, fitted):
    found = geometry.lens(model, PROMPT, lens=fitted, k=3, tokens=[" mat", " dog"])
    chances = read(
        model, hidden_states(model, PROMPT)[1].cpu() @ torch.from_numpy(fitted.matrix(0)).T
    )
    assert found.top.query("layer == 0")["probability"].tolist() == approx(
        chances.topk(3).values.ravel(), abs=1e-5
    )
    dog, own = (
        model.tokenizer(" dog").input_ids,
        found.tokens.query("layer == 0 and text == ' dog'"),
    )
    assert own["rank"].tolist() == ((chances > chances[:, dog]).sum(1) + 1).tolist()
    assert own["probability"].tolist() == approx(chances[:, dog[0]], abs=1e-6)
    assert found.presence["rank"][1] == found.tokens.query("text == ' dog'")["rank"].min()


def test_a_token_that_is_absent_is_seldom_called_present(model):
    """Each is drawn blind to the prompt, and gets the best of 3 layers by 12 positions."""
    rng, words = np.random.default_rng(0), TEXTS[0].split()
    prompts = [" ".join(rng.choice(words, 12)) for _ in range(10)]
    acts = mk.capture(model, prompts, at="all")
    tokens = rng.choice(len(model.tokenizer), 40, replace=False).tolist()
    present = [geometry.lens(model, acts, tokens=token).presence["present"] for token in tokens]
    assert np.mean(present) <= 0.05


def test_a_published_jacobian_lens_opens_for_its_own_model_alone(model, model_folder, tmp_path):
    theirs = their_lens(tiny_model(), tiny_tokenizer(), TEXTS, skip_first_positions=2)
    theirs.metadata["model_name"] = f"someone/{model_folder.name}"
    theirs.save(file := str(tmp_path / "lens.pt"))
    lens = geometry.load_lens(file)
    assert lens.matrix(1) == approx(theirs.jacobians[1].numpy(), abs=2e-3)
    assert len(geometry.lens(mk.load(model_folder), PROMPT, lens=file).table) == 15
    with pytest.raises(mk.MechkitError, match="This lens is for someone"):
        geometry.lens(model, PROMPT, lens=lens)
    assert geometry.load_lens(file, model=model, force=True).direction(" cat", 0).layer == 0
    torch.save({"J": theirs.jacobians, "d_model": 32}, file)
    with pytest.raises(mk.MechkitError, match="does not say which model"):
        geometry.lens(model, PROMPT, lens=file)


def test_a_lens_is_refused_on_other_or_processed_weights(fitted, tmp_path):
    saved, processed = fitted.save(tmp_path / "lens"), build_bridge(tiny_model(), tiny_tokenizer())
    processed.enable_compatibility_mode()
    for network in (tiny_model(seed=1), tiny_lora(), processed):
        with pytest.raises(mk.MechkitError, match="other weights"):
            geometry.lens(mk.load(network, tokenizer=tiny_tokenizer()), PROMPT, lens=saved)


def test_a_tuned_lenss_translator_adds_to_the_residual_before_its_block(model, tmp_path):
    torch.manual_seed(0)
    translators = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
    torch.save(translators.state_dict(), tmp_path / "params.pt")
    (tmp_path / "config.json").write_text(json.dumps({"d_model": 32, "num_hidden_layers": 3}))
    table = geometry.lens(model, PROMPT, lens=geometry.load_lens(tmp_path, model=model)).table
    for layer, x in enumerate(x.cpu() for x in hidden_states(model, PROMPT)[1:3]):
        expected = read(model, x + translators[layer + 1](x)).amax(-1)
        assert table[table["layer"] == layer]["probability"].tolist() == approx(expected, abs=1e-5)


@pytest.mark.parametrize("damage", ["object", "cut", "nan", "other"])
def test_a_bad_file_is_refused_and_no_object_in_it_is_built(damage, tmp_path):
    file, matrix = tmp_path / "lens.pt", torch.eye(4) * (np.nan if damage == "nan" else 1)
    torch.save({"K" if damage == "other" else "J": {0: matrix}}, file)
    if damage == "object":
        file.write_bytes(pickle.dumps({"J": json.JSONDecoder}, 2))
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(mk.MechkitError, match=r"Download it again|no finished"):
        geometry.load_lens(file)


def test_divergence_keeps_each_vectors_position_and_token(model):
    a, b = (
        mk.capture(model, ["The cat sat", "The dog"], at="all", layers=2, edits=e)
        for e in ((), mk.Zero(layer=0, unit=1))
    )
    items = geometry.divergence(model, a, b).items
    assert items["position"].tolist() == [0, 1, 2, 0, 1]
    assert "".join(items["token"]) == "The cat satThe dog"


def test_two_lenses_share_a_page_on_which_a_cell_opens(browser, model, fitted, tmp_path):
    both = [
        geometry.lens(model, [PROMPT, AWKWARD], lens=one, tokens=" mat") for one in (None, fitted)
    ]
    page = opened(browser, both[0].export(tmp_path / "l.html", beside=both[1]))
    page.locator(".cells td").nth(1).click()
    page.locator(".cells").first.press("ArrowDown")
    for lens, shown in zip(both, page.locator(".opened").all(), strict=True):
        top = lens.top.query("layer == 1 and row == 0 and token == 1")["probability"]
        cells = shown.locator("table").first.locator("td:last-child").all_inner_texts()
        assert list(map(float, cells)) == approx(top.tolist(), rel=5e-3)
    page.select_option("select[name=cells]", index=1)
    assert page.locator(".cells td").first.inner_text() == str(both[0].tokens["rank"][0])
    page.select_option("select[name=prompt]", index=1)
    assert "</script>" in "".join(
        page.locator(".cells thead").first.locator("th").all_inner_texts()
    )
