"""Where the parts of a transformers model are. All knowledge of architectures lives here.

Names only propose a part. What is served as a site has been seen, in a short run, to behave as one.
"""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mechkit._messages import MechkitError
from mechkit.hooks.sites import ATTENTION_SITES
from mechkit.hooks.wiring import Point, evaluating

_FINAL_NORM = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "final_norm")
_ATTENTION = ("self_attn", "attn", "attention", "self_attention", "linear_attn")
_OUT_PROJECTION = ("o_proj", "c_proj", "out_proj", "dense", "out_lin", "output.dense")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_DOWN_PROJECTION = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "lin2", "output.dense")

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
}


class Anatomy:
    """The blocks, sites and limits of one network."""

    def __init__(self, network: nn.Module, blocks: str | None = None) -> None:
        self.network: Any = network
        self.config = self.network.config.get_text_config()
        path = blocks or _find_blocks(network, getattr(self.config, "num_hidden_layers", None))
        listed = _child(network, [path])
        if not isinstance(listed, nn.ModuleList):
            raise MechkitError(f'"{path}" is not a list of blocks. {_how_to_name(network)}')
        self.blocks: Sequence[nn.Module] = list(listed)
        self.final_norm = _child(network.get_submodule(path.rpartition(".")[0]), _FINAL_NORM)
        self.unembedding: nn.Module | None = self.network.get_output_embeddings()
        self.n_layers = len(self.blocks)
        self.n_heads: int = getattr(self.config, "num_attention_heads", 0)
        self.vocab: int = self.config.vocab_size
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)
        self.branch_scale: float = getattr(self.config, "residual_multiplier", 1.0)
        self.points: dict[str, list[Point]] = {}
        self.widths: dict[str, int] = {}
        with evaluating(network), torch.no_grad():
            self._survey()

    @property
    def device(self) -> torch.device:
        """Where tokens go in."""
        device = self.network.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.get_input_embeddings().weight.dtype

    @property
    def exit(self) -> str:
        """The last site before the unembedding."""
        return "final_norm" if "final_norm" in self.points else "resid_post"

    def forward(self, tokens: Tensor, **inputs: Any) -> Any:
        """The model's own forward pass."""
        return self.network(input_ids=tokens.to(self.device), **{"use_cache": False, **inputs})

    def accepts(self, keyword: str) -> bool:
        base = getattr(self.network, "get_base_model", lambda: self.network)()  # under PEFT
        return keyword in inspect.signature(type(base).forward).parameters

    def width(self, site: str) -> int:
        """The width of a site, which is refused if the model has none."""
        if site in self.widths:
            return self.widths[site]
        if site in ATTENTION_SITES:
            raise MechkitError(f'The site "{site}" needs the model on backend="transformer_lens".')
        raise MechkitError(
            f'This model has no site "{site}": {_REFUSALS.get(site, "the name is unknown")}. '
            f"It has {', '.join(self.widths)}."
        )

    def heads(self, site: str) -> int:
        """How many heads share the width of a site; k and v may have fewer than q."""
        grouped = getattr(self.config, "num_key_value_heads", None) if site in ("k", "v") else None
        return grouped or self.n_heads

    def hand_back(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        """What a block that does nothing returns."""
        return hidden if self._block_extras is None else (hidden, *[None] * self._block_extras)

    def positionwise(self, layer: int, neurons: bool) -> list[nn.Module]:
        """The costly parts of a block that other positions' keys and values do not depend on."""
        attention, out, mlp, _ = _parts(self.blocks[layer])
        whole = not neurons and "mlp_out" in self.points and not self._mlp_adds_residual
        return [m for m in (_child(attention, ["q_proj"]), out, mlp if whole else None) if m]

    @cached_property
    def windows(self) -> list[int | None]:
        """How far back each layer attends, where that is limited."""
        window = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"] * self.n_layers
        return [window if kind == "sliding_attention" else None for kind in kinds]

    @cached_property
    def packable(self) -> bool:
        """Whether the config allows several branches in one row, under a mask of ours."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        return (
            self.causal
            and self.accepts("position_ids")
            and self.accepts("past_key_values")
            and kinds <= {"full_attention", "sliding_attention"}
            and not any(getattr(self.config, setting, None) for setting in _UNPACKABLE)
        )

    @cached_property
    def steady_length(self) -> float:
        """Past this length the rotary frequencies depend on the longest sequence in the batch."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for kind in (rope, *rope.values()):
            if isinstance(kind, dict) and kind.get("rope_type") in ("longrope", "dynamic"):
                return kind.get("original_max_position_embeddings") or self.context or 0
        return float("inf")

    def _survey(self) -> None:
        """Run a few tokens, and keep each proposed site that behaves as its name says."""
        parts = [_parts(block) for block in self.blocks]
        proposed = {
            "resid_pre": [Point(block, "input") for block in self.blocks],
            "resid_post": [Point(block) for block in self.blocks],
            "head": [out and Point(out, "input") for _, out, _, _ in parts],
            "neuron": [down and Point(down, "input") for _, _, _, down in parts],
            "final_norm": [self.final_norm and Point(self.final_norm)] * self.n_layers,
        }
        branches = [
            (
                _points(out, _child(block, ["post_attention_layernorm"])),
                _points(mlp, down, _child(block, ["post_feedforward_layernorm"])),
            )
            for block, (_, out, mlp, down) in zip(self.blocks, parts, strict=True)
        ]
        watched = {point for points in proposed.values() for point in points if point}
        watched |= {point for pair in branches for points in pair for point in points}
        seen = self._observe(watched)
        for site, points in proposed.items():
            if all(point in seen for point in points):
                self._adopt(site, [point for point in points if point], seen)
        if "resid_post" not in self.points:
            raise MechkitError(f"Its blocks were not all run. {_how_to_name(self.network)}")

        # The two rows differ only in their last token, so in a causal model the rest is equal.
        rows = seen[self.points["resid_post"][-1]].unflatten(0, (2, -1))[:, :-1]
        self.causal = not _differs(rows[0], rows[1], self.dtype)

        found = [self._summands(layer, *pair, seen) for layer, pair in enumerate(branches)]
        self._mlp_adds_residual = True
        if all(found):
            attention, mlp = map(list, zip(*found, strict=True))
            self._adopt("attn_out", attention, seen)
            self._adopt("mlp_out", mlp, seen)
            self._mlp_adds_residual = mlp[-1].module is parts[-1][3]
            with attention[0].watch(lambda x: x.flip(-1) + 1):
                if not torch.equal(self._observe([mlp[0]])[mlp[0]], seen[mlp[0]]):
                    self.widths["resid_mid"] = self.widths["resid_pre"]

    def _adopt(self, site: str, points: list[Point], seen: dict[Point, Tensor]) -> None:
        if len(widths := {seen[point].shape[-1] for point in points}) == 1:
            self.points[site], self.widths[site] = points, widths.pop()

    def _observe(self, points: Iterable[Point]) -> dict[Point, Tensor]:
        seen = {}

        def note(point: Point, x: Tensor) -> Tensor:
            seen[point] = x.flatten(0, -2).to("cpu", torch.float32, copy=True)
            return x

        def note_kind(_: nn.Module, __: Any, output: Any) -> None:
            self._block_extras = None if isinstance(output, Tensor) else len(output) - 1

        with ExitStack() as stack:
            stack.enter_context(self.blocks[0].register_forward_hook(note_kind))
            for point in points:
                stack.enter_context(point.watch(partial(note, point)))
            self.forward(torch.tensor([[11, 12, 13, 14], [11, 12, 13, 15]]) % self.vocab)
        return seen

    def _summands(
        self, layer: int, attention: list[Point], mlp: list[Point], seen: dict[Point, Tensor]
    ) -> tuple[Point, ...]:
        """The two proposed outputs that add up to what the block adds, if any do."""
        before, after = (seen[self.points[site][layer]] for site in ("resid_pre", "resid_post"))
        errors = {
            (a, m): float((before + self.branch_scale * (seen[a] + seen[m]) - after).norm())
            for a, m in product(attention, mlp)
            if a in seen and m in seen and seen[a].shape == seen[m].shape == after.shape
        }
        rounding = max(1e-5, 2 * torch.finfo(self.dtype).eps) * float(before.norm() + after.norm())
        best = min(errors, key=errors.__getitem__, default=())
        return best if best and errors[best] <= rounding else ()


def _differs(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    return bool((a - b).norm() > max(1e-5, torch.finfo(dtype).eps) * a.norm())


def _points(*modules: nn.Module | None) -> list[Point]:
    return [Point(module) for module in modules if module is not None]


def _parts(block: nn.Module) -> tuple[nn.Module | None, ...]:
    """A block's attention, its output projection, the MLP, and its down projection."""
    attention, mlp = _child(block, _ATTENTION), _child(block, _MLP)
    return (
        attention,
        _child(attention, _OUT_PROJECTION),
        mlp,
        _child(mlp or block, _DOWN_PROJECTION),
    )


def _child(parent: nn.Module | None, paths: Iterable[str]) -> nn.Module | None:
    children = dict(parent.named_modules(remove_duplicate=False)) if parent is not None else {}
    return next((children[path] for path in paths if path in children), None)


def _lists(network: nn.Module) -> dict[str, int]:
    return {n: len(m) for n, m in network.named_modules() if isinstance(m, nn.ModuleList)}


def _find_blocks(network: nn.Module, count: int | None) -> str:
    paths = [
        path
        for path, length in _lists(network).items()
        if length == count and not any(word in path for word in ("vis", "audio"))
    ]
    outermost = [p for p in paths if not any(p.startswith(f"{other}.") for other in paths)]
    if len(outermost) != 1:
        raise MechkitError(f"Cannot tell which modules are the blocks. {_how_to_name(network)}")
    return outermost[0]


def _how_to_name(network: nn.Module) -> str:
    lists = [f'"{path}" ({length})' for path, length in _lists(network).items()]
    return (
        'Name their nn.ModuleList, as in mk.load(model, blocks="model.layers"). '
        f"This model's lists: {', '.join(lists[:8]) or 'none'}."
    )
