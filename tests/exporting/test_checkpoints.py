"""Exported weights and LoRAs, as plain transformers and PEFT load them."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import mechkit as mk
from tests.exporting.edited import EVERYWHERE, direction, hooked_log_probs, plain_log_probs
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer

EDITS = {
    "project": mk.ProjectOut(
        direction(), site="resid_pre,attn_out,mlp_out", layers="all", **EVERYWHERE
    ),
    "add": mk.Add(direction(), **EVERYWHERE),
    "head": mk.Zero(layer=1, head=2, **EVERYWHERE),
}
NORMED = {"gemma2", "gemma3_text", "olmo2"}
UNBIASED = {"qwen2", "qwen3", "mistral", "phi3"}
REFUSED = {
    ("project", "weights"): {*NORMED, "mixtral", "mamba", "bloom"},
    ("project", "lora"): {*NORMED, "mixtral", "mamba", "bloom", "opt"},
    ("add", "weights"): {*NORMED, *UNBIASED, "mixtral", "mamba"},
    ("add", "lora"): {*NORMED, *UNBIASED, "mixtral", "mamba", "llama", "granite"},
    ("head", "weights"): {"mamba"},
    ("head", "lora"): {"mamba"},
}


def loaded(export, network):
    if export.format == "lora":
        return PeftModel.from_pretrained(network, export.file)
    return AutoModelForCausalLM.from_pretrained(export.file, attn_implementation="eager")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_hooked_logits_or_is_refused_by_name(family, tmp_path):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    before, refused = plain_log_probs(model.network, model.tokenizer), {}
    for kind, format in REFUSED:
        try:
            export = mk.export_edits(
                model, EDITS[kind], tmp_path / f"{kind}-{format}", format=format
            )
        except mk.MechkitError as error:
            refused[kind, format] = str(error)
            continue
        theirs = plain_log_probs(loaded(export, tiny_model(family)), model.tokenizer)
        assert torch.allclose(theirs, hooked_log_probs(model, EDITS[kind]), atol=1e-3)
        assert not torch.allclose(theirs, before, atol=3e-3)
    assert set(refused) == {case for case, some in REFUSED.items() if family in some}, refused
    assert all(family in said or "has no site" in said for said in refused.values())
    assert len(list(tmp_path.iterdir())) == len(REFUSED) - len(refused)
    assert torch.equal(plain_log_probs(model.network, model.tokenizer), before)


@pytest.mark.parametrize(
    "edit",
    [
        mk.ProjectOut(
            [direction(), direction(seed=1)],
            site="resid_pre,resid_mid,resid_post",
            layers="all",
            **EVERYWHERE,
        ),
        [
            mk.Clamp(direction(1, "mlp_out"), 2.0, **EVERYWHERE),
            mk.Add(direction(seed=1), **EVERYWHERE),
        ],
        mk.Scale(-2.0, layer=1, site="neuron", unit=[3, 4], **EVERYWHERE),
        mk.ProjectOut(direction(2, "final_norm"), **EVERYWHERE),
    ],
    ids=["span", "clamp then add", "neurons", "tied unembedding"],
)
@pytest.mark.parametrize("format", ["weights", "lora"])
def test_other_edits_of_a_model_with_tied_embeddings(edit, format, tmp_path):
    model = mk.load(tiny_model("gpt2"), tokenizer=tiny_tokenizer())
    export = mk.export_edits(model, edit, tmp_path / "out", format=format)
    expected = hooked_log_probs(model, edit)
    theirs = plain_log_probs(loaded(export, tiny_model("gpt2")), model.tokenizer)
    assert torch.allclose(theirs, expected, atol=1e-3)
    assert torch.allclose(hooked_log_probs(model, mk.load_edits(export, model)), expected)


def test_a_projections_lora_has_rank_one(model, tmp_path):
    mk.export_edits(model, EDITS["project"], tmp_path / "out", format="lora")
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 1


@pytest.mark.parametrize("format", ["weights", "lora"])
def test_bfloat16_stays_bfloat16(format, tmp_path):
    model = mk.load(tiny_model().bfloat16(), tokenizer=tiny_tokenizer())
    export = mk.export_edits(model, EDITS["project"], tmp_path / "out", format=format)
    again = loaded(export, tiny_model().bfloat16())
    assert again.dtype == torch.bfloat16
    theirs = plain_log_probs(again, model.tokenizer).float()
    assert (theirs - hooked_log_probs(model, EDITS["project"])).abs().max() < 0.15


def test_a_projection_in_the_middle_is_refused_with_the_one_that_folds(model, tmp_path):
    with pytest.raises(mk.MechkitError, match="resid_pre,attn_out,mlp_out"):
        mk.export_edits(
            model, mk.ProjectOut(direction(), **EVERYWHERE), tmp_path / "w", format="weights"
        )


def test_an_export_that_differs_when_read_back_is_not_kept(model, tmp_path, monkeypatch):
    monkeypatch.setattr("mechkit.exporting.checkpoints._changed", lambda module, *_: module.weight)
    with pytest.raises(mk.MechkitError, match="differs from the hooked model"):
        mk.export_edits(model, EDITS["head"], tmp_path / "w", format="weights")
    assert not list(tmp_path.iterdir())
