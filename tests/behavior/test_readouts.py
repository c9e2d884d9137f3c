"""The user's metric, chosen logits, the loss, several wrong answers and whole sentences."""

import numpy as np
import pytest
import torch

import mechkit as mk

TEXTS = ["The cat sat on the mat", "When John and Mary went to the shop", "the dog ran home"]


def forward(model, text, *, lead=(), labelled=False):
    ids = torch.tensor([[*lead, *model.tokenizer.encode(text)]], device=model.device)
    with torch.no_grad():
        return model.network(ids, labels=ids if labelled else None), ids[0]


def entropy(log_probs, row):
    return -(log_probs.exp() * log_probs).sum() + len(row["prompt"])


def test_a_metric_logits_and_the_loss_need_no_answers(model, tmp_path):
    scores = mk.score(model, TEXTS, metric=[entropy, "loss"], logits=[" cat", 7])
    (cat,) = model.tokenizer.encode(" cat")
    for text, row in zip(TEXTS, scores.table.to_dict("records"), strict=True):
        output, _ = forward(model, text, labelled=True)
        last = output.logits[0, -1]
        expected = [entropy(last.log_softmax(-1), row), output.loss, last[cat], last[7]]
        found = [row[name] for name in ("entropy", "loss", "logit ' cat'", "logit 7")]
        assert found == pytest.approx(list(map(float, expected)), abs=1e-4)
    assert (scores.metrics["low"] < scores.metrics["score"]).all() and len(scores.metrics) == 4
    assert "entropy" in mk.open(scores.save(tmp_path / "out")).summary()


def test_the_loss_leaves_a_prefix_out(model):
    output, ids = forward(model, "good dog:" + TEXTS[0])
    first = len(model.tokenizer.encode("good dog:"))
    expected = torch.nn.functional.cross_entropy(output.logits[0, first - 1 : -1], ids[first:])
    found = mk.score(model, TEXTS[:1], metric="loss", prefix="good dog:").table["loss"][0]
    assert found == pytest.approx(float(expected), abs=1e-4)


def test_a_metric_stands_beside_the_margin_and_sees_the_edit(model):
    items = [{"prompt": text, "answer": "cat", "wrong": "dog"} for text in TEXTS]
    cat, dog = model.tokenizer.encode(" cat dog")
    edit = mk.Zero(layer=1, head=0)
    table = mk.score(model, items, metric=lambda logs, _: logs[cat] - logs[dog], edits=edit).table
    assert list(table["lambda"]) == pytest.approx(list(table["margin"]), abs=1e-4)


@pytest.mark.parametrize("rule", ["mean", "sum"])
def test_the_margin_is_over_the_best_of_several_wrong_answers(model, rule):
    wrongs = [["dog", "good mat", "bad"], ["yes"], ["no", "the bag"]]
    items = [{"prompt": t, "answer": "cat", "wrong": w} for t, w in zip(TEXTS, wrongs, strict=True)]
    expected = [
        mk.score(model, [item | {"wrong": own} for own in item["wrong"]], rule=rule)
        .table["margin"]
        .min()
        for item in items
    ]
    assert list(mk.score(model, items, rule=rule).table["margin"]) == pytest.approx(
        expected, abs=1e-4
    )
    columns = [{"prompt": TEXTS[2], "answer": "cat", "b": "no", "c": "the bag"}]
    for wrong in ("b,c", ["b", "c"]):
        found = mk.score(model, columns, wrong=wrong, rule=rule).table["margin"][0]
        assert found == pytest.approx(expected[2], abs=1e-4)
    with pytest.raises(mk.MechkitError, match="one wrong one"):
        mk.steer(model, items, mk.Zero(layer=0))


def test_whole_sentences_are_scored_from_their_first_token(model, model_folder, cli, tmp_path):
    def total(text):
        output, ids = forward(model, text, lead=[model.tokenizer.bos_token_id], labelled=True)
        return -float(output.loss) * (len(ids) - 1)

    pairs = {"good": TEXTS, "bad": np.roll(TEXTS, 1).tolist()}
    scores = mk.score(model, pairs, text="", answer="good", wrong="bad", rule="sum")
    expected = [total(good) - total(bad) for good, bad in zip(*pairs.values(), strict=True)]
    assert list(scores.table["margin"]) == pytest.approx(expected, abs=1e-3)
    assert scores.metrics["high"].notna().all()
    scores.table[["good", "bad"]].to_csv(tmp_path / "pairs.csv", index=False)
    flags = ["--model", model_folder, "--answer", "good", "--wrong", "bad", "--rule", "sum"]
    assert cli("score", tmp_path / "pairs.csv", *flags, "--text", "").out.endswith(
        scores.summary().partition("\n")[2] + "\n"
    )


@pytest.mark.parametrize(
    ("items", "options", "words"),
    [
        (TEXTS, {"metric": lambda logs, row: logs}, "one finite number"),
        (TEXTS, {"metric": "los"}, 'Did you mean "loss"'),
        (TEXTS, {"metric": "loss", "chat": True}, "plain text"),
        (["The"], {"metric": "loss"}, "no token that follows"),
        (TEXTS, {"logits": "the cat"}, "not one token"),
        ([{"answer": "a", "wrong": "b"}], {}, 'give text=""'),
    ],
)
def test_what_cannot_be_read_is_named(model, items, options, words):
    with pytest.raises(mk.MechkitError, match=words):
        mk.score(model, items, **options)
