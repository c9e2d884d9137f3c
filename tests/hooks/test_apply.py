"""The user's own function, and the edits that need no direction, against plain forward hooks."""

import numpy as np
import pytest
import torch

import mechkit as mk
from tests.patching.oracle import with_a_gap
from tests.tiny import tiny_model, tiny_tokenizer

PROMPTS = ["The cat sat on the mat", "The cat sat on the dog ran home", "When John and Mary"]
ITEMS = [{"prompt": text, "answer": "good dog", "wrong": "bad"} for text in PROMPTS]


def bend(x):
    return torch.tanh(x) * x.norm(dim=-1, keepdim=True).sqrt() + 0.3


def ids(model, text):
    return torch.tensor([model.tokenizer(text).input_ids], device=model.device)


def hooked(model, module, change, tokens, *, before=False):
    """Log-probabilities, where `change` edits the module's `[position, width]` in place."""

    def after(_, __, output):
        change((output if torch.is_tensor(output) else output[0])[0])

    hook = (
        module.register_forward_pre_hook(lambda _, given: change(given[0][0]))
        if before
        else module.register_forward_hook(after)
    )
    with hook, torch.no_grad():
        return model.network(tokens, use_cache=False).logits[0].log_softmax(-1)


def margins_by_hand(model, module, change, **where):
    """`change` is given the activations and the prompt's length."""
    margins = []
    for item in ITEMS:
        end, scores = ids(model, item["prompt"]).shape[1], []
        for answer in (item["answer"], item["wrong"]):
            tokens = ids(model, f"{item['prompt']} {answer}")
            logs = hooked(model, module, lambda x, end=end: change(x, end), tokens, **where)
            scores.append(logs[end - 1 : -1].gather(1, tokens[0, end:, None]).mean().item())
        margins.append(scores[0] - scores[1])
    return margins


def put(x, rows, function):
    x[rows] = function(x[rows])


def margins(model, *edits):
    return list(mk.score(model, ITEMS, edits=edits).table["margin"])


def block(model, layer=1):
    return model._architecture.blocks[layer]


@pytest.mark.parametrize("at", ["last", "all"])
@pytest.mark.slow
def test_apply_is_a_plain_hook_on_every_family(any_model, at):
    def change(x, end):
        put(x, slice(end - 1 if at == "last" else 0, end), bend)

    expected = margins_by_hand(any_model, block(any_model), change)
    assert margins(any_model, mk.Apply(bend, layer=1, at=at)) == pytest.approx(expected, abs=2e-4)
    assert expected != pytest.approx(margins(any_model), abs=1e-2)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.slow
def test_apply_is_a_plain_hook_in_generation(any_model, whole):
    function = (lambda x: x + x.cumsum(0) / 4) if whole else bend
    edit = mk.Apply(function, layer=1, on="both", whole=whole)
    written = mk.generate(any_model, PROMPTS, edits=edit, max_new_tokens=3).tokens
    for prompt, response in zip(PROMPTS, written, strict=True):
        tokens = ids(any_model, prompt)
        for token in response:
            logs = hooked(any_model, block(any_model), lambda x: put(x, ..., function), tokens)
            assert logs[-1, token] >= logs[-1].max() - 1e-4
            tokens = torch.cat([tokens, tokens.new_tensor([[token]])], dim=1)


@pytest.mark.parametrize(
    "options",
    [
        {"fast": False},
        {"backend": "transformer_lens"},
        {"backend": "nnsight", "fast": False},
        {"remote": "local"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_back_end_makes_the_same_edits(model, model_folder, options):
    edits = [
        mk.Apply(bend, head=[1, 3], layer=0, on="both"),
        mk.Scale(-2, unit="5,9", layers="1:"),
        mk.Apply(lambda x: x.flip(0), site="resid_mid", layer=1, whole=True),
    ]
    expected = margins(model, *edits)
    assert margins(mk.load(model_folder, **options), *edits) == pytest.approx(expected, abs=2e-4)


def test_a_whole_function_is_given_one_prompts_tokens_in_order(model):
    edit = mk.Apply(lambda x: x.flip(0), layer=1, whole=True)
    expected = margins_by_hand(
        model, block(model), lambda x, end: put(x, slice(end), lambda own: own.flip(0))
    )
    assert margins(model, edit) == pytest.approx(expected, abs=1e-4)
    first = mk.capture(model, PROMPTS, layers=1, at=0, edits=edit).get()
    assert first == pytest.approx(mk.capture(model, PROMPTS, layers=1).get(), abs=1e-4)


def last_three(x):
    x[-3:] += 1
    return x


def capped(x):
    return x * (12 / x.norm()).clamp(max=1)


@pytest.mark.parametrize("function", [last_three, capped])
@pytest.mark.parametrize("at", ["all", "last"])
def test_by_default_a_function_that_mixes_tokens_is_a_plain_hook(model, function, at):
    def change(x, end):
        put(x, slice(end - 1 if at == "last" else 0, end), function)

    expected = margins_by_hand(model, block(model), change)
    assert margins(model, mk.Apply(function, layer=1, at=at)) == pytest.approx(expected, abs=1e-4)


def skip_connection(at):
    kept = {}

    def keep(x):
        kept["early"] = x
        return x

    return [mk.Apply(keep, layer=0, at=at), mk.Apply(lambda x: x + kept["early"], layer=1, at=at)]


@pytest.mark.parametrize("at", ["all", "last"])
def test_two_functions_that_share_a_value_each_see_their_own_prompts(model, at):
    early = []
    with block(model, 0).register_forward_hook(lambda _, __, x: early.append(x[0].clone())):

        def change(x, end):
            rows = slice(end - 1 if at == "last" else 0, end)
            x[rows] += early[-1][rows]

        expected = margins_by_hand(model, block(model), change)
    edits = skip_connection(at)
    assert margins(model, *edits) == pytest.approx(expected, abs=1e-4)
    together = mk.generate(model, PROMPTS, edits=edits, max_new_tokens=3).tokens
    apart = [mk.generate(model, [text], edits=edits, max_new_tokens=3).tokens for text in PROMPTS]
    assert list(together) == [tokens for (tokens,) in apart]
    judged = mk.steer(model, ITEMS, [edits])
    assert list(judged.table["margin_after"]) == pytest.approx(expected, abs=1e-4)


def through_numpy(x):
    return torch.from_numpy(np.tanh(x.detach().cpu().numpy())).to(x)


@pytest.mark.parametrize(
    "function",
    [through_numpy, lambda x: x + through_numpy(x), torch.no_grad()(torch.tanh), lambda x: x.data],
)
def test_a_function_that_cuts_the_gradient_is_refused_where_one_is_needed(model, function):
    pairs, edit = with_a_gap(model, 3), mk.Apply(function, site="mlp_out", layer=1)
    with pytest.raises(mk.MechkitError, match="no gradient to follow"):
        mk.patch_edges(model, pairs, edits=[edit], method="attribution")
    assert mk.patch(model, pairs, edits=[edit], layers=0).raw_values.any()


def test_a_head_of_a_linear_attention_layer_is_one_of_that_layers_own(device):
    network = tiny_model("qwen3_next", linear_num_value_heads=8).to(device)
    model = mk.load(network, tokenizer=tiny_tokenizer())
    out = network.model.layers[0].linear_attn.out_proj

    def without_head(x, end):
        x[:end, 4:8] = 0
        return x

    expected = margins_by_hand(model, out, without_head, before=True)
    assert margins(model, mk.Zero(layer=0, head=1)) == pytest.approx(expected, abs=1e-4)
    pairs = with_a_gap(model, 3)
    assert mk.patch(model, pairs, site="head", layers="0,2").values.shape == (2, 8)
    with pytest.raises(mk.MechkitError, match="8 in layers 0,2, and 4 in layers 1"):
        model.head_columns("head")
    shares = mk.logit_attribution(model, pairs)
    assert list(shares.table.query("site == 'head'").groupby("layer").size()) == [8, 4, 8]
    assert shares.chart().panels[0].values.shape == (3, 9)


def test_a_head_or_some_neurons_are_zeroed_or_scaled(model):
    def scale(columns, factor):
        return lambda x, end: put(x, (slice(end), columns), lambda own: factor * own)

    out, down = block(model).self_attn.o_proj, block(model).mlp.down_proj
    expected = margins_by_hand(model, out, scale(slice(16, 24), 0), before=True)
    assert margins(model, mk.Zero(layer=1, head=2)) == pytest.approx(expected, abs=1e-4)
    expected = margins_by_hand(model, down, scale([3, 40], 5), before=True)
    assert margins(model, mk.Scale(5, layer=1, unit=[3, 40])) == pytest.approx(expected, abs=1e-4)


def test_one_edit_projects_a_direction_out_everywhere(model):
    direction = mk.Direction.of(np.arange(32) - 9, layer=1)
    sites = ["resid_pre", "attn_out", "mlp_out"]
    edit = mk.ProjectOut(direction, site=sites, layers=range(3), at="all")
    acts = mk.capture(model, PROMPTS, at="all", edits=edit)
    assert max(np.abs(acts.get(layer=n) @ direction.unit).max() for n in range(3)) < 1e-4
    assert len(edit.apart(model)) == 9
    assert margins(model, *edit.apart(model)) == pytest.approx(margins(model, edit), abs=1e-5)


def test_an_edited_start_that_prompts_share_is_computed_once(model):
    seen = []
    edit = mk.Apply(lambda x: seen.append(len(x)) or x, layer=0, whole=False)
    prompts = [" good" * 40 + f" {word}" for word in ("cat", "dog", "mat", "bag")]
    for _ in ("with the trial of the function", "without"):
        seen.clear()
        mk.capture(model, prompts, layers=2, edits=edit)
    assert sum(seen) == 44


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x - x.mean(0), "mixes tokens"),
        (lambda x: x / x.norm(), "mixes tokens"),
        (lambda x: torch.cat([x[:-1], 0 * x[-1:]]), "mixes tokens"),
        (lambda x: x + x.std() * torch.randn_like(x), "mixes tokens"),
        (lambda x: torch.cat([x[:-3], x[-3:] + 1]), "mixes tokens"),
        (lambda x: x[:, :3], r"returned shape \[4, 3\]"),
        (lambda x: None, "returned NoneType"),
        (lambda x: x.log(), "NaN"),
    ],
)
def test_a_function_that_would_give_a_wrong_number_is_refused(model, function, words):
    with pytest.raises(mk.MechkitError, match=words):
        mk.score(model, ITEMS[:1], edits=mk.Apply(function, layer=1, at="last", whole=False))


def test_noise_for_each_token_is_allowed_and_the_users_seed_is_left_alone(model):
    noisy, found = mk.Apply(lambda x: x + torch.randn_like(x), layer=1, whole=False), []
    for _ in ("with the trial of the function", "without"):
        torch.manual_seed(5)
        found.append(margins(model, noisy))
    assert found[0] == found[1] != margins(model)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: mk.Zero(head=1), "Say where"),
        (lambda: mk.Zero(site="mlp_out", layer=0, head=1), "has no heads"),
        (lambda: mk.Zero(layer=0, head=4), "no head 4"),
        (lambda: mk.Zero(layer=0, unit=range(10**9)), "no unit 48"),
        (lambda: mk.Scale("half", layer=0), "a number first"),
        (lambda: mk.Apply(3, layer=0), "a function first"),
        (lambda: mk.Apply(lambda x, hook: x, layer=0), r"takes \(x, hook\)"),
        (lambda: mk.Add(mk.Direction.of(np.ones(32), layer=0), [1, 2]), "is one number"),
        (lambda: mk.Add(mk.Direction.of(np.ones(32), layer=0), site="neuron"), "has 48"),
    ],
)
def test_a_misplaced_edit_is_named(model, make, words):
    with pytest.raises(mk.MechkitError, match=words):
        margins(model, make())


def test_a_cache_is_reused_only_under_a_name_that_still_holds(tmp_path):
    model, push = mk.load(tiny_model(), tokenizer=tiny_tokenizer()), [1.0]

    def capture(file, **named):
        edit = mk.Apply(lambda x: x + push[0], layer=0, **named)
        return mk.capture(model, PROMPTS, layers=1, edits=edit, out=tmp_path / file)

    capture("unnamed.h5")
    with pytest.raises(mk.MechkitError, match="edits"):
        capture("unnamed.h5")
    assert capture("named.h5", name="v1").manifest == capture("named.h5", name="v1").manifest
    push[0] = 2.0
    with pytest.raises(mk.MechkitError, match="no longer gives"):
        capture("named.h5", name="v1")


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("backend", ["transformers", "nnsight"])
def test_a_function_reads_earlier_sites_of_its_own_prompt_after_their_edits(backend, whole):
    model, seen = mk.load(tiny_model(), tokenizer=tiny_tokenizer(), backend=backend), {}
    layers = model.network.model.layers

    def halve(_, __, x):
        seen["early"] = x[0] / 2
        return x / 2

    with layers[0].mlp.register_forward_hook(halve):
        plain = margins_by_hand(
            model, layers[2], lambda x, end: x[:end].add_(bend(seen["early"][:end]))
        )
    reader = mk.Apply(
        lambda x, early: x + bend(early), layer=2, reads=[("mlp_out", 0)], whole=whole
    )
    edits = [reader, mk.Scale(0.5, site="mlp_out", layer=0, on="both")]
    for model.fast in (True, False):
        assert mk.score(model, ITEMS, edits=edits).table["margin"].tolist() == pytest.approx(
            plain, abs=1e-4
        )


def test_a_function_that_reads_keeps_the_fast_path_and_its_numbers(model, monkeypatch):
    edit = mk.Apply(
        lambda x, early: x + early,
        layer=2,
        reads=[("resid_post", 0)],
        whole=False,
        at="last",
        on="both",
    )
    slow = mk.load(model.network, tokenizer=model.tokenizer, fast=False)
    expected = mk.generate(slow, PROMPTS, edits=edit, max_new_tokens=5).tokens
    pairs = with_a_gap(model)
    slow_map = mk.patch(slow, pairs, layers=1, edits=edit, control=0).raw_values
    monkeypatch.setattr(type(model), "_alone", None)
    assert mk.generate(model, PROMPTS, edits=edit, max_new_tokens=5).tokens == expected
    assert mk.patch(model, pairs, layers=1, edits=edit, control=0).raw_values == pytest.approx(
        slow_map, abs=1e-4
    )
    steered = mk.steer(model, pairs, edit).table
    assert steered["margin_after"].tolist() == pytest.approx(
        mk.score(model, pairs, edits=edit).table["margin"].tolist(), abs=1e-4
    )


def test_a_read_that_comes_later_or_mixes_prompts_is_refused(model):
    with pytest.raises(mk.MechkitError, match="not computed before"):
        mk.score(model, ITEMS, edits=mk.Apply(torch.add, layer=1, reads=[("resid_post", 1)]))
    with pytest.raises(mk.MechkitError, match="mixes tokens"):
        mixing = mk.Apply(
            lambda x, e: x + e.mean(0), layer=1, reads=[("resid_pre", 0)], whole=False
        )
        mk.score(model, ITEMS, edits=mixing)
