"""Real checkpoints have outliers that half precision rounds away. Nothing may depend on that."""

import numpy as np
import pytest
import torch

import mechkit as mk
from mechkit.patching import ioi
from tests.tiny import tiny_lora, tiny_model, tiny_tokenizer

SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
ITEMS = [{"prompt": text, "answer": "cat", "wrong": "dog"} for text in ("The good", "John gave")]


def with_large_logits(network):
    """As in Pythia, every logit is near 1,000, where half precision holds no fractions."""
    head, norm = network.get_output_embeddings(), network.gpt_neox.final_layer_norm
    norm.weight.data[0], norm.bias.data[0], head.weight.data[:, 0] = 0, 32, 32
    return network


def float32_logits(model, text, network=None):
    """A plain forward pass up to the unembedding, and that in double precision."""
    network, seen = network or model.network, []
    head = network.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: seen.append(given[0])), torch.no_grad():
        network(torch.tensor([model.tokenizer.encode(text)], device=model.device))
        return (seen[0][0, -1].double() @ head.weight.double().T).cpu()


def difference(model, logits, answer, wrong):
    (right,), (other,) = (model.tokenizer.encode(f" {word}") for word in (answer, wrong))
    return float(logits[right] - logits[other])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fast", [True, False])
def test_logits_are_not_rounded_by_any_route(dtype, fast, device):
    network = with_large_logits(tiny_model("gpt_neox")).to(device, dtype)
    model = mk.load(network, tokenizer=tiny_tokenizer(), fast=fast)
    logits = [float32_logits(model, item["prompt"]) for item in ITEMS]
    assert min(row.min() for row in logits) > 1000
    expected = [difference(model, row, "cat", "dog") for row in logits]
    assert list(mk.score(model, ITEMS).table["margin"]) == pytest.approx(expected, abs=0.05)
    assert list(mk.logit_attribution(model, ITEMS).logits) == pytest.approx(expected, abs=0.05)
    written = mk.generate(model, ITEMS, max_new_tokens=1).tokens
    assert all(row[token] > row.max() - 0.05 for row, (token,) in zip(logits, written, strict=True))


@pytest.mark.parametrize(
    "options",
    [{"backend": "transformer_lens"}, {"backend": "nnsight", "fast": False}, {"remote": "local"}],
    ids=str,
)
@pytest.mark.slow
def test_logits_are_not_rounded_by_any_back_end(options, tmp_path):
    network = with_large_logits(tiny_model("gpt_neox")).half()
    network.save_pretrained(tmp_path)
    model = mk.load(tmp_path, tokenizer=tiny_tokenizer(), dtype="float16", device="cpu", **options)
    logits = [float32_logits(model, item["prompt"], network) for item in ITEMS]
    expected = [difference(model, row, "cat", "dog") for row in logits]
    assert list(mk.score(model, ITEMS).table["margin"]) == pytest.approx(expected, abs=0.03)


def test_a_changed_unembedding_is_not_served_from_its_float32_copy():
    model = mk.load(tiny_lora().bfloat16(), tokenizer=tiny_tokenizer())
    before = mk.score(model, ITEMS).table["margin"]
    model.network.get_output_embeddings().weight.data *= -1
    assert list(mk.score(model, ITEMS).table["margin"]) == pytest.approx(list(-before), abs=1e-4)


def test_no_float32_copy_of_a_large_unembedding_outlives_a_call(monkeypatch):
    small, large = (mk.load(tiny_model().bfloat16(), tokenizer=tiny_tokenizer()) for _ in range(2))
    expected = mk.generate(small, ITEMS, max_new_tokens=3).tokens
    monkeypatch.setattr("mechkit.hooks.engine.float32_logits.ALWAYS_KEPT", 0)
    assert mk.generate(large, ITEMS, max_new_tokens=3).tokens == expected
    assert small._architecture.packed and not large._architecture.packed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_outlier_does_not_choose_the_module_of_a_site(dtype):
    network = tiny_model()
    network.model.embed_tokens.weight.data[:, 0] = 200
    for block in network.model.layers:
        block.self_attn.o_proj.weight.data[0] = 0
    model = mk.load(network.to(dtype), tokenizer=tiny_tokenizer())
    assert model.sites == mk.load(tiny_model(), tokenizer=tiny_tokenizer()).sites
    for block, point in zip(
        network.model.layers, model._architecture.points["attn_out"], strict=True
    ):
        assert point.module is block.self_attn


@pytest.mark.real
def test_smols_attn_out_in_bfloat16_is_the_output_of_o_proj(smol):
    model, seen = mk.load(SMOL, dtype="bfloat16"), []
    assert model.sites == smol.sites
    hooks = [
        block.self_attn.o_proj.register_forward_hook(lambda _, __, x: seen.append(x[0, -1].float()))
        for block in model.network.model.layers
    ]
    with torch.no_grad():
        model.network(torch.tensor([model.tokenizer.encode("The cat sat on")], device=model.device))
    for hook in hooks:
        hook.remove()
    acts = mk.capture(model, ["The cat sat on"], site="attn_out")
    found = torch.tensor(np.concatenate([acts.get(layer=layer) for layer in range(30)]))
    assert torch.cosine_similarity(found, torch.stack(seen).cpu()).min() > 0.98


@pytest.mark.real
@pytest.mark.parametrize("fast", [True, False])
def test_pythias_logit_differences_in_float16(fast, monkeypatch):
    # Pythia magnifies float16's rounding to half a logit, so both sides need the same kernel.
    monkeypatch.setattr("mechkit.runtime.widening.is_quicker", lambda _: False)
    model, pairs = mk.load(PYTHIA, dtype="float16", fast=fast), ioi(4)
    expected = [
        difference(model, float32_logits(model, row.clean), row.answer, row.wrong)
        for row in pairs.itertuples()
    ]
    clean = mk.patch(model, pairs, layers=5, at="last", control=0).raw.clean["logit_diff"]
    assert list(clean) == pytest.approx(expected, abs=0.1)
    assert list(mk.score(model, pairs, text="clean").table["margin"]) == pytest.approx(
        expected, abs=0.1
    )
    assert list(mk.logit_attribution(model, pairs).per_item.sum(1)) == pytest.approx(
        expected, abs=0.1
    )
