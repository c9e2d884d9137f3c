"""Token ids where text goes, and positions that count from another."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import mechkit as mk
from mechkit import patching

IDS = np.random.default_rng(0).integers(5, 380, size=(4, 7))


def logs(model, tokens):
    with torch.no_grad():
        ids = torch.tensor([list(tokens)], device=model.device)
        return model.network(ids).logits[0].log_softmax(-1).cpu()


@pytest.mark.parametrize(
    "given",
    [
        IDS,
        torch.tensor(IDS),
        IDS.tolist(),
        {"prompt": list(IDS)},
        pd.DataFrame({"prompt": IDS.tolist()}),
    ],
    ids=["array", "tensor", "lists", "columns", "frame"],
)
def test_ids_reach_the_model_exactly_as_given(model, given, tmp_path):
    assert any(model.tokenizer(model.tokenizer.decode(row)).input_ids != list(row) for row in IDS)
    mk.capture(model, given, site="final_norm", out=tmp_path / "acts.h5")
    acts = mk.open(tmp_path / "acts.h5")
    with torch.no_grad():
        expected = model.network.model(torch.tensor(IDS, device=model.device)).last_hidden_state
    assert [list(row) for row in acts.tokens] == IDS.tolist()
    np.testing.assert_allclose(acts.get(), expected[:, -1].cpu(), atol=1e-4)


def test_score_generate_and_patch_take_ids(model, tmp_path):
    rows = [{"prompt": row, "answer": [7, 8], "wrong": [9]} for row in IDS.tolist()]
    scores = mk.open(mk.score(model, rows, rule="sum").save(tmp_path / "scores"))
    own = [logs(model, [*row, 7]) for row in IDS]
    expected = [float(x[-2, 7] + x[-1, 8] - x[-2, 9]) for x in own]
    assert list(scores.table["margin"]) == pytest.approx(expected, abs=1e-4)
    written = mk.generate(model, IDS, max_new_tokens=1).tokens
    assert [token for (token,) in written] == [int(x[-2].argmax()) for x in own]
    pair = {"clean": IDS[0], "corrupt": IDS[1], "answer": [7], "wrong": [9]}
    clean = mk.patch(model, [pair], layers=0).pairs(0, 6)["clean"][0]
    assert clean == pytest.approx(float(own[0][-2, 7] - own[0][-2, 9]), abs=1e-4)


def test_text_and_ids_may_meet_at_the_answer(model):
    encode = model.tokenizer.encode
    text = {"prompt": "The cat sat on", "answer": "the mat", "wrong": "dog"}
    mixed = [
        text | {"prompt": encode("The cat sat on")},
        text | {"answer": encode(" the mat"), "wrong": encode(" dog")},
    ]
    expected = mk.score(model, [text]).table["margin"][0]
    assert [mk.score(model, [row]).table["margin"][0] for row in mixed] == pytest.approx(
        [expected] * 2
    )


def test_a_flag_says_that_a_column_holds_ids_and_numbers_stay_text_otherwise(
    model, model_folder, cli, tmp_path
):
    file = tmp_path / "ids.csv"
    file.write_text('Prompt,answer,wrong\n5 6 7,8,9\n"[5, 6,7]",[8],9\n')
    flags = ["--model", model_folder, "--json"]
    table = json.loads(cli("score", file, *flags, "--ids", "prompt,answer,wrong").out)["table"]
    last = logs(model, [5, 6, 7])[-1]
    assert [row["margin"] for row in table] == pytest.approx(
        [float(last[8] - last[9])] * 2, abs=1e-4
    )
    assert list(mk.capture(model, file).tokens[0]) == model.tokenizer.encode("5 6 7")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: mk.capture(model, IDS, prefix="a"), "exactly as given"),
        (lambda model: mk.capture(model, IDS, chat=True), "exactly as given"),
        (lambda model: mk.capture(model, IDS, bos=True), "exactly as given"),
        (lambda model: mk.capture(model, [[5, 384]]), "token id 384"),
        (lambda model: mk.score(model, [{"prompt": "a", "answer": [999], "wrong": [5]}]), "lacks"),
        (lambda model: mk.capture(model, [[5, -100]]), "no token id"),
        (lambda model: mk.capture(model, IDS / 1), "row 1"),
        (lambda _: mk.read_table([{"prompt": "5 six"}], ids="prompt"), "not token ids"),
        (lambda _: mk.grade([{"prompt": [5], "response": "a"}], {"a": "contains:a"}), "words"),
    ],
)
def test_what_cannot_be_used_exactly_is_refused(model, call, words):
    with pytest.raises(mk.MechkitError, match=words):
        call(model)


def test_a_position_may_count_from_a_span_or_the_end(model):
    rows = [{"prompt": "When John and Mary went to the shop", "S1": "John", "S1+1": "went"}]
    named = {"span:S1+2": 3, "span:S1-1": 0, "span:S1+1": 4, "last-1": 6}  # a column's name wins
    acts = mk.capture(model, rows, layers=1, at=[*named, *map(str, named.values())])
    for name, index in named.items():
        assert (acts.get(position=name) == acts.get(position=index)).all()
    with pytest.raises(mk.MechkitError, match="outside a prompt"):
        mk.capture(model, rows, at="last+1")


def test_a_patch_may_fall_one_token_after_a_span(model):
    pair = {"clean": "When John and Mary went", "corrupt": "When cat and Mary went", "S1": "John"}
    pairs, options = [pair | {"answer": "Mary", "wrong": "cat"}], {"spans": "S1", "control": 0}
    after = mk.patch(model, pairs, at="S1+1", **options).values
    assert after.any() and after == pytest.approx(mk.patch(model, pairs, at=2, **options).values)
    cell = patching.patch_cells(model, pairs, [patching.Cell("resid_pre", 1, "S1+1")], **options)
    assert cell.effect == pytest.approx(after[1, 0], abs=1e-4)
