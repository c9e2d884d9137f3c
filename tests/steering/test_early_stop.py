"""Placebos stop once the edit has lost, and that changes no verdict."""

import numpy as np

import mechkit as mk
from mechkit.steering import intervention
from mechkit.steering.evidence import is_lost, judge, looks
from tests.exporting.edited import direction
from tests.ladder.conftest import tiny_items


def test_the_level_is_kept_and_half_the_work_is_saved():
    random, groups, passed, run = np.random.default_rng(0), np.arange(4), [], []
    for _ in range(600):
        before, after, *nulls = random.normal(size=(41, 40))
        seen = {
            n: judge(before, after, np.array(nulls[:n]), groups.repeat(10), break_ties=True)
            for n in looks(39)
        }
        end = next((n for n in seen if is_lost(seen[n], 39)), 39)
        assert end == 39 or min(seen[end].p_placebo, seen[39].p_placebo) > 0.2
        passed.append(seen[end].p_placebo <= 0.05)
        run.append(end)
    assert np.mean(passed) < 0.05 + 2 * np.sqrt(0.05 * 0.95 / 600) and np.mean(run) < 28


def test_steer_gives_the_verdict_of_all_its_placebos(model, monkeypatch):
    items, edits = tiny_items(12), [mk.Add(direction(seed=seed)) for seed in range(4)]
    quick = [mk.steer(model, items, edit) for edit in edits]
    monkeypatch.setattr(intervention, "is_lost", lambda *_: False)
    for early, edit in zip(quick, edits, strict=True):
        whole, count = mk.steer(model, items, edit), len(early.evidence.placebo_nets)
        assert [c.status for c in early.verdict.checks] == [c.status for c in whole.verdict.checks]
        assert np.array_equal(early.evidence.placebo_nets, whole.evidence.placebo_nets[:count])
        assert (count < 39) == (f"Only {count} of 39 placebos" in early.summary())
    assert min(len(early.evidence.placebo_nets) for early in quick) < 39
