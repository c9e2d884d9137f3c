"""One head's attention scores, as a bilinear function of the sites q and k.

Between those sites and the scores lie rotary embeddings and, in some families, an RMS norm. With
that norm's divisor held, both are linear, and autograd reads their matrices off the model itself.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.attention import Weights
from mechkit.hooks.backends.wiring import Stop
from mechkit.messages import MechkitError


@dataclass(frozen=True)
class ScoreForm:
    """The score of key t is `(query @ q) @ (keys[t] @ k[t])`, with the head's own q and k."""

    query: Float[Tensor, "size size"]
    keys: Float[Tensor, "key size size"]
    key_head: int  # under grouped-query attention, the one that it shares
    scores: Float[Tensor, "key"]  # before any soft cap
    weights: Float[Tensor, "key"]


def score_form(
    architecture: Architecture, tokens: tuple[int, ...], layer: int, head: int, query: int
) -> ScoreForm:
    """For the token at `query`. It is refused unless it gives the model's own pattern."""
    seen = _observe(architecture, tokens, layer)
    q, k, options = seen["kernel"]
    key_head = head * k.shape[1] // q.shape[1]
    scaling = options.get("scaling") or q.shape[-1] ** -0.5
    scores = (k[0, key_head].float() @ q[0, head, query].float()).detach().cpu() * scaling
    weights = seen["weights"][0, head, query].detach().float().cpu()
    cap, visible = options.get("softcap"), weights > 1e-4
    gaps = (cap * torch.tanh(scores / cap) if cap else scores)[visible] - weights[visible].log()
    rounding = max(
        1e-2, 4 * torch.finfo(architecture.dtype).eps * (1 + scores[visible].abs().max())
    )
    if gaps.max() - gaps.min() > rounding:
        raise MechkitError(
            "This model's attention adds something to the product of a query and a key, so a score "
            'cannot be split. Patch the sites "q" and "k" instead.'
        )
    queries, keys = _matrices(seen["q"], q, head), _matrices(seen["k"], k, key_head)
    return ScoreForm(queries[query] * scaling, keys, key_head, scores, weights)


def _observe(architecture: Architecture, tokens: tuple[int, ...], layer: int) -> dict[str, Any]:
    """The sites q and k, and the kernel's arguments and weights, which autograd ties to them."""
    source = getattr(architecture.points["pattern"][layer], "source", None)
    inner = [type(m).__name__ for m in source.module.modules()] if source else []
    if not isinstance(source, Weights) or any("LayerNorm" in name for name in inner):
        raise MechkitError(
            "A score is split in models that use transformers' attention interface, with no "
            'LayerNorm of queries and keys, on backend="transformers". Patch "q" and "k" instead.'
        )
    seen: dict[str, Any] = {}

    def leaf(site: str, x: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # from here on; the layers before need no graph
        seen[site] = x.detach().clone().requires_grad_()
        return seen[site]

    def end(weights: Tensor) -> Tensor:
        seen["weights"] = weights
        raise Stop

    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack, suppress(Stop):
        for site in "qk":
            stack.enter_context(architecture.points[site][layer].watch(partial(leaf, site)))
        stack.enter_context(
            replace(source, see=lambda *given: seen.update(kernel=given)).watch(end)
        )
        architecture.forward(torch.tensor([tokens], device="cpu"))
    return seen


def _matrices(site: Tensor, used: Tensor, head: int) -> Float[Tensor, "token size size"]:
    """For each token, the map from a head's columns of `site` to its vector in `used`."""
    x, size = site.detach()[0].float(), used.shape[-1]
    own, rows = slice(head * size, (head + 1) * size), []
    for index in range(size):
        with torch.enable_grad():
            values = used[0, head, :, index]
            slope = torch.autograd.grad(values.sum(), site, retain_graph=True)[0][0].float()
        # A norm's gradient lacks the part along its input, which is put back. That input is one
        # head's columns or, in OLMo 2, all of them.
        spans_all = slope.count_nonzero() > slope[:, own].count_nonzero()
        length = (x if spans_all else x[:, own]).square().sum(-1, keepdim=True).clamp(min=1e-30)
        lacking = values.detach().float()[:, None] - (slope * x).sum(-1, keepdim=True)
        rows.append((slope + lacking * x / length)[:, own].cpu())
    return torch.stack(rows, dim=1)
