"""Running most circuits on a few pairs changes no choice, and keeps the test's level."""

import numpy as np
import pytest
from pytest import approx

import mechkit as mk
from benchmarks.calibration import most_by_chance
from mechkit.circuits import screening
from mechkit.circuits.graph import Graph
from tests.patching.oracle import with_a_gap

GRAPH = Graph(n_layers=3, n_heads=4, n_kv_heads=2, parallel=False, width=32)


@pytest.fixture(scope="module")
def pairs(model):
    return with_a_gap(model, 24)


def names(mask):
    return GRAPH.names(GRAPH.listed(mask))


def test_the_size_is_that_which_all_pairs_choose(model, pairs, monkeypatch):
    screened = mk.circuit(model, pairs)
    monkeypatch.setattr(screening, "FIRST_SIZES", len(pairs))
    assert mk.circuit(model, pairs).edges == screened.edges


def test_only_a_control_that_is_far_behind_is_left_at_the_first_groups(model, pairs):
    found = mk.circuit(model, pairs, size=110)
    mask, random = GRAPH.mask(GRAPH.parse(found.edges)), np.random.default_rng(0)
    test, left = pairs.iloc[found.test], []
    assert abs(1 - mk.faithfulness(model, test[:6], edges=found.edges).value) <= 0.2
    for reported in found.evidence.random[:12]:
        edges = names(GRAPH.like(mask, random))
        first, whole = (
            mk.faithfulness(model, rows, edges=edges).value for rows in (test[:6], test)
        )
        left.append(abs(1 - first) >= 0.7)
        assert reported == approx(first if left[-1] else whole, abs=1e-4)
    assert set(left) == {True, False}


@pytest.mark.long
def test_a_circuit_that_is_drawn_like_its_controls_seldom_beats_them(model, pairs):
    like, passed = GRAPH.mask(GRAPH.parse(mk.circuit(model, pairs, size=110).edges)), 0
    for seed in range(12):
        edges = names(GRAPH.like(like, np.random.default_rng(100 + seed)))
        passed += mk.circuit(model, pairs, edges=edges, steps=1, seed=seed).evidence.p <= 1 / 40
    assert passed <= most_by_chance(12)
