"""Which spans are sources of a reply. Each must move it by more than irrelevant text does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mechkit.explaining.context import Span
from mechkit.explaining.variants import Changes, Variants
from mechkit.runtime.progress import progress
from mechkit.stats import LEVEL

INSERTIONS = 20  # of irrelevant text, behind each threshold
SMALLEST = 0.01  # nats. Less than this is no source, however still the reply is otherwise.
FEWEST_SUSPECTS = 4


def clearance(spans: int) -> float:
    """How many times the insertions' mean size an effect must be, among so many spans.

    Twenty insertions cannot rank a p of 0.05 / spans, so their tails are taken to be exponential,
    which is heavier than normal. This is then the exact bound on one more draw. Half of the level
    goes to single removals, and half to the search for redundant sources.
    """
    chance = LEVEL / 2 / spans
    return INSERTIONS * ((2 * chance) ** (-1 / INSERTIONS) - 1)


@dataclass(frozen=True)
class Removals:
    """What the reply's tokens lose, in nats: `[span, token]`, and `[insertion, token]`."""

    removed: np.ndarray
    filled: np.ndarray
    inserted: np.ndarray

    def threshold(self, about: slice, spans: int) -> float:
        noise = np.abs(self.inserted[:, about].sum(1)).mean()
        return max(SMALLEST, float(clearance(spans) * noise))

    def least(self, about: slice) -> np.ndarray:
        """`[span]`: the lesser of its two effects."""
        return np.minimum(self.removed[:, about].sum(1), self.filled[:, about].sum(1))


@dataclass(frozen=True, eq=False)
class SourceSearch:
    """The runs behind an explanation. `about` picks the reply's tokens."""

    variants: Variants
    spans: Sequence[Span]
    fillers: Changes
    about: slice

    def single(self) -> tuple[np.ndarray, Removals, np.ndarray]:
        """The reply's log-probabilities, each span's removal, and the top tokens when filled."""
        inserted = self.variants.insertions(self.spans, INSERTIONS)
        changed = [{span: text} for span in self.spans for text in ("", self.fillers[span])]
        self.variants.remember()
        scores, tops = self._run("Removing spans", [{}, *changed, *inserted])
        lost, end = scores[0] - scores[1:], len(changed)
        return scores[0], Removals(lost[:end:2], lost[1:end:2], lost[end:]), tops[2 : end + 1 : 2]

    def alone(self) -> np.ndarray:
        """`[span]`: what each adds to a prompt that has none of the others."""
        empty = dict.fromkeys(self.spans, "")
        scores, _ = self._run("Adding spans", [empty, *(_but(empty, s) for s in self.spans)])
        return (scores[1:] - scores[0])[:, self.about].sum(1)

    def without_others(
        self, suspects: list[int], whole: float, threshold: float
    ) -> Removals | None:
        """What each suspect adds back once all are gone. None if the reply does not miss them."""
        spans = [self.spans[index] for index in suspects]
        gone, filled = dict.fromkeys(spans, ""), {span: self.fillers[span] for span in spans}
        bases, _ = self._run("Removing spans together", [gone, filled])
        if (whole - bases[:, self.about].sum(1)).min() <= threshold:
            return None
        # A reply that has become unlikely is moved more easily, so the control is made afresh.
        inserted = [gone | one for one in self.variants.insertions(spans, INSERTIONS)]
        back = [_but(base, span) for base in (gone, filled) for span in spans]
        scores, _ = self._run("Adding spans back", [*back, *inserted])
        removed, refilled, controls = np.split(scores, [len(spans), 2 * len(spans)])
        return Removals(removed - bases[0], refilled - bases[1], controls - bases[0])

    def _run(self, label: str, changes: Sequence[Changes]) -> tuple[np.ndarray, np.ndarray]:
        found = []
        with progress(label, len(changes)) as advance:
            for answers in self.variants.run(changes):
                found.append(answers)
                advance(1)
        scores, tops = map(np.stack, zip(*found, strict=True))
        return scores.astype(float), tops


def suspects_of(alone: np.ndarray, effect: np.ndarray, marked: np.ndarray) -> list[int]:
    """The spans that give most by themselves, but for those whose removal already shows it."""
    hidden = np.flatnonzero((alone > 0) & ~(marked & (effect >= alone / 2)))
    ranked = hidden[np.argsort(-alone[hidden], kind="stable")]
    strong = int((alone[ranked] >= alone[ranked].max(initial=0) / 2).sum())
    return sorted(ranked[: max(FEWEST_SUSPECTS, strong)].tolist())


def _but(changes: Changes, span: Span) -> Changes:
    return {other: text for other, text in changes.items() if other != span}
