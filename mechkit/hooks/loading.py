"""`mk.load`: from a name, a folder or a live object to a `HookedModel`."""

from pathlib import Path
from typing import Any

import torch

from mechkit._messages import MechkitError, choose
from mechkit.hooks.anatomy import Anatomy
from mechkit.hooks.model import HookedModel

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
) -> HookedModel:
    """Open a model by hub name or folder, or wrap one that is already in memory.

    Args:
        tokenizer: A tokenizer or its name. By default, the model's own.
        device: By default CUDA, then MPS, then the CPU. "auto" spreads over devices.
        dtype: By default float32 on the CPU, and the checkpoint's own elsewhere.
        fast: Take the shortcuts that pass their self-check. `False` runs each prompt alone.
        blocks: The path to the list of blocks, for an architecture that is not recognized.
    """
    if isinstance(model, HookedModel):
        if not fast or any((tokenizer, backend, device, dtype, revision, blocks)):
            raise MechkitError("This model is loaded already. Give options to the first mk.load.")
        model.refresh()
        return model
    choose(backend or "transformers", ["transformers"], "back end")
    if isinstance(model, str | Path):
        name = str(model)
        network, commit = _download(name, device, dtype, revision)
    elif isinstance(model, torch.nn.Module) and hasattr(model, "config"):
        if device or dtype or revision:
            raise MechkitError("A live model is used as it is. Move it yourself, with .to().")
        network, name, commit = model, getattr(model, "name_or_path", ""), None
    else:
        raise MechkitError(
            f"Cannot use a {type(model).__name__} as a model. Give a hub name, a folder, or a "
            "transformers model."
        )
    if tokenizer is None or isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(str(tokenizer or name), None if tokenizer else revision)
    name = name or type(network).__name__
    return HookedModel(Anatomy(network, blocks), tokenizer, name=name, revision=commit, fast=fast)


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


def _download(name: str, device: Any, dtype: Any, revision: str | None) -> tuple[Any, str | None]:
    """The network, and the commit that it came from."""
    import transformers

    device = _device(device)
    if isinstance(dtype, str):
        dtype = _DTYPES[choose(dtype.lower(), _DTYPES, "dtype")]
    source = {"revision": revision, "trust_remote_code": False}
    was_showing = transformers.logging.is_progress_bar_enabled()
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        # Only the eager kernel applies Gemma 2's cap on attention logits.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        if Path(name).is_dir():
            transformers.logging.disable_progress_bar()
        network, report = _architecture(config).from_pretrained(
            name,
            dtype=dtype or (torch.float32 if device == "cpu" else "auto"),
            device_map=None if device == "cpu" else device,
            attn_implementation="eager" if capped else None,
            use_safetensors=True,
            output_loading_info=True,
            **source,
        )
    except (OSError, ValueError) as error:
        raise MechkitError(
            f'Cannot load the model "{name}": {_gist(error)} Give a hub name such as '
            "openai-community/gpt2, or a folder with config.json and safetensors weights."
        ) from None
    finally:
        if was_showing:
            transformers.logging.enable_progress_bar()
    if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
        raise MechkitError(
            f'"{name}" has no weights for {sorted(missing)[0]}, which would be random. '
            "Load it with its own transformers class, and pass the live model."
        )
    if Path(name).is_dir():
        return network, None
    return network, Path(
        transformers.utils.cached_file(name, "config.json", revision=revision)
    ).parent.name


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
    if str(device).partition(":")[0] not in (*available, "auto"):
        raise MechkitError(f'There is no device "{device}" here. Use {" or ".join(available)}.')
    return str(device)


def _gist(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rstrip(".") + "."
