"""What each part of the model adds directly to a logit, with the norms' divisors held fixed."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechkit.data import Prompt
from mechkit.hooks import HookedModel, linear
from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.request import Activation, Logits, Request, Write
from mechkit.messages import MechkitError
from mechkit.metrics.metric import Example
from mechkit.results.models import rounding
from mechkit.runtime.kernels import precision
from mechkit.runtime.progress import progress

RUNS_AT_ONCE = 128


class Part(NamedTuple):
    site: str
    layer: int | None = None
    head: int | None = None
    unit: int | None = None


@dataclass(frozen=True)
class LogitQuery:
    """After `tokens`, the mean logit of `right` minus that of `wrong`, if there are any."""

    tokens: tuple[int, ...]
    right: tuple[int, ...]
    wrong: tuple[int, ...] = ()
    writes: tuple[Write, ...] = ()

    @classmethod
    def of(cls, example: Example, prompt: Prompt, writes: tuple[Write, ...]) -> "LogitQuery":
        """For an example's answers, after its own prompt or its corrupted one."""
        if not example.rights:
            raise MechkitError("There is no answer whose logit could be split. Give one.")
        return cls(
            prompt.stem, example.tokens[: example.rights], example.tokens[example.rights :], writes
        )

    @property
    def weights(self) -> Tensor:
        sides = ((1.0, self.right), (-1.0, self.wrong))
        return torch.tensor([sign / len(side) for sign, side in sides for _ in side], device="cpu")


def direct_shares(
    model: HookedModel, runs: Sequence[LogitQuery], neurons: Collection[int] = ()
) -> tuple[list[Part], np.ndarray, np.ndarray]:
    """The parts, their shares `[run, part]`, and the model's own value `[run]`, which is their sum.

    In the layers `neurons`, the MLP is split into its neurons and its bias.
    """
    if lacking := [site for site in ("head", "attn_out", "mlp_out") if site not in model.sites]:
        raise MechkitError(
            f"The logits of {model.name} cannot be split into shares: it has no site "
            f'"{lacking[0]}", so its residual is not a sum of heads and MLPs. Patch it instead.'
        )
    every = tuple(range(model.n_layers))
    spots = [("resid_pre", (0,)), ("resid_post", every[-1:]), ("mlp_out", every)]
    spots += [("head", run) for run in model.alike("head")]
    spots += [("neuron", run) for run in model.alike("neuron", neurons)] if neurons else []
    if headless := set(every) - set(model.layers_of("head")):
        spots.append(("attn_out", tuple(sorted(headless))))
    with model.weights() as architecture:
        spots += [("layer_input", every)] if "layer_input" in architecture.points else []
    answered = model.run((_request(run, spots) for run in runs), remember=len(runs) == 1)
    shares, totals = [], []
    with progress("Attributing", len(runs)) as advance:
        for first in range(0, len(runs), RUNS_AT_ONCE):
            some = runs[first : first + RUNS_AT_ONCE]
            *values, logits = zip(*islice(answered, len(some)), strict=True)
            read = {
                (site, layer): x
                for (site, layers), by_layer in zip(spots, values, strict=True)
                for layer, x in zip(layers, torch.cat(by_layer, dim=1), strict=True)
            }
            total = torch.stack(
                [logit @ run.weights for logit, run in zip(logits, some, strict=True)]
            )
            with model.weights() as architecture:
                found = _split(model, architecture, some, read)
                _check_sum(model, architecture, found.values(), total)
            shares.append(torch.stack(list(found.values()), dim=1))
            totals.append(total)
            advance(len(some))
    return list(found), torch.cat(shares).numpy(), torch.cat(totals).numpy()


def _request(run: LogitQuery, spots: list[tuple[str, tuple[int, ...]]]) -> Request:
    at, tokens = (len(run.tokens) - 1,), run.right + run.wrong
    reads = (Activation(site, layers, at) for site, layers in spots)
    return Request(run.tokens, run.writes, (*reads, Logits(at * len(tokens), tokens)))


def _split(
    model: HookedModel,
    architecture: Architecture,
    runs: Sequence[LogitQuery],
    read: dict[tuple[str, int], Tensor],
) -> dict[Part, Tensor]:
    tokens = torch.tensor([token for run in runs for token in run.right + run.wrong], device="cpu")
    mix = torch.block_diag(*(run.weights[None] for run in runs))  # [run, token]
    weights, biases = linear.unembedding_of(architecture, tokens)
    norm, final = linear.final_norm(architecture), read[end := ("resid_post", model.n_layers - 1)]
    at_end, constant = norm.pull_back(final, mix @ weights)
    found = {
        Part("embedding"): (read[start := ("resid_pre", 0)] * at_end).sum(-1)
        * model.carried(start, end)
    }
    for layer in range(architecture.n_layers):
        toward = at_end * model.carried(("resid_pre", layer), end)
        if (x := read.get(("head", layer))) is not None:
            pulled, bias = linear.Projection(architecture, "head", layer).pull_back(x, toward)
            heads = (x * pulled).unflatten(1, (architecture.heads("head", layer), -1)).sum(-1).T
            found |= {Part("head", layer, head): share for head, share in enumerate(heads)}
            found[Part("attn_bias", layer)] = bias
        for site in ("attn_out", "layer_input"):
            if (site, layer) in read:
                found[Part(site, layer)] = (read[site, layer] * toward).sum(-1)
        if (neurons := read.get(("neuron", layer))) is None:
            found[Part("mlp_out", layer)] = (read["mlp_out", layer] * toward).sum(-1)
            continue
        pulled, bias = linear.Projection(architecture, "neuron", layer).pull_back(neurons, toward)
        found |= {
            Part("neuron", layer, unit=n): share for n, share in enumerate((neurons * pulled).T)
        }
        found[Part("mlp_bias", layer)] = bias
    found[Part("final_bias")] = constant + mix @ biases
    if cap := getattr(architecture.config, "final_logit_softcapping", None):
        counts = torch.tensor([len(run.right + run.wrong) for run in runs], device="cpu")
        raw = (norm(final).repeat_interleave(counts, dim=0) * weights).sum(-1) + biases
        found[Part("logit_cap")] = mix @ (cap * torch.tanh(raw / cap) - raw)
    return found


def _check_sum(
    model: HookedModel, architecture: Architecture, shares: Iterable[Tensor], logits: Tensor
) -> None:
    parts = torch.stack(list(shares))
    allowed = rounding(
        str(precision(architecture.device, architecture.dtype)).removeprefix("torch.")
    )
    missed = (parts.sum(0) - logits).abs() - allowed * (parts.norm(dim=0) + 1)
    if not (missed <= 0).all():
        row = int(missed.argmax())
        raise MechkitError(
            f"The logits of {model.name} cannot be split into shares: its parts add up to "
            f"{parts.sum(0)[row]:.3g}, and its own value is {logits[row]:.3g}. Something else "
            "writes to its residual, such as an edit or a hook, or its last steps are not linear."
        )
