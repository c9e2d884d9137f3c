"""Every shortcut gives the plain path's numbers, on every family, for any mix of requests."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mechkit as mk
from mechkit.hooks.generation import Decoding
from mechkit.hooks.planner import Budget
from mechkit.hooks.request import (
    Activation,
    Distribution,
    Divergence,
    Logits,
    LogProbs,
    LowRank,
    Put,
    Request,
    Shift,
    Top,
    Write,
)
from tests.tiny import VOCAB, tiny_model, tiny_tokenizer


def plain_twin(model):
    return mk.load(model.network, tokenizer=model.tokenizer, fast=False)


def random_write(model, rng, length):
    site, layer = rng.choice(model.cells(list(model._anatomy.widths)))
    positions = tuple(rng.sample(range(length), rng.randint(1, min(3, length))))
    columns = rng.choice(model.head_columns(site)) if site == "head" else None
    width = len(columns) if columns else model.site_width(site)
    change = rng.choice(
        [
            Shift(torch.randn(width), relative=False),
            Shift(0.1 * torch.randn(len(positions), width), relative=True),
            Put(torch.randn(len(positions), width)),
            LowRank(torch.randn(width, 2) / 6, torch.randn(2), torch.randn(2, width) / 6),
        ]
    )
    return Write(site, layer, positions, change, columns)


def random_read(model, rng, length, kinds):
    positions = tuple(rng.choices(range(length // 2, length), k=rng.randint(1, 3)))
    tokens = tuple(rng.choices(range(VOCAB), k=len(positions)))
    site, layer = rng.choice(model.cells(list(model._anatomy.widths)))
    layers = (layer,) if site == "final_norm" else tuple({layer, rng.randint(0, layer)})
    reads = [
        Activation(site, layers, (*positions, rng.randrange(length)), mean=rng.random() < 0.3),
        Logits(positions, tokens),
        LogProbs(positions, tokens),
        Top(positions, rng.randint(1, 2)),
        Distribution(positions),
        Divergence(positions, torch.randn(len(positions), VOCAB).log_softmax(-1)),
    ]
    return rng.choice(reads[:kinds])


def random_requests(model, seed):
    """Ragged prompts that share starts, some of them several times over under other edits."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = rng.choice([1, 2, 6])
    prompts = [tuple(rng.choices(range(VOCAB), k=rng.randint(1, 14)))]
    for _ in range(3):
        start = rng.choice(prompts)[: rng.randint(0, 14)]
        prompts.append(start + tuple(rng.choices(range(VOCAB), k=rng.randint(1, 6))))
    requests = []
    for tokens in prompts:
        for _ in range(rng.randint(1, 4)):
            writes = tuple(random_write(model, rng, len(tokens)) for _ in range(rng.randint(0, 2)))
            for answer in ((), (5, 6))[: rng.randint(1, 2)]:
                length = len(tokens + answer)
                reads = tuple(random_read(model, rng, length, kinds) for _ in range(2))
                requests.append(Request(tokens + answer, writes, reads))
    return requests


def assert_agree(got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        for a, b in zip(mine, theirs, strict=True):
            assert a.shape == b.shape
            assert (a - b).abs().max() <= 1e-4 * max(1.0, b.abs().max())


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), batch=st.sampled_from([7, 40, 1024]), remember=st.booleans())
def test_fast_equals_plain(any_model, seed, batch, remember):
    requests = random_requests(any_model, seed)
    expected = list(plain_twin(any_model).run(requests))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(any_model, "_budget", lambda: Budget(batch, 400, 2**20))
        assert_agree(any_model.run(requests, remember=remember), expected)
        assert_agree(any_model.run(requests[::-1]), expected[::-1])  # now partly from memory


def test_each_family_takes_every_shortcut_that_it_can(any_model):
    recurrent_or_alibi = any_model.network.config.model_type in ("mamba", "bloom")
    assert any_model._may("padded")
    assert any_model._may("cached")
    assert any_model._anatomy.packable != recurrent_or_alibi
    assert recurrent_or_alibi or any_model._may("packed")


@pytest.mark.parametrize("temperature", [0.0, 0.8])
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
