"""The gradient of a metric at some sites of a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from mechkit.data import Prompt
from mechkit.hooks import HookedModel
from mechkit.hooks.request import Activation, Request, Shift, Spot, Write
from mechkit.messages import MechkitError
from mechkit.metrics.measurement import Measurement

Answers = tuple[Tensor, ...]
BySpot = dict[Spot, Tensor]  # each [position, width]


@dataclass(frozen=True, eq=False)
class GradientRun:
    """A prompt under some writes, and where its gradient is taken, after any write there."""

    measurement: Measurement
    prompt: Prompt
    writes: tuple[Write, ...]
    spots: Sequence[Spot]
    positions: tuple[int, ...]
    watched: Sequence[Spot] = ()  # whose values at those positions are wanted too

    def requests(self, model: HookedModel) -> list[Request]:
        zero = torch.zeros(1, 1, device="cpu").expand(len(self.positions), 1)
        shifts = (
            Write(
                site, layer, self.positions, Shift(zero.expand(-1, model.site_width(site, layer)))
            )
            for site, layer in self.spots
        )
        return list(self.measurement.requests(self.prompt, (*self.writes, *shifts)))


def metric_gradients(
    model: HookedModel, metric: str, runs: Sequence[GradientRun]
) -> Iterator[tuple[BySpot, BySpot]]:
    """For each run, the metric's gradient at its `spots`, and its values at those `watched`."""
    by_run = [run.requests(model) for run in runs]
    weights = _chain_rule(model, metric, runs, by_run)
    asked = [(index, nth) for index, some in enumerate(by_run) for nth in range(len(some))]
    seen: dict[int, BySpot] = {}

    def request(index: int, nth: int) -> Request:
        run, own = runs[index], by_run[index][nth]
        more = (Activation(site, (layer,), run.positions) for site, layer in run.watched)
        return replace(own, reads=(*own.reads, *more))

    def objective(number: int, answers: Answers) -> Tensor:
        index, nth = asked[number]
        run, count = runs[index], len(by_run[index][nth].reads)
        seen[index] = {s: x[0].detach() for s, x in zip(run.watched, answers[count:], strict=True)}
        if index not in weights:
            return differentiable(run.measurement, metric, [answers[:count]])
        terms = zip(weights[index][nth], answers, strict=False)
        return torch.stack([(weight * answer).sum() for weight, answer in terms]).sum()

    found = model.gradient([request(*which) for which in asked], objective)
    for index, run in enumerate(runs):
        parts = (each[-len(run.spots) :] for each in islice(found, len(by_run[index])))
        sums = [sum(rest, first) for first, *rest in zip(*parts, strict=True)]
        yield dict(zip(run.spots, sums, strict=True)), seen.pop(index)


def differentiable(measurement: Measurement, metric: str, answered: Sequence[Answers]) -> Tensor:
    """One run's metric, which autograd must be able to follow."""
    value = measurement.take(iter(answered), 1)[metric][0]
    if not value.requires_grad and any(x.requires_grad for answers in answered for x in answers):
        raise MechkitError(f'The metric "{metric}" has no gradient. Let it return a torch tensor.')
    return value


def _chain_rule(
    model: HookedModel, metric: str, runs: Sequence[GradientRun], by_run: list[list[Request]]
) -> dict[int, list[Answers]]:
    """Of each run that takes several requests, the metric's gradient in each of their answers.

    Answers of several tokens are such. Their requests may fall in different backward passes.
    """
    several = [index for index, requests in enumerate(by_run) if len(requests) > 1]
    answered, weights = model.run(request for index in several for request in by_run[index]), {}
    for index in several:
        given = list(islice(answered, len(by_run[index])))
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [tuple(x.clone().requires_grad_() for x in answers) for answers in given]
            value = differentiable(runs[index].measurement, metric, leaves)
            weights[index] = [
                torch.autograd.grad(value, some, retain_graph=True, materialize_grads=True)
                for some in leaves
            ]
    return weights
