"""`mk.gradient` and what is built on gradients, against autograd through plain hooks."""

import numpy as np
import pytest
import torch
from pytest import approx

import mechkit as mk
from tests.patching.oracle import PAIRS, cell_effect, with_a_gap

ITEMS = [
    {"prompt": "The cat sat on the", "answer": " dog", "wrong": " mat"},
    {"prompt": "When John and", "answer": " good dog ran", "wrong": " bad cat"},
]


def entropy(log_probs, row):
    return -(log_probs.exp() * log_probs).sum()


def by_autograd(model, item, metric):
    """`[position, width]`, in what layer 1 of the Llama gives."""
    prompt = model.tokenizer(item["prompt"]).input_ids
    leaf = torch.zeros(len(prompt), model.width, device=model.device, requires_grad=True)

    def run(answer):
        tokens = model.tokenizer(answer).input_ids
        shift = torch.nn.functional.pad(leaf, (0, 0, 0, len(tokens)))
        with model.network.model.layers[1].register_forward_hook(lambda _, __, x: x + shift):
            logs = (
                model.network(torch.tensor([prompt + tokens], device=model.device))
                .logits[0]
                .log_softmax(-1)
            )
        return logs, logs[len(prompt) - 1 :][range(len(tokens)), tokens]

    (logs, right), (_, wrong) = run(item["answer"]), run(item["wrong"])
    value = {
        "logit_diff": right.sum() - wrong.sum(),
        "margin": right.mean() - wrong.mean(),
        "log_probability": right.sum(),
        "probability": right.sum().exp(),
        "loss": -logs[range(len(prompt) - 1), prompt[1:]].mean(),
        entropy: entropy(logs[len(prompt) - 1], {}),
    }[metric]
    return torch.autograd.grad(value, leaf)[0].cpu().numpy()


@pytest.mark.parametrize(
    "metric", ["logit_diff", "margin", "log_probability", "probability", "loss", entropy]
)
def test_a_gradient_is_autograds(model, metric):
    found = mk.gradient(model, ITEMS, layers=1, at="all,last,mean", metric=metric)
    exact = [by_autograd(model, item, metric) for item in ITEMS]
    assert found.get(position="all") == approx(np.concatenate(exact), rel=1e-3, abs=1e-6)
    assert found.get(position="last") == approx(
        np.stack([x[-1] for x in exact]), rel=1e-3, abs=1e-6
    )
    assert found.get(position="mean") == approx(
        np.stack([x[1:].mean(0) for x in exact]), rel=1e-3, abs=1e-6
    )


def test_a_gradient_at_any_site_predicts_a_small_change(any_model):
    sites = [site for site in any_model.sites if site != "final_norm"]
    acts, slopes = (
        verb(any_model, ITEMS[:1], site=sites, layers=1) for verb in (mk.capture, mk.gradient)
    )
    for site in sites:
        edits = (mk.Scale(factor, site=site, layer=1, at="last") for factor in (1.01, 0.99))
        more, less = (
            mk.score(any_model, ITEMS[:1], edits=edit).table["margin"][0] for edit in edits
        )
        assert (acts.get(site) * slopes.get(site)).sum() == approx(
            (more - less) / 0.02, rel=0.02, abs=2e-3
        ), site


def test_a_metric_that_leaves_torch_is_refused(model):
    with pytest.raises(mk.MechkitError, match="no gradient"):
        mk.gradient(model, ITEMS, metric=lambda log_probs, row: float(log_probs[3]))


def test_stored_gradients_are_never_taken_for_activations(cli, model, model_folder, tmp_path):
    with_a_gap(model).to_csv(table := tmp_path / "pairs.csv", index=False)
    assert not cli(
        "gradient", table, "--layers", 1, "--model", model_folder, "--out", tmp_path / "g.h5"
    ).code
    stored = mk.open(tmp_path / "g.h5")
    assert stored.get() == approx(mk.gradient(model, table, layers=1).get(), abs=1e-5)
    with pytest.raises(mk.MechkitError, match="holds another capture"):
        mk.capture(model, table, layers=1, out=tmp_path / "g.h5")
    with pytest.raises(mk.MechkitError, match="mix gradients of logit_diff with activations"):
        mk.join([stored, mk.capture(model, table, layers=1)])
    sweep = mk.probe(stored, np.arange(len(stored)) % 2 == 0, permutations=0)
    with pytest.raises(mk.MechkitError, match="would mix"):
        sweep.predict(["The cat"], model=model)


def test_integrated_gradients_from_an_ablation_share_it_out_among_the_tokens(model):
    options = {"site": "mlp_out", "layers": "0,1", "corruption": "zero"}
    whole = mk.patch(model, PAIRS, by="layer", **options).raw_values
    shares = mk.patch(model, PAIRS, method="attribution", steps=40, **options)
    assert shares.raw_values.sum(1) == approx(whole, abs=5e-3) and not shares.notices
    rough = mk.patch(model, PAIRS, layers=0, corruption="zero", method="attribution", steps=2)
    assert "More steps" in rough.notices[0]


def test_a_map_by_unit_patches_single_neurons(model, tmp_path):
    pairs, options = with_a_gap(model), {"site": "neuron", "by": "unit"}
    exact = mk.patch(model, pairs, layers=1, units="3,7", **options)
    plain = [
        cell_effect(model, "neuron", [1], columns=slice(n, n + 1), pairs=pairs) for n in (3, 7)
    ]
    assert exact.values[0] == approx(plain, abs=1e-3)
    found = mk.open(
        mk.patch(model, pairs, method="attribution", confirm=3, **options).save(tmp_path / "u")
    )
    by_layer = mk.patch(model, pairs, site="neuron", by="layer", method="attribution")
    assert found.values.sum(1) == approx(by_layer.values, abs=1e-4)
    top = found.table.dropna(subset="exact").iloc[0]
    columns = slice(top["unit"], top["unit"] + 1)
    assert top["exact"] == approx(
        cell_effect(model, "neuron", [top["layer"]], columns=columns, pairs=pairs), abs=1e-3
    )
