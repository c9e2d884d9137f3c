"""Options in combination, and prompts of several lengths, against patching by hand."""

import numpy as np
import pytest
import torch
from pytest import approx

import mechkit as mk
from mechkit.patching import Cell, agreement, patch_cells
from tests.patching import oracle
from tests.patching.test_setups import by_hand, patched
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def ragged(pairs):
    longer = pairs.iloc[[0, 2]].reset_index(drop=True)
    longer.loc[0, ["clean", "corrupt"]] = "The dog ran. " + longer.loc[0, ["clean", "corrupt"]]
    return longer


def test_the_control_of_resampling_draws_on_a_third_group(model, pairs):
    three = pairs.iloc[[0, 2, 4]].reset_index(drop=True)
    found = mk.patch(model, three, corruption="resample", layers=0, by="layer")
    # With the whole embedding replaced, a run gives what its donor's prompt gives.
    for row in three.itertuples():
        each = [oracle.logit_diff(model, row, oracle.forward(model, text)) for text in three.clean]
        seen = [found.raw.clean, found.raw.corrupt, found.extras["mismatched"].patched]
        seen = [own["logit_diff"][row.Index].item() for own in seen]
        assert sorted(seen) == approx(sorted(each), abs=1e-4)
    assert "mismatched" not in mk.patch(model, three[:2], corruption="resample").table
    assert "mismatched" not in mk.patch(model, three, corruption="resample", mode="noise").table


def test_mismatched_donors_leave_a_shared_start_in_place(model, ragged):
    framed = ragged.assign(**{c: "Is it true? " + ragged[c] for c in ("clean", "corrupt")})
    lead = len(model.tokenizer.encode("Is it true?"))

    def changes(row):
        donor = oracle.read(model, framed.clean[1 - row.Index], "mlp_out", 0)
        tail = min(len(model.tokenizer.encode(text)) for text in framed.clean) - lead
        return {("mlp_out", 0): oracle.put(donor, slice(-tail, None))}

    found = mk.patch(model, framed, site="mlp_out", by="layer", layers=0)
    expected = by_hand(model, framed, "corrupt", changes)
    assert found.extras["mismatched"].patched["logit_diff"][:, 0] == approx(expected, abs=1e-4)


def test_the_mean_of_a_shared_start_is_itself(model, ragged):
    found = mk.patch(model, ragged, prefix="Is it true? ", corruption="mean", at="0:4,-2", layers=1)
    assert found.grid.axes["position"] == [0, 1, 2, 3, -2]
    assert found.raw_values[0, :4] == approx(0, abs=1e-4)
    framed = ragged.assign(clean="Is it true? " + ragged.clean)
    mean = torch.stack([oracle.read(model, t, "resid_pre", 1)[-2:] for t in framed.clean]).mean(0)
    expected = by_hand(model, framed, "clean", lambda _: {("resid_pre", 1): oracle.put(mean, -2)})
    assert patched(found, 1, -2) == approx(expected, abs=1e-4)


def test_a_cell_that_one_group_has_gets_no_interval(model, ragged):
    found = mk.patch(model, ragged, corruption="zero", layers=0, at=np.array([-16, -1]))
    assert list(found.table["pairs"]) == [1, 2]
    assert list(found.table["raw_low"].isna()) == [True, False]
    assert "pairs" in found.summary().splitlines()[2]


def test_spans_in_another_order_are_matched_by_name(model):
    row = {"clean": "When Mary and John went to", "corrupt": "When cat and dog went to"}
    row |= {"a": "Mary", "b": "John", "corrupt_a": "dog", "corrupt_b": "cat"}
    table = oracle.PAIRS[:1].assign(**row)
    found = mk.patch(model, table, by="span", spans="a,b")
    donor = oracle.read(model, row["clean"], "resid_pre", 1)
    changes = {("resid_pre", 1): oracle.put(donor, 3, source=1)}
    expected = by_hand(model, table, "corrupt", lambda _: changes)
    assert patched(found, 1, "a") == approx(expected, abs=1e-4)
    whole = mk.patch(model, table, by="layer", spans="a,b", align="spans", layers=0)
    swapped = table.assign(corrupt="When John and Mary went to")
    assert patched(whole, 0) == approx(by_hand(model, swapped, "corrupt", lambda _: {}), abs=1e-4)


def test_chosen_heads_are_patched_together_where_they_have_no_axis(model, pairs):
    found = mk.patch(model, pairs, site="head", by="position", heads="1,2")
    expected = oracle.cell_effect(model, "head", [1], 13, slice(8, 24), pairs=pairs)
    assert found.values[1, 13] == approx(expected, abs=1e-4)
    assert "Only the heads 1, 2." in found.chart().caption


def test_a_cell_with_ranges_stands_for_all_of_them(model, pairs):
    found = patch_cells(model, pairs, [Cell("head", "1:", "-3:", "0:2")])
    expected = oracle.cell_effect(model, "head", [1, 2], slice(-3, None), slice(16), pairs=pairs)
    assert found.effect == approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["exact", "attribution", "path"])
def test_a_token_that_is_named_twice_is_patched_once(model, pairs, method):
    once, twice = (
        mk.patch(model, pairs, site="head", at=at, method=method).values for at in (13, "13,last")
    )
    assert twice == approx(once, abs=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"corruption": "mean"}, {"corruption": "noise"}, {"method": "attribution"}]
)
def test_a_map_does_not_depend_on_how_many_pairs_are_held(model, pairs, monkeypatch, options):
    options = {"site": "mlp_out", "at": "7,9,13", "spans": "place", **options}
    whole = mk.patch(model, pairs, **options)
    monkeypatch.setattr("mechkit.interchange.patcher.TOKENS_HELD", 60)
    assert mk.patch(model, pairs, **options).raw.patched["logit_diff"] == approx(
        whole.raw.patched["logit_diff"], abs=1e-4
    )


def test_cached_donors_are_refused_once_the_weights_change(pairs, device):
    model = mk.load(tiny_model().to(device), tokenizer=tiny_tokenizer())
    donors = mk.capture(model, pairs, text="clean", site="resid_pre", at="all")
    found = mk.patch(model, pairs, donors=donors, at=9)
    found.patch([(1, 9)])
    model.network.model.layers[0].mlp.down_proj.weight.data *= 2
    with pytest.raises(mk.MechkitError, match="not captured from"):
        found.patch([(1, 9)])


def test_an_agreement_says_when_it_rests_on_estimates_or_raw_changes(model, pairs):
    still = {"corruption": "pair,noise", "noise": 0.0, "spans": "place", "metric": "logit_diff"}
    text = agreement(model, pairs, method="attribution", **still).summary()
    assert "estimates from gradients" in text
    assert '"noise, logit_diff", which so have no shares' in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corruption": "pair,resampel"}, 'Did you mean "resample"'),
        ({"corruption": "pair,mean", "mode": "denoise"}, 'mode="noise"'),
        ({"corruption": "pair", "metric": "kl"}, "two maps"),
    ],
)
def test_an_agreement_is_checked_before_its_first_map(model, pairs, monkeypatch, options, message):
    monkeypatch.setattr(model, "run", None)
    with pytest.raises(mk.MechkitError, match=message):
        agreement(model, pairs, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "attribution", "window": 3}, "several times"),
        ({"units": "3"}, 'Give by="unit"'),
        ({"heads": 1}, "has no heads"),
        ({"spans": "last"}, "Rename"),
        ({"seed": -1}, "seed"),
        ({"corruption": "mean"}, "mean of one prompt"),
        ({"metric": lambda log_probs, _: log_probs[:2]}, "one finite number"),
        ({"metric": lambda *_: float("nan")}, "one finite number"),
        ({"metric": lambda *_: None}, "one finite number"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(model, pairs, options, message):
    with pytest.raises(mk.MechkitError, match=message):
        mk.patch(model, pairs[:1], **options)


@pytest.mark.parametrize("site", ["k", "v"])
def test_grouped_keys_and_values_are_patched_by_their_own_heads(model, model_folder, pairs, site):
    pytest.importorskip("transformer_lens")
    found = mk.patch(mk.load(model_folder, backend="transformer_lens"), pairs, site=site)
    assert found.values.shape == (3, 2)
    expected = oracle.cell_effect(model, site, [1], columns=slice(8, 16), pairs=pairs)
    assert found.values[1, 1] == approx(expected, abs=1e-4)


def test_a_path_to_a_heads_query_equals_freezing_all_between(model, model_folder, pairs):
    pytest.importorskip("transformer_lens")
    bridged = mk.load(model_folder, backend="transformer_lens")
    found = mk.patch(bridged, pairs, site="head", method="path", to="2.1.q")

    def changes(row):
        between = [("mlp_out", 0), ("attn_out", 1), ("mlp_out", 1)]
        sent = {spot: oracle.put(oracle.read(model, row.corrupt, *spot)) for spot in between}
        sent["head", 0] = oracle.put(oracle.read(model, row.clean, "head", 0), columns=slice(8))
        seen = []
        oracle.forward(model, row.corrupt, {**sent, ("q", 2): lambda x: seen.append(x) or x})
        return {("q", 2): oracle.put(seen[0], columns=slice(8, 16))}

    assert patched(found, 0, 0) == approx(by_hand(model, pairs, "corrupt", changes), abs=1e-4)
