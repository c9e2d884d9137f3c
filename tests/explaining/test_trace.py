"""`mk.trace` and `mk.explain_head`, against plain hooks and on a network that is wired by hand."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import mechkit as mk
from tests.dictionaries.made import write_saelens
from tests.inspection.test_pages import opened
from tests.tiny import tiny_model, tiny_tokenizer

PROMPT = "When John and Mary went to the shop"
SMALL = {"answer": " cat", "size": 12, "confirm": 30, "edges": 30}
PLANTED = [(1, 5), (1, 20), (2, 33)]


def log_prob(model, edits, prompt=PROMPT):
    items = [{"prompt": prompt, "answer": " cat"}]
    return mk.score(model, items, metric="log_probability", edits=edits).table["log_probability"][0]


def zero(row, position=None):
    part = {"head" if row.site == "head" else "unit": row.unit}
    return mk.Zero(layer=row.layer, at=row.position if position is None else position, **part)


@pytest.fixture(scope="module")
def graph(model):
    return mk.trace(model, PROMPT, corpus=["The cat sat on the mat", "the dog ran home"], **SMALL)


def wire(*, listening):
    """All neurons fire alike, and three write the answer. If `listening`, they do so on " shop"."""
    network, tokenizer = tiny_model("gpt2", n_inner=128), tiny_tokenizer()
    cue, toward = network.lm_head.weight.detach()[tokenizer(" shop cat").input_ids]
    with torch.no_grad():
        network.transformer.wpe.weight *= 0.1
        for block in network.transformer.h:
            block.mlp.c_fc.weight *= 0.05
            block.mlp.c_fc.weight += listening * 0.4 * (cue / cue.norm())[:, None]
            block.mlp.c_fc.bias += 0 if listening else 2
            block.mlp.c_proj.weight *= 0.05
            block.attn.c_proj.weight *= 0.05
        for layer, unit in PLANTED:
            network.transformer.h[layer].mlp.c_proj.weight[unit] = toward / 3
    return mk.load(network, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def wired():
    return wire(listening=True)


def test_a_nodes_effect_is_that_of_setting_it_to_zero(any_model):
    if "head" not in any_model.sites:
        with pytest.raises(mk.MechkitError, match="no heads or neurons"):
            mk.trace(any_model, PROMPT, **SMALL)
        return
    found = mk.trace(any_model, PROMPT, answer=" cat", size=4, confirm=8, edges=4, steps=1)
    clean = log_prob(any_model, ())
    exact = [clean - log_prob(any_model, zero(row)) for row in found.table.itertuples()]
    assert found.table["effect"].tolist() == approx(exact, abs=1e-3)
    together = log_prob(any_model, list(map(zero, found.table.itertuples())))
    assert found.sets["ablated"][0] == approx(together, abs=1e-3)


def test_estimates_sum_to_the_ablation_of_their_layer(model):
    nodes = [
        {"site": "neuron", "layer": 1, "position": p, "unit": u} for p in (6, 7) for u in range(48)
    ]
    found = mk.trace(model, PROMPT, answer=" cat", at="6:8", nodes=nodes, steps=30, edges=0)
    whole = log_prob(model, ()) - log_prob(model, mk.Zero(site="neuron", layer=1, at=[6, 7]))
    assert found.table["estimate"].sum() == approx(whole, abs=2e-3)


def test_an_edges_effect_is_that_of_hiding_its_source_from_its_target_alone(model, graph):
    layers, tail = model.network.model.layers, model.network.model.norm
    ids, answer = torch.tensor([graph.ids[:-1]], device=model.device), graph.ids[-1]
    nodes = {row.node: row for row in graph.table.itertuples()}

    def parts(node):
        block = layers[node.layer]
        if node.site == "head":
            return (
                block.input_layernorm,
                block.self_attn.o_proj,
                slice(8 * node.unit, 8 * node.unit + 8),
            )
        return block.post_attention_layernorm, block.mlp.down_proj, slice(node.unit, node.unit + 1)

    def run(*changes):
        hooks = [
            module.register_forward_pre_hook(lambda _, x, f=f: f(x[0].clone()))
            for module, f in changes
        ]
        with torch.no_grad():
            value = model.network(ids).logits[0, -1].log_softmax(-1)[answer].item()
        for hook in hooks:
            hook.remove()
        return value

    def read(module, *changes):
        seen = []
        run(*changes, (module, seen.append))
        return seen[0][0]

    assert {"output", "h", "n"} <= {
        name if name == "output" else name[0] for name in graph.edges["target"]
    }
    for edge in graph.edges.itertuples():
        less = torch.zeros(ids.shape[1], 32, device=model.device)
        if source := nodes.get(edge.source):
            _, out, columns = parts(source)
            less[source.position] = (
                out.weight[:, columns].detach() @ read(out)[source.position, columns]
            )
        else:
            position = int(edge.source.partition("@")[2])
            less[position] = read(layers[0].input_layernorm)[position]
        if target := nodes.get(edge.target):
            norm, out, columns = parts(target)
            kept = torch.zeros_like(read(out), dtype=torch.bool)
            kept[target.position, columns] = True
            new = read(out, (norm, lambda x, less=less: x - less))
            cut = run((out, lambda x, kept=kept, new=new: torch.where(kept, new, x)))
        else:
            cut = run((tail, lambda x, less=less: x - less))
        assert edge.effect == approx(run() - cut, abs=1e-3), edge


def test_planted_neurons_are_found_and_supported(wired):
    found = mk.trace(wired, PROMPT, answer=" cat", size=3, confirm=20, edges=0)
    assert sorted(zip(found.table["layer"], found.table["unit"], strict=True)) == PLANTED
    assert found.supported and "chosen for this effect" in found.reason


def test_neurons_that_fire_whatever_the_prompt_are_found_and_not_supported():
    found = mk.trace(wire(listening=False), PROMPT, answer=" cat", size=3, confirm=20, edges=0)
    assert sorted(zip(found.table["layer"], found.table["unit"], strict=True)) == PLANTED
    assert [check.passed for check in found.verdict.checks] == [True, False]


@pytest.mark.parametrize("world", ["random", "largest"])
def test_sets_that_were_not_chosen_for_their_effect_are_seldom_supported(wired, world):
    supported, words = [], PROMPT.split()
    for seed in range(20):
        rng = np.random.default_rng(seed)
        prompt = " ".join(["When", *rng.choice(words[1:], 2), "shop"])
        sizes = mk.capture(wired, [prompt], site="neuron", layers=0).get()[0]
        units = (
            rng.choice(128, 4, replace=False)
            if world == "random"
            else np.argsort(-sizes)[seed : seed + 4]
        )
        nodes = pd.DataFrame({"site": "neuron", "layer": 0, "position": -1, "unit": units})
        found = mk.trace(wired, prompt, answer=" cat", nodes=nodes, edges=0, steps=1, seed=seed)
        supported.append(found.supported)
    assert sum(supported) <= 1


def test_one_head_has_too_few_others_to_be_judged(model):
    nodes = [{"site": "head", "layer": 1, "position": -1, "unit": 2}]
    assert mk.trace(model, PROMPT, nodes=nodes).verdict.status == "not_testable"


def test_paraphrases_judge_the_nodes_at_their_own_tokens(model):
    other = "Mary gave the bag and went to the shop"
    found = mk.trace(model, PROMPT, paraphrases=[other], at="-4:", **SMALL | {"edges": 0})
    edits = [zero(row, row.position - len(found.tokens)) for row in found.table.itertuples()]
    assert found.sets["ablated"][0] == approx(log_prob(model, edits, other), abs=1e-3)
    assert found.reason.startswith("On 1 paraphrase")


def test_features_are_nodes_and_keep_the_error_term(model, tmp_path):
    sae = mk.load_sae(write_saelens(tmp_path / "sae", model))
    found = mk.trace(
        model, PROMPT, dictionaries=[sae], corpus=["the dog ran"], **SMALL | {"size": 30}
    )
    features = found.table[found.table["site"] == "feature"]
    exact = [
        log_prob(model, ()) - log_prob(model, sae.ablate(f.unit, at=f.position))
        for f in features.itertuples()
    ]
    assert len(exact) and features["effect"].tolist() == approx(exact, abs=1e-3)
    assert set(features["node"]) <= set(found.edges["target"]) & set(found.examples["node"])


def test_examples_and_promoted_tokens_are_those_of_top_examples(model, graph):
    node = next(
        row for row in graph.table.itertuples() if row.site == "neuron" and row.activation > 0
    )
    texts = ["The cat sat on the mat", "the dog ran home"]
    alone = mk.top_examples(model, texts, layer=node.layer, units=node.unit, k=3, promotes=6)
    assert graph.examples.query("node == @node.node")["value"].tolist() == approx(
        alone.table["value"].tolist(), abs=1e-4
    )
    assert (
        graph.promoted.query("node == @node.node")["token"].tolist()
        == alone.promoted["token"].tolist()
    )


def test_the_command_writes_circuit_tracers_json(cli, model_folder, graph, tmp_path):
    flags = [part for name, value in SMALL.items() for part in (f"--{name}", value)]
    assert not cli(
        "trace", PROMPT, *flags, "--model", model_folder, "--graph", tmp_path / "g.json"
    ).code
    written = json.loads((tmp_path / "g.json").read_text())
    ids = [node["node_id"] for node in written["nodes"]]
    assert len(set(ids)) == len(ids) and written["metadata"]["prompt"] == PROMPT
    assert {link[end] for link in written["links"] for end in ("source", "target")} <= set(ids)
    assert [link["weight"] for link in written["links"]] == approx(
        graph.edges["effect"].tolist(), abs=1e-4
    )


def test_a_node_opens_by_key_with_its_edges_tokens_and_examples(browser, graph, tmp_path):
    page, top = opened(browser, graph.export(tmp_path / "g.html")), graph.table.iloc[0]
    page.locator(
        f'.node[aria-label^="{top.site} {top.layer}.{top.unit} "][aria-label$="({top.position})"]'
    ).press("Enter")
    own = graph.edges[(graph.edges["source"] == top.node) | (graph.edges["target"] == top.node)]
    assert page.locator(".detail tbody tr").count() == page.locator("svg path").count() == len(own)
    assert f"costs {top.effect:#.3g}" in page.inner_text(".detail")
    assert page.locator(".detail mark").count() == 3
    page.keyboard.press("Escape")
    assert page.locator("svg path").count() == len(graph.edges)


def test_the_shares_of_a_score_sum_to_the_models_own(any_model):
    family = any_model.network.config.model_type
    if family in ("mamba", "bloom"):
        with pytest.raises(mk.MechkitError):
            mk.explain_head(any_model, PROMPT, head="2.3")
        return
    found = mk.explain_head(any_model, PROMPT, head="2.3", key="the", versus=5)
    weights = mk.attention(any_model, [PROMPT]).get(0, 2)[3, -1]
    assert found.table[["query", "key"]].sum().tolist() == approx([found.score] * 2, abs=1e-3)
    if family != "gemma2":  # whose scores are capped afterwards
        assert found.score == approx(np.log(weights[6] / weights[5]), abs=1e-3)
    if family in ("llama", "qwen3", "olmo2", "gemma3_text"):  # these have no biases
        assert found.table.iloc[-1, 1:].tolist() == approx([0, 0], abs=1e-3)


def test_a_writers_share_is_what_the_score_loses_without_it_in_the_query(model):
    found = mk.explain_head(model, PROMPT, head=(2, 3), key=6, versus=2)
    acts = mk.capture(model, [PROMPT], site=["resid_pre", "mlp_out"])
    residual, written = (
        torch.tensor(acts.get(*spot)) for spot in (("resid_pre", 2), ("mlp_out", 0))
    )
    block = model.network.model.layers[2]
    normed = block.input_layernorm.weight.cpu() * written / residual.square().mean().sqrt()
    part = (normed @ block.self_attn.q_proj.weight.cpu().T).detach()
    less = mk.Apply(lambda q: q - part.to(q), site="q", layer=2, at="last")
    weights = mk.attention(model, [PROMPT], edits=less).get(0, 2)[3, -1]
    share = found.table.set_index("writer")["query"]["m0"]
    assert share == approx(found.score - np.log(weights[6] / weights[2]), abs=1e-3)
