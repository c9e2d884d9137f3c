"""`mk.load`: from a name, a folder or a live object to a `HookedModel`."""

import copy
import importlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.bridge import Bridged, build_bridge
from mechkit.hooks.backends.checkpoints import (
    check_supported,
    explaining,
    load_network,
    load_tokenizer,
)
from mechkit.hooks.backends.traced import Traced
from mechkit.hooks.model import HookedModel
from mechkit.messages import MechkitError, choose, notice

BACKENDS = ("transformers", "transformer_lens", "nnsight")

# How each model's blocks were named, if they were, so that a worker can load its copy alike.
NAMED_BLOCKS: WeakKeyDictionary[HookedModel, str | None] = WeakKeyDictionary()


def load(
    model: Any,
    *,
    tokenizer: Any = None,
    backend: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    fast: bool = True,
    blocks: str | None = None,
    remote: bool | str = False,
    offload_folder: str | Path | None = None,
) -> HookedModel:
    """Open a language model by hub name or folder, or wrap one that is already in memory.

    Args:
        model: A name, a folder, or a transformers, PEFT, TransformerLens or nnsight model.
        tokenizer: A tokenizer or its name. By default, the model's own.
        backend: "transformers", "transformer_lens" or "nnsight". By default, that of a live
            model, and otherwise the first.
        device: By default CUDA, then MPS, then the CPU. "auto" spreads over devices.
        dtype: By default float32 on the CPU, and the checkpoint's own elsewhere.
        revision: A branch, tag or commit of the hub's repository.
        fast: Take the shortcuts that pass their self-check. `False` runs each prompt alone.
        blocks: The path to the list of blocks, for an architecture that is not recognized.
        remote: Run on nnsight's hosted service; with "local", on its simulation of one.
        offload_folder: Where device="auto" writes weights that fit in no memory, until the model
            is dropped. By default, the temporary folder.

    Notes:
        By name, only safetensors weights are read, and no code from the hub is run. For anything
        else, load the model yourself. Prompt tuning, prefix tuning and activated LoRA are refused,
        and any change to an adapter's state makes another model. For your own architecture, the
        blocks must be an `nn.ModuleList`.

        - Layers may differ. A range of layers means those that have the site. A hybrid's linear
          layer has its own value heads, and no `q`, `k`, `v` or `pattern`. A cache has one width
          for each site, so capture Gemma 4's two sizes of head apart; a layer of its that borrows
          keys and values has no `k` or `v`. Several residual streams lie side by side. Under latent
          attention all heads share `k`, the rotary part of the keys, and `v`, the latent.
        - A `pattern` has a column for each key, with zeros past the prompt: 1,024, or the context
          if shorter, or the longest prompt if longer. An edit's weight on later tokens is dropped.
          Flash attention has none.
        - In half precision, the unembedding, edits and metrics are in float32, since Pythia's
          logits lie near 1,000, where float16 holds no fractions. A CPU keeps a float32 copy of the
          unembedding, up to 1 GiB.
        - Threads take turns on a model. Make a pass of your own inside `with model.exclusively():`.
        - TransformerLens rewrites the model inside a bridge, so a live transformers model is
          copied; merge an adapter first. On GPT-J and OPT its pattern can be read and not edited.
          Compatibility mode makes another model, as does the bridge's split of Phi-3's fused
          weights; otherwise directions carry over between back ends.
        - nnsight has no `q`, `k`, `v`, `pattern` or `router`, and its standing edits count as hooks
          of your own. A remote model takes no shortcuts: one request for each prompt, patch or
          generated token, and two for a gradient. It is known by name and revision, and an
          `Apply`'s function is sent as source, unchecked.

    Example:
        >>> model = mk.load("openai-community/gpt2")
        >>> model.n_layers, model.n_heads, model.width
        (12, 12, 768)
    """
    if isinstance(model, partial):  # loading was put off until it was sure to be needed
        model = model()
    if isinstance(model, HookedModel):
        given = (tokenizer, backend, device, dtype, revision, blocks, remote, offload_folder)
        if not fast or any(given):
            raise MechkitError("This model is loaded already. Give options to the first mk.load.")
        model.refresh()
        return model
    named = isinstance(model, str | Path)
    model = getattr(model, "_orig_mod", model)  # code from torch.compile would ignore new hooks
    library = "transformers" if named else _library_of(model)
    backend = _backend(library, backend, remote)
    if not named and (device or dtype or revision or offload_folder):
        raise MechkitError("A live model is used as it is. Move it yourself, with .to().")
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(str(tokenizer))

    if not named:
        name, commit = _name_of(model, library), getattr(model, "revision", None)
    elif remote is True:
        name, commit, library = str(model), revision, "nnsight"
        if device or dtype or offload_folder:
            raise MechkitError("A server chooses its own device and dtype. Leave them out.")
        model = _without_weights(name, tokenizer or load_tokenizer(name, revision), revision)
    else:
        name = str(model)
        model, commit = load_network(name, device, dtype, revision, offload_folder)
    if tokenizer is None:
        tokenizer = _own_tokenizer(model, library, name, revision)

    architecture: Architecture
    if backend == "transformer_lens":
        if library != backend:  # a bridge rewrites its model, so the user's own is copied
            model = build_bridge(model if named else copy.deepcopy(model), tokenizer)
        architecture = Bridged(model, blocks)
    elif backend == "nnsight":
        architecture = Traced(_in_nnsight(model, library, tokenizer, remote), blocks, remote)
    else:
        architecture = Architecture(model, blocks)
    name = name or type(architecture.network).__name__
    hooked = HookedModel(architecture, tokenizer, name=name, revision=commit, fast=fast)
    NAMED_BLOCKS[hooked] = blocks
    return hooked


def _library_of(model: Any) -> str:
    """Which back end a live object belongs to. Nothing is imported to find out."""
    classes = {kind.__name__ for kind in type(model).__mro__}
    if "TransformerBridge" in classes:
        library, network = "transformer_lens", model.original_model
    elif "Envoy" in classes:
        library, network = "nnsight", model._module
    else:
        library, network = "transformers", model
    if not hasattr(getattr(network, "config", None), "get_text_config"):
        raise MechkitError(
            f"Cannot use a {type(network).__name__} as a model. Give a hub name, a folder, or a "
            "transformers model, bare or inside PEFT, TransformerLens or nnsight. An architecture "
            "of your own must be a transformers.PreTrainedModel, whose list of blocks you name: "
            'mk.load(model, blocks="model.layers").'
        )
    check_supported(network.config, type(network).__name__)
    return library


def _backend(library: str, asked: str | None, remote: bool | str) -> str:
    if not isinstance(remote, bool) and remote != "local":
        raise MechkitError(f'remote is True, False or "local", not {remote!r}.')
    typed = asked or ("nnsight" if remote and library == "transformers" else library)
    backend = choose(typed.strip().lower().replace("-", "_"), BACKENDS, "back end")
    if library not in ("transformers", backend):
        raise MechkitError(f'This model belongs to {library}. Leave out backend="{backend}".')
    if remote and backend != "nnsight":
        raise MechkitError(f'Only the back end "nnsight" runs remotely, and this is "{backend}".')
    if backend != library:
        try:
            importlib.import_module(backend)
        except Exception as error:  # with another transformers than it pins, it may raise anything
            raise MechkitError(
                f"{backend} cannot be imported here ({error}). Install the versions that it asks "
                "for, or use the default back end, which does not need it."
            ) from error
    return backend


def _name_of(model: Any, library: str) -> str:
    network = model.original_model if library == "transformer_lens" else model
    return getattr(network, "name_or_path", "")


def _own_tokenizer(model: Any, library: str, name: str, revision: str | None) -> Any:
    """The checkpoint's tokenizer, so that a text has the same tokens on every back end."""
    held = None if library == "transformers" else getattr(model, "tokenizer", None)
    if held is None:
        if (base := _name_of(model, library)) != name:  # an adapter need not bring a tokenizer
            with suppress(MechkitError):
                return load_tokenizer(name, revision)
            return load_tokenizer(base)
        return load_tokenizer(name, revision)
    if (
        library == "transformer_lens"
    ):  # it makes its tokenizer add a BOS, even one that it then strips
        with suppress(MechkitError):
            original = load_tokenizer(held.name_or_path)
            held = original if original.get_vocab() == held.get_vocab() else held
        if model.to_tokens("a")[0].tolist() != held("a").input_ids:
            notice(
                "TransformerLens and this model's tokenizer differ on whether a prompt begins with "
                "a BOS. The tokenizer is followed; bos=True or bos=False overrides it."
            )
    return held


def _in_nnsight(model: Any, library: str, tokenizer: Any, remote: bool | str) -> Any:
    import nnsight

    if library == "nnsight" and (not remote or hasattr(model, "to_model_key")):
        return model
    if not remote:
        return nnsight.NNsight(model)
    if library == "nnsight" or remote is True:
        raise MechkitError("A server has only its own weights. Give a hub name with remote=True.")
    place = {} if hasattr(model, "hf_device_map") else {"device": model.device}
    task = "text-generation" if model.can_generate() else "feature-extraction"
    return nnsight.TransformersModel(model, task=task, tokenizer=copy.deepcopy(tokenizer), **place)


def _without_weights(name: str, tokenizer: Any, revision: str | None) -> Any:
    import nnsight

    with explaining(name):  # without weights, nnsight does not find the tokenizer by itself
        return nnsight.TransformersModel(
            name, task="text-generation", tokenizer=copy.deepcopy(tokenizer), revision=revision
        )
