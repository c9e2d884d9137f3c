"""GGUF control vectors, against llama.cpp and repeng."""

import shutil

import gguf
import numpy as np
import pytest
import torch

import mechkit as mk
from tests.exporting.edited import EVERYWHERE, TEXT, direction, hooked_log_probs, plain_log_probs
from tests.exporting.llama_cpp import next_log_probs, served, write_llama
from tests.tiny import tiny_model


def foreign(file, vectors):
    """As a tool writes it that knows nothing of mechkit."""
    writer = gguf.GGUFWriter(file, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    for name, vector in vectors.items():
        writer.add_tensor(name, vector)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_llama_cpp_steers_as_mechkit_does_and_not_one_layer_off(smol, tmp_path):
    write_llama(tmp_path / "smol.gguf", smol.network, smol.tokenizer)
    glad, sad = (mk.capture(smol, [f"I feel so {w}"], layers=10) for w in ("happy", "sad"))
    edit = mk.Add(mk.direction(glad, sad), **EVERYWHERE)
    texts = ["My day was", "The film that we saw last night was very", "I feel"]
    expected = [hooked_log_probs(smol, edit, text).exp().numpy() for text in texts]
    strays = {}
    for layer in (9, 10, 11):
        file = tmp_path / f"{layer}.gguf"
        mk.export_edits(smol, mk.Add(edit.direction, layers=layer, **EVERYWHERE), file)
        with served(tmp_path / "smol.gguf", "--control-vector", file) as url:
            given = [next_log_probs(url, smol.tokenizer(text).input_ids) for text in texts]
        strays[layer] = max(
            abs(np.exp(value) - ours[token])
            for theirs, ours in zip(given, expected, strict=True)
            for token, value in theirs.items()
        )
    assert strays[10] < 0.01 < min(strays[9], strays[11])


def test_repengs_file_gives_repengs_logits_and_it_reads_ours(model, tmp_path, monkeypatch):
    monkeypatch.setattr(np, "float_", float, raising=False)  # it is written for NumPy 1
    repeng = pytest.importorskip("repeng")
    vectors = {layer: direction(layer, seed=layer).vector for layer in (1, 2)}
    repeng.ControlVector("llama", vectors).export_gguf(tmp_path / "theirs.gguf")
    edits = mk.load_edits(tmp_path / "theirs.gguf", model)
    mk.export_edits(model, edits, tmp_path / "ours.gguf")
    for name in ("theirs.gguf", "ours.gguf"):
        controlled = repeng.ControlModel(tiny_model(), [1, 2])
        controlled.set_control(repeng.ControlVector.import_gguf(tmp_path / name))
        expected = plain_log_probs(controlled, model.tokenizer)
        assert torch.allclose(hooked_log_probs(model, edits), expected, atol=1e-4)


def test_vector_n_follows_block_n_at_every_token(model, tmp_path):
    vector, network = direction().vector, tiny_model()
    edits = mk.load_edits(foreign(tmp_path / "v.GGUF", {"direction.1": vector}), model)
    network.model.layers[1].register_forward_hook(lambda _, __, x: x + torch.tensor(vector))
    assert torch.allclose(
        hooked_log_probs(model, edits), plain_log_probs(network, model.tokenizer), atol=1e-4
    )
    tokens = torch.tensor([model.tokenizer(TEXT).input_ids])
    reply = network.generate(tokens, max_new_tokens=5, do_sample=False)[0, tokens.shape[1] :]
    ours = mk.generate(model, [TEXT], edits=edits, max_new_tokens=5)
    assert ours.table["response"][0] == model.tokenizer.decode(reply)


def test_additions_at_one_place_are_summed(model, tmp_path):
    sites = {"resid_post": 1, "mlp_out": 1, "resid_pre": 2}
    edits = [mk.Add(direction(n, site), 2, **EVERYWHERE) for site, n in sites.items()]
    (read,) = mk.load_edits(mk.export_edits(model, edits, tmp_path / "v.gguf"), model)
    assert read.direction.layer == 1
    assert np.allclose(read.direction.vector, 6 * direction().vector)


@pytest.mark.parametrize(
    ("edit", "nearest"),
    [
        (mk.Add(direction()), 'at="all", on="both"'),
        (mk.Add(direction(), at="all"), 'at="all", on="both"'),
        (mk.Add(direction(0), **EVERYWHERE), "layers=1"),
        (mk.Add(direction(1, "attn_out"), **EVERYWHERE), 'site="resid_post"'),
        (mk.Add(direction(), relative=True, **EVERYWHERE), "without relative"),
        (mk.ProjectOut(direction(), **EVERYWHERE), 'format="weights"'),
    ],
)
def test_what_it_cannot_say_is_refused_with_the_nearest(model, tmp_path, edit, nearest):
    with pytest.raises(mk.MechkitError, match=nearest):
        mk.export_edits(model, edit, tmp_path / "v.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        ({"direction.1": np.ones(48, "f")}, "another model"),
        ({"direction.7": np.ones(32, "f")}, "another model"),
        ({"direction.1": np.full(32, np.nan, "f")}, "NaN"),
        ({"direction.1": np.ones((2, 32), "f")}, "v.gguf"),
        ({"token_embd.weight": np.ones(32, "f")}, "no control vector"),
        ({}, "no vector"),
    ],
)
def test_a_bad_file_gets_its_cause(model, tmp_path, vectors, cause):
    with pytest.raises(mk.MechkitError, match=cause):
        mk.load_edits(foreign(tmp_path / "v.gguf", vectors), model)
