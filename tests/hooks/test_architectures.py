"""Models whose layers differ, or that have experts or several streams, against plain hooks."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from pytest import approx

import mechkit as mk
from tests.hooks.mixes import assert_agree, plain_twin, random_requests
from tests.hooks.verb_table import EVERY, PAIRS, documented, row
from tests.tiny import NEW_FAMILIES, tiny_model, tiny_tokenizer

PAIR = [
    {
        **PAIRS[0],
        "clean": "The cat sat on the mat and the dog",
        "corrupt": "The dog sat on the mat and the dog",
    }
]
EXPERTS = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"]


def loaded(family, **changes):
    return mk.load(tiny_model(family, **changes), tokenizer=tiny_tokenizer())


def plain(model, side, hooks=()):
    """The logit difference. `hooks` pairs a module with a function of its arguments."""
    right, wrong = (
        model.tokenizer.encode(PAIR[0][c], add_special_tokens=False)[0] for c in ("answer", "wrong")
    )
    with ExitStack() as stack, torch.no_grad():
        for module, hook in hooks:
            stack.enter_context(
                module.register_forward_pre_hook(lambda _, args, hook=hook: hook(*args))
            )
        tokens = torch.tensor([model.tokenizer.encode(PAIR[0][side])])
        logits = model.network(tokens, use_cache=False).logits[0, -1]
    return float(logits[right] - logits[wrong])


def given_to(model, module, side):
    seen = []
    plain(
        model,
        side,
        [(module, lambda *args: seen.append([x.clone() for x in args if torch.is_tensor(x)]))],
    )
    return seen[0]


def holding(model, module, side):
    (x,) = given_to(model, module, side)
    return module, lambda _: x


def patched(model, **options):
    """Each cell's logit difference."""
    found = mk.patch(model, PAIR, control=0, **options)
    return found.raw.patched["logit_diff"][0].reshape(found.grid.shape), found


def experts_of(model):
    return [m for name, m in model.network.named_modules() if name.endswith(".experts")]


@pytest.mark.parametrize(
    "family",
    [own if own in NEW_FAMILIES else pytest.param(own, marks=pytest.mark.long) for own in EVERY],
)
def test_the_docs_say_what_runs(family):
    assert documented()[family] == row(family), "Run: python -m tests.hooks.verb_table"


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_shortcuts_change_no_number(family):
    model = loaded(family)
    for seed in range(4):
        requests = random_requests(model, seed)
        assert_agree(model.run(requests), plain_twin(model).run(requests))
    assert all(model._shortcuts.passed.values())


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_a_patch_of_the_residual_is_a_plain_hooks(family):
    model = loaded(family)
    block = model.network.model.layers[1]
    (donor, *_), axis = given_to(model, block, "clean"), 2 if family == "gemma3n_text" else 1

    def swap(x, *rest):
        return x.index_copy(axis, torch.tensor([3]), donor.narrow(axis, 3, 1)), *rest

    values, _ = patched(model, at="2:5")
    assert values[1, 1] == approx(plain(model, "corrupt", [(block, swap)]), abs=1e-4)


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_every_head_of_every_layer_is_a_plain_hooks(family, tmp_path):
    model = loaded(family)
    values, found = patched(model, site="head")
    for ours, layer in zip(values, found.grid.axes["layer"], strict=True):
        modules = model.network.model.layers[layer].named_modules()
        out = next(m for name, m in modules if name.endswith(("o_proj", "out_proj")))
        (donor,), count = (
            given_to(model, out, "clean"),
            8 if (family, layer % 2) == ("qwen3_5_text", 0) else 4,
        )
        head_of = torch.arange(donor.shape[-1]) * count // donor.shape[-1]
        swaps = [lambda x, m=head_of == n, d=donor: torch.where(m, d, x) for n in range(count)]
        assert ours[:count] == approx(
            [plain(model, "corrupt", [(out, s)]) for s in swaps], abs=1e-4
        )
        assert np.isnan(ours[count:]).all()
    assert mk.open(found.save(tmp_path / "map")).summary() == found.summary()


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_patterns_are_those_of_eager_attention(family):
    model, eager, expected = loaded(family), tiny_model(family), {}
    eager.set_attn_implementation("eager")
    for layer, block in enumerate(eager.model.layers):
        if getattr(block, "self_attn", None) is not None:
            block.self_attn.register_forward_hook(
                lambda _, __, out, n=layer: expected.update({n: out[1]})
            )
    eager(torch.tensor([model.tokenizer.encode(PAIR[0]["clean"])]), use_cache=False)
    found = mk.attention(model, [PAIR[0]["clean"]])
    assert set(found.table["layer"]) == set(expected)
    for layer, weights in expected.items():
        assert np.allclose(found.get(0, layer), weights[0].detach(), atol=1e-5)


def test_a_gated_querys_site_leaves_out_its_gate():
    model = loaded("qwen3_5_text")
    (queries,) = given_to(model, model.network.model.layers[1].self_attn.q_norm, "clean")
    ours = mk.capture(model, [PAIR[0]["clean"]], site="q", layers=1).get()
    assert np.allclose(ours[0], queries[0, -1].flatten(), atol=1e-5)


def test_what_layers_do_not_share_is_refused_with_their_kinds():
    with pytest.raises(mk.MechkitError, match="32 in layers 0,2, and a width of 64 in layers 1,3"):
        mk.capture(loaded("gemma4_text"), ["The cat"], site="head")
    with pytest.raises(mk.MechkitError, match="only the layers 1 have"):
        mk.attention(loaded("lfm2"), ["The cat"], layers=0)


@pytest.mark.parametrize("family", ["gemma4_text", "glm4", "lfm2"])
def test_a_path_to_the_logits_holds_every_later_writer(family):
    model = loaded(family)
    ends = ("post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm")
    ends = {
        "glm4": ("post_self_attn_layernorm", "post_mlp_layernorm"),
        "lfm2": ("out_proj", "w2"),
    }.get(family, ends)
    writers = [m for name, m in model.network.named_modules() if name.endswith(ends)]
    held = [holding(model, m, "clean" if n == 1 else "corrupt") for n, m in enumerate(writers)]
    values, _ = patched(model, site="mlp_out", by="layer", method="path", layers=0)
    assert values[0] == approx(plain(model, "corrupt", held), abs=1e-4)
    shares = mk.logit_attribution(model, [{"prompt": PAIR[0]["clean"], **PAIR[0]}])
    assert shares.per_item.sum() == approx(plain(model, "clean"), abs=1e-3)
    assert shares.chart().panels


@pytest.mark.parametrize("family", EXPERTS)
def test_the_router_is_what_the_experts_are_given(family):
    model = loaded(family)
    _, chosen, weights = given_to(model, experts_of(model)[-1], "clean")
    ours = mk.capture(model, [PAIR[0]["clean"]], site="router", layers=2, at="all").get()
    assert np.allclose(np.take_along_axis(ours, chosen.numpy(), 1), weights, atol=1e-5)
    assert ((ours != 0).sum(1) == 2).all()


@pytest.mark.parametrize("family", EXPERTS)
def test_an_expert_that_is_switched_off_writes_nothing(family):
    model, cut = loaded(family), loaded(family)
    busiest = int(given_to(model, experts_of(model)[-1], "clean")[1].flatten().mode().values)
    for name, weight in experts_of(cut)[-1].named_parameters():
        weight.data[busiest] *= not name.startswith("down_proj")
    off = mk.Zero(site="router", layer=2, unit=busiest)
    texts = [PAIR[0]["clean"], "the mat"]
    ours, theirs, whole = (
        mk.capture(m, texts, layers=2, at="all", edits=e).get()
        for m, e in ((model, off), (cut, ()), (model, ()))
    )
    assert np.allclose(ours, theirs, atol=1e-4) and not np.allclose(ours, whole, atol=1e-3)


@pytest.mark.parametrize("family", EXPERTS)
def test_routing_is_patched_or_frozen_as_by_plain_hooks(family):
    model = loaded(family)

    def routed(experts, side):
        _, *how = given_to(model, experts, side)
        return experts, lambda x, *_: (x, *how)

    values, _ = patched(model, site="router", by="layer")
    assert values[0] == approx(
        plain(model, "corrupt", [routed(experts_of(model)[0], "clean")]), abs=1e-4
    )
    block = model.network.model.layers[0]
    swap = holding(model, block, "clean")
    expected = plain(model, "corrupt", [swap, *(routed(e, "corrupt") for e in experts_of(model))])
    frozen, free = (
        patched(model, by="layer", layers=0, routing=r)[0][0] for r in ("frozen", "free")
    )
    assert frozen == approx(expected, abs=1e-4) and free != approx(expected, abs=1e-4)


def test_an_expert_that_is_not_chosen_has_its_gradient():
    model, items = loaded("mixtral"), [{"prompt": PAIR[0]["clean"], **PAIR[0]}]
    slopes = mk.gradient(
        model, items, site="router", layers=1, at="last", metric="logit_diff"
    ).get()[0]
    for expert, slope in enumerate(slopes):
        edits = (
            mk.Add(mk.Direction.of(np.eye(4)[expert], layer=1, site="router"), s)
            for s in (0.01, -0.01)
        )
        up, down = (mk.score(model, items, edits=e).table["margin"][0] for e in edits)
        assert slope == approx((up - down) / 0.02, abs=2e-3) and slope
