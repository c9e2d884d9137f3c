"""The metrics that have names, and a user's function as one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import log
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mechkit.data import Prompt
from mechkit.hooks.functions import check_parameters, keeping_gradient
from mechkit.hooks.request import Distribution, Divergence, Logits, LogProbs, Top
from mechkit.messages import MechkitError, choose
from mechkit.metrics.metric import Example, Metric, Reading
from mechkit.runtime.user_code import function_in_file

# A name; or a function of the next token's log-probabilities, [vocab], and the item's row.
MetricLike: TypeAlias = str | Callable[[Any, Mapping[str, Any]], Any] | Metric
Answers = Mapping[str, Tensor]


def _decision(prompt: Prompt) -> tuple[int]:
    return (len(prompt.stem) - 1,)


def _at_decision(kind: type[Logits | LogProbs], example: Example, prompt: Prompt) -> Reading:
    return Reading(example.shared, kind(_decision(prompt) * len(example.tokens), example.tokens))


def _phrases(example: Example, prompt: Prompt) -> dict[str, Reading]:
    last = len(prompt.tokens) - 1
    return {
        f"phrase {n}": Reading(
            answer[:-1], LogProbs(tuple(range(last, last + len(answer))), answer)
        )
        for n, answer in enumerate(example.answers)
    }


def _whole_answers(example: Example, answers: Answers) -> Tensor:
    """`[run, answer]`: the log-probability of each, from the token where they part."""
    phrases = (answers[f"phrase {n}"] for n in range(len(example.answers)))
    return torch.stack([phrase[:, len(example.shared) :].sum(1) for phrase in phrases], dim=1)


class LogitDiff(Metric):
    """The right answers' mean logit minus the wrong ones'."""

    name, title, answers = "logit_diff", "logit difference", 2

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        logits = _at_decision(Logits, example, prompt)  # it refuses answers that never part
        return {"logits": logits} if example.settled else _phrases(example, prompt)

    def value(self, example: Example, answers: Answers) -> Tensor:
        scores = answers["logits"] if example.settled else _whole_answers(example, answers)
        return scores[:, : example.rights].mean(1) - scores[:, example.rights :].mean(1)


@dataclass(frozen=True)
class Margin(Metric):
    """The right phrase's mean or summed token log-probability, minus the best wrong one's."""

    rule: str = "mean"
    name, answers = "margin", 2

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        if example.rights > 1:
            raise MechkitError('"margin" has one right phrase. For sets, use "token_sets".')
        if max(map(len, example.answers)) > 1:
            return _phrases(example, prompt)
        return {"logits": _at_decision(Logits, example, prompt)}  # no other token's is needed

    def value(self, example: Example, answers: Answers) -> Tensor:
        if max(map(len, example.answers)) > 1:
            phrases = (answers[f"phrase {n}"] for n in range(len(example.answers)))
            scores = torch.stack([getattr(phrase, self.rule)(1) for phrase in phrases], dim=1)
        else:
            scores = answers["logits"]
        return scores[:, 0] - scores[:, 1:].amax(1)


class Probability(Metric):
    """That of the right answers."""

    name, answers, threshold = "probability", 1, 0.5

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        log_probs = _at_decision(LogProbs, example, prompt)
        return {"log_probs": log_probs} if example.settled else _phrases(example, prompt)

    def value(self, example: Example, answers: Answers) -> Tensor:
        return self._logs(example, answers)[:, : example.rights].exp().sum(1)

    def _logs(self, example: Example, answers: Answers) -> Tensor:
        return answers["log_probs"] if example.settled else _whole_answers(example, answers)


class LogProbability(Probability):
    name, title, threshold = "log_probability", "log-probability", log(0.5)

    def value(self, example: Example, answers: Answers) -> Tensor:
        return self._logs(example, answers)[:, : example.rights].logsumexp(1)


class TokenSets(Probability):
    name, threshold = "token_sets", 0.0
    title = "probability of the right answers minus that of the wrong ones"

    def value(self, example: Example, answers: Answers) -> Tensor:
        chances = self._logs(example, answers).exp()
        return chances[:, : example.rights].sum(1) - chances[:, example.rights :].sum(1)


class KL(Metric):
    """From the next token's distribution in the clean, or unedited, run."""

    name, title = "kl", "KL from the clean run"
    threshold, lower_is_better, needs_reference = None, True, True

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        assert example.reference is not None
        return {"kl": Reading(example.shared, Divergence(_decision(prompt), example.reference))}

    def value(self, example: Example, answers: Answers) -> Tensor:
        return answers["kl"][:, 0]


class Loss(Metric):
    """The mean over the example's own tokens. A corrupted run, too, is to predict those."""

    name, threshold, lower_is_better, at_decision = "loss", None, True, False

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        first, tokens, row = example.first_scored, example.prompt.tokens, example.index + 1
        if len(tokens) <= first:
            raise MechkitError(
                f"Row {row} has no token that follows another, so it has no loss. "
                "Lengthen it, or give bos=True."
            )
        if len(prompt.tokens) != len(tokens):
            raise MechkitError(
                f"Row {row}: the loss is on the clean prompt's {len(tokens)} tokens, and the "
                f"corrupted one has {len(prompt.tokens)}. Even them out, or use another metric."
            )
        read = LogProbs(tuple(range(first - 1, len(tokens) - 1)), tokens[first:])
        return {"loss": Reading(example.shared, read)}

    def value(self, example: Example, answers: Answers) -> Tensor:
        return -answers["loss"].mean(1)


@dataclass(frozen=True)
class TokenLogit(Metric):
    name: str
    token: int

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        return {self.name: Reading(example.shared, Logits(_decision(prompt), (self.token,)))}

    def value(self, example: Example, answers: Answers) -> Tensor:
        return answers[self.name][:, 0]


@dataclass(frozen=True)
class TopTokens(Metric):
    """Not one number a run, but `[run, (log-probability, token), rank]`."""

    name: str
    count: int

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        return {f"top {self.count}": Reading(example.shared, Top(_decision(prompt), self.count))}

    def value(self, example: Example, answers: Answers) -> Tensor:
        return answers[f"top {self.count}"][:, 0]


@dataclass(frozen=True)
class UserMetric(Metric):
    name: str
    function: Callable[[Any, Mapping[str, Any]], Any]
    lower_is_better = None

    def reads(self, example: Example, prompt: Prompt) -> dict[str, Reading]:
        return {"distribution": Reading(example.shared, Distribution(_decision(prompt)))}

    def value(self, example: Example, answers: Answers) -> Tensor:
        distributions = answers["distribution"][:, 0]
        with keeping_gradient(distributions, f'The metric "{self.name}"'):
            values = [self.function(log_probs.clone(), example.row) for log_probs in distributions]
        return torch.stack([self._one_number(value, example.index) for value in values])

    def _one_number(self, value: Any, row: int) -> Tensor:
        """A NaN would pass for a missing value."""
        with suppress(RuntimeError, TypeError, ValueError):
            if (number := torch.as_tensor(value, device="cpu").float().reshape(())).isfinite():
                return number
        raise MechkitError(
            f'Row {row + 1}: the metric "{self.name}" gave {value!r:.60}. Let it return one finite '
            "number."
        )


METRICS: Mapping[str, Metric] = {
    metric.name: metric
    for metric in (
        LogitDiff(),
        Margin(),
        Probability(),
        LogProbability(),
        KL(),
        TokenSets(),
        Loss(),
    )
}


def parse_metrics(
    metric: MetricLike | Sequence[MetricLike], *, rule: str = "mean", taken: Sequence[str] = ()
) -> dict[str, Metric]:
    """Each metric under its name; a user's function goes by its own, unless that is `taken`."""
    if isinstance(metric, str):
        metric = metric.split(",")
    metrics: dict[str, Metric] = {}
    for given in metric if isinstance(metric, Sequence) else [metric]:
        if isinstance(given, str):
            given = function_in_file(given) or given.strip()
        if isinstance(given, Metric):
            metrics[given.name] = given
        elif callable(given):
            name = getattr(given, "__name__", "custom").strip("<>")
            check_parameters(given, ("log_probs", "row"), f'The metric "{name}"')
            if name in (*metrics, *METRICS, *taken):
                name = f"{name}_{len(metrics)}"
            metrics[name] = UserMetric(name, given)
        else:
            name = choose(str(given), METRICS, "metric")
            metrics[name] = Margin(rule) if name == "margin" else METRICS[name]
    return metrics
