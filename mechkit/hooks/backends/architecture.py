"""Where the parts of a transformers model are.

Names only propose a part. What is served as a site has been seen, in a short run, to behave as one.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mechkit.hooks.backends import attention as inside
from mechkit.hooks.backends.checksums import adapter_state, checksums
from mechkit.hooks.backends.names import (
    FINAL_NORM,
    check_kind,
    child,
    context_of,
    find_blocks,
    find_embedding,
    how_to_name,
    linear_heads,
    parts_of,
)
from mechkit.hooks.backends.pattern import Pattern
from mechkit.hooks.backends.wiring import (
    MODEL_ERRORS,
    Point,
    evaluating,
    has_user_hooks,
    is_plain_matrix,
    lock_for,
    without_user_hooks,
)
from mechkit.hooks.sites import ATTENTION_SITES, PATTERN_KEYS, SITES
from mechkit.messages import MechkitError
from mechkit.results.models import FULL_ROUNDING

# Settings under which attention depends on more than a mask and position ids can say, often only
# past a length that no short self-check reaches.
_UNPACKABLE = ("alibi", "window_size", "attention_chunk_size", "attn_temperature_tuning")

_REFUSALS = {
    "resid_mid": "its blocks do not add attention and then an MLP to the residual",
    "attn_out": "its blocks do not simply add attention and an MLP to the residual",
    "mlp_out": "its blocks do not simply add attention and an MLP to the residual",
    "head": "not every block has attention heads and an output projection",
    "neuron": "not every block has one dense MLP",
    "final_norm": "no norm follows its last block",
    **dict.fromkeys(ATTENTION_SITES, "it was not found in the attention of every block"),
}


class Architecture:
    """The blocks, sites and limits of one network. Each other back end is a subclass."""

    backend = "transformers"
    remote: bool | str = False

    def __init__(self, network: Any, blocks: str | None = None) -> None:
        self.network = network
        self.config = self.network.config.get_text_config()
        check_kind(network)
        self._path = blocks or find_blocks(network, getattr(self.config, "num_hidden_layers", None))
        self.n_heads: int = getattr(self.config, "num_attention_heads", 0)
        self.context = context_of(network, self.config)
        self.branch_scale: float = getattr(self.config, "residual_multiplier", 1.0)
        self.packed: dict[Any, Tensor] = {}  # copies of weights, which `engine/kernels.py` keeps
        self.lock = lock_for(child(network, [self._path]) or network)
        with self.lock:
            self.survey()

    def survey(self) -> None:
        """Find the sites. Call it again after modules are replaced, as by a new adapter."""
        listed = child(self.network, [self._path])
        if not isinstance(listed, nn.ModuleList):
            raise MechkitError(
                f'"{self._path}" is not a list of blocks. {how_to_name(self.network)}'
            )
        self.blocks: Sequence[nn.Module] = list(listed)
        self.n_layers = len(self.blocks)
        self.final_norm = child(
            self.network.get_submodule(self._path.rpartition(".")[0]), FINAL_NORM
        )
        self.embedding = find_embedding(self.network)
        self.unembedding: nn.Module | None = self.network.get_output_embeddings()
        self.vocab: int = getattr(self.config, "vocab_size", None) or len(self.embedding.weight)
        self._defaults = {"use_cache": False} if self.accepts("use_cache", "kwargs") else {}
        self.points: dict[str, list[Point]] = {}
        self.widths: dict[str, int] = {}
        self.read_only: set[str] = set()
        self.pattern_keys = min(self.context or PATTERN_KEYS, PATTERN_KEYS)
        with evaluating(self.network), without_user_hooks(self.network), torch.no_grad():
            self._survey()
            self._survey_attention()
        self._surveyed = list(self.network.modules())

    @property
    def rewired(self) -> bool:
        """Whether the network's modules are no longer those that were surveyed."""
        return self._surveyed != list(self.network.modules())

    def identity(self) -> dict[str, str | None]:
        """Checksums of the weights, and of whatever else was done that moves activations."""
        return {**checksums(self.network), "processing": adapter_state(self.network)}

    def forget_limits(self) -> None:
        """Work out again what the shortcuts may do, as after a change to the config."""
        for name in ("windows", "packable", "latest_start", "steady_length"):
            vars(self).pop(name, None)

    def has_user_hooks(self) -> bool:
        return has_user_hooks(self.network)

    @property
    def device(self) -> torch.device:
        """Where tokens go in."""
        device = self.embedding.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype

    @property
    def exit(self) -> str:
        """The last site before the unembedding."""
        return "final_norm" if "final_norm" in self.points else "resid_post"

    def forward(self, tokens: Tensor, **inputs: Any) -> Any:
        """The model's own forward pass."""
        if inputs.get(self.cache_keyword, False) is None and self._masks_suffice:
            from mechkit.hooks.backends.growing import growing_cache  # it imports transformers

            # Its own cache would drop keys by the config's window, even one that its masks ignore.
            inputs[self.cache_keyword] = growing_cache()
        return self.network(input_ids=tokens.to(self.device), **self._defaults | inputs)

    def accepts(self, *keywords: str) -> bool:
        """Whether the model's `forward` has a parameter of any of these names."""
        base = getattr(self.network, "get_base_model", lambda: self.network)()  # under PEFT
        return not inspect.signature(type(base).forward).parameters.keys().isdisjoint(keywords)

    @cached_property
    def cache_keyword(self) -> str:
        """What `forward` calls its cache. Later releases of transformers say "cache" for all."""
        return next(filter(self.accepts, ("cache", "cache_params")), "past_key_values")

    def width(self, site: str) -> int:
        """The width of a site, which is refused if the model has none."""
        if site in self.widths:
            return self.widths[site]
        if site in ATTENTION_SITES and self.backend == "nnsight":
            raise MechkitError(f'The site "{site}" needs the model on backend="transformers".')
        raise MechkitError(
            f'This model has no site "{site}": {_REFUSALS.get(site, "the name is unknown")}. '
            f"It has {', '.join(width for width in self.widths if width in SITES)}."
        )

    def heads(self, site: str, layer: int) -> int:
        """How many heads share the width of a site; k and v may have fewer than q."""
        attention = parts_of(self.blocks[layer])[0]
        if count := linear_heads(attention, keys=site in ("q", "k")):
            return count
        if site not in ("k", "v") or "q" not in self.widths:
            return self.n_heads
        grouped = getattr(self.config, "num_key_value_heads", None)
        return grouped or self.n_heads * self.widths["k"] // self.widths["q"]

    def projection(self, site: str, layer: int) -> Point:
        """The output of the module that computes q, k or v."""
        return self.points[site][layer]

    def fit_patterns(self, length: int, tight: bool) -> None:
        keys = length if tight else max(length, min(self.context or PATTERN_KEYS, PATTERN_KEYS))
        if keys != self.pattern_keys and "pattern" in self.points:
            patterns: Any = self.points["pattern"]
            self.points["pattern"] = [replace(point, columns=keys) for point in patterns]
            self.widths["pattern"] = self.widths["pattern"] // self.pattern_keys * keys
        self.pattern_keys = keys

    def hand_back(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        """What a block that does nothing returns."""
        return hidden if self._block_extras is None else (hidden, *[None] * self._block_extras)

    def slow_gelus(self) -> list[nn.Module]:
        """GPT-2 and its kin spell out in eight passes over memory what torch's GELU does in one."""
        return [m for m in self._surveyed if type(m).__name__ == "NewGELUActivation"]

    def is_like_last(self, layer: int) -> bool:
        """Whether a block is built as the last one is. In a hybrid, some are not."""
        here, last = ([type(m) for m in self.blocks[n].modules()] for n in (layer, -1))
        return here == last

    def positionwise(self, layer: int, neurons: bool) -> list[nn.Module]:
        """The costly parts of a block that other positions' keys and values do not depend on."""
        attention, out, mlp, _ = parts_of(self.blocks[layer])
        whole = not neurons and "mlp_out" in self.points and not self._mlp_adds_residual
        # Linear attention may mix neighbouring queries by a convolution.
        mixes = any(isinstance(module, nn.Conv1d) for module in self.blocks[layer].modules())
        queries = None if mixes else child(attention, ["q_proj"])
        return [m for m in (queries, out, mlp if whole else None) if m]

    def fused_projection(self, layer: int) -> list[inside.Fused]:
        """q, k and v, if they are the columns of one plain matrix."""
        points = [self.points[site][layer] for site in "qkv" if site in self.points]
        fused = [p for p in points if isinstance(p, inside.Fused) and is_plain_matrix(p.module)]
        return fused if len(fused) == 3 else []

    @cached_property
    def windows(self) -> list[int | None]:
        """How far back each layer attends, where that is limited; empty if it is not known."""
        from mechkit.hooks.backends.windows import read_windows  # it imports transformers

        return read_windows(self)

    @property
    def attention(self) -> str | None:
        """The name of the attention kernel."""
        return getattr(self.config, "_attn_implementation", None)

    @property
    def _masks_suffice(self) -> bool:
        """Whether a mask and position ids say all that decides which keys a token sees."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        return (
            self.causal
            and self.accepts("position_ids")
            and self.accepts("past_key_values", "cache")
            and kinds <= {"full_attention", "sliding_attention"}
            and not any(getattr(self.config, setting, None) for setting in _UNPACKABLE)
        )

    @cached_property
    def packable(self) -> bool:
        """Whether several branches may share one row, under a mask of ours."""
        # Flash attention takes no such mask, and on CUDA fails past recovery if it is given one.
        return self._masks_suffice and self.attention in ("eager", "sdpa") and bool(self.windows)

    @property
    def splits_at_heads(self) -> bool:
        """Whether rows can be made to join a block between its heads and their projection."""
        return self.backend == "transformers" and "head" in self.points

    @cached_property
    def latest_start(self) -> int | None:
        """The first layer that lends its keys to later ones, as in Gemma 4. No run may skip it."""
        attentions = [parts_of(block)[0] for block in self.blocks]
        if not any(getattr(attention, "is_kv_shared_layer", False) for attention in attentions):
            return None
        lenders = (
            n
            for n, attention in enumerate(attentions)
            if getattr(attention, "store_full_length_kv", 0)
        )
        return next(lenders, 0)

    @cached_property
    def steady_length(self) -> float:
        """Past this length the rotary frequencies depend on the longest sequence in the batch."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for kind in (rope, *rope.values()):
            if isinstance(kind, dict) and kind.get("rope_type") in ("longrope", "dynamic"):
                return kind.get("original_max_position_embeddings") or self.context or 0
        return float("inf")

    @property
    def _trial_tokens(self) -> Tensor:
        """Two rows that differ only in their last token: in a causal model the rest stays equal.

        The lowest ids are avoided, since they are special tokens, whose norms can be huge.
        """
        return (
            torch.tensor([[2011, 2012, 2013, 2014], [2011, 2012, 2013, 2015]], device="cpu")
            % self.vocab
        )

    def _survey(self) -> None:
        """Run a few tokens, and keep each proposed site that behaves as its name says."""
        layers = [self._propose(block) for block in self.blocks]
        layers[-1]["final_norm"] = _points(self.final_norm)
        if not self.remote:  # a process's first pass may round each thread's rows in its own way
            self.forward(self._trial_tokens)
        seen = self._observe(
            [point for layer in layers for points in layer.values() for point in points]
        )
        for site in ("resid_pre", "resid_post", "head", "mlp_in", "neuron"):
            self._adopt(site, [point for layer in layers for point in layer[site]], seen)
        self._adopt("final_norm", layers[-1]["final_norm"] * self.n_layers, seen)
        if not {"resid_pre", "resid_post"} <= self.points.keys():
            raise MechkitError(
                f"The blocks did not each see every token once. {how_to_name(self.network)}"
            )
        rows = seen[self.points["resid_post"][-1]].unflatten(0, (2, -1))[:, :-1]
        self.causal = not _differs(rows[0], rows[1], self.dtype)

        found = [
            self._summands(index, layer["attn_out"], layer["mlp_out"], seen)
            for index, layer in enumerate(layers)
        ]
        self._mlp_adds_residual = True
        if all(found):
            attention, mlp = map(list, zip(*found, strict=True))
            self._adopt("attn_out", attention, seen)
            self._adopt("mlp_out", mlp, seen)
            self._mlp_adds_residual = mlp[-1].module is parts_of(self.blocks[-1])[3]
            if self._reaches(attention[0], mlp[0], seen):
                self.widths["resid_mid"] = self.widths["resid_pre"]

    def _survey_attention(self) -> None:
        """Serve q, k and v if their widths fit the heads, and the pattern if it changes nothing."""
        if "head" not in self.points or not self.n_heads:
            return
        attentions: list[Any] = [parts_of(block)[0] for block in self.blocks]
        heads, end = self.points["head"], self.points["resid_post"][-1]
        size = self.widths["head"] // self.n_heads
        layouts = list(
            zip(
                *(inside.projections(attention, self.n_heads, size) for attention in attentions),
                strict=False,
            )
        )
        seen = self._observe([*heads, end, *(p for way in layouts for step in way for p in step)])

        def fits(head: Point, points: tuple[Point, ...]) -> bool:
            q, _, v = points
            if not set(points) <= seen.keys() or seen[q].shape != seen[head].shape:
                return False
            fused = q.module is v.module
            return not fused or inside.holds_values(seen[v], seen[head], size, self.causal)

        # In a hybrid, each kind of attention may lay them out in its own way.
        kinds = {
            type(attention): layer for layer, attention in reversed(list(enumerate(attentions)))
        }
        for layout in layouts:
            if all(fits(heads[layer], layout[layer]) for layer in kinds.values()):
                for site, points in zip("qkv", zip(*layout, strict=True), strict=True):
                    self._adopt(site, list(points), seen)
                break
        if all(sources := [inside.weights(attention) for attention in attentions]):
            patterns = [self._pattern(source) for source in sources if source]
            try:
                watched = self._observe([*patterns, end])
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
        return {
            "resid_pre": [Point(block, "input")],
            "head": [] if out is None else [Point(out, "input")],
            "attn_out": _points(out, attention, child(block, ["post_attention_layernorm"])),
            "mlp_in": [] if first is None else [Point(first, "input")],  # for edges; after its norm
            "neuron": [] if down is None else [Point(down, "input")],
            "mlp_out": _points(down, mlp, child(block, ["post_feedforward_layernorm"])),
            "resid_post": [Point(block)],
        }

    def _adopt(self, site: str, points: list[Point], seen: dict[Point, Tensor]) -> None:
        """Serve a site if every layer has it, with one width and one row for each token."""
        if len(points) == self.n_layers and all(point in seen for point in points):
            (rows, width), *others = {seen[point].shape for point in points}
            if not others and rows == self._trial_tokens.numel():
                self.points[site], self.widths[site] = points, width

    def _reaches(self, source: Point, target: Point, seen: dict[Point, Tensor]) -> bool:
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
        self, layer: int, attention: list[Point], mlp: list[Point], seen: dict[Point, Tensor]
    ) -> tuple[Point, ...]:
        """The two proposed outputs that add up to what the block adds, if any do."""
        before, after = (seen[self.points[site][layer]] for site in ("resid_pre", "resid_post"))

        def error(a: Point, m: Point) -> float:
            # Each number is held to its own size. In a norm, one outlier's rounding hides the rest.
            terms = torch.stack([before, self.branch_scale * seen[a], self.branch_scale * seen[m]])
            sizes = terms.abs().sum(0) + torch.finfo(self.dtype).tiny
            return float(((terms.sum(0) - after).abs() / sizes).nan_to_num().max())

        errors = {
            (a, m): error(a, m)
            # Of equal tensors the last is taken, since it shows what a user's hook did before it.
            for a, m in product(attention[::-1], mlp[::-1])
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
