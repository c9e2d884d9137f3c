"""A network or a tokenizer from a hub name or a folder. No code from either is run."""

import json
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from mechkit.hooks.backends.adapters import with_adapter
from mechkit.messages import MechkitError, choose

_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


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


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn a failure into advice, and keep progress bars out of logs."""
    from transformers import logging

    quiet = logging.is_progress_bar_enabled() and (Path(name).is_dir() or not sys.stderr.isatty())
    try:
        if quiet:
            logging.disable_progress_bar()
        yield
    except ImportError as error:
        raise MechkitError(f'"{name}" needs another package: {_gist(error)}') from None
    except (OSError, ValueError, SafetensorError) as error:
        if isinstance(error, OSError) and "named model.safetensors" in str(error):
            raise MechkitError(
                f'"{name}" has no safetensors weights. Those in .bin files are pickles, and are '
                "not read. If you trust them, load the model with transformers and pass it live, "
                "or write it to a folder with save_pretrained."
            ) from None
        raise MechkitError(
            f'Cannot load the model "{name}": {_gist(error)} Give a hub name such as '
            "openai-community/gpt2, or a folder with config.json and safetensors weights."
        ) from None
    finally:
        if quiet:
            logging.enable_progress_bar()


def load_network(
    name: str, device: Any, dtype: Any, revision: str | None, offload_folder: str | Path | None
) -> tuple[Any, str | None]:
    """The network, and the commit that it came from."""
    device = _device(device)
    if isinstance(dtype, str):
        dtype = _DTYPES[choose(dtype.lower(), _DTYPES, "dtype")]
    if dtype is None:
        on_cpu = (_device(None) if device == "auto" else device) == "cpu"
        dtype = torch.float32 if on_cpu else "auto"
    if device != "auto":
        if offload_folder is not None:
            raise MechkitError('Only device="auto" offloads. Give it, or leave out offload_folder.')
        return _download(name, device, dtype, revision, None)
    # Files there are named after weights, so two models must never share a folder.
    try:
        if offload_folder is not None:
            Path(offload_folder).mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="mechkit-offload-", dir=offload_folder)
    except OSError as error:
        raise MechkitError(f"Cannot offload there: {error}. Give another offload_folder.") from None
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        network, commit = _download(name, device, dtype, revision, folder)
        weakref.finalize(network, stack.pop_all().close)
    return network, commit


def check_supported(config: Any, name: str) -> None:
    """Refuse, from its config alone, a model whose activations are not what the sites say."""
    # transformers has classes that run such a decoder alone, as Whisper's without any audio.
    if getattr(config, "is_encoder_decoder", False):
        raise MechkitError(
            f"{name} has both an encoder and a decoder, which mechkit cannot run. Give a model of "
            "text that is one or the other, such as a live T5EncoderModel."
        )


def _download(
    name: str, device: str, dtype: Any, revision: str | None, offload_folder: str | None
) -> tuple[Any, str | None]:
    import transformers

    def commit_of(file: str) -> str | None:
        return None if Path(name).is_dir() else Path(file).parent.name

    with explaining(name):
        if adapter := transformers.utils.find_adapter_config_file(name, revision=revision):
            saved, commit = json.loads(Path(adapter).read_bytes()), commit_of(adapter)
            base = str(saved["base_model_name_or_path"])
            network, _ = _download(base, device, dtype, saved.get("revision"), offload_folder)
            return with_adapter(network, name, commit, offload_folder), commit
        config = transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
        check_supported(config, name)
        commit = commit_of(transformers.utils.cached_file(name, "config.json", revision=revision))
        # Only the eager kernel applies Gemma 2's cap on attention logits.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        network, report = _architecture(config).from_pretrained(
            name,
            # Asked for "main" with no safetensors there, transformers would have a service convert
            # the weights, and load them from a pull request. Asked for a commit, it never does.
            revision=commit,
            trust_remote_code=False,
            dtype=dtype,
            offload_folder=offload_folder,
            device_map=None if device == "cpu" else device,
            attn_implementation="eager" if capped else None,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
        )
    lacking = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if missing := [key for key in lacking if "pooler" not in key]:
        raise MechkitError(
            f'"{name}" has no weights that fit {min(missing)}, which would be random. '
            "Load it with its own transformers class, and pass the live model."
        )
    return network, commit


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
