"""Every shortcut gives the plain path's numbers, on every family, for any mix of requests."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mechkit as mk
from mechkit.hooks.backends import growing
from mechkit.hooks.decoding import Decoding
from mechkit.hooks.engine import vocabulary
from mechkit.hooks.engine.planner import Budget
from mechkit.hooks.engine.sizing import KEPT_WIDTHS
from mechkit.hooks.request import (
    Activation,
    Request,
    Shift,
    Top,
    Write,
)
from tests.hooks.mixes import assert_agree, plain_twin, random_requests
from tests.tiny import VOCAB, tiny_model, tiny_tokenizer


def rows_through(module):
    """How many tokens each call of a module is given."""
    counts, own = [], module.forward

    def counted(x):
        counts.append(x.shape[:-1].numel())
        return own(x)

    module.forward = counted
    return counts


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), batch=st.sampled_from([7, 40, 1024]), remember=st.booleans())
@pytest.mark.slow
def test_fast_equals_plain(any_model, seed, batch, remember):
    requests = random_requests(any_model, seed)
    expected = list(plain_twin(any_model).run(requests))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(any_model, "_budget", lambda: Budget(batch, 400, 2**20))
        assert_agree(any_model.run(requests, remember=remember), expected)
        assert_agree(any_model.run(requests[::-1]), expected[::-1])  # now partly from memory


def test_each_family_takes_every_shortcut_that_it_can(any_model):
    recurrent_or_alibi = any_model.network.config.model_type in ("mamba", "bloom")
    assert any_model._shortcuts.allow("padded")
    assert any_model._shortcuts.allow("cached")
    assert any_model._architecture.packable != recurrent_or_alibi
    assert recurrent_or_alibi or (
        any_model._shortcuts.allow("packed") and any_model._shortcuts.allow("at_heads")
    )


@pytest.mark.parametrize("site", ["head", "attn_out", "resid_mid", "neuron", "mlp_out"])
def test_an_edit_after_attention_runs_none_in_its_own_layer(site):
    model = mk.load(network := tiny_model(), tokenizer=tiny_tokenizer())
    reads, random = (Top((9,)),), torch.Generator().manual_seed(0)
    shifts = torch.randn(40, model.site_width(site), generator=random)
    requests = [Request(tuple(range(10)), (Write(site, 1, (2,), Shift(s)),), reads) for s in shifts]
    assert_agree(model.run(requests, remember=True), list(plain_twin(model).run(requests)))
    block = network.model.layers[1]
    keys, mlp = map(rows_through, (block.self_attn.k_proj, block.mlp.up_proj))
    list(model.run(requests, remember=True))
    assert mlp[-1] >= 40 * 8 > 5 * keys[-1]


@pytest.mark.parametrize("temperature", [0.0, 0.8])
@pytest.mark.slow
def test_generation_is_the_same_with_the_cache_on_and_off(any_model, temperature):
    torch.manual_seed(0)
    push = Shift(torch.randn(any_model.width))
    start = (9, 8, 7, 6)
    requests = [
        Request((*start, 20), (Write("resid_post", 0, (4,), push),)),
        Request((*start, *range(30, 40)), (Write("resid_post", 1, (), push, generated=True),)),
        Request((*start, 21, 22), (Write("resid_pre", 1, (3, 5), push, generated=True),)),
    ]
    decoding = Decoding(6, temperature, top_p=0.9)
    fast, plain = (m.generate(requests, decoding) for m in (any_model, plain_twin(any_model)))
    assert fast == plain


@pytest.mark.parametrize("site", ["resid_post", "resid_pre"])
def test_replies_that_agree_so_far_share_the_layers_below_their_edits(any_model, site):
    random = torch.Generator().manual_seed(0)
    sizes = torch.tensor([0, 0, 0, 0, 0.01, 0.1, 1, 10])[:, None]  # so they part at their own times
    pushes = sizes * torch.randn(8, any_model.width, generator=random)
    requests = [
        Request(prompt, (Write(site, 1, (2,), Shift(push), generated=True),))
        for push in pushes
        for prompt in ((9, 8, 7), (9, 8, 30, 7))
    ]
    fast, plain = (m.generate(requests, Decoding(4)) for m in (any_model, plain_twin(any_model)))
    assert fast == plain


def test_only_distinct_replies_pass_the_layers_below_an_edit():
    model = mk.load(network := tiny_model(), tokenizer=tiny_tokenizer())
    shifts = 1e-6 * torch.randn(10, model.width, generator=torch.Generator().manual_seed(0))
    writes = [(Write("resid_post", 0, (), Shift(shift), generated=True),) for shift in shifts]
    requests = [Request(prompt, own) for own in writes for prompt in ((9, 8, 7), (5, 6, 7))]
    model.generate(requests, Decoding(2))  # the self-check
    below, above = (rows_through(block.mlp.up_proj) for block in network.model.layers[:2])
    model.generate(requests, Decoding(2))
    assert (below[-1], above[-1]) == (2, 20)


def test_a_module_that_runs_again_above_the_edit_is_given_every_row():
    network = tiny_model(num_hidden_layers=4)
    below, above = (network.model.layers[layer].self_attn for layer in (1, 3))
    above.q_proj = below.q_proj
    model = mk.load(network, tokenizer=tiny_tokenizer())
    shifts = torch.randn(16, model.width, generator=torch.Generator().manual_seed(0))
    writes = [(Write("resid_post", 1, (), Shift(shift), generated=True),) for shift in shifts]
    requests = [Request((5, 6, 7, 8), own) for own in writes]
    fast, plain = (m.generate(requests, Decoding(6)) for m in (model, plain_twin(model)))
    assert fast == plain


def test_a_model_with_a_mask_for_each_head_generates():
    model = mk.load(tiny_model("doge"), tokenizer=tiny_tokenizer())
    requests = [Request((5, 6, 7, 8)), Request((9, 8))]
    fast, plain = (m.generate(requests, Decoding(4)) for m in (model, plain_twin(model)))
    assert fast == plain


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_batch_of_replies_leaves_room_for_their_logits(temperature, monkeypatch):
    model = mk.load(network := tiny_model(vocab_size=8000), tokenizer=tiny_tokenizer())
    monkeypatch.setattr(model, "_budget", lambda: Budget(1024, 2000, 2**25))
    room = 2000 * KEPT_WIDTHS * model.n_layers * model.width  # in floats
    rows = rows_through(network.lm_head)
    model.generate([Request((5, 6, 7))] * 200, Decoding(2, temperature))
    assert room / 16 < 8000 * max(rows) <= room / 2


def test_one_edit_beside_its_unedited_run_begins_at_its_own_layer():
    model = mk.load(network := tiny_model(), tokenizer=tiny_tokenizer())
    tokens, reads = tuple(range(48)), (Top((47,)),)
    edit = Write("resid_pre", 2, (0,), Shift(torch.ones(model.width)))
    requests = [Request(tokens, (), reads), Request(tokens, (edit,), reads)]
    assert_agree(model.run(requests), list(plain_twin(model).run(requests)))
    first = rows_through(network.model.layers[0].mlp.up_proj)
    list(model.run(requests))
    assert 48 <= sum(first) < 72


def test_logits_that_are_made_in_parts_give_the_same_replies(model, monkeypatch):
    monkeypatch.setattr(vocabulary, "FEWEST_ROWS", 3)
    monkeypatch.setattr(vocabulary, "LARGEST_REUSED", 0)
    monkeypatch.setattr(type(model), "stop_tokens", set(range(0, VOCAB, 10)))
    requests, decoding = [Request((5, 6 + n)) for n in range(20)], Decoding(8, 1.0)
    replies = model.generate(requests, decoding)
    assert replies == plain_twin(model).generate(requests, decoding)
    assert len(set(map(len, replies))) > 2


def test_long_replies_outgrow_the_cache_and_retire_at_their_own_times(model, monkeypatch):
    monkeypatch.setattr(type(model), "stop_tokens", set(range(0, VOCAB, 25)))
    monkeypatch.setattr(growing, "MOST_SPARE", 16)
    requests, decoding = [Request(tuple(range(5, 6 + n % 4))) for n in range(12)], Decoding(60, 1.0)
    replies = model.generate(requests, decoding)
    assert replies == plain_twin(model).generate(requests, decoding)
    assert min(map(len, replies)) < 16 and max(map(len, replies)) > 32


def test_a_prompt_past_the_longrope_threshold_does_not_disturb_short_ones():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    network = tiny_model("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    model = mk.load(network, tokenizer=tiny_tokenizer())
    read = (Activation("resid_post", (2,), (5,)),)
    requests = [Request(tuple(range(10, end)), (), read) for end in (18, 40, 20)]
    expected = list(plain_twin(model).run(requests))
    assert not torch.allclose(expected[0][0], expected[1][0], atol=1e-3)
    assert_agree(model.run(requests), expected)


def test_a_shortcut_that_gives_other_numbers_is_switched_off_with_a_notice(caplog):
    network = tiny_model()
    mlp = network.model.layers[1].mlp
    own = mlp.forward
    mlp.forward = lambda x: own(x.cumsum(1))  # causal, but blind to our mask
    model = mk.load(network, tokenizer=tiny_tokenizer())
    requests = random_requests(model, 3)
    assert_agree(model.run(requests), list(plain_twin(model).run(requests)))
    assert caplog.text.count("Sharing work between prompts is off") == 1


@pytest.mark.parametrize("leak", [lambda x: x.mean(0), lambda x: x * x.shape[1] / 9])
def test_a_model_that_sees_other_rows_or_the_padding_is_not_batched(leak, caplog):
    network = tiny_model()
    mlp = network.model.layers[1].mlp
    mlp.forward = lambda x, own=mlp.forward: own(x + leak(x))
    model = mk.load(network, tokenizer=tiny_tokenizer())
    requests = [Request(tuple(range(n, 2 * n)), (), (Top((n - 1,)),)) for n in (4, 5, 8)]
    assert_agree(model.run(requests), list(plain_twin(model).run(requests)))
    assert caplog.text.count("Batching is off") == 1


def test_attention_that_uses_its_input_after_its_heads_is_run_whole(caplog):
    network = tiny_model()
    for attention in (block.self_attn for block in network.model.layers):
        attention.forward = lambda hidden_states, own=attention.forward, **inputs: (
            own(hidden_states, **inputs)[0] * hidden_states.sigmoid(),
            None,
        )
    model = mk.load(network, tokenizer=tiny_tokenizer())
    writes = (Write("head", n % 2, (n % 9,), Shift(torch.ones(32))) for n in range(30))
    requests = [Request(tuple(range(10)), (write,), (Top((9,)),)) for write in writes]
    assert_agree(model.run(requests), list(plain_twin(model).run(requests)))
    assert caplog.text.count("Starting an edited run after attention is off") == 1


def test_running_out_of_memory_halves_the_batch_and_goes_on():
    network = tiny_model()
    model = mk.load(network, tokenizer=tiny_tokenizer())
    requests = [Request((i, *range(20)), (), (Top((20,)),)) for i in range(30)]
    expected = list(model.run(requests))
    own = network.model.layers[1].forward

    def cramped(hidden, **inputs):
        if hidden.shape[:2].numel() > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(hidden, **inputs)

    network.model.layers[1].forward = cramped
    assert_agree(model.run(requests), expected)
    shift = (Write("resid_pre", 0, (3,), Shift(torch.zeros(model.width))),)
    asked = [replace(request, writes=shift) for request in requests[:10]]
    twins = (mk.load(model), plain_twin(model))
    assert_agree(*(m.gradient(asked, lambda i, answers: i * answers[0][0, 0, 0]) for m in twins))
    prompts = [Request(request.tokens) for request in requests[:10]]
    assert model.generate(prompts, Decoding(2)) == plain_twin(model).generate(prompts, Decoding(2))


def test_a_prompt_that_alone_runs_out_of_memory_is_named():
    model = mk.load(network := tiny_model(), tokenizer=tiny_tokenizer())
    request = Request(tuple(range(20)), (), (Top((19,)),))
    expected = list(model.run([request]))

    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    network.model.layers[1].forward = full
    with pytest.raises(mk.MechkitError, match="One prompt alone runs out of memory"):
        list(model.run([request]))
    del network.model.layers[1].forward
    assert_agree(model.run([request]), expected)


def test_a_shortcut_that_raises_is_switched_off_with_a_notice(caplog):
    network = tiny_model()
    own = network.model.forward

    def choosy(attention_mask=None, **inputs):
        if attention_mask is not None:
            raise NotImplementedError
        return own(**inputs)

    network.model.forward = choosy
    model = mk.load(network, tokenizer=tiny_tokenizer())
    requests, prompts = random_requests(model, 3), [Request((5, 6)), Request((5, 6, 7))]
    assert_agree(model.run(requests), list(plain_twin(model).run(requests)))
    assert model.generate(prompts, Decoding(2)) == plain_twin(model).generate(prompts, Decoding(2))
    assert caplog.text.count("its self-check raised NotImplementedError") == 2
