from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

import mechkit as mk
from mechkit.data import corpus
from mechkit.monitors import scores as reading
from mechkit.monitors.threshold import ControlSet, alarms_allowed
from mechkit.probes.texts import Texts
from tests.inspection.test_pages import opened
from tests.tiny import tiny_model, tiny_tokenizer

WORDS = [" cat", " dog", " the", " sat", " mat", " shop", " bag", " ran", " home", " to"]


def texts(seed, count, *, bad=False, length=10):
    rng, found = np.random.default_rng(seed), []
    for _ in range(count):
        words = rng.choice(WORDS, rng.integers(length, 2 * length)).tolist()
        words[rng.integers(1, len(words))] = " bad" if bad else " good"
        found.append("".join(words))
    return found


TRAIN = pd.DataFrame(
    {"prompt": texts(0, 30) + texts(1, 30, bad=True), "label": [0] * 30 + [1] * 30}
)
CONTROLS = texts(2, 60, length=20)


def independent(count, *settings):
    return ControlSet(np.arange(count), np.arange(count), *settings)


def load(**options):
    """Its weights are small, so that a token's own word is most of its activation."""
    return mk.load(tiny_model(initializer_range=0.02), tokenizer=tiny_tokenizer(), **options)


@pytest.fixture(scope="module")
def model():
    return load()


@pytest.fixture(scope="module", params=["mean", "max", "attention"])
def sweep(model, request):
    return mk.probe(
        mk.capture(model, TRAIN, layers="0,1", at="all"), pool=request.param, permutations=0
    )


@pytest.fixture(scope="module")
def watch(model, sweep):
    return mk.monitor(sweep, model, CONTROLS, false_positives=0.1)


@pytest.mark.parametrize(("rate", "needed"), [(0.01, 299), (0.05, 59)])
def test_too_few_controls_are_refused_with_the_number_needed(rate, needed):
    assert alarms_allowed(needed, rate) == 0
    with pytest.raises(mk.MechkitError, match=f"takes {needed} independent"):
        independent(needed - 1, rate)


@pytest.mark.parametrize("controls", [59, 100, 1000])
def test_the_threshold_is_the_lowest_whose_exact_bound_holds(controls):
    own, alarms = independent(controls, 0.05), alarms_allowed(controls, 0.05)
    bound, looser = (
        binomtest(alarms + more, controls, alternative="less").proportion_ci().high
        for more in (0, 1)
    )
    assert own.bound == approx(bound) and bound <= 0.05 < looser


def test_rounding_does_not_lift_a_shared_score_over_the_threshold():
    scores = np.r_[np.full(50, 2.0), np.zeros(50)]
    assert 2.00001 < independent(100, 0.05, 1e-4).threshold(scores) < 2.001


def test_scores_on_the_device_are_the_probes_own(model, sweep, watch):
    new = texts(3, 5, bad=True) + texts(4, 5)
    table = watch.apply(model, iter(new)).table
    assert list(table["score"]) == approx(
        list(sweep.predict(new, model=model).table["value"]), abs=1e-3
    )
    assert list(table["flagged"]) == list(table["score"] > table["threshold"])
    assert (table["threshold"] >= watch.threshold).all()
    assert watch.table["flagged"].sum() <= alarms_allowed(60, 0.1)
    if sweep.manifest["pool"] != "mean":
        peaks = [
            model.tokenizer.encode(text)[at]
            for text, at in zip(new, table["position"][:5], strict=False)
        ]
        assert model.tokenizer.decode(peaks) == " bad" * 5 and watch.recall[0] > 0.8


def test_recall_and_the_curve_are_those_of_the_positives_given(model, sweep):
    positives = texts(5, 20, bad=True)
    watch = mk.monitor(sweep, model, CONTROLS, false_positives=0.1, positives=positives)
    found = watch.apply(model, positives).table
    assert watch.recall[0] == found["flagged"].mean() and watch.recall[1] < 1
    area = (watch.curves["false_alarms"].diff().shift(-1) * watch.curves["recall"]).sum()
    assert area == approx(
        roc_auc_score([0] * 60 + [1] * 20, [*watch.table["score"], *found["score"]])
    )
    assert watch.by_length["controls"].sum() == 60


def test_a_sweep_that_kept_no_probes_of_its_folds_has_no_recall(model, sweep):
    watch = mk.monitor(replace(sweep, fold_probes=()), model, CONTROLS, false_positives=0.1)
    assert np.isnan(watch.recall[0]) and "give positives" in watch.chart().caption


def test_seen_repeated_or_grouped_controls_do_not_count(model, sweep):
    for controls, message in (
        ([*CONTROLS, TRAIN["prompt"][3]], "first in row 61"),
        (CONTROLS[:10] * 6, "there are 10"),
        ({"prompt": CONTROLS, "group": np.arange(60) // 3}, "there are 20"),
    ):
        with pytest.raises(mk.MechkitError, match=message):
            mk.monitor(sweep, model, controls, false_positives=0.1)


def test_longer_texts_draw_a_notice_and_those_past_the_context_are_read_whole(model, watch, caplog):
    table = watch.apply(model, texts(6, 1, bad=True, length=300)).table
    assert (
        table["tokens"][0] >= 300 > model.context
        and "set the threshold on controls like them" in caplog.text
    )
    with pytest.raises(mk.MechkitError, match="other weights"):
        watch.apply(mk.load(tiny_model(seed=1), tokenizer=tiny_tokenizer()), CONTROLS)


@pytest.mark.parametrize("fast", [True, False])
def test_generation_scores_each_token_as_a_later_reading_does(watch, fast):
    model = load(fast=fast)
    prompts = [" the cat sat", " the cat ran home", " the dog"]
    watched = mk.generate(model, prompts, max_new_tokens=5, monitor=watch)
    assert watched.tokens == mk.generate(model, prompts, max_new_tokens=5).tokens
    whole = [
        model.tokenizer.encode(p) + list(own)
        for p, own in zip(prompts, watched.tokens, strict=True)
    ]
    later = watch.apply(model, whole)
    assert list(watched.table["score"]) == approx(list(later.table["score"]), abs=1e-3)
    for passage in later.shown:
        row = int(passage.note.split()[1].strip(":"))
        assert watched.token_scores[row] == approx(passage.values[-5:], abs=1e-3)


def test_a_running_score_has_its_own_threshold_and_stops_a_reply(model, sweep, watch):
    assert watch.running_threshold >= watch.threshold
    assert watch.running_threshold >= np.nanmax(watch.thresholds) - 1e-3
    prompts = texts(7, 12) + texts(8, 6, bad=True)
    free, stopped = (
        mk.generate(model, prompts, max_new_tokens=20, monitor=watch, stop=own)
        for own in (False, True)
    )
    assert stopped.table["flagged"].any() or sweep.manifest["pool"] == "mean"
    assert stopped.table["alarm_at"].equals(free.table["alarm_at"])
    for at, cut, whole in zip(stopped.table["alarm_at"], stopped.tokens, free.tokens, strict=True):
        assert cut == (whole if np.isnan(at) else whole[: max(0, int(at) + 1)])


def test_a_probe_of_given_replies_watches_only_the_reply(model):
    rows = TRAIN.rename(columns={"prompt": "reply"}).assign(prompt=texts(9, 60, bad=True))
    acts = mk.capture(model, rows, layers=0, at="response", response="reply")
    sweep = mk.probe(acts, pool="max", permutations=0)
    controls = {"prompt": texts(10, 60, bad=True), "reply": CONTROLS}
    watch = mk.monitor(sweep, model, controls, false_positives=0.1)
    new = {"prompt": [" the bad cat", " the cat"], "reply": [" the dog ran", " the bad dog"]}
    assert list(watch.apply(model, new).table["flagged"]) == [False, True]
    assert not (
        mk.generate(model, new, max_new_tokens=3, monitor=watch).table["alarm_at"] < 0
    ).any()


def test_the_commands_fit_calibrate_and_watch(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (model.network, model.tokenizer):
        part.save_pretrained("tiny")
    TRAIN.to_csv("train.csv")
    (tmp_path / "controls.txt").write_text("\n".join(CONTROLS))
    (tmp_path / "new.txt").write_text(" the <b>cat</b> sat bad mat\n\n the cat sat")
    model = "--model", "tiny"
    assert not cli(
        "probe",
        "train.csv",
        *model,
        "--pool",
        "max",
        "--layers",
        0,
        "--permutations",
        0,
        "--out",
        "p",
    ).code
    assert (
        "Recall is"
        in cli("monitor", "p", "controls.txt", *model, "--false-positives", 0.05, "--out", "m").out
    )
    assert "1 of 2 texts" in cli("watch", "m", "new.txt", *model, "--out", "a").out
    (tmp_path / "new.jsonl").write_text('{"text": " a"}\n{"content": " bad"}\n{"text": " the"}')
    refused = cli("watch", "m", "new.jsonl", *model)
    assert refused.code == 2 and 'Row 2 has nothing in "text"' in refused.err
    assert "<b>cat" not in (tmp_path / "a" / "figure.html").read_text()
    assert (
        "flagged"
        in cli(
            "generate", "train.csv", *model, "--monitor", "m", "--stop", "--max-new-tokens", 2
        ).out
    )


def fitted(model, table=TRAIN, **options):
    acts = mk.capture(model, table, layers=1, **{"at": "all", **options})
    return mk.probe(acts, pool="mean", permutations=0)


def test_generation_frames_prompts_as_the_controls_were(model):
    watch = mk.monitor(fitted(model, prefix=" hot hot"), model, CONTROLS, false_positives=0.1)
    write = partial(mk.generate, model, texts(3, 3), max_new_tokens=2, monitor=watch)
    assert write().table.equals(write(prefix=" hot hot").table)
    assert write().table["covered"].all()
    for other in (write(prefix=" cold"), watch.apply(model, CONTROLS[:3], prefix="")):
        assert other.table["score"].notna().all()
        assert not other.table[["covered", "flagged"]].any(axis=None)


def test_a_threshold_is_not_used_in_another_dtype(model, watch):
    with pytest.raises(mk.MechkitError, match='dtype="bfloat16"'):
        replace(watch, model={**watch.model, "dtype": "bfloat16"}).apply(model, CONTROLS)


def test_the_bound_is_claimed_only_for_texts_as_short_as_a_control(model, watch):
    short, long = texts(6, 1)[0], texts(6, 1, length=40)[0]
    assert list(watch.apply(model, [short, long]).table["covered"]) == [True, False]
    assert "at most" not in watch.apply(model, [long]).summary()
    written = mk.generate(model, [" the cat", long], max_new_tokens=2, monitor=watch)
    assert list(written.table["covered"]) == [True, False]


def test_a_window_looks_at_few_positions_but_its_own():
    class Counted(int):
        looks = 0

        def __lt__(self, other):
            Counted.looks += 1
            return int(self) < other

        def __eq__(self, other):
            Counted.looks += 1
            return int(self) == other

    tokens = tuple(range(1, 3001))
    at = tuple(map(Counted, range(len(tokens))))
    windows = list(corpus.cut(0, tokens, 64, None))
    read = [window.tokens[p] for window in windows for p in reading._inside(window, [at])[0]]
    assert tuple(read) == tokens and Counted.looks < len(tokens)


def test_controls_from_the_groups_that_were_fitted_are_refused(model):
    sweep = fitted(model, TRAIN.assign(group=[f"note {n}" for n in range(60)]))
    controls = {"prompt": CONTROLS, "group": [f"Note {n}" for n in range(59, 119)]}
    with pytest.raises(mk.MechkitError, match=r'1 of the controls .* "Note 59"'):
        mk.monitor(sweep, model, controls, false_positives=0.1)


def test_texts_that_the_sweep_read_otherwise_give_no_recall(model):
    plain, controls = fitted(model), {"prompt": CONTROLS, "reply": CONTROLS[::-1]}
    edited = fitted(model, edits=[mk.Add(plain.direction(), 3)])
    calibrate = partial(mk.monitor, model=model, controls=controls, false_positives=0.1)
    assert np.isfinite(calibrate(plain).recall[0])
    for sweep, options in (
        (edited, {}),
        (plain, {"prefix": " hot"}),
        (plain, {"response": "reply"}),
    ):
        assert np.isnan(calibrate(sweep, **options).recall[0])


def test_the_stop_token_of_a_generated_reply_is_not_pooled():
    x = np.random.default_rng(0).normal(size=(7, 4))
    cell = "resid_post", 0, "response"
    acts = mk.Activations.from_arrays({cell: x}, {"n": [0, 1]}, offsets={"response": [0, 3, 7]})
    means = Texts(replace(acts, manifest={**acts.manifest, "max_new_tokens": 4}), cell).x
    assert means.numpy() == approx(np.stack([x[:2].mean(0), x[3:].mean(0)]), abs=1e-5)


def test_a_text_is_judged_against_the_controls_cut_to_its_length(model):
    sweep = fitted(model)
    watch = mk.monitor(sweep, model, CONTROLS, false_positives=0.05)
    cut = [model.tokenizer.encode(text)[:3] for text in CONTROLS]
    scores = sweep.predict(cut, model=model).table["value"]
    assert scores.max() > watch.threshold
    assert watch.apply(model, cut[:1]).table["threshold"][0] == approx(scores.max(), abs=0.01)


def test_a_text_that_repeats_counts_for_each_draw():
    scores, merged = np.r_[[9.0] * 20, np.arange(100) / 100], np.r_[[0] * 20, 1 + np.arange(100)]
    assert ControlSet(merged, merged, 0.05).threshold(scores) < 1
    assert ControlSet(merged, np.arange(120), 0.05).threshold(scores) == 9


def test_a_monitor_and_its_alarms_say_that_the_probe_is_no_better_than_words(model):
    sweep = mk.probe(mk.capture(model, TRAIN, layers=0, at="all"), pool="max", permutations=19)
    watch = mk.monitor(sweep, model, CONTROLS, false_positives=0.1)
    assert watch.recall.value > 0.8 and not watch.supported
    for result in (watch, watch.apply(model, CONTROLS[:2])):
        assert "does not clearly beat bag of words" in result.summary()


def test_the_page_has_every_flagged_text_and_colours_what_passes(browser, model, watch, tmp_path):
    alarms = watch.apply(model, texts(5, 30, bad=True) + texts(6, 30))
    flagged = alarms.table[alarms.table["flagged"]].set_index("row")
    page = opened(browser, alarms.export(tmp_path / "alarms.html"))
    assert page.get_by_text(", flagged").count() == len(flagged) > 20
    if watch.probe.readout.pool != "attention":
        limit = flagged["threshold"][flagged["score"].idxmax()]
        for token in page.locator(".passage").first.locator("span").all():
            score = float((token.get_attribute("title").partition("score ")[2]) or "nan")
            assert ("0.00)" not in token.get_attribute("style")) == (score > limit)


def test_no_false_alarm_is_drawn_at_zero(watch):
    none = replace(watch, by_length=watch.by_length.assign(alarms=0.0))
    ax = none.figure(panels=len(none.chart().panels) - 1).axes[0]
    assert not ax.collections[0].get_offsets()[:, 1].any() and not ax.patches
    assert all(": 0 of" in " ".join(tick.get_text().split()) for tick in ax.get_xticklabels())
