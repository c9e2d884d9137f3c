import copy

import numpy as np
import pytest
import torch
from pytest import approx

import mechkit as mk
from mechkit.inspection import attention as attending
from mechkit.inspection.head_scores import score_sums
from tests.tiny import tiny_model, tiny_tokenizer

TEXTS = ["the cat sat on the cat sat on the mat", "hot: cold"]


def test_patterns_equal_output_attentions(any_model):
    if "pattern" not in any_model.sites:
        with pytest.raises(mk.MechkitError, match='no site "pattern"'):
            mk.attention(any_model, TEXTS)
        return
    found, eager = mk.attention(any_model, TEXTS), copy.deepcopy(any_model.network)
    eager.set_attn_implementation("eager")
    for row, text in enumerate(TEXTS):
        ids = torch.tensor([any_model.tokenizer.encode(text)], device=any_model.device)
        with torch.no_grad():
            layers = eager(ids, output_attentions=True).attentions
        for layer, expected in enumerate(layers):
            assert found.get(row, layer) == approx(expected[0].cpu().numpy(), abs=1e-5)
    assert "".join(found.tokens[0]) == TEXTS[0]


def test_each_score_is_one_for_its_own_kind_of_head():
    tokens, heads = [9, 1, 2, 3, 1, 2, 3], np.zeros((1, 5, 7, 7))
    keys = [[0, 0, 1, 2, 3, 4, 5], [0, 0, 0, 0, 1, 2, 3], [0, 0, 0, 0, 2, 3, 4], [0] * 7]
    for head, own in enumerate(keys):
        heads[0, head, np.arange(7), own] = 1
    heads[0, 4] = np.tri(7) / np.arange(1, 8)[:, None]
    scores = np.divide(*score_sums(heads, tokens))[0]
    assert list(scores.diagonal()) == approx([1, 1, 1, 1, np.log(np.arange(2, 8)).mean()])
    assert scores[2, 1] == scores[1, 2] == scores[0, 4] == 0


def test_rows_that_are_not_kept_are_still_scored_and_other_verbs_are_undisturbed(model):
    width = mk.capture(model, TEXTS, site="pattern", layers=0).get().shape
    every, one = mk.attention(model, TEXTS, layers="1,2"), mk.attention(model, TEXTS, keep=1)
    assert one.table.query("layer > 0").to_numpy() == approx(every.table.to_numpy(), abs=1e-6)
    assert mk.capture(model, TEXTS, site="pattern", layers=0).get().shape == width
    with pytest.raises(mk.MechkitError, match="no row 1"):
        one.get(1, 0)
    with pytest.raises(mk.MechkitError, match="Layer 0 was not read"):
        every.head(0, 0)


@pytest.mark.parametrize("fast", [True, False])
def test_a_long_prompt_is_read_in_pieces_that_give_the_whole(fast, monkeypatch):
    model, sizes = mk.load(tiny_model(), tokenizer=tiny_tokenizer(), fast=fast), []
    whole = mk.attention(model, TEXTS)
    monkeypatch.setattr(attending, "WEIGHTS_AT_ONCE", layer := whole.get(0, 0).size)
    monkeypatch.setattr(attending, "WEIGHTS_IN_A_STEP", layer // 2)
    monkeypatch.setattr(
        attending, "score_sums", lambda x, *rest: sizes.append(x.size) or score_sums(x, *rest)
    )
    pieced = mk.attention(model, TEXTS)
    assert max(sizes) <= (layer // 2 if fast else layer)
    assert pieced.weights == approx(whole.weights, abs=1e-5)
    assert pieced.table.to_numpy() == approx(whole.table.to_numpy(), abs=1e-5)
    assert mk.attention(model, TEXTS, keep=0).table.to_numpy() == approx(pieced.table.to_numpy())


def test_a_model_that_overflows_is_refused_with_the_layer():
    model = mk.load(tiny_model(), tokenizer=tiny_tokenizer())
    with torch.no_grad():
        model.network.model.layers[1].mlp.down_proj.weight[0] = torch.inf
    with pytest.raises(mk.MechkitError, match=r"Row 1: .* NaN .* layer 2"):
        mk.attention(model, TEXTS)


def test_a_text_file_has_a_prompt_on_each_line(cli, model, model_folder, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("\n\n".join(TEXTS))
    assert mk.attention(model, file).tokens == mk.attention(model, TEXTS).tokens
    file.write_text(TEXTS[0], encoding="utf-16-le")
    assert "zero bytes" in cli("attention", file, "--model", model_folder).err


def test_the_command_saves_a_head_that_exports(cli, model_folder, tmp_path):
    done = cli("attention", "repeated", "--model", model_folder, "--head", 1.2, "--out", tmp_path)
    assert "induction" in done.out, done.err
    assert "Head 1.2" in mk.open(tmp_path).export(tmp_path / "head.svg").read_text()


@pytest.mark.real
def test_gpt2s_induction_heads_are_the_known_five(gpt2):
    best = mk.attention(gpt2, "repeated").table.nlargest(5, "induction")
    found = set(zip(best["layer"], best["head"], strict=True))
    assert found == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}


@pytest.mark.real
def test_pythias_patterns_in_float16_are_those_of_float32():
    """Its attention scores pass the largest float16."""
    full, half = (
        mk.capture(
            mk.load("EleutherAI/pythia-70m", dtype=dtype),
            ["The cat sat on the"],
            site="pattern",
            layers=1,
        )
        for dtype in ("float32", "float16")
    )
    np.testing.assert_allclose(half.get(), full.get(), atol=0.02)


def test_attention_between_spans_sums_over_keys_and_averages_over_queries(model):
    rows = [
        {"prompt": "When John and Mary went to the shop", "who": "John and Mary", "to": "to the"},
        {"prompt": "The cat sat on the mat", "who": "cat", "to": "sat on the"},
    ]
    found = mk.attention(model, rows, spans="who,to")
    each = [found.get(0, 1)[:, 5:7, 1:4], found.get(1, 1)[:, 2:5, 1:2]]
    expected = np.mean([pattern.sum(-1).mean(-1) for pattern in each], axis=0)
    table = found.between("to", "who").table.query("layer == 1")
    assert table["attention"].tolist() == pytest.approx(expected, abs=1e-6)
    assert ((table["low"] < table["attention"]) & (table["attention"] < table["high"])).all()
    with pytest.raises(mk.MechkitError, match="who can see"):
        found.between("who", "last")
