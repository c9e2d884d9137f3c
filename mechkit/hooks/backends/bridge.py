"""The TransformerLens back end.

A bridge rewrites its transformers model in place, so that model is run as any other is, shortcuts
included. What the bridge adds is its hook points inside attention.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.checksums import checksums, same_values
from mechkit.hooks.backends.names import child
from mechkit.hooks.backends.wiring import Point
from mechkit.hooks.sites import ATTENTION_SITES
from mechkit.messages import MechkitError

_INPUTS = {"resid_pre": "hook_in", "head": "attn.o.hook_in", "neuron": "mlp.out.hook_in"}


def build_bridge(network: Any, tokenizer: Any) -> Any:
    """A bridge with unprocessed weights, so that its numbers are the checkpoint's own."""
    from transformer_lens.model_bridge import TransformerBridge

    config = network.config
    config.architectures = config.architectures or [type(network).__name__]
    try:
        return TransformerBridge.boot_transformers(
            network.name_or_path, hf_model=network, tokenizer=copy.deepcopy(tokenizer)
        )
    except (ValueError, AttributeError) as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise MechkitError(
            f"TransformerLens cannot take a {type(network).__name__}: {cause}. "
            'Use backend="transformers", or merge any adapter into the weights first.'
        ) from None


@dataclass(frozen=True)
class _Heads(Point):
    """A hook point that may hold [batch, position, head, width], seen as heads side by side."""

    def watch(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        return super().watch(lambda x: change(x.flatten(min(2, x.ndim - 1))).reshape(x.shape))


class Bridged(Architecture):
    """The architecture of the model inside a `TransformerBridge`."""

    backend = "transformer_lens"

    def __init__(self, bridge: Any, blocks: str | None = None) -> None:
        self.bridge = bridge
        super().__init__(bridge.original_model, blocks)

    def identity(self) -> dict[str, str | None]:
        # Without the copies, an untouched bridge has the checksum of its checkpoint.
        copies = {id(weight) for block in self.blocks for weight in _faithful_copies(block)}
        sums = checksums(self.network, skip=copies)
        processed = self.bridge._weights_processed
        return {**sums, "processing": f"transformer_lens {sums['weights']}" if processed else None}

    def positionwise(self, layer: int, neurons: bool) -> list[nn.Module]:
        # The hook points around each part must still see every token.
        parts = super().positionwise(layer, neurons)
        return [getattr(part, "original_component", part) for part in parts]

    def projection(self, site: str, layer: int) -> Point:
        return Point(self.blocks[layer].get_submodule(f"attn.{site}"))

    def _propose(self, block: nn.Module) -> dict[str, list[Point]]:
        # A hook of the user's on an input runs inside the module, and a read must see its edit.
        proposed = super()._propose(block)
        for site, path in _INPUTS.items():
            if (hook := child(block, [path])) is not None:
                proposed[site] = [_Heads(hook)]
        return proposed

    def _survey_attention(self) -> None:
        attentions = [child(block, ["attn"]) for block in self.blocks]
        for site in ATTENTION_SITES:
            hooks: list[Any] = [child(attention, [f"hook_{site}"]) for attention in attentions]
            if None not in hooks:
                points = [
                    self._pattern(Point(h)) if site == "pattern" else _Heads(h) for h in hooks
                ]
                self._try(site, points, attentions)

    def _try(self, site: str, points: list[Point], attentions: list[Any]) -> None:
        """Serve the site if its hooks fire, and allow edits only if the model obeys them."""
        ends = self.points["resid_post"]
        with warnings.catch_warnings(action="ignore"):  # the bridge warns of a discarded edit
            seen = self._observe([*points, *ends])
            self._adopt(site, points, seen)
            if site not in self.points:
                return
            for layer in {type(attentions[n]): n for n in self.layer_widths[site]}.values():
                if not self._reaches(points[layer], ends[layer], seen):
                    self.read_only.add(site)


def _faithful_copies(block: nn.Module) -> Iterator[Tensor]:
    """The weights that the bridge cut out of a fused projection, while they still equal it."""
    attention: Any = getattr(block, "attn", None)
    if (fused := getattr(attention, "qkv", None)) is not None:
        parts = [weight for name in "qkv" for weight in getattr(attention, name).parameters()]
        if same_values(parts, fused.parameters()):
            yield from parts
