"""`mk.resample`, against the model's own probabilities and in worlds whose rates are known."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import mechkit as mk

REPLY = " The cat sat. The dog ran. John gave the bag."


def served(rate, *, continues=True, echoes=False):
    """A server whose reply ends in "Rome" with a chance that depends on what was begun."""

    def create(messages, seed=0, **_):
        begun = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        text = " Rome." if np.random.default_rng(seed).random() < rate(begun) else " Oslo."
        if "quick brown" in begun:
            text = " lazy dog." if continues else "The quick brown fox"
        message = SimpleNamespace(content=begun * echoes + text)
        choice = SimpleNamespace(message=message, finish_reason="stop")
        return SimpleNamespace(choices=[choice], model="m", system_fingerprint=None)

    client = SimpleNamespace(
        chat=SimpleNamespace(completions=SimpleNamespace(create=create)),
        with_options=lambda **_: client,
        models=SimpleNamespace(list=lambda **_: SimpleNamespace(data=[])),
        close=lambda: None,
    )
    return mock.patch("openai.OpenAI", lambda **_: client)


def resampled(**options):
    endpoint = mk.Endpoint("http://mock.invalid/v1", "m", workers=1)
    return mk.resample(endpoint, "Which city?", REPLY.strip(), outcome="contains:Rome", **options)


def test_a_rate_is_the_models_own_probability(model):
    def outcome(reply, _):
        return reply[-1:].isalpha()

    table = mk.resample(model, "Mary", REPLY, outcome=outcome, samples=600, max_new_tokens=1).table
    assert table["text"].tolist() == ["", "The cat sat.", "The dog ran.", "John gave the bag."]
    for row in table.itertuples():
        begun = " ".join(["Mary", *table["text"][1 : row.Index + 1]])
        with torch.no_grad():
            ids = torch.tensor([model.tokenizer(begun).input_ids], device=model.device)
            chances = model.network(ids).logits[0, -1].softmax(-1).cpu()
        said = (model.tokenizer.decode([token]).strip() for token in range(len(chances)))
        exact = sum(float(p) for p, text in zip(chances, said, strict=True) if outcome(text, {}))
        assert abs(row.rate - exact) < 3.5 * np.sqrt(exact * (1 - exact) / 600)


def test_every_start_may_reach_the_same_length(model):
    with mock.patch.object(
        type(model), "generate", autospec=True, side_effect=type(model).generate
    ) as spy:
        mk.resample(model, "Mary", REPLY, outcome="contains:Rome", samples=2)
    (_, requests, _), until = spy.call_args.args, spy.call_args.kwargs["until"]
    ends = {
        len(r.tokens) + next(n for n in range(99) if until(row, [0] * n))
        for row, r in enumerate(requests)
    }
    assert ends == {len(model.tokenizer(f"Mary{REPLY}").input_ids) + 32}


@pytest.mark.parametrize("echoes", [False, True])
def test_the_sentence_that_settles_it_is_found_and_clear_rates_stop_early(echoes):
    with served(lambda begun: float("dog" in begun), echoes=echoes):
        found = resampled()
    assert found.turning_points["text"].tolist() == ["The dog ran."]
    assert found.table["samples"].tolist() == [8, 32, 32, 8]
    assert found.replies["response"].iloc[-1] == f"{REPLY.strip()} Rome."


def test_a_flat_rate_seldom_has_a_turning_point_though_sampling_stops_early():
    rate = 0.15
    with served(lambda _: rate):
        found = [resampled(seed=seed).table for seed in range(40)]
    assert sum((table["p"] <= 0.05).any() for table in found) <= 2
    assert np.mean([(t["low"] <= rate) & (rate <= t["high"]) for t in found]) > 0.9


def test_a_server_that_begins_a_new_reply_is_refused():
    with (
        served(lambda _: 0.5, continues=False),
        pytest.raises(mk.MechkitError, match="does not continue"),
    ):
        resampled()


def test_the_command(cli, model_folder):
    flags = (
        "--outcome",
        "contains:dog",
        "--samples",
        2,
        "--max-new-tokens",
        2,
        "--model",
        model_folder,
    )
    ran = cli("resample", "Mary", "--response", REPLY, *flags)
    assert not ran.code and "8 continuations" in ran.out and "cuts continuations off" in ran.out
