"""Edits in a model's weights: as a whole Hugging Face folder, or as a PEFT LoRA."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mechkit.hooks import HookedModel, load
from mechkit.hooks.folding import MatrixChange, is_turned
from mechkit.hooks.variants import twin_of
from mechkit.messages import MechkitError, notice

SHARD = 2**28  # bytes, which is as much as writing holds at once
ROWS_AT_ONCE = 4096


def write_weights(folder: Path, model: HookedModel, folds: Mapping[str, MatrixChange]) -> None:
    """A changed matrix lies in a file beside the folder until it is saved, and not in memory."""
    network = twin_of(model)
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    tied = embedding.weight is head.weight
    for number, (name, fold) in enumerate(folds.items()):
        module = network.get_submodule(name)
        if fold.up.any():
            module.weight = _changed(module, fold, folder.with_name(f"matrix-{number}"))
        if fold.bias.any():
            if getattr(module, "bias", None) is None:
                _give_biases(network, name, model)
            module.bias = nn.Parameter(
                (module.bias.float() + fold.bias.to(module.bias.device)).to(module.bias.dtype)
            )
    if tied and embedding.weight is not head.weight:
        for config in (network.config, network.config.get_text_config()):
            config.tie_word_embeddings = False
    network.save_pretrained(folder, max_shard_size=SHARD)
    model.tokenizer.save_pretrained(folder)


def reload_weights(folder: Path, model: HookedModel) -> HookedModel:
    """As plain transformers loads it. On a CPU its weights stay in the files, which are mapped."""
    return load(folder, device="cpu", dtype=model.dtype, fast=False)


def write_lora(folder: Path, model: HookedModel, folds: Mapping[str, MatrixChange]) -> None:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise MechkitError("A LoRA is written by PEFT. Run: pip install peft") from None
    for name, fold in folds.items():
        if fold.bias.any() and getattr(fold.module, "bias", None) is None:
            raise _no_bias(name, model)
        if isinstance(fold.module, nn.Embedding) and "Positional" in type(fold.module).__name__:
            raise MechkitError(
                f'PEFT cannot adapt {name} of {_family(model)}. Use format="weights".'
            )
    embedding, head = model.network.get_input_embeddings(), model.network.get_output_embeddings()
    if embedding.weight is head.weight and {embedding, head} & {f.module for f in folds.values()}:
        notice(
            "Load this LoRA without merging it: that would change both of the tied embeddings. For "
            'merged weights, use format="weights".'
        )
    rank = max(1, *(fold.up.shape[1] for fold in folds.values()))
    biased = any(fold.bias.any() for fold in folds.values())
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=list(folds),
        bias="lora_only" if biased else "none",
        task_type="CAUSAL_LM",
    )
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
        warnings.simplefilter("ignore")  # of merging into tied weights, and of GPT-2's layout
        adapted = get_peft_model(twin_of(model), config)
        for name, fold in folds.items():
            _set_factors(adapted.get_base_model().get_submodule(name), fold)
        adapted.save_pretrained(folder, save_embedding_layers=False)


def _set_factors(layer: Any, fold: MatrixChange) -> None:
    if isinstance(fold.module, nn.Embedding):
        down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    else:
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    down.zero_()[: len(fold.down)], up.zero_()[:, : len(fold.down)] = fold.down, fold.up
    if fold.bias.any():
        bias = layer.base_layer.bias
        bias.data = (bias.float() + fold.bias.to(bias.device)).to(bias.dtype)


def _changed(module: Any, fold: MatrixChange, scratch: Path) -> nn.Parameter:
    old = module.weight.detach()
    left, right = (fold.down.T, fold.up.T) if is_turned(module) else (fold.up, fold.down)
    with scratch.open("wb") as file:  # written, not mapped, so that a full disk is an error
        for rows, factors in zip(old.split(ROWS_AT_ONCE), left.split(ROWS_AT_ONCE), strict=True):
            new = (rows.cpu().float() + factors @ right).to(old.dtype).contiguous()
            file.write(new.view(torch.uint8).numpy().data)
    mapped = torch.from_file(str(scratch), size=old.numel(), dtype=old.dtype, device="cpu")
    return nn.Parameter(mapped.view(old.shape))


def _give_biases(network: Any, name: str, model: HookedModel) -> None:
    """Llama and its kin have a setting that gives every matrix of every MLP a bias."""
    if getattr(network.config, "mlp_bias", None) is not False or ".mlp." not in name:
        raise _no_bias(name, model)
    network.config.mlp_bias = True
    for path, module in network.named_modules():
        if ".mlp." in path and isinstance(module, nn.Linear):
            module.bias = nn.Parameter(module.weight.new_zeros(module.out_features))


def _no_bias(name: str, model: HookedModel) -> MechkitError:
    return MechkitError(
        f"{name} of {_family(model)} has no bias to hold a constant. For an addition, export to "
        ".gguf. For a clamp, the nearest edit is mk.ProjectOut."
    )


def _family(model: HookedModel) -> str:
    return f"{model.name} ({model.network.config.model_type})"
