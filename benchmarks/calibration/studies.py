"""Simulated studies whose truth is known, put through the ladder's own rules.

A study has groups of two matched pairs, families, two verbalizers and two scoring rules. Sizes
are in standard deviations of one item's noise. Groups differ in skill and in lean, and respond to
each prompt and edit in their own way, so the rows of a group are not independent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mechkit.behavior.confusion import Confusion
from mechkit.cache.activations import Activations
from mechkit.ladder.rungs import behavior, mechanism, representation, specificity
from mechkit.ladder.rungs.representation import Successes, attempt
from mechkit.ladder.rungs.rung import Rung
from mechkit.probes.result import Sweep
from mechkit.probes.target import NotTestable
from mechkit.stats import LEVEL, Verdict, split_half
from mechkit.steering.evidence import FEWEST_PLACEBOS, judge
from mechkit.steering.offsets import fit_offsets
from mechkit.steering.search import Marks, select

CONDITIONS = ("baseline", "target", "control", "paraphrase")
LAYERS, WIDTH, CANDIDATES, BATTERIES, MARGIN = 3, 12, 10, 5, 0.10


@dataclass(frozen=True)
class Truth:
    """What is really so. With the defaults, no rung should be supported."""

    groups: int = 40
    effect: tuple[float, float] = (0, 0)  # of target and paraphrase on margins, by verbalizer
    length: float = 0  # of every long prompt on margins
    lean: float = 0  # of target and paraphrase toward one answer
    signal: float = 0  # between the activations of successes and of failures
    families: int = 2
    by_family: bool = False  # each family carries that signal along its own direction
    by_prompt: bool = False  # so does the paraphrase
    blind: int = 0  # families that do not carry it at all
    cue: float = 0  # of a word in the text on margins; the activations show the word
    gain: float = 0  # of one candidate edit on margins
    offset: float = 0  # of that edit toward the other answer
    damage: float = MARGIN  # accuracy that it costs one battery
    battery: int = 160


NULL = Truth()
STRONG = Truth(groups=60, effect=(0.8, 0.8), signal=4, gain=2, damage=0, battery=300)
MODERATE = Truth(effect=(0.4, 0.4), signal=1.5, gain=0.8, damage=0)

# Each has one fault in a study where all else is true, and the rung that must stop it.
CONFOUNDS = {
    "length only": (replace(STRONG, effect=(0, 0), length=0.8), 2),
    "less harm than the control does": (replace(STRONG, length=-1.6), 2),
    "bias only": (replace(STRONG, effect=(0, 0), lean=1), 2),
    "one verbalizer only": (replace(STRONG, effect=(0.8, 0)), 2),
    "a probe that reads the label": (replace(STRONG, signal=0, lean=1.5), 3),
    "a cue word": (replace(STRONG, signal=0, cue=1.5), 3),
    "a signal for each family": (replace(STRONG, by_family=True), 4),
    "a signal for each paraphrase": (replace(STRONG, by_prompt=True), 4),
    "one family of four at chance": (replace(STRONG, groups=120, families=4, blind=1), 4),
    "a steer that is an offset": (replace(STRONG, lean=1.5, gain=0, offset=1.5), 5),
    "a steer that damages the rest": (replace(STRONG, damage=0.25), 6),
}


class Simulated:
    """One study drawn from `truth`. Each rung has its own stream of chance."""

    def __init__(self, truth: Truth, seed: int, permutations: int = 99) -> None:
        self.truth, self.seed = truth, seed
        self.settings = {"permutations": permutations, "seed": seed}
        rows = np.arange(4 * truth.groups)
        self.groups, self.pairs, self.sign = rows // 4, rows // 2, 1 - 2 * (rows % 2)
        self.family = self.groups % truth.families
        self.cued = self._chance(0).random(len(rows)) < 0.5

    def rung(self, number: int) -> Rung:
        rungs = [self._effect, self._controls, self._correlation, self._generalization]
        return [*rungs, self._intervention, self._specificity][number - 1]()

    @cached_property
    def margins(self) -> behavior.Margins:
        truth, chance = self.truth, self._chance(1)
        item = 0.5 * self._noise(chance) + truth.cue * (2 * self.cued - 1)
        values = {}
        for name in CONDITIONS:
            own = name in ("target", "paraphrase")
            shift = own * (np.array(truth.effect)[:, None] + truth.lean * self.sign)
            mean = item + shift + truth.length * (name != "baseline") + self._noise(chance, 2)
            values[name] = np.stack([mean, 3 * mean + self._noise(chance, 2)], axis=1)
        return behavior.Margins(
            values=values,
            mass=dict.fromkeys(CONDITIONS, np.ones(2)),
            verbalizers=["formal", "plain"],
            rules=["mean", "sum"],
            groups=self.groups,
            sign=self.sign,
            pairs=self.pairs,
            shared_answers=True,
            seed=self.seed,
        )

    def successes(self, condition: str) -> Successes:
        correct = self.margins.values[condition][0, 0] > 0
        return Successes(
            correct=correct, groups=self.groups, sides=self.sign, surface={"family": self.family}
        )

    def activations(self, condition: str) -> Activations:
        """The side and the cue word can always be read. Success can, above the first layer."""
        x = self._noise(self._chance(2 + CONDITIONS.index(condition)), LAYERS, WIDTH)
        x[:, 0] += 3 * self.sign
        x[:, 1] += 6 * self.cued
        truth = self.truth
        along = 2 + self.family * truth.by_family + (truth.by_prompt and condition == "paraphrase")
        carried = self.successes(condition).correct & (self.family >= truth.blind)
        x[1:, along, np.arange(len(along))] += truth.signal * carried
        texts = [
            f"item{pair} is {'allowed' if sign > 0 else 'refused'} {'now' if cued else 'too'}"
            for pair, sign, cued in zip(self.pairs, self.sign, self.cued, strict=True)
        ]
        cells = {("resid_post", layer, "last"): own.T for layer, own in enumerate(x)}
        return Activations.from_arrays(cells, pd.DataFrame({"group": self.groups}), texts)

    def unseen_p(self, axis: str) -> float:
        """The p of rung 4's probe on unseen families or the paraphrase, before any other test."""
        own, acts = self.successes("target"), self.activations("target")
        if axis == "family":
            return own.sweep(acts, holdout=axis, surface=False, **self.settings).best.p_adjusted
        other = self.successes(axis), self.activations(axis)
        return own.carry(acts, *other, **self.settings).table["p"].iloc[-1]

    def _effect(self) -> Rung:
        return behavior.effect(self.margins, "target", "baseline")

    def _controls(self) -> Rung:
        lengths = dict.fromkeys(CONDITIONS, 100)
        return behavior.controls(
            self.margins, "target", ["paraphrase"], ["control"], lengths, "baseline"
        )

    def _correlation(self) -> Rung:
        own, acts = self.successes("target"), self.activations("target")

        def sweep(turn: int) -> Sweep:
            return own.sweep(acts, **self.settings | {"seed": self.seed + turn})

        return representation.correlation(representation.refolded(sweep))

    def _generalization(self) -> Rung:
        own, acts = self.successes("target"), self.activations("target")
        other = self.successes("paraphrase"), self.activations("paraphrase")
        unseen = attempt(own.sweep, acts, holdout="family", **self.settings)
        carried = attempt(own.carry, acts, *other, **self.settings)
        return representation.generalization({"family": unseen}, {"paraphrase": carried}, {})

    def _intervention(self) -> Rung:
        before, chance = self.margins.values["target"][0, 0], self._chance(6)
        tune = split_half(self.groups, seed=self.seed)
        try:
            mechanism.check_failures(before > 0, self.groups, tune)
        except NotTestable as reason:
            return Rung(5, Verdict.not_testable(str(reason)))
        edited = before + 0.5 * self._noise(chance, (1 + FEWEST_PLACEBOS) * CANDIDATES)
        edited[0] += self.truth.gain - self.truth.offset * self.sign

        def trial(rows: np.ndarray, sets: Sequence[Any]) -> Marks:
            margins = np.array([edited[own[0]] if own else before for own in sets])[:, rows]
            return Marks(margins, margins > 0)

        pools = np.arange(len(edited)).reshape(-1, CANDIDATES, 1).tolist()
        races = select(trial, pools, np.flatnonzero(tune), self.seed)
        if races[0].winner is None:
            return mechanism.no_intervention()
        won = [
            () if r.winner is None else own[r.winner] for own, r in zip(pools, races, strict=True)
        ]
        after, signs = trial(np.arange(len(before)), won).margin, self.sign[:, None]
        offset = fit_offsets(before[tune], after[0, tune], signs[tune]) @ signs[~tune].T
        before, after = before[~tune], after[:, ~tune]
        evidence = judge(
            before, after[0], after[1:], self.groups[~tune], offset=offset, seed=self.seed
        )
        return mechanism.intervention("the edit", evidence, Confusion.of(before > 0, after[0] > 0))

    def _specificity(self) -> Rung:
        """Accuracy is 0.8. The edit corrects 5% of each battery, and disrupts that and more."""
        draws = self._chance(7).random((BATTERIES, self.truth.battery))
        parts = []
        for index, draw in enumerate(draws):
            disrupted = 0.05 + self.truth.damage * (index == 0)
            before, after = draw < 0.8, (disrupted <= draw) & (draw < 0.85)
            rows = np.arange(len(draw))
            parts.append(specificity.Answered(f"battery {index}", "", before, after, rows))
        return specificity.specificity(
            parts, MARGIN, kl=0, most_kl=1, effective=True, seed=self.seed
        )

    def _chance(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    def _noise(self, chance: np.random.Generator, *shape: int) -> np.ndarray:
        """`[*shape, row]`, of variance 1: a group's skill, its lean, and the row's own."""
        skill, lean = chance.normal(size=(2, *shape, self.truth.groups))[..., self.groups]
        own = chance.normal(size=skill.shape)
        return (skill + lean * self.sign) / 2 + own / np.sqrt(2)


def climbs(truth: Truth, rung: int, seed: int) -> bool:
    """Whether that rung is supported in the study that `seed` draws."""
    return Simulated(truth, seed).rung(rung).verdict.supported


def passes_unseen(truth: Truth, axis: str, seed: int) -> bool:
    return Simulated(truth, seed).unseen_p(axis) <= LEVEL


def harmless(groups: int, seed: int) -> bool:
    """Rung 6 on seven sides at an accuracy of 0.8, of which the edit flips 4% each way."""
    parts = [
        specificity.Answered(
            str(side), "", draw < 0.8, (draw > 0.04) & (draw < 0.84), np.arange(groups)
        )
        for side, draw in enumerate(np.random.default_rng(seed).random((7, groups)))
    ]
    rung = specificity.specificity(parts, MARGIN, kl=0, most_kl=1, effective=True, seed=seed)
    return rung.verdict.supported
