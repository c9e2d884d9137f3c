import json
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch

import mechkit as mk
from mechkit.behavior.confusion import Confusion
from mechkit.behavior.items import prepare
from mechkit.results import Direction
from mechkit.steering.intervention import intervene
from mechkit.steering.result import Candidate
from tests.tiny import CORPUS

WORDS = sorted({word for word in CORPUS.split() if word.isalpha() and word.islower()})


def make_items(count=24, shared=False):
    rng = np.random.default_rng(0)
    rows = []
    for row in range(count):
        pair = WORDS[:2][:: (-1) ** row] if shared else rng.choice(WORDS, 2, replace=False)
        prompt = " ".join(rng.choice(WORDS, rng.integers(3, 7)))
        rows.append({"prompt": prompt, "answer": pair[0], "wrong": pair[1], "group": row // 2})
    return pd.DataFrame(rows)


ITEMS = make_items()
SPLIT = ITEMS.assign(split=np.where(ITEMS["group"] < 6, "tune", "Test"))


def random_direction(model, layer=1, seed=0):
    vector = np.random.default_rng(seed).normal(size=model.width)
    return Direction.of(vector, layer=layer, model=model.describe())


def plain_pass(model, text, layer, change=lambda x: x):
    """Logits and the residual at the last token, by a hook on the model itself."""
    seen = []

    def hook(module, inputs, output):
        seen.append(output[0, -1].cpu().numpy().copy())
        output[0, -1] = torch.as_tensor(change(seen[0]))

    tokens = model.tokenizer(text, return_tensors="pt")["input_ids"].to(model.device)
    with torch.no_grad(), model.network.model.layers[layer].register_forward_hook(hook):
        return model.network(tokens).logits[0, -1], seen[0]


def plain_margins(model, items, change):
    margins = []
    for item in items.itertuples():
        logits, _ = plain_pass(model, item.prompt, 1, change)
        (right,), (wrong,) = model.tokenizer([f" {item.answer}", f" {item.wrong}"])["input_ids"]
        margins.append((logits[right] - logits[wrong]).item())
    return np.array(margins)


@pytest.mark.parametrize(
    "name", ["add", "add relative", "clamp", "clamp relative", "project_out", "mean_ablate"]
)
@pytest.mark.slow
def test_a_given_setting_scores_every_row_as_a_plain_hook_does(model, name):
    direction = random_direction(model)
    d, u, norm = direction.vector, direction.unit, np.linalg.norm
    met = np.array([plain_pass(model, prompt, 1)[1] for prompt in ITEMS["prompt"]])
    change = {
        "add": lambda x: 2 * d,
        "add relative": lambda x: 2 * norm(x) * u,
        "clamp": lambda x: (met.mean(0) + 2 * d - x) @ u * u,
        "clamp relative": lambda x: ((met.mean(0) - x) @ u + 2 * norm(met, axis=1).mean()) * u,
        "project_out": lambda x: -x @ u * u,
        "mean_ablate": lambda x: (met.mean(0) - x) @ u * u,
    }[name]
    edit, *relative = name.split()
    options = {"strength": 2, "relative": bool(relative)} if edit in ("add", "clamp") else {}
    outcome = mk.steer(model, ITEMS, direction, edit=edit, **options)

    margins = {
        dose: plain_margins(model, ITEMS, lambda x, dose=dose: x + dose * change(x))
        for dose in outcome.dose["dose"]
    }
    assert outcome.table["margin_before"].tolist() == pytest.approx(margins[0], abs=1e-4)
    assert outcome.table["margin_after"].tolist() == pytest.approx(margins[1], abs=1e-4)
    assert outcome.confusion == Confusion.of(margins[0] > 0, margins[1] > 0)
    assert (outcome.table["change"] == "disrupted").sum() == outcome.confusion.disrupted
    means = [own.mean() for own in margins.values()]
    assert outcome.dose["margin"].tolist() == pytest.approx(means, abs=1e-4)
    assert (
        list(margins) == [-1, 0, 0.5, 1, 2]
        and len(outcome.evidence.placebo_nets) == outcome.manifest["placebos"]
    )


def test_the_default_direction_is_answer_minus_wrong_on_the_tune_rows(model):
    outcome = mk.steer(model, SPLIT, layer=1, strength=1)
    gaps = [
        plain_pass(model, f"{item.prompt} {item.answer}", 1)[1]
        - plain_pass(model, f"{item.prompt} {item.wrong}", 1)[1]
        for item in SPLIT[:12].itertuples()
    ]
    assert outcome.direction.vector == pytest.approx(np.mean(gaps, axis=0), abs=1e-4)
    assert outcome.table["row"].tolist() == list(range(12, 24))


@pytest.mark.slow
def test_nothing_about_the_test_rows_moves_the_choice(model):
    options = {"edit": "all", "layer": "0,1", "strength": "0.5,2"}
    changed = SPLIT.copy()
    changed.loc[12:, ["answer", "wrong"]] = SPLIT.loc[12:, ["wrong", "answer"]].to_numpy()
    changed.loc[12:, "prompt"] += f" {WORDS[3]}"
    first, second = mk.steer(model, SPLIT, **options), mk.steer(model, changed, **options)
    assert len(first.candidates) == first.candidates["name"].nunique() == 2 * 7
    pd.testing.assert_frame_equal(first.candidates, second.candidates)
    (chosen,) = first.candidates.query("chosen").itertuples()
    assert chosen.name == first.chosen.name
    assert chosen.net == first.candidates.query("top1_change >= 0")["net"].max()
    again = mk.score(model, SPLIT[12:], edits=first.edits).table["margin"]
    assert first.table["margin_after"].tolist() == pytest.approx(again.tolist(), abs=1e-4)


@pytest.mark.slow
def test_an_offset_is_tried_only_where_answers_recur(model):
    own = ITEMS.assign(answer=[f"x{row}" for row in range(24)], wrong=[f"y{r}" for r in range(24)])
    direction = random_direction(model)
    assert mk.steer(model, own, direction, strength=1).evidence.p_offset is None
    assert mk.steer(model, own.assign(wrong="no"), direction, strength=1).evidence.p_offset


def test_four_groups_are_no_test_and_not_a_null(model):
    outcome = mk.steer(model, ITEMS[:8], random_direction(model), strength=1)
    assert "Cannot be tested" in outcome.summary() and not outcome.evidence.supported


@pytest.mark.slow
def test_a_random_split_keeps_each_group_whole(model):
    outcome = mk.steer(model, ITEMS, random_direction(model), strength=[1, 2], layer="all")
    assert outcome.table["group"].value_counts().tolist() == [2] * 6
    assert len(outcome.candidates) == 6


def test_no_setting_is_judged_where_all_lower_top1(model, tmp_path):
    items = SPLIT.copy()
    tops = [plain_pass(model, prompt, 1)[0].argmax().item() for prompt in items["prompt"]]
    items["answer"], items["wrong"] = [model.tokenizer.decode([top]) for top in tops], "zq"
    items = items[
        [model.tokenizer.encode(a) == [t] for a, t in zip(items.answer, tops, strict=True)]
    ]
    outcome = mk.steer(model, items, random_direction(model), strength=[50, 100], answer_sep="")
    assert (outcome.chosen, outcome.evidence, outcome.edits) == (None, None, [])
    assert outcome.confusion.net == 0
    assert "lower top-1" in mk.open(outcome.save(tmp_path / "none")).summary()


@pytest.mark.parametrize("side", [{}, {"side": list("xxyy") * 10}])
def test_a_push_toward_one_shared_answer_does_not_beat_the_offset(model, side):
    items = make_items(40, shared=True).assign(**side)
    a, b = (model.tokenizer.encode(f" {word}")[0] for word in WORDS[:2])
    unembedding = model.network.lm_head.weight.detach().cpu().numpy()
    toward = Direction.of(unembedding[a] - unembedding[b], layer=2)
    outcome = mk.steer(model, items, toward, strength=100)
    s = outcome.table["margin_before"].to_numpy() * np.tile([1, -1], 20)
    best = max(((s >= cut) == (items["answer"] == WORDS[0])).sum() for cut in [*s, np.inf])
    assert outcome.evidence.offset_net == best - outcome.table["correct_before"].sum()
    assert not outcome.verdict.checks[2].passed
    assert sum(own.net for own in outcome.by_side.values()) == outcome.confusion.net
    if not side:
        assert outcome.by_side[WORDS[0]].uncorrected == outcome.by_side[WORDS[1]].preserved == 0
        lean = outcome.metrics.set_index("metric").loc["M"]
        assert lean["after"] > lean["before"]


@pytest.mark.parametrize("specific", [True, False])
@pytest.mark.slow
def test_a_patch_is_supported_only_if_its_own_donor_matters(model, specific):
    items = make_items(60)
    if not specific:
        items["answer"], items["wrong"] = WORDS[0], [WORDS[1 + row % 9] for row in range(60)]
    right, wrong = (
        [model.tokenizer.encode(f" {word}")[0] for word in items[name]]
        for name in ("answer", "wrong")
    )
    unembedding = model.network.lm_head.weight.detach().cpu().numpy()
    donors = unembedding[right] - specific * unembedding[wrong]
    patch = mk.Replace(random_direction(model, layer=2), rows=donors)
    candidates = [Candidate("nothing", [mk.Add(patch.direction, 0)]), Candidate("patch", [patch])]
    prepared = prepare(model, items)
    outcome = intervene(model, prepared, candidates, tune=prepared.groups % 3 == 0)
    assert outcome.chosen.name == "patch" and outcome.dose.empty
    assert outcome.verdict.checks[0].passed
    assert outcome.evidence.supported == specific


@pytest.mark.slow
def test_a_saved_outcome_brings_back_its_edits_without_transformers(model, tmp_path):
    outcome = mk.steer(model, ITEMS, random_direction(model), edit="leace", at="all")
    opened = mk.open(outcome.save(tmp_path / "out"))
    assert opened.summary() == outcome.summary()
    again = mk.score(model, ITEMS, edits=opened.edits).table["margin"].tolist()
    assert again == pytest.approx(outcome.table["margin_after"].tolist(), abs=1e-4)
    code = (
        "import mechkit, sys; mechkit.open(sys.argv[1]); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "out"], check=True)


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (ITEMS, {"placebos": 1}, "at least 39"),
        (ITEMS, {"edit": "ad"}, 'Did you mean "add"'),
        (ITEMS, {"edit": "leace", "strength": 2}, "Only add and clamp"),
        (ITEMS, {"strength": "big"}, "not a number"),
        (ITEMS, {"strength": float("nan")}, "not a number"),
        (ITEMS, {"layer": 3}, "layer"),
        (ITEMS, {"on": "generated"}, "would change nothing"),
        (ITEMS, {"direction": np.ones(32)}, "needs a Direction"),
        (ITEMS[:4], {}, "too few to split"),
        (ITEMS[:2], {"strength": 1}, "at least 2 groups"),
        (ITEMS.assign(split=["tune", "test"] * 12), {}, "Row 2 is for test"),
        (ITEMS.assign(split="train"), {}, "must hold tune and test"),
        (ITEMS, {"direction": Direction.of(np.zeros(32), layer=0)}, "is zero"),
    ],
)
def test_what_cannot_be_judged_is_refused(model, items, options, message):
    with pytest.raises(mk.MechkitError, match=message):
        mk.steer(model, items, **{"direction": random_direction(model), **options})


def test_a_direction_from_another_model_is_refused(model):
    foreign = replace(random_direction(model), model={**model.describe(), "weights": "other"})
    with pytest.raises(mk.MechkitError, match="another model"):
        mk.steer(model, ITEMS, foreign, strength=2)


def test_the_commands_go_from_a_cache_to_a_confusion_table(cli, model_folder, tmp_path):
    table, cache, saved = tmp_path / "items.csv", tmp_path / "acts.h5", tmp_path / "direction"
    ITEMS.assign(kind=list("ab") * 12).to_csv(table, index=False)
    acts = mk.capture(model_folder, table, out=cache)
    sides = ["--where", "kind=a", "--against", "kind=b"]
    assert cli("direction", cache, *sides, "--layer", 1, "--out", saved).code == 0
    x = acts.get(layer=1)
    assert mk.open(saved).vector == pytest.approx(x[::2].mean(0) - x[1::2].mean(0), abs=1e-5)
    flags = ["--model", model_folder, "--direction", saved, "--strength", -2, "--json"]
    printed = json.loads(cli("steer", table, *flags).out)
    expected = mk.steer(model_folder, table, mk.open(saved), strength=-2)
    assert Confusion(**printed["confusion"]) == expected.confusion
    assert "two conditions" in cli("direction", cache, "--layer", 1).err


@pytest.mark.slow
def test_every_kind_of_edit_is_swept_and_has_a_dose_response(model):
    swept = mk.steer(model, SPLIT, edit="all", layer="0,1", strength=[1, 2])
    kinds = swept.candidates["name"].str.split().str[0].value_counts().to_dict()
    assert kinds == {"add": 4, "clamp": 4, "project_out": 2, "mean_ablate": 2, "leace": 2}
    erased = mk.steer(model, ITEMS, random_direction(model), edit="leace")
    assert erased.dose["margin"].nunique() == 5
    assert "Dose and response" in [panel.title for panel in erased.chart().panels]


@pytest.mark.slow
def test_the_generate_command_makes_a_saved_edit(cli, model, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ITEMS[:4].to_csv("items.csv", index=False)
    toward = replace(random_direction(model), model={}, position="last")
    toward.save("toward")
    mk.steer(model, ITEMS, toward, strength=3).save("outcome")

    def written(flags):
        done = cli("generate", "items.csv", "--model", model_folder, "--json", *flags.split())
        return [row["response"] for row in json.loads(done.out)["table"]]

    def expected(*edits):
        return mk.generate(model, ITEMS[:4], edits=edits).table["response"].tolist()

    added = expected(mk.Add(toward, 3, at="last", on="both"))
    assert written("--edits outcome") == written("--direction toward --strength 3") == added
    assert written("") == expected() != added
    later = mk.Add(toward, relative=True, on="generated")
    assert written("--direction toward --relative --on generated") == expected(later)
    assert "--direction" in cli("generate", "items.csv", "--strength", 2).err
    assert "holds no edit" in cli("generate", "items.csv", "--edits", "toward").err


@pytest.mark.real
def test_the_antonym_vector_corrects_51_of_85_failures(smol):
    items = pd.read_csv(files("mechkit.ladder") / "studies/starter/items.csv")
    train, fresh = items[:100], items[304:]
    target, control = " hot: cold\n big: small\n", " hot: table\n big: river\n"
    both = [mk.capture(smol, train, layers=16, prefix=prefix) for prefix in (target, control)]
    edit = mk.Add(mk.direction(*both), strength=2)
    before, after = (mk.score(smol, fresh, prefix=target, edits=e).table for e in ([], [edit]))
    confusion = Confusion.of(before["correct"].to_numpy(), after["correct"].to_numpy())
    assert confusion == Confusion(corrected=51, disrupted=2, uncorrected=34, preserved=93)
    assert [round(table["top1"].mean(), 2) for table in (before, after)] == [0.29, 0.52]


def test_an_edit_at_the_last_layer_is_said_to_be_a_bias(model):
    outcome = mk.steer(model, ITEMS[:4], random_direction(model, layer=2), strength=1)
    assert "sits at the last layer" in outcome.summary()
