"""What each head writes to the residual stream, and what each reader would make of another stream.

A reader is a head's q, k or v, an MLP, or the logits. Its norm is the model's own module, and its
matrix is taken from the model's own projection.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.attention import is_latent
from mechkit.hooks.backends.names import child, parts_of
from mechkit.hooks.backends.wiring import Point
from mechkit.hooks.linear import Norm, Projection, call
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import Activation, Request, Spot, Write
from mechkit.messages import MechkitError
from mechkit.results.models import rounding
from mechkit.runtime.kernels import precision

NEEDED = ("q", "k", "v", "head", "attn_out", "mlp_in", "mlp_out")


@dataclass(frozen=True)
class Affine:
    """`x @ weight + bias`."""

    weight: Float[Tensor, "input output"]
    bias: Float[Tensor, "output"]

    @classmethod
    def of(cls, point: Point, width: int, architecture: Architecture) -> "Affine":
        """A plain layer lends its weights. Any other, adapted or quantized, is run to find them."""
        module, kind = point.module, type(point.module).__name__
        weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
        if (type(module) is nn.Linear or kind == "Conv1D") and _is_plain(weight):
            assert weight is not None
            weight = weight if kind == "Conv1D" else weight.T
            bias = weight.new_zeros(weight.shape[1]) if bias is None else bias
        else:
            found = call(
                module, torch.eye(width + 1, width, device=architecture.device), architecture
            )
            weight, bias = found[:-1] - found[-1], found[-1]
        return cls(point.pick(weight.detach()), point.pick(bias.detach()))


class Stream:
    """The two ends of every edge. `seen` holds one run's values, by which each norm is found."""

    def __init__(self, architecture: Architecture, seen: Mapping[Spot, Tensor]) -> None:
        self._architecture = architecture
        self._matrix = cache(partial(_matrix_of, architecture))
        self._after = cache(lambda layer: Projection(architecture, "head", layer).norm)
        self._norms: dict[Spot, Norm] = {}
        for layer, block in enumerate(architecture.blocks):
            norms = [child for child in block.children() if "Norm" in type(child).__name__]
            for site, sharing in (("v", "qkv"), ("mlp_in", ["mlp_in"])):
                errors = {}
                for norm in (Norm(module, architecture) for module in (None, *norms)):
                    self._norms[site, layer] = norm
                    errors[norm] = self._misread(site, layer, seen, [0])
                best = min(errors, key=errors.__getitem__)
                self._norms |= {(module, layer): best for module in sharing}

    def source(self, site: str, layer: int) -> Spot:
        """The residual that a reader reads. In a parallel block, all read the same one."""
        if site == "resid_post":
            return site, layer
        later = site == "mlp_in" and "resid_mid" in self._architecture.widths
        return "resid_mid" if later else "resid_pre", layer

    def written(
        self,
        layer: int,
        z: Float[Tensor, "token width"],
        heads: Sequence[int] | slice = slice(None),
    ) -> Float[Tensor, "head token width"]:
        """What some heads add. A norm that follows them keeps the divisor of the run of `z`."""
        out, norm, count = (
            self._matrix("head", layer),
            self._after(layer),
            self._architecture.n_heads,
        )
        x = z.to(out.weight)
        each = _of_heads(x.unflatten(1, (count, -1)).transpose(0, 1), heads)
        added = (each @ _of_heads(out.weight.unflatten(0, (count, -1)), heads)).float()
        if norm.module is not None:
            added = norm.through(added) * norm.scale((x @ out.weight + out.bias).float())
        scale = self._architecture.branch_scale
        return (added if scale == 1 else added * scale).to(z.device)

    def change(
        self, layer: int, z: Tensor, other: Tensor, heads: Sequence[int] | slice = slice(None)
    ) -> Float[Tensor, "head token width"]:
        """What some heads add from `z`, less what they add from `other`."""
        if self._after(layer).module is None:
            return self.written(layer, z - other, heads)
        return self.written(layer, z, heads) - self.written(layer, other, heads)

    def read(
        self, site: str, layer: int, residuals: Tensor, heads: Sequence[int] | slice = slice(None)
    ) -> Float[Tensor, "reader token size"]:
        """The values at `site` of readers that see `residuals[reader, token, width]`.

        One head may read many residuals, and many heads one.
        """
        if site == "resid_post":
            return residuals
        normed = self._norms[site, layer](residuals)
        if site == "mlp_in":
            return normed
        for module in self._compressing(site, layer):
            normed = call(module, normed, self._architecture)
        matrix, count = self._matrix(site, layer), self._architecture.heads(site, layer)
        weight = _of_heads(matrix.weight.unflatten(1, (count, -1)).transpose(0, 1), heads)
        projected = normed.to(weight) @ (weight[0] if len(weight) == 1 else weight)
        return (projected + matrix.bias.view(count, 1, -1)[heads]).to(residuals)

    def carried(
        self, site: str, layer: int, head: int, residual: Tensor, parts: Tensor
    ) -> Float[Tensor, "*part token size"]:
        """What `parts` of a residual add to one head's q, k or v, at its norm's own divisor."""
        if is_latent(parts_of(self._architecture.blocks[layer])[0]):
            raise MechkitError("Under latent attention a query or a key is no sum of its writers.")
        norm, count = self._norms[site, layer], self._architecture.heads(site, layer)
        weight = self._matrix(site, layer).weight.unflatten(1, (count, -1))[:, head]
        return (norm.through(parts) * norm.scale(residual)) @ weight.to(residual)

    def pull_back(
        self, site: str, layer: int, residual: Tensor, gradient: Float[Tensor, "token width"]
    ) -> Float[Tensor, "reader token width"]:
        """From a gradient at `site`, the gradient in each reader's own copy of the residual."""
        count = self._architecture.heads(site, layer) if site in "qkv" else 1
        with torch.inference_mode(False), torch.enable_grad():
            copies = residual.expand(count, -1, -1).clone().requires_grad_()
            each = gradient.unflatten(1, (count, -1)).transpose(0, 1).clone()
            return torch.autograd.grad(self.read(site, layer, copies), copies, each)[0]

    def mismatch(self, seen: Mapping[Spot, Tensor]) -> tuple[float, Spot]:
        """The largest relative error in rebuilding a run of two or more tokens, and its place."""
        errors = {}
        for layer in range(self._architecture.n_layers):
            for site in ("q", "k", "v", "mlp_in"):
                errors[site, layer] = self._misread(site, layer, seen, slice(None))
            before, after = seen["resid_pre", layer], seen["resid_post", layer]
            rest = after - before - seen["mlp_out", layer]
            rest = rest - self.written(layer, seen["head", layer]).sum(0)
            # What no writer accounts for must be a bias, which is the same for every token.
            errors["resid_post", layer] = float((rest - rest.mean(0)).norm() / after.norm())
        worst = max(errors, key=errors.__getitem__)
        return errors[worst], worst

    def _misread(
        self, site: str, layer: int, seen: Mapping[Spot, Tensor], heads: list[int] | slice
    ) -> float:
        ours = self.read(site, layer, seen[self.source(site, layer)][None], heads)
        ours = ours.transpose(0, 1).flatten(1)
        theirs = seen[site, layer][:, : ours.shape[1]]
        return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))

    def _compressing(self, site: str, layer: int) -> list[nn.Module]:
        """What latent attention puts before the projection of its queries."""
        attention = parts_of(self._architecture.blocks[layer])[0]
        steps = (child(attention, [name]) for name in ("q_a_proj", "q_a_layernorm") if site == "q")
        return [step for step in steps if step is not None]


def _of_heads(x: Float[Tensor, "head ..."], heads: Sequence[int] | slice) -> Tensor:
    """Neighbours are taken where they lie. Copying a matrix takes longer than using it."""
    if not isinstance(heads, slice) and list(heads) == list(range(heads[0], heads[-1] + 1)):
        heads = slice(heads[0], heads[-1] + 1)
    return x[heads]


def _matrix_of(architecture: Architecture, site: str, layer: int) -> Affine:
    if site != "head":
        point = architecture.projection(site, layer)
        width = getattr(point.module, "in_features", architecture.widths["resid_pre"])
        return Affine.of(point, width, architecture)
    out = parts_of(architecture.blocks[layer])[1]
    assert out is not None
    return Affine.of(Point(out), architecture.widths["head"], architecture)


def stream_of(
    model: HookedModel, tokens: tuple[int, ...], writes: tuple[Write, ...] = ()
) -> Stream:
    """Found on one prompt, whose run it must rebuild."""
    tokens = tokens if len(tokens) > 1 else tokens * 2
    sites = [*NEEDED, *(site for site in model.sites if site.startswith("resid"))]
    layers, at = tuple(range(model.n_layers)), (len(tokens) - 2, len(tokens) - 1)
    reads = tuple(Activation(site, layers, at) for site in sites)
    (answers,) = model.run([Request(tokens, writes, reads)], remember=True)
    seen = {(s, n): x[n] for s, x in zip(sites, answers, strict=True) for n in layers}
    with model.weights() as architecture:
        stream = Stream(architecture, seen)
        error, (site, layer) = stream.mismatch(seen)
    if not error <= rounding(str(precision(model.device, model.dtype)).removeprefix("torch.")):
        raise MechkitError(
            f"{model.name} cannot be split into edges: rebuilt from the residual stream, its "
            f"{site} in layer {layer} is off by {error:.1%}. Something else, such as a hook, "
            "writes there. Use mk.patch, which needs no edges."
        )
    return stream


def _is_plain(weight: Tensor | None) -> bool:
    return type(weight) is nn.Parameter and not weight.is_meta
