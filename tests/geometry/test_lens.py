import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

import mechkit as mk
from mechkit import geometry
from mechkit.results import Direction
from tests.tiny import tiny_model, tiny_tokenizer

TEXTS = ["the cat sat on", "hot and", "yes no yes no the", "the dog ran to the"]


def own_probabilities(model, text):
    tokens = model.tokenizer(text, return_tensors="pt")["input_ids"].to(model.device)
    with torch.no_grad():
        return model.network(tokens).logits[0].double().softmax(-1).cpu().numpy()


@pytest.mark.slow
def test_the_lens_at_the_last_layer_is_the_models_own_output(any_model):
    acts = mk.capture(any_model, TEXTS[:2], at="all")
    own = np.concatenate([own_probabilities(any_model, text) for text in TEXTS[:2]])
    table = geometry.lens(any_model, acts).table
    last = table[table["layer"] == any_model.n_layers - 1]
    assert last["top_id"].tolist() == own.argmax(1).tolist()
    assert last["probability"].tolist() == pytest.approx(own.max(1), rel=1e-3)
    assert last["entropy"].tolist() == pytest.approx(entropy(own, axis=1), abs=1e-4)
    first = any_model.lens(acts.get(layer=0)).softmax(-1)[range(len(own)), own.argmax(1)]
    assert table["final_probability"][: len(own)].tolist() == pytest.approx(first, rel=1e-3)


def test_the_lens_on_a_response_is_labelled_with_the_responses_tokens(model):
    acts = mk.capture(model, TEXTS[:1], at="response", max_new_tokens=3)
    lens = geometry.lens(model, acts)
    assert lens.columns == [model.tokenizer.decode([token]) for token in acts.responses[0]]
    assert lens.table["top_id"].tolist()[-3:-1] == list(acts.responses[0][1:])


def test_divergence_at_the_last_layer_is_scipys_between_the_models_outputs(model, monkeypatch):
    monkeypatch.setattr("mechkit.geometry.logit_lens.LOGITS_AT_ONCE", 3 * len(model.tokenizer))
    a, b = (mk.capture(model, TEXTS, prefix=prefix) for prefix in ("", "bad "))
    p, q = ([own_probabilities(model, prefix + t)[-1] for t in TEXTS] for prefix in ("", "bad "))
    found = geometry.divergence(model, a, b)
    last = found.items[found.items["layer"] == 2]
    assert last["kl"].tolist() == pytest.approx(entropy(p, q, axis=1), abs=1e-4)
    assert last["js"].tolist() == pytest.approx(jensenshannon(p, q, axis=1) ** 2, abs=1e-4)
    mean = found.table.iloc[2]
    assert mean["kl_low"] < mean["kl"] == pytest.approx(last["kl"].mean())


def test_the_lens_refuses_what_it_would_misread(model):
    other = mk.load(tiny_model(seed=1), tokenizer=tiny_tokenizer())
    for acts, message in [
        (mk.capture(other, TEXTS), "other weights"),
        (mk.capture(model, TEXTS, site="mlp_out"), 'no captured site "resid_post"'),
        (mk.capture(model, TEXTS, at="mean"), "averages tokens"),
    ]:
        with pytest.raises(mk.MechkitError, match=message):
            geometry.lens(model, acts)


@pytest.fixture(scope="module")
def folder(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("geometry")
    columns = {"kind": list("ab") * 4, "conversation": list("xy") * 4, "turn": np.arange(8) // 2}
    table = pd.DataFrame({"prompt": TEXTS + [f"bad {text}" for text in TEXTS], **columns})
    table.to_csv(folder / "rows.csv", index=False)
    mk.capture(model_folder, table, at="last,all", out=folder / "acts.h5")
    for name, vector in {"x": [1, 0], "y": [1, 1]}.items():
        Direction.of(vector, layer=0).save(folder / name)
    (folder / "model").symlink_to(model_folder)
    return folder


TWO = "acts.h5 --position last --where kind=a --against kind=b"


@pytest.mark.parametrize(
    ("command", "column", "rows"),
    [
        ("geometry trajectory acts.h5 --position last --by kind --no-unit", "drift", 24),
        ("geometry trajectory acts.h5 --position last --over turns --layer 1", "turn", 8),
        (f"geometry separation {TWO}", "ratio", 3),
        ("geometry similarity acts.h5 acts.h5 --position all --method rsa", "rsa", 9),
        ("geometry dimension acts.h5 --position all --where kind=a", "components_90", 3),
        ("geometry cosines x y", "cosine", 4),
        ("lens rows.csv --model model", "top_token", 24),
        (f"lens {TWO} --model model", "js", 3),
    ],
)
@pytest.mark.slow
def test_each_command_saves_a_result_that_reopens(cli, folder, monkeypatch, command, column, rows):
    monkeypatch.chdir(folder)
    printed = json.loads(cli(*command.split(), "--out", "result", "--json").out)
    opened = mk.open("result")
    assert len(opened.table[column]) == len(printed["table"]) == rows
    assert opened.caption in cli("show", "result").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("geometry dimension acts.h5 --method rsa", "dimension takes no --method"),
        ("geometry separation acts.h5", "two conditions"),
        ("geometry dimension acts.h5 acts.h5", "one cache"),
        ("geometry separation acts.h5 --against kind=a", "with --where"),
        ("geometry cosines x acts.h5", "holds no direction"),
        ("lens acts.h5 --model model --chat", "are fixed"),
        ("lens acts.h5 --model model --group kind", "two conditions"),
    ],
)
def test_a_flag_is_never_ignored(cli, folder, monkeypatch, command, message):
    monkeypatch.chdir(folder)
    done = cli(*command.split())
    assert done.code == 2 and message in done.err
