"""What architectures call their parts. A name only proposes one: `survey` tries it."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from torch import nn

from mechkit.messages import MechkitError

FINAL_NORM = (
    *("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "final_norm"),
    "embedding_norm",  # LFM2's name for it
)
MIXERS = ("conv", "mamba")  # what a hybrid has in attention's place
AFTER_ATTENTION = ("post_attention_layernorm", "post_self_attn_layernorm")
AFTER_MLP = ("post_feedforward_layernorm", "post_mlp_layernorm")
LAYER_INPUT = ("post_per_layer_input_norm",)  # Gemma 4 adds an embedding of its own in each layer
EXPERTS = ("experts", "mlp.experts", "feed_forward.experts", "block_sparse_moe.experts")
_ATTENTION = ("self_attn", "attn", "attention", "self_attention", "linear_attn")
_OUT_PROJECTION = ("o_proj", "c_proj", "out_proj", "dense", "out_lin", "output.dense")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "shared_mlp")
_DOWN_PROJECTION = (
    *("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "lin2", "output.dense", "w2"),
    "output_linear",
)


def check_kind(network: Any) -> None:
    if getattr(network.config, "is_encoder_decoder", False):
        raise MechkitError(
            f"{type(network).__name__} has both an encoder and a decoder. Give a model that is "
            "one or the other, such as transformers' T5EncoderModel."
        )
    for name, adapter in getattr(network, "peft_config", {}).items():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise MechkitError(
                f'The adapter "{name}" adds tokens or waits for some, so positions would be wrong. '
                "Use an adapter that only changes weights, such as LoRA."
            )


def find_embedding(network: Any) -> Any:
    try:
        return network.get_input_embeddings()
    except NotImplementedError:
        return next(module for module in network.modules() if isinstance(module, nn.Embedding))


def context_of(network: nn.Module, config: Any) -> int | None:
    context = getattr(config, "max_position_embeddings", None)
    table = child(network, ["base_model.embeddings.position_embeddings"])
    padding = getattr(table, "padding_idx", None)  # RoBERTa counts positions from past this
    return context - padding - 1 if context and padding is not None else context


def parts_of(block: nn.Module) -> tuple[nn.Module | None, ...]:
    """A block's attention, its output projection, the MLP, and its down projection."""
    attention, mlp = child(block, _ATTENTION), child(block, _MLP)
    return (
        attention,
        child(attention, _OUT_PROJECTION),
        mlp,
        child(block if mlp is None else mlp, _DOWN_PROJECTION),
    )


def gain_of(block: nn.Module) -> float:
    """Gemma 4 multiplies the whole residual by a number at the end of each block."""
    return float(getattr(block, "layer_scalar", 1.0))


def linear_heads(attention: nn.Module | None, *, keys: bool) -> int | None:
    """In a hybrid, a linear-attention layer has heads of its own, and the config's are others."""
    if count := getattr(attention, "num_k_heads" if keys else "num_v_heads", None):
        return count
    return getattr(attention, "num_heads", None) if hasattr(attention, "qkv_dim") else None


def child(parent: nn.Module | None, paths: Iterable[str]) -> nn.Module | None:
    """The first module at one of `paths`. Wrappers hand on attributes, so those are followed."""
    found = (
        reduce(lambda module, name: getattr(module, name, None), path.split("."), parent)
        for path in paths
    )
    return next((module for module in found if isinstance(module, nn.Module)), None)


def _lists(network: nn.Module) -> dict[str, int]:
    return {n: len(m) for n, m in network.named_modules() if isinstance(m, nn.ModuleList)}


def find_blocks(network: nn.Module, count: int | None) -> str:
    paths = [
        path
        for path, length in _lists(network).items()
        if length == count and not any(word in path for word in ("vis", "audio"))
    ]
    outermost = [p for p in paths if not any(p.startswith(f"{other}.") for other in paths)]
    if len(outermost) != 1:
        raise MechkitError(f"Cannot tell which modules are the blocks. {how_to_name(network)}")
    return outermost[0]


def how_to_name(network: nn.Module) -> str:
    lists = [f'"{path}" ({length})' for path, length in _lists(network).items()]
    return (
        'Name their nn.ModuleList, as in mk.load(model, blocks="model.layers"). '
        f"This model's lists: {', '.join(lists[:8]) or 'none'}."
    )
