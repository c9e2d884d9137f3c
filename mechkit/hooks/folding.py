"""Edits as changes of low rank to a model's matrices, where that gives the very same model.

An edit of what a matrix reads or writes is a change to that matrix. The residual is no matrix's
own, so an addition goes into its last writer's bias, and a projection into every writer.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.names import parts_of
from mechkit.hooks.backends.wiring import Point, is_plain_matrix
from mechkit.hooks.edits import Edit
from mechkit.hooks.model import HookedModel
from mechkit.hooks.request import LowRank, Shift, Spot
from mechkit.hooks.site_edits import Scale, Zero
from mechkit.hooks.sites import STAGES
from mechkit.messages import MechkitError

EMBEDDINGS = ("resid_pre", 0)
EVERY_WRITER = 'site="resid_pre,attn_out,mlp_out", layers="all"'


@dataclass
class MatrixChange:
    """A module's matrix `[out, in]` gains `up @ down`, and its bias gains `bias`."""

    module: Any
    up: Tensor
    down: Tensor
    bias: Tensor

    @classmethod
    def of(cls, module: Any) -> "MatrixChange":
        out, inner = module.weight.shape[::-1] if is_turned(module) else module.weight.shape
        return cls(
            module, *(torch.zeros(shape, device="cpu") for shape in ((out, 0), (0, inner), (out,)))
        )

    def after(self, change: LowRank) -> None:
        """Let what the module gives go through `change`."""
        own = getattr(self.module, "bias", None)
        bias = self.bias if own is None else self.bias + own.detach().float().cpu()
        self.bias = self.bias + (bias @ change.read + change.bias) @ change.write
        if change.read.any():
            self._gain(change.write.T, self._times(change.read, transposed=True).T)

    def before(self, change: LowRank) -> None:
        """Let what the module is given go through `change`."""
        written = self._times(change.write.T)
        self.bias = self.bias + written @ change.bias
        if change.read.any():
            self._gain(written, change.read.T)

    def _times(self, columns: Tensor, *, transposed: bool = False) -> Tensor:
        """The matrix as it is by now, or its transpose, times `columns`."""
        weight = self.module.weight.detach()
        matrix = weight.T if is_turned(self.module) != transposed else weight
        up, down = (self.down.T, self.up.T) if transposed else (self.up, self.down)
        parts = [(rows.float() @ columns.to(rows.device)).cpu() for rows in matrix.split(4096)]
        return torch.cat(parts) + up @ (down @ columns)

    def _gain(self, up: Tensor, down: Tensor) -> None:
        self.up, self.down = torch.cat([self.up, up], dim=1), torch.cat([self.down, down])


def is_turned(module: nn.Module) -> bool:
    """Whether its weight is stored as `[in, out]`, as an embedding's and GPT-2's are."""
    return not isinstance(module, nn.Linear)


def folded(model: HookedModel, edits: Sequence[Edit]) -> dict[str, MatrixChange]:
    """By the name of each module that changes. The edits fall at every token."""
    with model.weights() as architecture:
        folding = _Folding(architecture, model.name)
        places = [
            (site, layer, columns, e) for e in edits for site, layer, columns in e.places(model)
        ]
        for site, layer, columns, edit in sorted(places, key=lambda p: (p[1], STAGES[p[0]])):
            folding.add((site, layer), _affine(edit, model.site_width(site, layer), columns))
        names = {module: name for name, module in architecture.network.named_modules()}
    return {names[module]: fold for module, fold in folding.folds.items()}


def _affine(edit: Edit, width: int, columns: Any) -> LowRank:
    change, one = edit.change(0), torch.ones(1, device="cpu")
    if isinstance(edit, Zero | Scale):
        picked = nn.functional.one_hot(
            torch.tensor(columns or range(width), device="cpu"), width
        ).float()
        return LowRank(picked.T, 0 * picked[:, 0], (getattr(edit, "factor", 0.0) - 1) * picked)
    if isinstance(change, Shift) and not change.relative:
        return LowRank(0 * change.value[:, None], one, change.value[None])
    if isinstance(change, LowRank) and not hasattr(edit, "marked"):
        return change
    raise MechkitError(
        f"Weights can add a vector, project, scale or zero, and this {type(edit).__name__} does "
        "something else. Export it as .safetensors, or use mk.Add without relative, or mk.Clamp "
        "to one value."
    )


class _Folding:
    """Takes edits in the order in which the model meets them."""

    def __init__(self, architecture: Architecture, name: str) -> None:
        self._architecture, self._name = architecture, f"{name} ({architecture.config.model_type})"
        self.folds: dict[nn.Module, MatrixChange] = {}
        self._projected: dict[Hashable, set[Spot]] = defaultdict(set)  # writers, by projection

    def add(self, spot: Spot, change: LowRank) -> None:
        site, key = spot[0], (change.read.numpy().tobytes(), change.write.numpy().tobytes())
        if not site.startswith("resid") or spot == EMBEDDINGS:
            self._projected[key].add(spot)
            return self._at(spot, change)
        read, unread = self._writers_before(spot)
        if not change.read.any():
            return self._at(unread[-1], change)
        projects = torch.allclose(
            change.write @ change.read, -torch.eye(len(change.write), device="cpu"), atol=1e-4
        )
        if change.bias.any() or not projects or not set(read) <= self._projected[key]:
            raise MechkitError(
                f"No matrix writes all of {site} in layer {spot[1]}, so weights can only add to "
                "it, or keep a direction out of it from the start. The nearest such edit is "
                f'mk.ProjectOut(direction, {EVERY_WRITER}, at="all", on="both").'
            )
        for writer in unread:
            if writer not in self._projected[key]:
                self.add(writer, change)
        return None

    def _writers_before(self, spot: Spot) -> tuple[list[Spot], list[Spot]]:
        """Those whose output a later part has read by then, and those whose output none has."""
        sequential, steps = "resid_mid" in self._architecture.widths, [[EMBEDDINGS]]
        for layer in range(spot[1] + 1):
            both = [("attn_out", layer), ("mlp_out", layer)]
            steps += [both[:1], both[1:]] if sequential else [both]
        steps = [s for s in steps if (s[-1][1], STAGES[s[-1][0]]) <= (spot[1], STAGES[spot[0]])]
        return [writer for step in steps[:-1] for writer in step], steps[-1]

    def _at(self, spot: Spot, change: LowRank) -> None:
        architecture, (site, layer) = self._architecture, spot
        if spot == EMBEDDINGS:
            return self._embeddings(change)
        if site == "final_norm":
            return self._fold(architecture.unembedding, spot).before(change)
        if site not in architecture.points:
            raise MechkitError(
                f"{self._name} has no {site} whose matrix could hold this edit. Export it as "
                ".safetensors."
            )
        point = architecture.points[site][layer]
        _, out, _, down = parts_of(architecture.blocks[layer])
        if "Norm" in type(point.module).__name__:
            raise MechkitError(
                f"{self._name} norms {site} after its matrix, so no weight can hold an edit of it. "
                'Edit the site "head" or "neuron", or export to .gguf or .safetensors.'
            )
        if site in ("attn_out", "mlp_out"):
            change = LowRank(change.read, change.bias / architecture.branch_scale, change.write)
            return self._fold(out if site == "attn_out" else down, spot).after(change)
        fold = self._fold(point.module if type(point) is Point else None, spot)
        return fold.before(change) if point.side == "input" else fold.after(change)

    def _embeddings(self, change: LowRank) -> None:
        """Of tokens and, where they are learned, of positions."""
        if change.bias.any():
            raise MechkitError("An embedding has no bias. Add at resid_post of layer 0 instead.")
        width, network = self._architecture.widths["resid_pre"], self._architecture.network
        tables: list[Any] = [
            m for m in network.modules() if isinstance(m, nn.Embedding) and m.embedding_dim == width
        ]
        for table in tables or [None]:
            self._fold(table, EMBEDDINGS).after(change)

    def _fold(self, module: Any, spot: Spot) -> MatrixChange:
        if not (isinstance(module, nn.Embedding) or is_plain_matrix(module)):
            raise MechkitError(
                f"In {self._name}, {spot[0]} of layer {spot[1]} comes from no one plain matrix: "
                "it is a mixture of experts, or is fused, adapted, quantized or offloaded. Export "
                "to .gguf or .safetensors, or merge any adapter first."
            )
        return self.folds.setdefault(module, MatrixChange.of(module))
