"""`mk.load`: from a name, a folder or a live object to a `HookedModel`."""

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from mechkit._messages import MechkitError, choose, notice
from mechkit.hooks.anatomy import Anatomy
from mechkit.hooks.bridge import Bridged, build_bridge
from mechkit.hooks.model import HookedModel
from mechkit.hooks.traced import Traced

BACKENDS = ("transformers", "transformer_lens", "nnsight")

_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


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
) -> HookedModel:
    """Open a model by hub name or folder, or wrap one that is already in memory.

    Args:
        model: A name, a folder, or a transformers, PEFT, TransformerLens or nnsight model.
        tokenizer: A tokenizer or its name. By default, the model's own.
        backend: "transformers", "transformer_lens" (which adds the sites q, k, v and pattern) or
            "nnsight". By default, that of a live model, and otherwise the first.
        device: By default CUDA, then MPS, then the CPU. "auto" spreads over devices.
        dtype: By default float32 on the CPU, and the checkpoint's own elsewhere.
        fast: Take the shortcuts that pass their self-check. `False` runs each prompt alone.
        blocks: The path to the list of blocks, for an architecture that is not recognized.
        remote: Run on nnsight's hosted service; with "local", on its simulation of one.
    """
    if isinstance(model, HookedModel):
        if not fast or any((tokenizer, backend, device, dtype, revision, blocks, remote)):
            raise MechkitError("This model is loaded already. Give options to the first mk.load.")
        model.refresh()
        return model
    named = isinstance(model, str | Path)
    model = getattr(model, "_orig_mod", model)  # code from torch.compile would ignore new hooks
    own = "transformers" if named else _library_of(model)
    backend = _backend(own, backend, remote)
    if not named and (device or dtype or revision):
        raise MechkitError("A live model is used as it is. Move it yourself, with .to().")
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(str(tokenizer))

    if not named:
        name, commit = _name_of(model, own), getattr(model, "revision", None)
    elif remote is True:
        name, commit, own = str(model), revision, "nnsight"
        if device or dtype:
            raise MechkitError("A server chooses its own device and dtype. Leave them out.")
        model = _without_weights(name, tokenizer or load_tokenizer(name, revision), revision)
    else:
        name = str(model)
        model, commit = _download(name, device, dtype, revision)
    if tokenizer is None:
        tokenizer = _own_tokenizer(model, own, name, revision)

    anatomy: Anatomy
    if backend == "transformer_lens":
        if own != backend:  # a bridge rewrites its model, so the user's own is copied
            model = build_bridge(model if named else copy.deepcopy(model), tokenizer)
        anatomy = Bridged(model, blocks)
    elif backend == "nnsight":
        anatomy = Traced(_in_nnsight(model, own, tokenizer, remote), blocks, remote)
    else:
        anatomy = Anatomy(model, blocks)
    name = name or type(anatomy.network).__name__
    return HookedModel(anatomy, tokenizer, name=name, revision=commit, fast=fast)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """A tokenizer by hub name or folder."""
    import transformers

    advice = "Pass one, as in mk.load(model, tokenizer=...)."
    if not name:
        raise MechkitError(f"This model does not say which tokenizer is its own. {advice}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise MechkitError(f'No tokenizer loads from "{name}": {_gist(error)} {advice}') from None
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # made from nothing but the config
        raise MechkitError(f'"{name}" holds no tokenizer files. {advice}')
    return tokenizer


def _library_of(model: Any) -> str:
    """Which back end a live object belongs to. Nothing is imported to find out."""
    classes = {kind.__name__ for kind in type(model).__mro__}
    if "TransformerBridge" in classes:
        own, network = "transformer_lens", model.original_model
    elif "Envoy" in classes:
        own, network = "nnsight", model._module
    else:
        own, network = "transformers", model
    if not hasattr(getattr(network, "config", None), "get_text_config"):
        raise MechkitError(
            f"Cannot use a {type(network).__name__} as a model. Give a hub name, a folder, or a "
            "transformers model, bare or inside PEFT, TransformerLens or nnsight. An architecture "
            "of your own must be a transformers.PreTrainedModel, whose list of blocks you name: "
            'mk.load(model, blocks="model.layers").'
        )
    return own


def _backend(own: str, asked: str | None, remote: bool | str) -> str:
    if not isinstance(remote, bool) and remote != "local":
        raise MechkitError(f'remote is True, False or "local", not {remote!r}.')
    typed = asked or ("nnsight" if remote and own == "transformers" else own)
    backend = choose(typed.strip().lower().replace("-", "_"), BACKENDS, "back end")
    if own not in ("transformers", backend):
        raise MechkitError(f'This model belongs to {own}. Leave out backend="{backend}".')
    if remote and backend != "nnsight":
        raise MechkitError(f'Only the back end "nnsight" runs remotely, and this is "{backend}".')
    return backend


def _name_of(model: Any, own: str) -> str:
    network = model.original_model if own == "transformer_lens" else model
    return getattr(network, "name_or_path", "")


def _own_tokenizer(model: Any, own: str, name: str, revision: str | None) -> Any:
    """The checkpoint's tokenizer, so that a text has the same tokens on every back end."""
    held = None if own == "transformers" else getattr(model, "tokenizer", None)
    if held is None:
        if (base := _name_of(model, own)) != name:  # an adapter need not bring a tokenizer
            with suppress(MechkitError):
                return load_tokenizer(name, revision)
            return load_tokenizer(base)
        return load_tokenizer(name, revision)
    if own == "transformer_lens":  # it makes its tokenizer add a BOS, even one that it then strips
        with suppress(MechkitError):
            original = load_tokenizer(held.name_or_path)
            held = original if original.get_vocab() == held.get_vocab() else held
        if model.to_tokens("a")[0].tolist() != held("a").input_ids:
            notice(
                "TransformerLens and this model's tokenizer differ on whether a prompt begins with "
                "a BOS. The tokenizer is followed; bos=True or bos=False overrides it."
            )
    return held


def _in_nnsight(model: Any, own: str, tokenizer: Any, remote: bool | str) -> Any:
    import nnsight

    if own == "nnsight" and (not remote or hasattr(model, "to_model_key")):
        return model
    if not remote:
        return nnsight.NNsight(model)
    if own == "nnsight" or remote is True:
        raise MechkitError("A server has only its own weights. Give a hub name with remote=True.")
    place = {} if hasattr(model, "hf_device_map") else {"device": model.device}
    task = "text-generation" if model.can_generate() else "feature-extraction"
    return nnsight.TransformersModel(model, task=task, tokenizer=copy.deepcopy(tokenizer), **place)


def _without_weights(name: str, tokenizer: Any, revision: str | None) -> Any:
    import nnsight

    with _loading(name):  # without weights, nnsight does not find the tokenizer by itself
        return nnsight.TransformersModel(
            name, task="text-generation", tokenizer=copy.deepcopy(tokenizer), revision=revision
        )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn a failure into advice, and keep progress bars out of logs."""
    from transformers import logging

    quiet = logging.is_progress_bar_enabled() and (Path(name).is_dir() or not sys.stderr.isatty())
    try:
        if quiet:
            logging.disable_progress_bar()
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise MechkitError(
            f'Cannot load the model "{name}": {_gist(error)} Give a hub name such as '
            "openai-community/gpt2, or a folder with config.json and safetensors weights."
        ) from None
    finally:
        if quiet:
            logging.enable_progress_bar()


def _download(name: str, device: Any, dtype: Any, revision: str | None) -> tuple[Any, str | None]:
    """The network, and the commit that it came from."""
    import transformers

    device = _device(device)
    if isinstance(dtype, str):
        dtype = _DTYPES[choose(dtype.lower(), _DTYPES, "dtype")]
    source = {"revision": revision, "trust_remote_code": False}
    with _loading(name):
        if adapter := transformers.utils.find_adapter_config_file(name, revision=revision):
            base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
            network = _with_adapter(_download(str(base), device, dtype, None)[0], name, revision)
            return network, None if Path(name).is_dir() else Path(adapter).parent.name
        config = transformers.AutoConfig.from_pretrained(name, **source)
        # Only the eager kernel applies Gemma 2's cap on attention logits.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        network, report = _architecture(config).from_pretrained(
            name,
            dtype=dtype or (torch.float32 if device == "cpu" else "auto"),
            device_map=None if device == "cpu" else device,
            attn_implementation="eager" if capped else None,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            **source,
        )
    lacking = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if missing := [key for key in lacking if "pooler" not in key]:
        raise MechkitError(
            f'"{name}" has no weights that fit {min(missing)}, which would be random. '
            "Load it with its own transformers class, and pass the live model."
        )
    if Path(name).is_dir():
        return network, None
    config_file = transformers.utils.cached_file(name, "config.json", revision=revision)
    return network, Path(config_file).parent.name


def _with_adapter(network: Any, name: str, revision: str | None) -> Any:
    from transformers.utils import cached_file, is_peft_available

    if not is_peft_available():
        raise MechkitError(f'"{name}" is a PEFT adapter. Run: pip install peft')
    from peft import PeftModel

    cached_file(name, "adapter_model.safetensors", revision=revision)  # PEFT would take a pickle
    return PeftModel.from_pretrained(network, name, revision=revision)


def _architecture(config: Any) -> Any:
    import transformers

    kind = type(config)
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        return transformers.AutoModel
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _device(device: Any) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    available = [kind for kind in present if present[kind]] + ["cpu"]
    if device is None:
        return available[0]
    numbered = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if str(device) not in (*available, *numbered, "auto"):
        raise MechkitError(
            f'There is no device "{device}" here. Use {" or ".join([*numbered, *available])}.'
        )
    return str(device)


def _gist(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rstrip(".") + "."
