"""The log-probabilities of items' answers, under many interventions at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mechkit._messages import choose, progress
from mechkit.behavior.items import Items
from mechkit.data import Prompt
from mechkit.hooks import Edit, HookedModel, bind, check_edits
from mechkit.hooks.request import LogProbs, Request, Top, Write

RULES = ("mean", "sum")


@dataclass(frozen=True, eq=False)
class Measured:
    """Scores of each answer, right one first. Indexing it picks sets of edits."""

    sums: np.ndarray  # [set, row, answer]: the log-probability of the whole phrase
    lengths: np.ndarray  # [row, answer], in tokens
    top1: np.ndarray  # [set, row]: the likeliest token at the decision is the right answer's

    def __getitem__(self, sets: int | slice | Sequence[int]) -> "Measured":
        return Measured(self.sums[sets], self.lengths, self.top1[sets])

    def scores(self, rule: str = "mean") -> np.ndarray:
        """Each phrase's mean token log-probability, or its sum."""
        return self.sums / self.lengths if choose(rule, RULES, "rule") == "mean" else self.sums

    def margin(self, rule: str = "mean") -> np.ndarray:
        """Answer minus wrong."""
        scores = self.scores(rule)
        return scores[..., 0] - scores[..., 1]

    @property
    def mass(self) -> np.ndarray:
        """The probability that the answers hold together."""
        return np.exp(self.sums).sum(axis=-1)


def measure(
    model: HookedModel, items: Items, edit_sets: Sequence[Sequence[Edit]] = ((),)
) -> Measured:
    """Score every item under each set of edits. The work before an edit is done once for all."""
    check_edits(model, [edit for edits in edit_sets for edit in edits])
    items.join.run(model)
    lengths = np.array([[len(answer) for answer in prompt.answers] for prompt in items.prompts])
    sums = np.empty((len(edit_sets), *lengths.shape))
    top1 = np.empty(sums.shape[:2], dtype=bool)
    answered = model.run(
        request
        for row, prompt in zip(items.rows, items.prompts, strict=True)
        for edits in edit_sets
        for request in _requests(prompt, bind(model, edits, prompt, row))
    )
    with progress("Scoring", len(items)) as advance:
        for row, prompt in enumerate(items.prompts):
            decisive = prompt.answers[0][len(prompt.stem) - len(prompt.tokens)]
            for index in range(len(edit_sets)):
                own = [next(answered) for _ in prompt.answers]
                sums[index, row] = [sum(answers[0].tolist()) for answers in own]
                top1[index, row] = own[0][1].tolist()[0][1][0] == decisive
            advance(1)
    return Measured(sums, lengths, top1)


def _requests(prompt: Prompt, writes: tuple[Write, ...]) -> Iterator[Request]:
    last, top = len(prompt.tokens) - 1, (Top(prompt.positions("decision")),)
    for index, answer in enumerate(prompt.answers):
        read = LogProbs(tuple(range(last, last + len(answer))), answer)
        yield Request(prompt.tokens + answer[:-1], writes, (read, *(top if index == 0 else ())))
