"""Where the parts of a transformers model are, and what a shortcut may do with them."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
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
    parts_of,
)
from mechkit.hooks.backends.survey import SiteFinder
from mechkit.hooks.backends.wiring import (
    Point,
    evaluating,
    has_user_hooks,
    is_plain_matrix,
    lock_for,
    modules_of,
    without_user_hooks,
)
from mechkit.hooks.sites import ATTENTION_SITES, PATTERN_KEYS, SITES, in_layers
from mechkit.messages import MechkitError
from mechkit.runtime.kernels import Packed, quick_products

# Settings under which attention depends on more than a mask and position ids can say, often only
# past a length that no short self-check reaches.
_UNPACKABLE = ("alibi", "window_size", "attention_chunk_size", "attn_temperature_tuning")

_REFUSALS = {
    "resid_mid": "its blocks do not add attention and then an MLP to the residual",
    "attn_out": "its blocks do not simply add attention and an MLP to the residual",
    "mlp_out": "its blocks do not simply add attention and an MLP to the residual",
    "head": "no block has attention heads and one output projection",
    "neuron": "no block has a dense MLP",
    "router": "no block hands its experts a weight each",
    "final_norm": "no norm follows its last block",
    **dict.fromkeys(ATTENTION_SITES, "it was not found in any block's attention"),
}


class Architecture(SiteFinder):
    """The blocks, sites and limits of one network. Each other back end is a subclass."""

    backend = "transformers"

    def __init__(self, network: Any, blocks: str | None = None) -> None:
        self.network = network
        self.config = self.network.config.get_text_config()
        check_kind(network)
        self._path = blocks or find_blocks(network, getattr(self.config, "num_hidden_layers", None))
        self.n_heads: int = getattr(self.config, "num_attention_heads", 0)
        self.context = context_of(network, self.config)
        self.branch_scale: float = getattr(self.config, "residual_multiplier", 1.0)
        self.packed: Packed = {}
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
        self.pattern_keys = min(self.context or PATTERN_KEYS, PATTERN_KEYS)
        with evaluating(self.network), without_user_hooks(self.network), torch.no_grad():
            self.find_sites(how_to_name(self.network))
        self._surveyed = modules_of(self.network)

    @property
    def rewired(self) -> bool:
        """Whether the network's modules are no longer those that were surveyed."""
        return self._surveyed != modules_of(self.network)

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
        return self.network(input_ids=tokens.to(self.device), **self._defaults | inputs)

    def quick_blocks(self) -> AbstractContextManager[Any]:
        """A context in which the blocks' linear layers take the quickest kernel."""
        return quick_products(self.device, self.packed, self.dtype, self.widths["resid_post"])

    def new_cache(self, length: int) -> Any:
        """For generating up to so many tokens in all. Given None, the model makes its own."""
        from mechkit.hooks.backends.growing import growing_cache  # it imports transformers

        # Its own would drop keys by the config's window, even one that its masks ignore.
        return growing_cache(length) if self._masks_suffice else None

    def accepts(self, *keywords: str) -> bool:
        """Whether the model's `forward` has a parameter of any of these names."""
        base = getattr(self.network, "get_base_model", lambda: self.network)()  # under PEFT
        return not inspect.signature(type(base).forward).parameters.keys().isdisjoint(keywords)

    @cached_property
    def cache_keyword(self) -> str:
        """What `forward` calls its cache. Later releases of transformers say "cache" for all."""
        return next(filter(self.accepts, ("cache", "cache_params")), "past_key_values")

    def width(self, site: str, layers: Iterable[int] = ()) -> int:
        """The width of a site in `layers`, which must all have it alike; by default, its widest."""
        if site in self.widths:
            own = self.layer_widths[site]
            found = {own.get(layer) for layer in layers}
            if None in found or len(found) > 1:
                kinds = in_layers(own, "a width of {}")
                raise MechkitError(f'In this model "{site}" has {kinds}. Name layers of one kind.')
            return found.pop() if found else self.widths[site]  # type: ignore[return-value]
        if site in (*ATTENTION_SITES, "router") and self.backend == "nnsight":
            raise MechkitError(f'The site "{site}" needs the model on backend="transformers".')
        raise MechkitError(
            f'This model has no site "{site}": {_REFUSALS.get(site, "the name is unknown")}. '
            f"It has {', '.join(width for width in self.widths if width in SITES)}."
        )

    def projection(self, site: str, layer: int) -> Point:
        """The output of the module that computes q, k or v."""
        return self.points[site][layer]

    def fit_patterns(self, length: int, tight: bool) -> None:
        keys = length if tight else max(length, min(self.context or PATTERN_KEYS, PATTERN_KEYS))
        if keys != self.pattern_keys and "pattern" in self.points:
            patterns: Any = self.points["pattern"]
            self.points["pattern"] = [point and replace(point, columns=keys) for point in patterns]
            before = self.layer_widths["pattern"].items()
            self.layer_widths["pattern"] = {n: w // self.pattern_keys * keys for n, w in before}
            self.widths["pattern"] = max(self.layer_widths["pattern"].values())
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
        fused = [p for p in points if type(p) is inside.Fused and is_plain_matrix(p.module)]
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
            and self.stream_axis is None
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
        return self.backend == "transformers" and all(self.points.get("head", [None]))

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
