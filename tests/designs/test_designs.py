import math
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import permutation_test

import mechkit as mk
from mechkit.behavior.items import prepare
from mechkit.behavior.log_probs import Measured
from mechkit.behavior.result import Scores
from mechkit.data.sections import Sections
from mechkit.designs.contrasts import Runs
from mechkit.designs.dissect import plan
from mechkit.designs.factorial import TERMS
from tests.tiny import tiny_model, tiny_tokenizer

WORDS = ["cat", "dog", "John", "Mary", "shop", "bag", "mat", "home"]
ITEMS = pd.DataFrame(
    {
        "prompt": f"the {word} {said}",
        "answer": answer,
        "wrong": wrong,
        "group": word,
        "side": answer,
    }
    for word in WORDS
    for said, answer, wrong in (("good", "yes", "no"), ("bad", "no", "yes"))
)
PROMPTS = {"neutral": {"prefix": "hot: cold\n"}, "target": {"prefix": "Is it true?\n"}}
MARKED = "[[a]]hot: cold[[/a]]\n[[b]]big: small[[/b]]\n[[c]]Is it true?[[/c]]\n"


@pytest.fixture(scope="module")
def models(model):
    return {"base": model, "tuned": mk.load(tiny_model(seed=1), tokenizer=tiny_tokenizer())}


def planted(model, margins, table=ITEMS):
    """Runs in which the items have the margins `[run, row]`."""
    items = prepare(model, table)
    sums = np.stack([margins, np.zeros_like(margins)], axis=-1) - 9
    measured = Measured(sums, np.ones((len(table), 2)), margins > 0)
    return Runs(items, [Scores.of(items, measured[i], {}, "sum") for i in range(len(sums))], 0)


def effects(runs, metric):
    table = runs.effects(pd.DataFrame({"term": list(TERMS)}), np.array([*TERMS.values()]), "aaabb")
    return table[table["metric"] == metric].set_index("term")


def test_the_effects_are_a_regression_on_four_plain_scores(models):
    result = mk.factorial(models, ITEMS, prompts=PROMPTS)
    cells = [mk.score(m, ITEMS, **p) for m, p in product(models.values(), PROMPTS.values())]
    design = np.array([[1, w, p, w * p] for w, p in product((-0.5, 0.5), repeat=2)])
    for metric in ("D", "M", "accuracy"):
        scores = [getattr(cell, metric) for cell in cells]
        expected = [
            *np.linalg.solve(design, scores)[1:],
            scores[2] - scores[0],
            scores[1] - scores[0],
        ]
        np.testing.assert_allclose(
            result.table.query("metric == @metric")["effect"], expected, atol=1e-4
        )
    own = cells[2].metrics.set_index("metric").loc["D"]
    np.testing.assert_allclose(result.cells.loc[2, list(own.index)].tolist(), own, atol=1e-4)

    by_group = np.array([cell.by_pair["D"] for cell in cells])
    interaction = by_group[3] - by_group[2] - by_group[1] + by_group[0]
    exact = permutation_test((interaction,), np.mean, permutation_type="samples").pvalue
    assert result.table.query("metric == 'D' and term == 'interaction'")["p"].item() == exact


def test_effects_that_add_up_have_no_interaction_however_items_differ(model):
    rng = np.random.default_rng(0)
    margins = 5 * rng.normal(size=16) + np.array([0, 1, 2, 3.0])[:, None]
    table = effects(planted(model, margins), "D")
    np.testing.assert_allclose(table["effect"], [4, 2, 0, 4, 2], atol=1e-9)
    np.testing.assert_allclose(table["high"] - table["low"], 0, atol=1e-9)
    assert table["p"].tolist()[:3] == [2 / 256, 2 / 256, 1]
    assert table["p_adjusted"].tolist() == [6 / 256, 6 / 256, 1, 4 / 256, 4 / 256]


def test_copies_of_a_row_add_no_evidence(model):
    margins = np.random.default_rng(1).normal(size=(4, 16))
    rows = [*range(16), *[0, 3, 3, 8] * 5]
    once, often = planted(model, margins), planted(model, margins[:, rows], ITEMS.iloc[rows])
    for metric in ("D", "M"):
        pd.testing.assert_frame_equal(effects(once, metric), effects(often, metric))


def test_rounding_is_no_effect(model):
    runs = planted(model, np.ones((7, 16)))
    table = runs.effects(pd.DataFrame({"x": [0]}), np.array([[-1, *[1 / 6] * 6]]), [0])
    assert (table["p"].min(), table["effect"].abs().max()) == (1, 0)


def test_a_factor_that_does_not_vary_is_named(model, models):
    with pytest.raises(mk.MechkitError, match="same margins"):
        mk.factorial({"base": model, "tuned": model}, ITEMS, prompts=PROMPTS)
    with pytest.raises(mk.MechkitError, match="same tokens"):
        mk.factorial(models, ITEMS, prompts={"a": {}, "b": {"prefix": ""}})
    with pytest.raises(mk.MechkitError, match="two names"):
        mk.factorial({"base": model}, ITEMS, prompts=PROMPTS)
    with pytest.raises(mk.MechkitError, match="as a framing"):
        mk.factorial(models, ITEMS, prompts={"a": "one", "b": "two"})


@pytest.mark.parametrize(
    ("marked", "whole", "without"),
    [
        ("[[a]]A.[[/a]] [[b]]B.[[/b]]", "A. B.", ["B.", "A."]),
        ("[[a]] A[[/a]]\n[[b]] B[[/b]]\n", " A\n B\n", [" B\n", " A\n"]),
        ("Hi [[a]]A[[/a]]\n\n[[b]]B[[/b]] bye", "Hi A\n\nB bye", ["Hi\n\nB bye", "Hi A\n\nbye"]),
        ("[[a]]\nA\n[[/A]]\n\n [[ b ]] \nB\n[[/b]]\n", "A\n\nB\n", ["B\n", "A\n"]),
        ("<r>[[a]]A[[/a]][[b]]B[[/b]]</r>", "<r>AB</r>", ["<r>B</r>", "<r>A</r>"]),
    ],
)
def test_marks_and_missing_sections_leave_no_trace(marked, whole, without):
    sections = Sections.parse(marked)
    assert sections.keeping([0, 1]) == whole
    assert [sections.keeping([1]), sections.keeping([0])] == without


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("plain", "no marked sections"),
        ("[[a]]A", "never closed"),
        ("[[a]]A\n[[b]]B[[/b]][[/a]]", r"on line 2 of the prompt comes before \[\[/a\]\]"),
        ("A[[/a]]", "not open"),
        ("[[a]]A[[/a]][[A]]B[[/A]]", "second time"),
        ("[[a]]\n[[/a]]", "is empty"),
    ],
)
def test_broken_marks_are_refused(marked, message):
    with pytest.raises(mk.MechkitError, match=message):
        Sections.parse(marked)


@given(st.integers(2, 14), st.integers(1, 8), st.integers(0, 9))
def test_each_variant_is_what_its_design_says(n, samples, seed):
    words = [f"w{i}" for i in range(n)]
    sections = Sections.parse(" ".join(f"[[{word}]]{word}[[/{word}]]" for word in words))
    variants = plan(sections, "leave_out,reorder,dose,saturation", samples, seed)
    for design, name, texts in variants[1:]:
        assert 0 < len(texts) == len(set(texts)) <= samples
        for said in (text.split(" ") if text else [] for text in texts):
            if design == "leave_out":
                assert said == [word for word in words if word != name]
            elif design == "reorder":
                assert said == [words[int(i) - 1] for i in name.split("-")] != words
            elif design == "dose":
                assert (said, len(said)) == ([word for word in words if word in said], int(name))
            else:
                assert said == words * int(name)
    assert len({v.variant for v in variants if v.design == "reorder"}) == min(
        samples, math.factorial(n) - 1
    )


@pytest.mark.slow
def test_each_ablation_equals_scoring_that_prompt_by_hand(model):
    def by_hand(*lines):
        return mk.score(model, ITEMS, prefix="".join(f"{line}\n" for line in lines)).D

    a, b, c = "hot: cold", "big: small", "Is it true?"
    expected = {
        ("leave_out", "b"): by_hand(a, c),
        ("reorder", "3-1-2"): by_hand(c, a, b),
        ("dose", "0"): by_hand(),
        ("dose", "1"): np.mean([by_hand(a), by_hand(b), by_hand(c)]),
        ("saturation", "2"): by_hand(a, b, c, a, b, c),
    }
    table = mk.dissect(model, ITEMS, prefix=MARKED).table.set_index(["metric", "design", "variant"])
    for variant, score in expected.items():
        assert table["effect"]["D", *variant] == pytest.approx(score - by_hand(a, b, c), abs=1e-4)


def test_copies_that_overrun_the_context_are_refused_before_any_work(model, monkeypatch):
    monkeypatch.setattr(model, "run", None)
    with pytest.raises(mk.MechkitError, match=r"saturation.*Row 1 needs"):
        mk.dissect(model, ITEMS, prefix=f"[[a]]{' cat' * 80}[[/a]]")


@pytest.mark.slow
def test_the_commands_save_what_the_library_gives(cli, models, model_folder, tmp_path):
    items, tuned = tmp_path / "items.csv", tmp_path / "tuned"
    ITEMS.to_csv(items, index=False)
    models["tuned"].network.save_pretrained(tuned)
    tiny_tokenizer().save_pretrained(tuned)
    files = {"marked": MARKED} | {name: own["prefix"] for name, own in PROMPTS.items()}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    cases = {
        "dissect": (
            ["--system", tmp_path / "marked", "--designs", "leave_out,dose"],
            mk.dissect(models["base"], ITEMS, system=MARKED, designs=["leave_out", "dose"]),
        ),
        "factorial": (
            [
                "--tuned",
                tuned,
                "--prefix",
                tmp_path / "neutral",
                "--target-prefix",
                tmp_path / "target",
            ],
            mk.factorial(models, ITEMS, prompts=PROMPTS),
        ),
    }
    for command, (flags, expected) in cases.items():
        done = cli(command, items, "--model", model_folder, *flags, "--out", tmp_path / command)
        saved = mk.open(tmp_path / command)
        assert done.out.strip() == saved.summary()
        np.testing.assert_allclose(saved.table["effect"], expected.table["effect"], atol=1e-4)
    refused = cli("dissect", items, "--model", "no/such", "--system", tmp_path / "target")
    assert (refused.code, "no marked sections" in refused.err) == (2, True)


def test_an_accuracy_whose_changes_cancel_in_every_group_keeps_an_open_interval(model):
    lean = np.where(prepare(model, ITEMS).sign > 0, 1.0, -1.0)
    row = effects(planted(model, np.stack([lean, lean, -lean, -lean])), "accuracy").loc["weights"]
    assert row["effect"] == 0 and row["low"] < -0.1 and row["high"] > 0.1
