"""Finds the sites of a model, layer by layer.

Names only propose a part. What is served as a site has been seen, in a short run, to behave as one.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mechkit.hooks.backends import attention as inside
from mechkit.hooks.backends.layouts import Routing, Streams
from mechkit.hooks.backends.names import (
    AFTER_ATTENTION,
    AFTER_MLP,
    EXPERTS,
    LAYER_INPUT,
    MIXERS,
    child,
    gain_of,
    linear_heads,
    parts_of,
)
from mechkit.hooks.backends.pattern import Pattern
from mechkit.hooks.backends.wiring import MODEL_ERRORS, Point
from mechkit.hooks.sites import IN_SOME_LAYERS
from mechkit.messages import MechkitError
from mechkit.results.models import FULL_ROUNDING

Seen = Mapping[Point, Tensor]


class SiteFinder:
    """`points` has each site's place in each layer, or None, and `layer_widths` its width there."""

    config: Any
    blocks: Sequence[nn.Module]
    final_norm: nn.Module | None
    n_layers: int
    n_heads: int
    vocab: int
    branch_scale: float
    pattern_keys: int
    remote: bool | str = False

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    def forward(self, tokens: Tensor, **inputs: Any) -> Any:
        raise NotImplementedError

    def find_sites(self, advice: str) -> None:
        """`advice` is what to say if the blocks are none."""
        self.points: dict[str, list[Any]] = {}
        self.layer_widths: dict[str, dict[int, int]] = {}
        self.widths: dict[str, int] = {}  # in the widest layer
        self.read_only: set[str] = set()
        self._survey(advice)
        self._survey_inside()

    def heads(self, site: str, layer: int) -> int:
        """How many heads share the width of a site; k and v may have fewer than q."""
        attention = parts_of(self.blocks[layer])[0]
        if count := linear_heads(attention, keys=site in ("q", "k")):
            return count
        if site not in ("k", "v"):
            return self.n_heads
        if inside.is_latent(attention):
            return 1
        if queries := self.layer_widths.get("q", {}).get(layer):
            return self.n_heads * self.layer_widths["k"][layer] // queries
        return getattr(self.config, "num_key_value_heads", None) or self.n_heads

    @property
    def _trial_tokens(self) -> Tensor:
        """Two rows that differ only in their last token: in a causal model the rest stays equal.

        The lowest ids are avoided, since they are special tokens, whose norms can be huge.
        """
        rows = [[2011, 2012, 2013, 2014], [2011, 2012, 2013, 2015]]
        return torch.tensor(rows, device="cpu") % self.vocab

    def _survey(self, advice: str) -> None:
        """Run a few tokens, and keep each proposed site that behaves as its name says."""
        self.stream_axis = None if self.remote else self._find_stream_axis()
        layers = [self._propose(block) for block in self.blocks]
        ending = _points(self.final_norm)
        seen = self._observe(
            [*(p for layer in layers for ps in layer.values() for p in ps), *ending]
        )
        for site in ("resid_pre", "resid_post", "head", "mlp_in", "neuron"):
            self._adopt(site, [next(iter(layer[site]), None) for layer in layers], seen)
        self._adopt("final_norm", ending * self.n_layers, seen)
        if not {"resid_pre", "resid_post"} <= self.points.keys():
            raise MechkitError(f"The blocks did not each see every token once. {advice}")
        rows = seen[self.points["resid_post"][-1]].unflatten(0, (2, -1))[:, :-1]
        self.causal = not _differs(rows[0], rows[1], self.dtype)

        found = [self._summands(index, layer, seen) for index, layer in enumerate(layers)]
        self._mlp_adds_residual = True
        if all(found):
            attention, mlp = map(list, zip(*found, strict=True))
            self._adopt("attn_out", attention, seen)
            self._adopt("mlp_out", mlp, seen)
            self._adopt("layer_input", [next(iter(n["layer_input"]), None) for n in layers], seen)
            self._mlp_adds_residual = mlp[-1].module is parts_of(self.blocks[-1])[3]
            if self._reaches(attention[0], mlp[0], seen):
                self.widths["resid_mid"] = self.widths["resid_pre"]
                self.layer_widths["resid_mid"] = self.layer_widths["resid_pre"]

    def _find_stream_axis(self) -> int | None:
        """Gemma 3n and DeepSeek V4 keep several residual streams, along an axis of their own.

        This run is also a process's first, which may round each thread's rows in its own way.
        """
        shapes: list[torch.Size] = []

        def note(x: Tensor) -> Tensor:
            shapes.append(x.shape)
            return x

        with Point(self.blocks[0]).watch(note):
            self.forward(self._trial_tokens)
        if not shapes or len(shapes[0]) != 4:
            return None
        return 2 if shapes[0][:2] == self._trial_tokens.shape else 0

    def _survey_inside(self) -> None:
        """The sites that are no module's own input or output."""
        experts = [child(block, EXPERTS) for block in self.blocks]
        if any(routers := [None if one is None else Routing(one) for one in experts]):
            self._adopt("router", routers, self._observe([*filter(None, routers)]))
        self._survey_attention()

    def _survey_attention(self) -> None:
        """Serve q, k and v if their widths fit the heads, and the pattern if it changes nothing."""
        if not self.n_heads or "head" not in self.points:
            return
        attentions: list[Any] = [parts_of(block)[0] for block in self.blocks]
        heads, end = self.points["head"], self.points["resid_post"][-1]
        sizes = {n: width // self.n_heads for n, width in self.layer_widths["head"].items()}
        ways = {
            n: inside.projections(attentions[n], self.n_heads, size) for n, size in sizes.items()
        }
        proposed = (point for some in ways.values() for way in some for point in way)
        seen = self._observe([*filter(None, [*heads, *proposed]), end])

        def fits(layer: int, way: inside.Projections) -> bool:
            (q, _, v), head = way, seen[heads[layer]]
            if not set(filter(None, way)) <= seen.keys():
                return False
            if v is not None and q.module is v.module:
                held = inside.holds_values(seen[v], head, sizes[layer], self.causal)
                return seen[q].shape == head.shape and held
            return seen[q].shape == head.shape or inside.is_latent(attentions[layer])

        # In a hybrid, each kind of attention may lay them out in its own way.
        firsts = {type(attentions[layer]): layer for layer in reversed(ways)}
        chosen = {
            kind: next((nth for nth, way in enumerate(ways[layer]) if fits(layer, way)), None)
            for kind, layer in firsts.items()
        }
        layout = [
            (None,) * 3 if (nth := chosen.get(type(one))) is None else ways[layer][nth]
            for layer, one in enumerate(attentions)
        ]
        for site, points in zip("qkv", zip(*layout, strict=True), strict=True):
            self._adopt(site, points, seen)

        sources = [
            head and inside.weights(one) for head, one in zip(heads, attentions, strict=True)
        ]
        if any(patterns := [source and self._pattern(source) for source in sources]):
            try:
                watched = self._observe([*filter(None, patterns), end])
            except MODEL_ERRORS:  # its attention takes more than transformers' interface says
                return
            rounding = max(FULL_ROUNDING, 16 * torch.finfo(self.dtype).eps)
            if (watched[end] - seen[end]).norm() <= rounding * seen[end].norm():
                self._adopt("pattern", patterns, watched)

    def _pattern(self, source: Point) -> Point:
        return Pattern(source.module, source=source, columns=self.pattern_keys, causal=self.causal)

    def _propose(self, block: nn.Module) -> dict[str, list[Point]]:
        """Where each site of a block may be, in the order in which the model gets there."""
        attention, out, mlp, down = parts_of(block)
        first = child(block, ["fc1"]) if mlp is None else mlp
        residual = Point if self.stream_axis is None else partial(Streams, axis=self.stream_axis)
        norms = [[child(block, [name]) for name in names] for names in (AFTER_ATTENTION, AFTER_MLP)]
        return {
            "resid_pre": [residual(block, "input")],
            "head": [] if out is None else [Point(out, "input")],
            "attn_out": _points(out, attention or child(block, MIXERS), *norms[0]),
            "mlp_in": [] if first is None else [Point(first, "input")],  # for edges; after its norm
            "neuron": [] if down is None else [Point(down, "input")],
            "mlp_out": _points(down, mlp, *norms[1]),
            "layer_input": _points(child(block, LAYER_INPUT)),
            "resid_post": [residual(block)],
        }

    def _adopt(self, site: str, points: Sequence[Point | None], seen: Seen) -> None:
        """Serve a site in the layers where it has one row for each token."""
        widths = {
            layer: seen[point].shape[1]
            for layer, point in enumerate(points)
            if point and point in seen and len(seen[point]) == self._trial_tokens.numel()
        }
        everywhere = len(widths) == self.n_layers and len(set(widths.values())) == 1
        if everywhere or (widths and site in IN_SOME_LAYERS):
            self.points[site] = [point if n in widths else None for n, point in enumerate(points)]
            self.layer_widths[site], self.widths[site] = widths, max(widths.values())

    def _reaches(self, source: Point, target: Point, seen: Seen) -> bool:
        """Whether overwriting `source` changes `target`."""
        after = self._observe([target], disturb=(source, seen[source].shape[-1]))
        return not torch.equal(after[target], seen[target])

    def _observe(
        self, points: Sequence[Point], disturb: tuple[Point, int] | None = None
    ) -> dict[Point, Tensor]:
        """Each point's [token, width] in a trial run. `disturb` is a point and its width."""
        seen = {}

        def note(point: Point, x: Tensor) -> Tensor:
            seen[point] = x.flatten(0, -2).to("cpu", torch.float32, copy=True)
            return x

        def note_kind(_: nn.Module, __: Any, output: Any) -> None:
            self._block_extras = None if isinstance(output, Tensor) else len(output) - 1

        with ExitStack() as stack:
            stack.enter_context(self.blocks[0].register_forward_hook(note_kind))
            if disturb:
                ramp = disturbance(disturb[1])
                stack.enter_context(disturb[0].watch(lambda x: ramp.to(x).expand_as(x).clone()))
            for point in points:
                stack.enter_context(point.watch(partial(note, point)))
            self.forward(self._trial_tokens)
        return seen

    def _summands(
        self, layer: int, proposed: dict[str, list[Point]], seen: Seen
    ) -> tuple[Point, ...]:
        """The two proposed outputs that add up to what the block adds, if any do."""
        before, after = (seen[self.points[site][layer]] for site in ("resid_pre", "resid_post"))
        after = after / gain_of(self.blocks[layer])
        others = [before, *(seen[point] for point in proposed["layer_input"] if point in seen)]

        def error(a: Point, m: Point) -> float:
            # Each number is held to its own size. In a norm, one outlier's rounding hides the rest.
            terms = torch.stack([*others, self.branch_scale * seen[a], self.branch_scale * seen[m]])
            sizes = terms.abs().sum(0) + torch.finfo(self.dtype).tiny
            return float(((terms.sum(0) - after).abs() / sizes).nan_to_num().max())

        errors = {
            (a, m): error(a, m)
            # Of equal tensors the last is taken, since it shows what a user's hook did before it.
            for a, m in product(proposed["attn_out"][::-1], proposed["mlp_out"][::-1])
            if a in seen and m in seen and seen[a].shape == seen[m].shape == after.shape
        }
        best = min(errors, key=errors.__getitem__, default=())
        rounding = max(1e-4, 4 * torch.finfo(self.dtype).eps)
        return best if best and errors[best] <= rounding else ()


def disturbance(width: int) -> Tensor:
    """A vector that no model computes by itself."""
    return torch.linspace(-1, 2, width, device="cpu")


def _differs(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    return bool((a - b).norm() > max(1e-5, torch.finfo(dtype).eps) * a.norm())


def _points(*modules: nn.Module | None) -> list[Point]:
    return [Point(module) for module in modules if module is not None]
