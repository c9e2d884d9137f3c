"""`mk.dose_response`, and a prompt as an edit's rival."""

import numpy as np
import pytest
from pytest import approx

import mechkit as mk
from mechkit.steering.baseline import PromptBaseline
from tests.exporting.edited import EVERYWHERE, direction
from tests.inspection.test_pages import opened
from tests.ladder.conftest import tiny_items

ITEMS = tiny_items(12)
PROMPTS = ITEMS[["prompt", "group"]]
SHORT = {"max_new_tokens": 4}


def even(reply, row):
    return len(set(reply)) % 2 == 0


@pytest.fixture(scope="module")
def found(model):
    return mk.dose_response(
        model,
        PROMPTS,
        direction(),
        outcome=even,
        strengths=[-1, 0.01, 1],
        placebos=2,
        baseline="hot: cold ",
        **SHORT,
    )


def test_each_dose_gives_the_replies_of_generate(model, found):
    assert found.table["strength"].tolist() == [-1, 0, 0.01, 1]
    for row in found.table.itertuples():
        edit = mk.Add(direction(), row.strength, **EVERYWHERE)
        written = mk.generate(model, PROMPTS, edits=edit, **SHORT).table["response"]
        assert found.replies.query(f"strength == {row.strength}")["response"].tolist() == list(
            written
        )
        assert row.raw_score == approx(np.mean([even(reply.strip(), None) for reply in written]))
        assert row.low <= row.score <= row.high


def test_the_baseline_is_the_unedited_model_under_the_prompt(model, found):
    asked = mk.generate(model, PROMPTS, prefix="hot: cold ", **SHORT)
    assert found.baseline.prompt.value == approx(
        mk.grade(asked, {"even": even}).table["even"].mean()
    )


def test_the_strongest_dose_is_below_the_first_that_ruins(found):
    def strongest(fluent):
        table = found.table.assign(strength=[0, 1, 2, 3], fluent=fluent)
        return mk.DoseResponse(
            table=table, manifest={}, edit=found.edit, replies=found.replies
        ).strongest

    assert [strongest(f) for f in ([1, 1, 0.5, 1], [1, 0.8, 1, 1], [1, 1, 1, 0.9])] == [1, 0, 3]


def test_it_is_saved_whole_and_its_edit_is_judged_on_other_prompts(model, found, tmp_path):
    again = mk.open(found.save(tmp_path / "doses"))
    assert again.summary() == found.summary()
    judged = mk.steer(model, ITEMS, again.edits(1))
    assert (
        judged.verdict.status == "not_testable" and "fitted on every one" in judged.verdict.reason
    )


def test_collapsed_text_is_no_success(gpt2):
    good, bad = (mk.capture(gpt2, [f"It was {w}"], layers=6) for w in ("great", "awful"))
    prompts = ["The film is", "My day was", "I think that", "We went to"]
    found = mk.dose_response(
        gpt2,
        prompts,
        mk.direction(good, bad),
        outcome=lambda reply, row: len(set(reply.split())) < 3,
        strengths=[0.05, 50],
        placebos=0,
        max_new_tokens=10,
    )
    worst = found.table.iloc[-1]
    assert (worst["fluent"], worst["raw_score"], worst["score"], found.strongest) == (0, 1, 0, 0.05)


def test_the_page_shows_replies_at_phone_width(browser, found, tmp_path):
    page = opened(browser, found.export(tmp_path / "doses.html"), width=360)
    assert page.locator("table").first.locator("tr").count() == 5


def test_steer_scores_the_prompt_on_the_rows_that_it_judges(model):
    outcome = mk.steer(model, ITEMS, direction(), strength=1, baseline="hot: cold ")
    asked = mk.score(model, ITEMS, prefix="hot: cold ")
    assert outcome.baseline.prompt.value == approx((asked.table["margin"] > 0).mean())
    assert outcome.baseline.edit.value == approx((outcome.table["margin_after"] > 0).mean())
    assert outcome.baseline.reason in outcome.summary()


def test_an_edit_no_better_than_the_prompt_seldom_beats_it():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(20), 4)

    def beats(gain):
        prompted, edited = np.repeat(random.random((2, 20)), 4, axis=1) < [[0.4], [0.4 + gain]]
        return (
            PromptBaseline.of(prompted, edited, 0 * edited, groups, 0).verdict.status == "supported"
        )

    assert (
        np.mean([beats(0) for _ in range(100)])
        <= 0.05
        < 0.7
        <= np.mean([beats(0.55) for _ in range(20)])
    )


def test_doing_nothing_does_not_beat_a_harmful_prompt(model):
    usual = set(mk.generate(model, PROMPTS, **SHORT).table["response"].str.strip())
    settings = {"outcome": lambda reply, row: reply.strip() in usual, "baseline": "zzz qq", **SHORT}
    idle = mk.dose_response(model, PROMPTS, direction(), strengths=[1e-6], placebos=0, **settings)
    assert idle.baseline.p_better <= 0.05 and idle.baseline.verdict.status != "supported"
    assert not mk.steer(model, PROMPTS, direction(), strength=1e-6, **settings).baseline.supported


def test_a_dose_of_a_scaled_head_exports_and_remembers_its_prompts(model, tmp_path):
    off = mk.Zero(layer=1, head=0, on="both")
    edits = mk.dose_response(
        model, PROMPTS, off, outcome=even, strengths=[0.5], placebos=0, **SHORT
    ).edits(0.5)
    assert (
        mk.load_edits(mk.export_edits(model, edits, tmp_path / "e.safetensors"), model)[0].factor
        == 0.5
    )
    assert mk.steer(model, ITEMS, edits).verdict.status == "not_testable"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"edit": mk.Replace(direction())}, "no more or less"),
        ({"strengths": [0]}, "other than 0"),
        ({"baseline": " "}, "baseline is a text"),
        ({"baseline": {"system": "Be kind"}}, "chat=True"),
    ],
)
def test_bad_input(model, given, cause):
    with pytest.raises(mk.MechkitError, match=cause):
        mk.dose_response(model, PROMPTS, **{"edit": direction(), "outcome": even, **given})


def test_from_the_shell(cli, model_folder, tmp_path):
    PROMPTS.to_csv(tmp_path / "p.csv", index=False)
    direction().save(tmp_path / "d")
    given = ["--model", model_folder, "--direction", tmp_path / "d", "--outcome", "contains:a"]
    run = cli(
        "dose-response", tmp_path / "p.csv", *given, "--max-new-tokens", 3, "--out", tmp_path / "r"
    )
    assert "strongest dose" in run.out, run.err
    assert not cli(
        "export-edits", tmp_path / "r", tmp_path / "v.gguf", "--strength", 2, *given[:2]
    ).code
    (edit,) = mk.load_edits(tmp_path / "v.gguf", model_folder)
    assert np.allclose(edit.direction.vector, 2 * direction().vector)
