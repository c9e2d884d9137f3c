import copy

import pytest
import torch
from pytest import approx

import mechkit as mk
from mechkit.hooks.backends.bridge import build_bridge
from tests.tiny import FAMILIES, ODD_FAMILIES, tiny_model, tiny_tokenizer

ITEMS = [
    {
        "prompt": "When John and Mary went to the shop, John gave the bag to",
        "answer": " Mary",
        "wrong": " John",
    },
    {"prompt": "The cat sat on the", "answer": " mat", "wrong": " dog"},
]
UNSPLIT = ("mamba", "opt-350m")


def ids(model, *texts):
    return [torch.tensor([model.tokenizer.encode(text)]) for text in texts]


@pytest.mark.parametrize("family", FAMILIES | ODD_FAMILIES)
def test_the_parts_sum_to_the_models_own_value_or_it_is_refused_by_name(family):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    if family in UNSPLIT:
        with pytest.raises(mk.MechkitError, match=f"{model.name} cannot be split"):
            mk.logit_attribution(model, ITEMS)
        return
    neurons = 1 if "neuron" in model.sites else None
    both = mk.logit_attribution(model, ITEMS, neurons=neurons)
    alone = mk.logit_attribution(model, ITEMS, wrong=None)
    for row, item in enumerate(ITEMS):
        prompt, right, wrong = ids(model, *item.values())
        logits = model.network(prompt).logits[0, -1].detach()
        assert alone.per_item[row].sum() == approx(float(logits[right]), abs=1e-4)
        assert both.per_item[row].sum() == approx(float(logits[right] - logits[wrong]), abs=1e-4)
    assert both.table["effect"].sum() == approx(both.by_layer["effect"].iloc[-1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in UNSPLIT])
def test_shares_equal_those_of_transformer_lens(family):
    model = mk.load(tiny_model(family), tokenizer=tiny_tokenizer())
    ours = mk.logit_attribution(model, ITEMS[:1]).table
    bridge = build_bridge(copy.deepcopy(model.network), model.tokenizer)
    bridge.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)
    prompt, right, wrong = ids(model, *ITEMS[0].values())
    with torch.no_grad():
        _, cache = bridge.run_with_cache(prompt)
        stacks = {
            "head": cache.stack_head_results(),
            "mlp_out": cache.decompose_resid(mode="mlp", incl_embeds=False),
        }
        if family == "olmo2":  # its heads there leave out the norm that follows them
            stacks["head"] = cache.decompose_resid(mode="attn", incl_embeds=False)
            # Nor does it fold this family's final norm into the unembedding.
            stacks = {site: x * model.network.model.norm.weight for site, x in stacks.items()}
            ours = ours.groupby(["site", "layer"], as_index=False)["effect"].sum()
        for site, stack in stacks.items():
            theirs = cache.logit_attrs(stack[:, :, -1], int(right), int(wrong), pos_slice=-1)
            assert list(ours["effect"][ours["site"] == site]) == approx(
                theirs.flatten().tolist(), abs=1e-3
            )


def test_a_silenced_head_has_no_share_and_an_edit_of_the_residual_is_refused(model):
    table = mk.logit_attribution(model, ITEMS, edits=mk.Zero(layer=1, head=2)).table
    assert list(table.query("effect == 0")[["layer", "head"]].itertuples(index=False)) == [(1, 2)]
    with pytest.raises(mk.MechkitError, match="Something else writes"):
        mk.logit_attribution(model, ITEMS, edits=mk.Scale(3.0, layer=1))


def test_a_layers_neurons_add_up_to_its_mlp(model):
    whole, split = (mk.logit_attribution(model, ITEMS, neurons=own).table for own in (None, 2))
    mlp = whole.query("site == 'mlp_out' and layer == 2")["effect"].item()
    assert split.query("site == 'neuron'")["effect"].sum() == approx(mlp, abs=1e-5)


def test_the_command_says_that_a_share_is_no_cause(cli, model_folder, tmp_path):
    done = cli("logit-attribution", "repeated", "--model", model_folder, "--out", tmp_path)
    assert "not a causal effect" in done.out, done.err


@pytest.mark.real
def test_iois_largest_shares_are_the_name_movers(gpt2):
    best = mk.logit_attribution(gpt2, "ioi").table.nlargest(2, "effect")
    assert list(zip(best["layer"], best["head"], strict=True)) == [(9, 9), (9, 6)]
