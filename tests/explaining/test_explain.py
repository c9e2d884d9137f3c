"""`mk.explain`, against plain forward passes of prompts that are edited by hand."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import mechkit as mk
from mechkit.explaining.context import Context, sentences
from tests.inspection.test_pages import opened
from tests.tiny import tiny_model, tiny_tokenizer

PARTS = ["The cat sat on the mat.", "John gave the bag to Mary.", "Is it true?"]
PROMPT, REPLY = " ".join(PARTS), " yes the dog ran"
CALLING = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.description }}{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def log_probs(model, prompt, reply):
    """Of each token of the reply."""
    if not isinstance(prompt, str):
        prompt = model.tokenizer.apply_chat_template(
            prompt, tokenize=False, add_generation_prompt=True
        )
    before, after = (model.tokenizer(text).input_ids for text in (prompt, reply))
    with torch.no_grad():
        logits = model.network(torch.tensor([before + after], device=model.device)).logits[0]
    return logits.log_softmax(-1)[len(before) - 1 :][range(len(after)), after].cpu().numpy()


@pytest.fixture(scope="module")
def agent():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CALLING
    return mk.load(tiny_model(max_position_embeddings=512), tokenizer=tokenizer)


def chat(path="the shop", result="John gave the bag. The dog ran."):
    call = {"type": "function", "function": {"name": "go", "arguments": {"path": path, "n": 2}}}
    return [
        {"role": "user", "content": "Is it true?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]


def test_effects_equal_plain_passes_and_a_filler_keeps_the_length(any_model):
    table = mk.explain(any_model, PROMPT, REPLY, about="the dog").table
    whole, count = (
        log_probs(any_model, PROMPT, REPLY)[1:3].sum(),
        len(any_model.tokenizer(PROMPT).input_ids),
    )
    empty = log_probs(any_model, "\n", " yes the dog ran")[1:3].sum()
    assert table["text"].tolist() == PARTS
    for row in table.itertuples():
        removed = " ".join(part for part in PARTS if part != row.text)
        filled = PROMPT[: row.start] + row.filler_text + PROMPT[row.end :]
        assert len(any_model.tokenizer(filled).input_ids) == count
        plain = [
            log_probs(any_model, text, REPLY)[1:3].sum() for text in (removed, filled, row.text)
        ]
        assert [row.effect, row.filler, row.alone] == approx(
            [whole - plain[0], whole - plain[1], plain[2] - empty], abs=1e-3
        )


def test_a_calls_arguments_and_its_result_are_spans(agent):
    table = mk.explain(agent, chat(), "yes").table.set_index("text")
    assert list(table.index) == [
        "Is it true?",
        "the shop",
        "2",
        "John gave the bag.",
        "The dog ran.",
    ]
    whole = log_probs(agent, chat(), "yes").sum()
    for text, without in {
        "the shop": chat(path=""),
        "The dog ran.": chat(result="John gave the bag."),
    }.items():
        assert table["effect"][text] == approx(
            whole - log_probs(agent, without, "yes").sum(), abs=1e-3
        )
    by_message = mk.explain(agent, chat(), "yes", by="message").table
    assert by_message["role"].tolist() == ["user", "assistant", "tool"]
    assert by_message["effect"][2] == approx(
        whole - log_probs(agent, chat(result=""), "yes").sum(), abs=1e-3
    )


def test_the_reply_is_the_last_message_or_the_models_own(agent):
    said = mk.explain(agent, [*chat(), {"role": "assistant", "content": "yes"}])
    assert said.table["effect"].tolist() == approx(
        mk.explain(agent, chat(), "yes").table["effect"].tolist(), abs=1e-4
    )
    assert mk.explain(agent, chat()[:2], about="shop").response == 'go{"path": "the shop", "n": 2}'
    written = mk.generate(agent, [PROMPT], max_new_tokens=4).tokens[0]
    assert tuple(mk.explain(agent, PROMPT, max_new_tokens=4).tokens[-4:]) == written


def test_a_system_prompt_is_context_and_a_prefix_is_not(model):
    found = mk.explain(model, "Is it true?", "yes", system="The cat sat.", prefix="hot: cold ")
    assert found.table[["role", "text"]].values.tolist() == [
        ["system", "The cat sat."],
        ["user", "Is it true?"],
    ]


def test_words_and_named_spans(model):
    assert mk.explain(model, PROMPT, REPLY, by="word").table["text"].tolist() == PROMPT.split()
    table = mk.explain(model, PROMPT, REPLY, spans=["the", "to Mary"]).table
    assert table["text"].tolist() == ["the", "the", "to Mary"]
    without = log_probs(model, PROMPT, REPLY) - log_probs(
        model, PROMPT.replace("the bag", "bag"), REPLY
    )
    assert table["effect"][1] == approx(without.sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Dr. J. Smith paid $3.50. He left! Why?",
            ["Dr. J. Smith paid $3.50.", "He left!", "Why?"],
        ),
        (
            '1. Go "home." Then rest\n\n2. Eat, e.g. Rice',
            ['1. Go "home."', "Then rest", "2. Eat, e.g. Rice"],
        ),
        ("猫が寝た。犬が走った。", ["猫が寝た。", "犬が走った。"]),
        ("it is late. we should go. see a.txt", ["it is late.", "we should go.", "see a.txt"]),
    ],
)
def test_sentences(text, expected):
    assert [text[start:end] for start, end in sentences(text)] == expected


@given(
    st.text("Aa .!\n猫。", max_size=30), st.sampled_from(["sentence", "word", "message"]), st.data()
)
def test_removing_spans_leaves_exactly_the_others(text, by, data):
    context = Context(text)
    spans = context.spans(by)
    gone = [span for span in spans if data.draw(st.booleans())]
    kept = "".join(context.text(span) for span in spans if span not in gone)
    assert "".join(context.rewritten(dict.fromkeys(gone, "")).split()) == "".join(kept.split())
    assert context.rewritten({span: context.text(span) for span in spans}) == text


def test_a_pair_goes_to_patch_with_the_fillers_own_gap(model, tmp_path):
    found = mk.open(mk.explain(model, PROMPT, REPLY, about="dog").save(tmp_path / "saved"))
    pair = found.pair("the bag")
    clean, corrupt, answer = (
        model.tokenizer.decode(pair.table[c][0]) for c in ("clean", "corrupt", "answer")
    )
    assert (clean, answer) == (f"{PROMPT} yes the", " dog")
    assert corrupt == clean.replace(PARTS[1], found.table["filler_text"][1])
    raw = mk.patch(model, pair, layers=0, metric="log_probability").raw
    assert raw.clean["log_probability"] - raw.corrupt["log_probability"] == approx(
        found.table["filler"][1], abs=1e-3
    )


def test_irrelevant_context_is_seldom_marked(model):
    """A random model is moved by any text, and by none more than by the fillers."""
    words, marked = PROMPT.replace(".", "").replace("?", "").lower().split(), []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        drawn = [
            " ".join(rng.choice(words, rng.integers(2, 7))).capitalize() + "." for _ in range(28)
        ]
        prompt = " ".join(drawn[:8]) + " Answer:"
        found = mk.explain(
            model, prompt, " yes", spans=drawn[:8], filler=" ".join(drawn[8:]), seed=seed
        )
        marked.append(len(found.sources) > 0)
    assert sum(marked) <= 2


@pytest.mark.real
@pytest.mark.parametrize("copies", [1, 2])
def test_a_planted_fact_is_found_and_so_are_both_of_two_copies(gpt2, copies):
    fact, rest = (
        "The cat is called Zorblax.",
        ["It rained.", "Tom came by.", "We had tea.", "It got late."],
    )
    context = [rest[0], fact, rest[1], rest[2], *[fact] * (copies - 1), rest[3]]
    found = mk.explain(gpt2, " ".join(context) + " We fed the cat,", " Zorblax", spans=context)
    assert found.sources["text"].tolist() == [fact] * copies
    assert found.sources["redundant"].tolist() == [copies > 1] * copies
    assert "Zorblax" not in gpt2.tokenizer.decode(found.pair().table["corrupt"][0][:-1])


def test_an_inspect_log_gives_what_its_messages_do(agent, tmp_path, cli):
    from inspect_ai import log
    from inspect_ai import model as inspect
    from inspect_ai.tool import ToolCall

    messages = [
        inspect.ChatMessageUser(content=[inspect.ContentText(text="Is it true?")]),
        inspect.ChatMessageAssistant(
            content="", tool_calls=[ToolCall("a", "go", {"path": "the shop", "n": 2})]
        ),
        inspect.ChatMessageTool(
            content="John gave the bag. The dog ran.", tool_call_id="a", function="go"
        ),
        inspect.ChatMessageAssistant(content="yes"),
    ]
    samples = [
        log.EvalSample(id=n, epoch=1, input="", target="", messages=messages[n - 1 :])
        for n in (1, 2)
    ]
    spec = log.EvalSpec(
        created="2026-01-01T00:00:00+00:00",
        task="t",
        dataset=log.EvalDataset(),
        model="m",
        config=log.EvalConfig(),
    )
    expected = mk.explain(agent, chat(), "yes").table["effect"].tolist()
    assert mk.explain(agent, samples[0]).table["effect"].tolist() == approx(expected, abs=1e-4)
    for file in (tmp_path / "run.eval", tmp_path / "run.json"):
        log.write_eval_log(log.EvalLog(eval=spec, samples=samples, status="success"), str(file))
        assert mk.explain(agent, str(file), sample="1").table["effect"].tolist() == approx(
            expected, abs=1e-4
        )
        with pytest.raises(mk.MechkitError, match=r"Say which sample.*1, 2"):
            mk.explain(agent, file)


def test_the_command_reads_a_file_of_messages(cli, model, model_folder, tmp_path):
    messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "yes no"}]
    (file := tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
    assert not cli(
        "explain", file, "--about", "no", "--model", model_folder, "--out", tmp_path / "o"
    ).code
    expected = mk.explain(model, messages, about="no").table["effect"].tolist()
    assert mk.open(tmp_path / "o").table["effect"].tolist() == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (PROMPT, {"about": "zebra"}, "not in the reply"),
        (PROMPT, {"spans": ["zebra"]}, "not in the prompt"),
        (PROMPT, {"spans": ["the bag", "bag to"]}, "overlap"),
        (PROMPT, {"by": "words"}, 'Did you mean "word"'),
        (PROMPT, {"filler": "One. Two."}, "10 or more"),
        ("", {}, "empty"),
        ([PROMPT, PROMPT], {}, "must be text"),
        ("missing.json", {}, "no such file"),
    ],
)
def test_bad_input_is_refused(model, prompt, options, message):
    with pytest.raises(mk.MechkitError, match=message):
        mk.explain(model, prompt, REPLY, **options)


def test_the_page_gives_the_sources_of_the_part_that_is_chosen(browser, model, tmp_path):
    prompt = f"{PROMPT} <b>x</b></script> $5 猫"
    page = opened(browser, mk.explain(model, prompt, REPLY).export(tmp_path / "e.html"))
    assert page.inner_text(".part div") == prompt
    page.locator(".reply span").nth(1).click()
    page.locator(".reply").press("Shift+ArrowRight")
    asked = mk.explain(model, prompt, REPLY, about="the dog")
    assert page.locator(".reply .chosen").all_inner_texts() == [" the", " dog"]
    assert f"{asked.threshold:.2f} nats" in page.inner_text(".status")
    shown = {tuple(row.split("\t")[:3]) for row in page.locator("tbody tr").all_inner_texts()}
    assert shown == {
        (r.text, f"{r.effect:.2f}", f"{r.filler:.2f}") for r in asked.table.itertuples()
    }
