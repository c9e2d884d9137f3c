"""What a trait's direction needs: replies, every layer, spans, bounds, a monitor, stop strings."""

import numpy as np
import pytest
import torch

import mechkit as mk
from tests.exporting.edited import EVERYWHERE, TEXT, direction, hooked_log_probs, plain_log_probs
from tests.tiny import CORPUS, tiny_model

TEXTS = [f"The {word} sat on" for word in sorted(set(CORPUS.split()))]


def test_a_direction_from_replies_falls_on_every_token(model):
    one, other = (
        mk.capture(
            model, [{"prompt": "The", "reply": r}], response="reply", at="response_mean", layers=1
        )
        for r in (" cat sat", " dog ran")
    )
    found = mk.direction(one, other)
    ours, meant = (
        hooked_log_probs(model, mk.Add(found, on="both", **at)) for at in ({}, {"at": "all"})
    )
    assert torch.equal(ours, meant)


def test_each_layer_gets_its_own_vector(model, tmp_path):
    one, other = (mk.capture(model, [text], layers="all") for text in TEXTS[:2])
    found, network = (
        mk.open(mk.direction(one, other, layer="all").save(tmp_path / "d")),
        tiny_model(),
    )
    for layer in (0, 2):
        vector = torch.tensor(one.get(layer=layer)[0] - other.get(layer=layer)[0])
        network.model.layers[layer].register_forward_hook(lambda _, __, x, v=vector: x + v)
    edit = mk.Add(found, layers=[0, 2], **EVERYWHERE)
    assert torch.allclose(
        hooked_log_probs(model, edit), plain_log_probs(network, model.tokenizer), atol=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_several_directions_lose_their_whole_span(model, seed):
    vectors = np.random.default_rng(seed).normal(size=(2, 32)) + 1
    given = [mk.Direction.of(v, layer=1) for v in (*vectors, vectors.sum(0))]
    before, after = (
        mk.capture(model, TEXTS, layers=1, edits=e).get() for e in ((), mk.ProjectOut(given))
    )
    assert np.allclose(after, before - before @ np.linalg.pinv(vectors) @ vectors, atol=1e-4)


@pytest.mark.parametrize("sides", [("low",), ("high",), ("low", "high")])
def test_a_clamp_moves_only_what_lies_beyond_its_bounds(model, sides):
    before, unit = mk.capture(model, TEXTS, layers=1).get(), direction().unit
    ends = dict(zip(("low", "high"), np.quantile(before @ unit, [0.3, 0.7]), strict=True))
    bounds = {side: ends[side] for side in sides}
    after = mk.capture(model, TEXTS, layers=1, edits=mk.Clamp(direction(), **bounds)).get()
    moved = np.clip(before @ unit, bounds.get("low"), bounds.get("high")) - before @ unit
    assert np.allclose(after, before + moved[:, None] * unit, atol=1e-4)


@pytest.mark.parametrize(
    "given", [{}, {"value": 1, "low": 0}, {"low": 2, "high": 1}, {"low": np.nan}]
)
def test_a_clamp_needs_a_value_or_bounds(given):
    with pytest.raises(mk.MechkitError, match="Clamp"):
        mk.Clamp(direction(), **given)


def test_a_monitor_of_a_direction_scores_the_projection(model):
    control = [f"{a} {b}" for a in TEXTS for b in ("it", "us", "me", "him")]
    monitor = mk.monitor(direction(), model, control, false_positives=0.2)
    expected = mk.capture(model, TEXTS, layers=1).get() @ direction().unit
    assert np.allclose(monitor.apply(model, TEXTS).table["score"], expected, atol=1e-4)


def test_a_reply_ends_before_a_stop_string(model):
    whole = mk.generate(model, [TEXT], max_new_tokens=12).table["response"][0]
    stop = whole[len(whole) // 2 :][:2]
    cut = mk.generate(model, [TEXT], max_new_tokens=12, stop_strings=[stop, "never"])
    assert cut.table["response"][0] == whole[: whole.index(stop)]
