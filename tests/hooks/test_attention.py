"""q, k, v and the pattern on the default back end."""

import copy

import numpy as np
import pytest
import torch

import mechkit as mk
from tests.tiny import FAMILIES, ODD_FAMILIES, tiny_model, tiny_tokenizer

TOKENS = [9, 20, 31, 42, 53, 64, 75, 86, 97]
PAIR = [
    {
        "clean": "When John and Mary went",
        "corrupt": "When John and cat went",
        "answer": "Mary",
        "wrong": "cat",
    }
]
LACKING = ("mamba", "qwen3_next")


def loaded(family, **changes):
    return mk.load(tiny_model(family, **changes), tokenizer=tiny_tokenizer())


def patterns(acts, layer, length):
    flat = acts.get("pattern", layer, "all")[:length]
    return flat.reshape(length, 4, -1).transpose(1, 0, 2)[..., :length]


@pytest.mark.parametrize("family", [f for f in (*FAMILIES, *ODD_FAMILIES) if f not in LACKING])
@pytest.mark.slow
def test_the_pattern_is_output_attentions_and_weighs_v_into_the_heads(family):
    model = loaded(family)
    acts = mk.capture(model, [TOKENS, TOKENS[:4]], site="pattern,q,k,v,head", at="all")
    eager = copy.deepcopy(model.network)
    eager.set_attn_implementation("eager")
    with torch.no_grad():
        expected = eager(torch.tensor([TOKENS]), output_attentions=True).attentions
    for layer in range(3):
        pattern = patterns(acts, layer, 9)
        np.testing.assert_allclose(pattern, expected[layer][0], atol=1e-5)
        v = acts.get("v", layer, "all")[:9].reshape(9, len(model.head_columns("v")), -1)
        heads = np.einsum("hqk,khd->qhd", pattern, v.repeat(4 // v.shape[1], axis=1))
        np.testing.assert_allclose(
            heads.reshape(9, -1), acts.get("head", layer, "all")[:9], atol=1e-4
        )


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gpt_neox"])
@pytest.mark.slow
def test_reads_and_patches_equal_transformer_lens(family):
    ours = loaded(family)
    theirs = mk.load(tiny_model(family), tokenizer=tiny_tokenizer(), backend="transformer_lens")
    cache = theirs._architecture.bridge.run_with_cache(torch.tensor([TOKENS]))[1]
    for site in ("q", "k", "v", "pattern"):
        acts, expected = (
            mk.capture(ours, [TOKENS], site=site, layers=1, at="all"),
            cache[f"blocks.1.attn.hook_{site}"][0].detach(),
        )
        found = patterns(acts, 1, 9) if site == "pattern" else acts.get()
        np.testing.assert_allclose(found, expected.reshape(found.shape), atol=1e-5)
        maps = [mk.patch(model, PAIR, site=site, control=0).raw_values for model in (ours, theirs)]
        assert np.abs(maps[0]).max() > 0.01
        np.testing.assert_allclose(*maps, atol=1e-3)


def test_a_path_into_a_head_needs_no_second_load():
    options = {"site": "head", "layers": 0, "method": "path", "to": "2.1.k,2.3.q"}
    bridged = mk.load(tiny_model("gpt2"), tokenizer=tiny_tokenizer(), backend="transformer_lens")
    ours, theirs = (
        mk.patch(model, PAIR, **options).raw_values for model in (loaded("gpt2"), bridged)
    )
    assert np.abs(ours).max() > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_pattern_is_read_and_edited_past_1024_tokens():
    model = loaded("llama", max_position_embeddings=2048, num_hidden_layers=2)
    tokens = np.random.default_rng(0).integers(5, 380, size=(1, 1100))
    acts = mk.capture(model, tokens, site="pattern", layers=1)
    last = acts.get().reshape(4, 1100)
    assert last.sum(axis=1) == pytest.approx(1, abs=1e-4) and last[:, 1024:].all()

    def to_key_1090(x):
        return torch.zeros_like(x).index_fill(1, torch.tensor([1090]), 1.0)

    edit = mk.Apply(to_key_1090, site="pattern", layer=1, head=3, at="last")
    acts = mk.capture(model, tokens, site="head,v", layers=1, at="last,1090", edits=edit)
    assert acts.get("head", 1, "last")[0, 24:] == pytest.approx(
        acts.get("v", 1, 1090)[0, 8:], abs=1e-5
    )
    assert mk.capture(model, [TOKENS], site="pattern", layers=1).get().shape == (1, 4 * 1024)


def test_the_model_keeps_its_own_kernel(model):
    mk.capture(model, [TOKENS], site="pattern")
    attention = model.network.model.layers[0].self_attn
    assert (
        attention.config is model.network.config and attention.config._attn_implementation == "sdpa"
    )


def test_a_model_without_attention_says_so():
    with pytest.raises(mk.MechkitError, match='no site "pattern"'):
        mk.capture(loaded("mamba"), [TOKENS], site="pattern")
