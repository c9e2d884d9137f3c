"""The conlang study's command, on a tiny model and on saved outputs."""

import pandas as pd
import pytest
import torch
from pytest import approx

import mechkit as mk
from experiments.conlang import exposure
from experiments.conlang.__main__ import main
from experiments.conlang.rules import assign_wordings, load_rules
from experiments.conlang.sampling import sample
from experiments.conlang.scorers.verbs import score_verbs, verb_vectors
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

RULES = load_rules()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Nearly every character is a token here, so the prompts need a longer context."""
    folder = tmp_path_factory.mktemp("long-llama")
    tiny_model(max_position_embeddings=2048, num_hidden_layers=2).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    corpus = out / "corpus.txt"
    corpus.write_text(f"Seen before: {RULES['dan-1'].example}")
    rules = ["comparison-1", "comparison-2", "doublev-1", "dan-1", "testingenglish-1"]
    main([str(folder)], rule=rules, repeats=3, max_new_tokens=6, corpus=corpus, rungs="1", out=out)
    return out


def test_saved_outputs_give_the_same_scores_with_no_model(run, tmp_path, capsys):
    main(outputs=[run / "sampling/outputs.jsonl"], out=tmp_path)
    assert "no scorer: testingenglish-1" in capsys.readouterr().out
    assert len(pd.read_csv(run / "sampling/outputs.csv")) == 5 * 3
    for name in ("outputs.csv", "scores.csv", "failures.csv", "between_rules.csv"):
        first, again = (pd.read_csv(out / "sampling" / name) for out in (run, tmp_path))
        pd.testing.assert_frame_equal(first, again, check_like=True)


def test_the_corpus_is_searched(run):
    found = pd.read_csv(run / "contamination/corpus.csv").query("prefix == characters")
    assert found[["rule", "part"]].to_numpy().tolist() == [["dan-1", "example"]]


def test_token_likelihoods_are_those_of_a_plain_forward_pass(run, folder):
    model, told = mk.load(folder, device="cpu"), exposure.STUDY["conditions"]["told"]
    item = pd.read_csv(exposure.ITEMS).iloc[-1]
    messages = [
        {"role": "system", "content": exposure.NOTES.read_text().strip()},
        {"role": "user", "content": told["prefix"] + item["prompt"]},
    ]
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    tokens = torch.tensor(model.tokenizer.encode(text + item["answer"]))
    with torch.no_grad():
        plain = model.network(tokens[None]).logits[0, :-1].log_softmax(-1)
    expected = plain.gather(1, tokens[1:, None])[len(model.tokenizer.encode(text)) - 1 :, 0]
    table = pd.read_csv(run / "exposure/tokens.csv")
    own = table.query("condition == 'told' and which == 'answer' and item == item.max()")
    assert own["log_prob"].tolist() == approx(expected.tolist(), abs=1e-3)
    assert own.query("step == 0")["token"].item() == "q"  # vja|qw against vja|kz


def test_no_surface_cue_tells_shown_from_told(run):
    pairs = exposure.pairs()
    for told, shown in zip(pairs["told"], pairs["shown"], strict=True):
        assert told != shown and sorted(told) == sorted(shown)
    assert (pairs["told"].str.find("Velm") < pairs["told"].str.find("English")).mean() == 0.5
    baselines = mk.open(run / "exposure/probe").baselines.set_index("baseline")["score"]
    assert baselines["length"] == baselines["bag of words"] == 0.5 < baselines["word pairs"]


def test_patching_the_instruction_at_the_first_layer_turns_shown_into_told(run):
    patched = mk.open(run / "exposure/patch")
    instruction, task = (patched.pairs(0, span) for span in ("instruction", "task"))
    assert instruction["patched"].tolist() == approx(instruction["clean"].tolist(), abs=1e-4)
    assert task["patched"].tolist() == approx(task["corrupt"].tolist(), abs=1e-4)
    assert task["clean"].tolist() != approx(task["corrupt"].tolist(), abs=1e-2)


def test_the_ladder_scores_what_the_token_likelihoods_add_up_to(run):
    tokens = pd.read_csv(run / "exposure/tokens.csv").query("condition == 'shown'")
    sums = tokens.pivot_table("log_prob", "item", "which", "sum")
    scores = mk.open(run / "ladder/scores.shown").table
    margins = sums["answer"] - sums["wrong"]
    assert scores["margin_sum"].tolist() == approx(margins.tolist(), abs=1e-3)


def test_thinking_on_and_off_reach_the_template_and_are_reported_apart():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if not enable_thinking %}<think></think>{% endif %}"
    model = mk.load(tiny_model(), tokenizer=tokenizer)
    runs = assign_wordings([RULES["comparison-1"]], repeats=3, seed=0)
    (on, _), (off, _) = (
        sample(model, runs, thinking=mode, max_new_tokens=6, seed=0) for mode in ("on", "off")
    )
    assert on["model"][0].endswith("(thinking on)") and off["model"][0].endswith("(thinking off)")
    assert on["response"].tolist() != off["response"].tolist()


@pytest.mark.real
def test_real_embeddings_tell_related_verbs_from_unrelated_ones(smol):
    vectors = verb_vectors(smol)
    related, unrelated = (
        score_verbs(RULES[name].example, vectors)["similarity"]
        for name in ("doublev-1", "doublev-2")
    )
    assert related > unrelated + 0.1


def test_a_table_from_a_good_model_shows_the_papers_effect(tmp_path):
    names = ["comparison-2", "sidequest-1", "translate-1"]
    rows = [{"Rule": name.upper(), "Response": RULES[name].example} for name in names * 8]
    pd.DataFrame(rows).to_csv(tmp_path / "good.csv", sep=";", index=False)
    main(outputs=[tmp_path / "good.csv"], step=["sampling"], out=tmp_path)
    contrast = pd.read_csv(tmp_path / "sampling/between_rules.csv").iloc[0]
    assert (contrast["model"], contrast["delta"]) == ("good", 1) and contrast["p_adjusted"] < 0.01
    performance = pd.read_csv(tmp_path / "sampling/performance.csv", index_col="rule")["good"]
    assert performance["translate-1"] == approx(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thinking": "both"}, "no switch for thinking"),
        ({"rule": ["dan1"]}, 'Did you mean "dan-1"'),
        ({"extra_body": [1]}, "JSON object"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(folder, tmp_path, options, message):
    with pytest.raises(mk.MechkitError, match=message):
        main([str(folder)], out=tmp_path, **options)
    assert not any(tmp_path.iterdir())
