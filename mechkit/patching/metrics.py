"""What is read from a run, and the metrics that follow from it. All come from one pass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mechkit.behavior.readouts import Metric, one_number
from mechkit.data import Prompt
from mechkit.hooks.request import (
    Distribution,
    Divergence,
    Logits,
    LogProbs,
    Read,
    Request,
    Top,
    Write,
)
from mechkit.patching.pairs import Pair

Values = dict[str, Tensor]  # each [run, ...]

# Beside the metrics, under names that no function has.
SUCCESS, TOP = "is success", "top tokens"


@dataclass(frozen=True, eq=False)
class Gauge:
    """Measures runs of one pair. `reference` is its clean run's distribution, for KL."""

    pair: Pair
    metrics: Mapping[str, Metric]
    top: int = 0
    reference: Tensor | None = None

    def reads(self, prompt: Prompt) -> dict[str, Read]:
        """What is read at the decision."""
        at, tokens = (len(prompt.stem) - 1,), self.pair.right + self.pair.wrong
        reads: dict[str, Read] = {"logits": Logits(at * len(tokens), tokens)}
        if "probability" in self.metrics or "token_sets" in self.metrics:
            reads["log_probs"] = LogProbs(at * len(tokens), tokens)
        if self.reference is not None:
            reads["kl"] = Divergence(at, self.reference)
        if any(map(callable, self.metrics.values())):
            reads["distribution"] = Distribution(at)
        if self.top or not self.pair.wrong:
            reads["top"] = Top(at, max(1, self.top))
        return reads

    def requests(self, prompt: Prompt, writes: tuple[Write, ...]) -> Iterator[Request]:
        """The `per_run` requests that one run takes."""
        yield Request(prompt.stem, writes, tuple(self.reads(prompt).values()))
        last = len(prompt.tokens) - 1
        for answer in prompt.answers if "margin" in self.metrics else ():
            read = LogProbs(tuple(range(last, last + len(answer))), answer)
            yield Request(prompt.tokens + answer[:-1], writes, (read,))

    @property
    def per_run(self) -> int:
        return 3 if "margin" in self.metrics else 1

    def take(self, answered: Iterator[tuple[Tensor, ...]], runs: int) -> Values:
        """The metrics of the next `runs` runs."""
        # A user's metric reads a whole distribution for each run, so few are held at once.
        parts = []
        for first in range(0, runs, 256):
            some = range(min(256, runs - first))
            flat = [[x for _ in range(self.per_run) for x in next(answered)] for _ in some]
            parts.append(
                self._evaluate([torch.stack(column) for column in zip(*flat, strict=True)])
            )
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _evaluate(self, columns: list[Tensor]) -> Values:
        pair, count = self.pair, len(self.pair.right)
        read = dict(zip([*self.reads(pair.clean), "answer", "wrong"], columns, strict=False))
        logit_diff = read["logits"][:, :count].mean(1) - read["logits"][:, count:].mean(1)
        values: Values = {}
        for name, metric in self.metrics.items():
            if callable(metric):
                own = [metric(log_probs, pair.row) for log_probs in read["distribution"][:, 0]]
                values[name] = torch.stack([one_number(value, name, pair.index) for value in own])
            elif metric == "logit_diff":
                values[name] = logit_diff
            elif metric == "margin":
                values[name] = read["answer"].mean(1) - read["wrong"].mean(1)
            elif metric == "kl":
                values[name] = read["kl"][:, 0]
            else:
                chances = read["log_probs"].exp()
                against = chances[:, count:].sum(1) if metric == "token_sets" else 0
                values[name] = chances[:, :count].sum(1) - against
        if pair.wrong:
            values[SUCCESS] = values.get("margin", values.get("token_sets", logit_diff)) > 0
        else:
            values[SUCCESS] = torch.isin(read["top"][:, 0, 1, 0], torch.tensor(pair.right))
        if self.top:
            values[TOP] = read["top"][:, 0]
        return values
