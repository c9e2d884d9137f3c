"""Models that differ only in their weights: a base, its adapters, and shams of a fine-tune."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mechkit.hooks.backends.adapters import saved_shapes, with_adapter
from mechkit.hooks.backends.checkpoints import explaining
from mechkit.hooks.loading import NAMED_BLOCKS, load
from mechkit.hooks.model import HookedModel
from mechkit.messages import MechkitError


def unlike(model: HookedModel, other: HookedModel) -> list[str]:
    """The ways in which two models' activations or tokens do not correspond."""

    def shape(model: HookedModel) -> dict[str, Any]:
        described = model.describe()
        return {
            "depth": model.n_layers,
            "width": [(site, model.site_width(site)) for site in model.sites if site != "pattern"],
            "heads": model.n_heads,
            **{name: described[name] for name in ("tokenizer", "dtype")},
        }

    ours, theirs = shape(model), shape(other)
    return [name for name in ours if ours[name] != theirs[name]]


def check_alike(model: HookedModel, other: HookedModel) -> None:
    if parts := unlike(model, other):
        raise MechkitError(
            f"{model.name} and {other.name} differ in {' and '.join(parts)}, so their activations "
            "do not correspond. Give two models of one shape, such as a fine-tune and its base."
        )


def adapted(base: HookedModel, adapter: str) -> HookedModel:
    """`base` under a PEFT adapter. The two share their weights, and `base` stays as it is."""
    network = twin_of(base)
    with explaining(adapter):
        # An adapter may bring biases or embeddings, which PEFT copies over those that are there.
        brought = tuple(
            f".{_bare(key)}".replace(".token_adapter", "") for key in saved_shapes(adapter, None)
        )
        for name, weight in network.named_parameters(remove_duplicate=False):
            if f".{name}".endswith(brought):
                weight.data = weight.data.clone()
        return _loaded_as(base, with_adapter(network, adapter, None, None), adapter)


def variant_of(base: HookedModel, source: Any) -> HookedModel:
    """Another model of `base`'s shape. One that is named is loaded as `base` was."""
    if isinstance(source, str | Path):
        from transformers.utils import find_adapter_config_file

        with explaining(str(source)):
            is_adapter = find_adapter_config_file(str(source))
        like: dict[str, Any] = {"dtype": base.dtype, "device": base.device, "fast": base.fast}
        source = adapted(base, str(source)) if is_adapter else load(source, **like)
    elif not isinstance(source, HookedModel | partial):
        source = load(source, tokenizer=base.tokenizer)
    other = load(source)
    check_alike(base, other)
    return other


def weight_changes(changed: HookedModel, base: HookedModel) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each weight that differs, a LoRA included: its name, the change, and what it was."""
    before = {_bare(name): weight.detach() for name, weight in base.network.named_parameters()}
    modules = {f"{_bare(name)}.weight": module for name, module in changed.network.named_modules()}
    for name, weight in changed.network.named_parameters():
        if (
            (old := before.get(name := _bare(name))) is None
            or old.shape != weight.shape
            or old.is_meta
        ):
            continue
        module: Any = modules.get(name)
        adapters = _loras_of(module)
        if adapters or not torch.equal(old, weight.to(old.device)):
            change = weight.detach().to(old.device).float() - old.float()
            yield (
                name,
                sum((module.get_delta_weight(a).detach().to(change) for a in adapters), change),
                old,
            )


def scrambled(changed: HookedModel, base: HookedModel, seed: int) -> HookedModel:
    """`base`, changed as much as `changed` is in each matrix, but in random directions.

    The rows and columns of each change are shuffled and given random signs, which keeps its rank
    and every singular value.
    """
    twin, random = twin_of(changed), torch.Generator().manual_seed(seed)
    before = {_bare(name): weight for name, weight in base.network.named_parameters()}
    for name, weight in twin.named_parameters():
        old = before.get(_bare(name))
        if ".lora_A." in name or ".lora_B." in name:
            weight.data = _shuffled(weight.data, [1 if ".lora_A." in name else 0], random)
        elif old is None or old.shape != weight.shape or not weight.is_floating_point():
            raise MechkitError(
                f"{name} of {changed.name} is no part of a plain LoRA or of the base, so it cannot "
                "be made random. Give another fine-tune as the control."
            )
        elif not torch.equal(old := old.data.to(weight), weight):
            weight.data = old + _shuffled(weight.data - old, list(range(weight.ndim)), random)
    return _loaded_as(changed, twin, f"a random change as large as {changed.name}")


def _loras_of(module: Any) -> list[str]:
    """Those that add to a PEFT layer's weight as it runs."""
    if not hasattr(module, "lora_A") or module.merged or module.disable_adapters:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def twin_of(model: HookedModel) -> Any:
    """A copy of the modules. Its weights are the same memory, until one is given new `data`."""
    if model.describe()["backend"] != "transformers":
        raise MechkitError(
            'Changing weights needs backend="transformers". On another, give a merged model.'
        )
    shared = {id(weight): copy.copy(weight) for weight in model.network.parameters()}
    with model.exclusively():  # or another thread's hooks would be copied too
        return copy.deepcopy(model.network, shared)


def _loaded_as(like: HookedModel, network: Any, name: str) -> HookedModel:
    model = load(network, tokenizer=like.tokenizer, fast=like.fast, blocks=NAMED_BLOCKS.get(like))
    model.name = name
    return model


def _bare(name: str) -> str:
    """A weight's path, without what PEFT puts in it."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _shuffled(change: Tensor, axes: list[int], random: torch.Generator) -> Tensor:
    for axis in axes:
        order = torch.randperm(change.shape[axis], generator=random, device="cpu")
        signs = 2 * torch.randint(2, order.shape, generator=random, device="cpu") - 1
        moved = change.movedim(axis, -1)[..., order.to(change.device)] * signs.to(change)
        change = moved.movedim(-1, axis).contiguous()
    return change
