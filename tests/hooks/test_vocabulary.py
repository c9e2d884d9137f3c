"""Next-token scores where the vocabulary is unembedded a slice at a time."""

from unittest import mock

import pytest
import torch

import mechkit as mk
from mechkit.hooks.engine import routes, sizing
from mechkit.hooks.engine.planner import Budget
from mechkit.hooks.request import Distribution, Logits, LogProbs, Request, Shift, Top, Write
from tests.hooks.mixes import assert_agree, plain_twin
from tests.tiny import VOCAB, tiny_model, tiny_tokenizer

TOKENS = tuple(range(20, 50))
EVERYWHERE = tuple(range(len(TOKENS)))
# The first and the last token of the vocabulary, and both sides of a cut between slices.
SCORED = (0, VOCAB - 1, 49, 50, *range(100, 360, 10))


def tight(network, monkeypatch):
    """The model with room for 3,000 logits, and the shapes of those that it holds."""
    model, shapes = mk.load(network, tokenizer=tiny_tokenizer()), []
    assert model._shortcuts.allow("padded")
    model._shortcuts.allow("packed")
    monkeypatch.setattr(model, "_budget", lambda: Budget(1024, 400, 12_000))

    def unembed(*arguments, own=routes.unembed):
        shapes.append((logits := own(*arguments)).shape)
        return logits

    monkeypatch.setattr(routes, "unembed", unembed)
    return model, shapes


@pytest.mark.parametrize("k", [1, 3, 120])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite", "gptj", "opt-350m"])
def test_slices_give_what_the_models_own_logits_do(family, k, monkeypatch):
    model, shapes = tight(network := tiny_model(family), monkeypatch)
    reads = LogProbs(EVERYWHERE, SCORED), Logits(EVERYWHERE, SCORED), Top(EVERYWHERE, k)
    ((log_probs, picked, top),) = model.run([Request(TOKENS, reads=reads)])
    assert {shape[0] for shape in shapes} == {30} and max(shape[1] for shape in shapes) == 25
    logits = network(torch.tensor([TOKENS])).logits[0].detach()
    expected = logits.log_softmax(-1)
    torch.testing.assert_close(log_probs, expected[EVERYWHERE, SCORED])
    torch.testing.assert_close(picked, logits[EVERYWHERE, SCORED])
    torch.testing.assert_close(top[:, 0], expected.topk(k).values)
    torch.testing.assert_close(top[:, 0], expected.gather(1, top[:, 1].long()))


def test_of_two_likeliest_tokens_the_first_wins_as_it_does_in_argmax(monkeypatch):
    network = tiny_model("gptj")
    network.lm_head.weight.data[[70, 300]], network.lm_head.bias.data[[70, 300]] = 0, 99
    model, _ = tight(network, monkeypatch)
    ((top,),) = model.run([Request(TOKENS, reads=(Top(EVERYWHERE),))])
    assert top[:, 1, 0].eq(70).all()


def test_a_whole_distribution_and_an_adapted_head_take_whole_rows(monkeypatch):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    for network, read in (
        (tiny_model(), Distribution(EVERYWHERE)),
        (get_peft_model(tiny_model(), config), LogProbs(EVERYWHERE, SCORED)),
    ):
        with monkeypatch.context() as patch:
            model, shapes = tight(network, patch)
            requests = [Request(TOKENS, reads=(read,))]
            assert_agree(model.run(requests), plain_twin(model).run(requests))
        assert {shape[1] for shape in shapes} == {VOCAB} and max(shapes)[0] * VOCAB <= 3000


def test_a_gradient_passes_through_the_slices(monkeypatch):
    model, shapes = tight(tiny_model(), monkeypatch)
    write = Write("resid_post", 1, (3,), Shift(torch.zeros(32)))
    requests = [Request(TOKENS, (write,), (LogProbs(EVERYWHERE, SCORED),))]
    found, expected = (
        list(own.gradient(requests, lambda _, answers: answers[0].sum()))
        for own in (model, plain_twin(model))
    )
    assert_agree(found, expected)
    assert len(shapes) > 1


def test_the_self_check_sees_a_model_whose_last_step_does_not_suit_slices(caplog):
    network = tiny_model()
    forward = network.forward

    def without_padding_rows(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits = output.logits[..., : VOCAB - 40]
        return output

    with mock.patch.object(network, "forward", without_padding_rows):
        model = mk.load(network, tokenizer=tiny_tokenizer())
        model._shortcuts.check.requests = [
            Request(TOKENS[: 9 + n], reads=(LogProbs((7, 8), (5, 6)),)) for n in range(3)
        ]
        assert not model._shortcuts.allow("padded")
    assert "gave other numbers" in caplog.text


@pytest.mark.parametrize("fast", [True, False])
def test_a_token_that_gets_no_logit_is_refused(fast):
    network = tiny_model(vocab_size=1024)
    network.lm_head = torch.nn.Linear(32, 1000)
    model = mk.load(network, tokenizer=tiny_tokenizer(), fast=fast)
    with pytest.raises(mk.MechkitError, match="no logit to the token id 1,000"):
        list(model.run([Request(TOKENS, reads=(LogProbs((3, 3), (999, 1000)),))]))


def test_with_no_memory_to_spare_one_rows_worth_of_logits_is_held(model, monkeypatch):
    requests = [Request(TOKENS[:4], reads=(LogProbs((2, 3), (5, 6)),))]
    monkeypatch.setattr(sizing, "free_memory", lambda: 0)
    assert_agree(model.run(requests), plain_twin(model).run(requests))
