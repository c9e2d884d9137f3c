import copy
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

import mechkit as mk
from mechkit.circuits.edge_effects import exact
from mechkit.hooks.backends.bridge import build_bridge
from tests.patching.oracle import with_a_gap
from tests.tiny import FAMILIES, ODD_FAMILIES, tiny_lora, tiny_model, tiny_tokenizer

REFUSED = ("mamba", "opt-350m", "qwen3_next")
NORMED_AFTER = ("gemma2", "gemma3_text", "olmo2")
EXACT = "mechkit.circuits.patch_edges.exact"
SOME = ["input->a1.h1<k>", "a0.h2->a1.h3<q>", "a0.h1->a2.h0<v>", "m0->m2", "a1.h0->logits"]


def load(network, **options):
    return mk.load(network, tokenizer=tiny_tokenizer(), **options)


@pytest.fixture(scope="module")
def pairs(model):
    return with_a_gap(model, 6)


@pytest.mark.slow
def test_exact_edges_equal_the_split_inputs_of_transformer_lens():
    model = load(tiny_model("gpt2"))
    pairs = with_a_gap(model, 2)
    bridge = build_bridge(copy.deepcopy(model.network), model.tokenizer)
    bridge.set_use_split_qkv_input(True)
    bridge.set_use_attn_result(True)
    bridge.set_use_hook_mlp_in(True)
    clean, corrupt, right, wrong = (
        torch.tensor(model.tokenizer(list(space + pairs[column]))["input_ids"])
        for space, column in zip(("", "", " ", " "), pairs, strict=True)
    )

    def metric(logits):
        return float((logits[:, -1].gather(1, right) - logits[:, -1].gather(1, wrong)).mean())

    def written(cache, name):
        if name[0] == "a":
            return cache[f"blocks.{name[1]}.attn.hook_result"][:, :, int(name[4])]
        return cache[
            "blocks.0.hook_resid_pre" if name == "input" else f"blocks.{name[1]}.hook_mlp_out"
        ]

    def theirs(edge):
        writer, reader = edge.split("->")
        name, index = f"blocks.{reader[1]}.hook_mlp_in", ...
        if reader == "logits":
            name = "blocks.2.hook_resid_post"
        elif reader[0] == "a":
            name, index = (
                f"blocks.{reader[1]}.attn.hook_{reader[6]}_input",
                np.s_[:, :, int(reader[4])],
            )

        def change(x, hook):
            x = x.clone()
            x[index] += written(given, writer) - written(own, writer)
            return x

        patched = bridge.run_with_hooks(clean, fwd_hooks=[(name, change)])
        return (metric(high) - metric(patched)) / (metric(high) - metric(low))

    ours = mk.patch_edges(model, pairs).table[::3]
    with torch.no_grad():
        (high, own), (low, given) = bridge.run_with_cache(clean), bridge.run_with_cache(corrupt)
        assert list(ours["effect"]) == approx(list(map(theirs, ours["edge"])), abs=1e-4)
    assert ours["effect"].abs().max() > 0.05


@pytest.mark.parametrize("family", [*FAMILIES, *ODD_FAMILIES, "deepseek_v3"])
def test_every_family_agrees_with_paths_and_with_a_circuit_or_is_refused_by_name(family):
    model = load(tiny_model(family))
    pairs = with_a_gap(model, 3)
    if family in REFUSED:
        with pytest.raises(mk.MechkitError, match=f"{model.name} cannot be split into edges"):
            mk.patch_edges(model, pairs, edges=SOME)
        return
    some = [edge.replace("h1<k>", "h0<k>") for edge in SOME] if family == "deepseek_v3" else SOME
    effects = mk.patch_edges(model, pairs, edges=some).table.set_index("edge")["effect"]
    paths = {"m0->m2": {"site": "mlp_out", "layers": 0, "to": "2.mlp"}}
    if family not in NORMED_AFTER:  # there a path also changes the divisor of the other heads
        paths["a0.h1->a2.h0<v>"] = {"site": "head", "layers": 0, "heads": 1, "to": "2.0.v"}
    for edge, path in paths.items():
        found = mk.patch(model, pairs, by="layer", method="path", mode="noise", control=0, **path)
        assert effects[edge] == approx(found.values.item(), abs=1e-4)

    every = mk.patch_edges(model, pairs, method="attribution").table["edge"]
    assert mk.faithfulness(model, pairs, edges=every).value == approx(1, abs=1e-4)
    assert mk.faithfulness(model, pairs, edges=[]).value == approx(0, abs=1e-4)
    for edge in some[:2]:
        rest = mk.faithfulness(model, pairs, edges=every[every != edge])
        assert rest.value == approx(1 - effects[edge], abs=1e-4)
    assert ("a0.h0->m0" in set(every)) == (family not in ("gpt_neox", "cohere", "gptj"))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "gpt_neox", "granite"])
def test_attribution_is_exact_in_the_limit_of_a_small_corruption(family):
    model = load(tiny_model(family))
    pairs = with_a_gap(model, 2).assign(span="gave")
    small = {"corruption": "noise", "spans": "span", "noise": 0.01}
    estimate = mk.patch_edges(model, pairs, method="attribution", confirm=30, **small).table.dropna(
        subset="raw_exact"
    )
    assert len(estimate) == 30
    assert list(estimate["raw_effect"]) == approx(list(estimate["raw_exact"]), rel=0.1)


def test_integrated_edges_out_of_the_input_add_up_to_the_whole_gap(model, pairs):
    table = mk.patch_edges(model, pairs, method="attribution", steps=40).table
    assert table["effect"][table["edge"].str.startswith("input")].sum() == approx(1, abs=0.01)


@pytest.mark.parametrize("options", [{"fast": False}, {"backend": "transformer_lens"}], ids=str)
@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_edges_do_not_depend_on_the_route(model, pairs, options, method):
    ours, other = (
        mk.patch_edges(own, pairs[:2], edges=SOME, method=method).per_pair
        for own in (model, load(tiny_model(), **options))
    )
    assert ours == approx(other, abs=1e-4)


def test_an_adapter_counts_as_its_merged_weights(pairs):
    adapted, merged = load(tiny_lora()), load(tiny_lora().merge_and_unload())
    ours, theirs = (mk.patch_edges(own, pairs, edges=SOME).raw for own in (adapted, merged))
    assert ours.patched["logit_diff"] == approx(theirs.patched["logit_diff"], abs=1e-4)


def test_pairs_average_to_the_effect_inside_its_interval(model, pairs):
    found = mk.patch_edges(model, pairs, method="attribution", metric="logit_diff,probability")
    for own in (found, found.with_metric("probability")):
        assert own.per_pair.mean(0) == approx(own.table["effect"].to_numpy())
        assert own.table.eval("low <= effect <= high").all()


def test_a_killed_run_resumes_and_another_run_is_refused(model, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("mechkit.interchange.experiment.PATCHES", 2)
    whole = mk.patch_edges(model, pairs, edges=SOME)
    killed = mock.Mock(wraps=exact, side_effect=[mock.DEFAULT, mock.DEFAULT, KeyboardInterrupt])
    with mock.patch(EXACT, killed), pytest.raises(KeyboardInterrupt):
        mk.patch_edges(model, pairs, edges=SOME, checkpoint=tmp_path)
    with mock.patch(EXACT, wraps=exact) as again:
        resumed = mk.patch_edges(model, pairs, edges=SOME, checkpoint=tmp_path)
    assert again.call_count == 1
    assert resumed.per_pair == approx(whole.per_pair, abs=1e-5)
    next(tmp_path.glob("shard-*")).write_bytes(b"PK")
    mended = mk.patch_edges(model, pairs, edges=SOME, checkpoint=tmp_path)
    assert mended.per_pair == approx(whole.per_pair, abs=1e-5)
    with pytest.raises(mk.MechkitError, match=r"pairs\. Delete"):
        mk.patch_edges(model, pairs[1:], edges=SOME, checkpoint=tmp_path)


def test_a_checkpoint_of_another_function_is_refused(model, pairs, tmp_path):
    settings = {"edges": SOME, "checkpoint": tmp_path}
    mk.patch_edges(model, pairs, metric=lambda log_probs, _: log_probs[7], **settings)
    with pytest.raises(mk.MechkitError, match="other numbers"):
        mk.patch_edges(model, pairs, metric=lambda log_probs, _: log_probs[8], **settings)


def test_a_checkpoint_is_refused_where_a_function_has_changed_for_one_late_pair(model, tmp_path):
    pairs, tokens = with_a_gap(model, 9).assign(number=range(9)), [7] * 9
    settings = {"edges": SOME, "metric": lambda x, row: x[tokens[row["number"]]]}
    mk.patch_edges(model, pairs, checkpoint=tmp_path, **settings)
    tokens[8] = 8
    with pytest.raises(mk.MechkitError, match="other numbers"):
        mk.patch_edges(model, pairs, checkpoint=tmp_path, **settings)


def test_a_checkpoint_of_other_edits_or_of_other_rows_is_refused(model, pairs, tmp_path):
    direction = mk.Direction.of(np.ones(model.width), layer=0, site="mlp_out")
    settings = {"edges": SOME, "checkpoint": tmp_path, "metric": lambda x, row: x[row["token"]]}
    table = pairs.assign(token=7)
    mk.patch_edges(model, table, edits=[mk.Add(direction, 1)], **settings)
    with pytest.raises(mk.MechkitError, match="differs in its edits"):
        mk.patch_edges(model, table, edits=[mk.Add(direction, 1.0001)], **settings)
    table.loc[len(table) - 1, "token"] = 8
    with pytest.raises(mk.MechkitError, match="differs in its pairs"):
        mk.patch_edges(model, table, edits=[mk.Add(direction, 1)], **settings)


def test_a_long_run_says_its_cost_first(model, pairs, monkeypatch, caplog):
    monkeypatch.setattr("mechkit.circuits.patch_edges.LONG", 1)
    with (
        mock.patch(EXACT, side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        mk.patch_edges(model, pairs, edges=SOME)
    assert "30 partial runs" in caplog.text


@pytest.mark.slow
def test_workers_give_one_processs_edges(model_folder, pairs):
    here, shared = (
        mk.patch_edges(str(model_folder), pairs, edges=SOME, workers=n) for n in (None, 1)
    )
    assert shared.per_pair == approx(here.per_pair, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": ["a0.h3->a1.h3<k>"]}, "which they share, 0 to 1"),
        ({"edges": ["m1->a1.h0<q>"]}, "does not come after"),
        ({"edges": []}, "No edge was given"),
        ({"steps": 5}, "go with"),
        ({"edits": mk.Zero(layer=1)}, "past an edit of resid_post"),
    ],
)
def test_what_cannot_be_patched_is_refused(model, pairs, options, message):
    with pytest.raises(mk.MechkitError, match=message):
        mk.patch_edges(model, pairs, **options)


def test_a_hook_on_the_residual_is_refused(pairs):
    model = load(tiny_model())
    model.network.model.layers[1].register_forward_hook(lambda _, __, x: 1.5 * x)
    with pytest.raises(mk.MechkitError, match="layer 1 is off by"):
        mk.patch_edges(model, pairs, edges=SOME)


def test_a_silenced_head_has_no_effect(model, pairs):
    table = mk.patch_edges(model, pairs, edges=SOME, edits=mk.Zero(layer=0, head=2)).table
    assert list(table["edge"][table["effect"] == 0]) == ["a0.h2->a1.h3<q>"]
