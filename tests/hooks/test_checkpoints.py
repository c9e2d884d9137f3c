"""A name or a folder gives the model that was saved there, or a refusal that says why not."""

import gc
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import mechkit as mk
from tests.hooks.test_loading import assert_is_its_own_forward
from tests.tiny import VOCAB, tiny_encoder, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def saved(network, folder):
    network.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def adapted(peft, base, **settings):
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], **settings}
    return peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings)).eval()


def assert_same_residuals(model, network, text="The cat sat"):
    acts = mk.capture(model, [text], layers=1)
    with torch.no_grad():
        hidden = network(torch.tensor([acts.tokens[0]]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(acts.get("resid_post", 1, "last")[0], hidden[2][0, -1], atol=1e-4)
    return acts


@pytest.mark.parametrize(
    "settings",
    [{}, {"task_type": "FEATURE_EXTRACTION"}, {"target_modules": r"layers\.\d\.mlp\.up_proj"}],
)
def test_an_adapter_of_the_body_alone_is_applied(peft, model_folder, tmp_path, settings):
    body = adapted(peft, transformers.AutoModel.from_pretrained(model_folder), **settings)
    body.save_pretrained(tmp_path)
    model = mk.load(tmp_path, device="cpu")
    assert_same_residuals(model, body)
    whole = tiny_model()
    whole.model = body.get_base_model()
    assert_is_its_own_forward(model, whole)


@pytest.mark.parametrize(
    ("make", "kind", "task"),
    [
        (tiny_encoder, "AutoModelForMaskedLM", None),
        (tiny_encoder, "AutoModelForSequenceClassification", "SEQ_CLS"),
        (tiny_model, "AutoModelForSequenceClassification", "SEQ_CLS"),
    ],
)
def test_an_adapter_trained_under_another_head_is_applied(peft, tmp_path, make, kind, task):
    base = getattr(transformers, kind).from_pretrained(saved(make(), tmp_path / "b"))
    network = adapted(peft, base, target_modules=["value", "v_proj"], task_type=task)
    network.save_pretrained(tmp_path / "a")
    assert_same_residuals(mk.load(tmp_path / "a", device="cpu"), network)


def test_an_added_token_with_no_unembedding_is_refused(peft, model_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
    adapted(peft, base, target_modules=["embed_tokens"]).save_pretrained(tmp_path)
    with pytest.raises(mk.MechkitError, match="would be random"):
        mk.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("AutoModelForCausalLM", {}),
        ("AutoModelForCausalLM", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("AutoModelForCausalLM", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
        ("AutoModelForCausalLM", {"trainable_token_indices": [VOCAB]}),
        ("AutoModel", {}),
    ],
)
@pytest.mark.slow
def test_an_adapter_brings_its_added_token(peft, model_folder, tmp_path, kind, settings, caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), VOCAB + 1)])
    base = getattr(transformers, kind).from_pretrained(model_folder)
    base.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
    (network := adapted(peft, base, **settings)).save_pretrained(tmp_path)
    mk.load(tmp_path, device="cpu")
    assert caplog.text.count("brings no tokenizer") == 1
    tokenizer.save_pretrained(tmp_path)
    model = mk.load(tmp_path, device="cpu")
    assert caplog.text.count("brings no tokenizer") == 1
    assert assert_same_residuals(model, network, f"The cat<{VOCAB}>").tokens[0][-1] == VOCAB
    if kind == "AutoModel":
        with pytest.raises(mk.MechkitError, match="capture and probes"):
            mk.generate(model, ["The cat"])
    else:
        assert_is_its_own_forward(model, network)


def test_an_adapter_that_would_load_in_part_is_refused(peft, model_folder, tmp_path):
    adapted(peft, transformers.AutoModelForCausalLM.from_pretrained(model_folder)).save_pretrained(
        tmp_path
    )
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": ["q_proj"]}))
    with pytest.raises(mk.MechkitError, match="does not fit LlamaForCausalLM"):
        mk.load(tmp_path)


def test_a_decoder_is_not_run_without_its_encoder(tmp_path):
    transformers.WhisperConfig().save_pretrained(tmp_path)
    with pytest.raises(mk.MechkitError, match="both an encoder and a decoder"):
        mk.load(tmp_path)


def test_pickled_weights_on_the_hub_are_not_sent_for_conversion(
    model_folder, tmp_path, monkeypatch
):
    repo, commit = tmp_path / "models--lab--old", "a" * 40
    snapshot = shutil.copytree(model_folder, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    # The hub is this cache, while the code that decides on a conversion thinks itself online.
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(
        transformers.modeling_utils, "auto_conversion", lambda *_, **__: pytest.fail("converted")
    )
    assert mk.load("lab/old").revision == commit
    (snapshot / "model.safetensors").rename(snapshot / "pytorch_model.bin")
    for name in ("lab/old", snapshot):
        with pytest.raises(mk.MechkitError, match=r"no safetensors weights.*save_pretrained"):
            mk.load(name)


def test_auto_on_a_cpu_is_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert mk.load(saved(tiny_model().bfloat16(), tmp_path), device="auto").dtype == torch.float32


@pytest.mark.slow
def test_experts_that_spill_to_disk_stay_apart_and_are_cleared(tmp_path, monkeypatch):
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    monkeypatch.setattr(transformers.modeling_utils, "_get_device_map", lambda *_: places)
    networks, spill = [tiny_model("mixtral", seed=seed) for seed in (0, 1)], tmp_path / "spill"
    folders = [saved(network, tmp_path / str(i)) for i, network in enumerate(networks)]
    models = [mk.load(folder, device="auto", offload_folder=spill) for folder in folders]
    models.append(mk.load(folders[0], device="auto"))
    assert list(spill.glob("*/*experts*"))
    list(map(assert_is_its_own_forward, models, networks * 2))
    del models
    gc.collect()
    assert not list(spill.iterdir())
    with pytest.raises(mk.MechkitError, match='Only device="auto"'):
        mk.load(folders[0], offload_folder=spill)
