"""`mk.load_sae`: the files of SAELens, sparsify and Gemma Scope. None of them is a pickle."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mechkit.hooks.dictionaries.coder import Coder
from mechkit.hooks.dictionaries.dictionary import Dictionary
from mechkit.hooks.sites import parse_sites
from mechkit.messages import MechkitError

Weights = dict[str, Tensor]


class Found(NamedTuple):
    coder: Coder
    site: str | None
    layer: int | None
    model: str | None
    raw: bool = False  # it reads a sublayer's own output, before any norm that follows


class Unsupported(Exception):
    """What a file is or has that cannot be honoured."""


def load_sae(
    source: str | Path,
    *,
    site: str | None = None,
    layer: int | None = None,
    center: bool | None = None,
    scale: float | None = None,
    revision: str | None = None,
) -> Dictionary:
    """Load a sparse autoencoder: ReLU, JumpReLU, TopK or gated.

    Args:
        source: A folder in the format of SAELens, sparsify or Gemma Scope; or a repository of the
            hub with the folder inside it, as "owner/repository/layers.3".
        site: Where it reads, if not where its file says.
        layer: Likewise.
        center: Whether it was trained on activations with their own mean taken away, as
            TransformerLens's processed weights give for GPT-2 and Pythia. By default, as its
            file says.
        scale: What activations were multiplied by in training, if the file leaves that out.
        revision: A branch, tag or commit of the repository.

    Example:
        >>> import pathlib, torch, safetensors.torch
        >>> weights = {"W_enc": torch.eye(768, 8), "W_dec": torch.eye(8, 768),
        ...            "b_enc": torch.zeros(8), "b_dec": torch.zeros(768)}
        >>> safetensors.torch.save_file(weights, "sae_weights.safetensors")
        >>> _ = pathlib.Path("cfg.json").write_text('{"hook_name": "blocks.6.hook_resid_post"}')
        >>> sae = mk.load_sae(pathlib.Path.cwd())
        >>> sae.site, sae.layer, sae.n_features
        ('resid_post', 6, 8)
        >>> sae = mk.load_sae("EleutherAI/sae-pythia-70m-32k/layers.3")  # doctest: +SKIP
    """
    folder = _folder(source, revision)
    if not (file := next((folder / name for name in FORMATS if (folder / name).is_file()), None)):
        inside = sorted(
            {
                str(f.parent.relative_to(folder))
                for name in FORMATS
                for f in folder.glob(f"*/{name}")
            }
        )
        hint = (
            f"These folders inside it do: {', '.join(inside[:10])}."
            if inside
            else "Pickles, such as .pt files, are never read."
        )
        raise MechkitError(f"{source} holds none of {', '.join(FORMATS)}. {hint}")
    if (given := Path(source)).suffix in (".safetensors", ".npz") and given.name != file.name:
        raise MechkitError(
            f"A dictionary is read by its folder, which gives {file.name} and not {given.name}. "
            f"Put that file in a folder of its own, as {file.name}, beside its config."
        )
    try:
        found = FORMATS[file.name](file, weights := _weights(file), scale)
        if weights:
            raise Unsupported(f"has the weights {', '.join(sorted(weights))}")
        _check_shapes(found.coder)
    except Unsupported as error:
        raise MechkitError(
            f"{source} {error}, which mechkit does not support. It reads ReLU, JumpReLU, TopK and "
            "gated autoencoders that rebuild one site."
        ) from None
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        SafetensorError,
        BadZipFile,
    ) as error:
        raise MechkitError(
            f"{source} is damaged or incomplete ({type(error).__name__}: {error}). Fetch it again."
        ) from None
    name, named_layer = (found.site, None) if site is None else parse_sites(site)[0]
    layer = next((own for own in (layer, named_layer, found.layer) if own is not None), None)
    if name is None or layer is None or layer < 0:
        raise MechkitError(
            f"{source} does not name a place that mechkit knows. Say where it reads, as in "
            'site="resid_post", layer=6.'
        )
    if scale is not None and not scale > 0:
        raise MechkitError(f"scale is {scale}. Give a positive number.")
    # Centring the weights leaves the other sites as they are.
    stated = found.coder.center and name.startswith(("resid", "attn_out", "mlp_out"))
    coder = replace(found.coder, center=stated if center is None else center, scale=scale or 1.0)
    raw = found.raw and site is None
    return Dictionary("/".join(Path(source).parts[-2:]), name, layer, coder, found.model, raw)


def as_dictionary(site: Any) -> Dictionary | None:
    """The dictionary that a `site` is or, as "sae:SOURCE" or "sae:SOURCE@HOOK", names."""
    if isinstance(site, str) and site.startswith("sae:"):
        source, _, hook = site.removeprefix("sae:").partition("@")
        return load_sae(source, site=hook or None)
    return site if isinstance(site, Dictionary) else None


def _folder(source: str | Path, revision: str | None) -> Path:
    if (path := Path(source).expanduser()).exists():
        return (path if path.is_dir() else path.parent).absolute()
    if not (named := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/?(.*?)/?", str(source))):
        raise MechkitError(f"There is no folder {source}. Give one, or owner/repository/folder.")
    import huggingface_hub

    wanted = [str(Path(named[2], name)) for name in (*FORMATS, "cfg.json", "config.json")]
    try:
        home = huggingface_hub.snapshot_download(
            named[1], revision=revision, allow_patterns=[*wanted, "config.json"]
        )
    except (OSError, ValueError) as error:
        raise MechkitError(
            f"There is no folder {source}, and the hub did not give the repository {named[1]} "
            f"({type(error).__name__}). Check its name, and that you may read it."
        ) from None
    return Path(home, named[2])


def _weights(file: Path) -> Weights:
    if file.suffix == ".npz":
        with np.load(file, allow_pickle=False) as arrays:
            found = {name: torch.from_numpy(array) for name, array in arrays.items()}
    else:
        found = load_file(file)
    weights = {name.lower(): value.float() for name, value in found.items()}
    if {"w_skip", "affine_skip_connection", "b_dec_out"} & weights.keys():
        raise Unsupported("is a transcoder")
    if any(value.ndim > 2 for value in weights.values()):
        raise Unsupported("is a crosscoder")
    if (weights.get("scaling_factor", torch.zeros(1)) == 1).all():
        del weights["scaling_factor"]
    return weights


def _check_shapes(coder: Coder) -> None:
    if coder.decoder.shape[1] != coder.encoder.shape[1]:
        raise Unsupported("is a transcoder")
    if coder.encoder.shape != coder.decoder.shape or coder.encoder.shape != (
        *coder.bias.shape,
        *coder.offset.shape,
    ):
        raise ValueError("the shapes of its weights disagree")


def _json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not file.exists() else json.loads(file.read_bytes())


def _coder(weights: Weights, **settings: Any) -> Coder:
    """From the names that SAELens and Gemma Scope share."""
    settings = {"encoder": weights.pop("w_enc").T.contiguous(), **settings}
    return Coder(
        bias=weights.pop("b_enc"),
        decoder=weights.pop("w_dec"),
        offset=weights.pop("b_dec"),
        **settings,
    )


# What SAELens 6 writes. The last few matter only in training.
_SAELENS = {
    *("architecture", "d_in", "d_sae", "dtype", "device", "metadata", "k", "apply_b_dec_to_input"),
    *("normalize_activations", "reshape_activations", "rescale_acts_by_decoder_norm"),
    *("decoder_init_norm", "l1_coefficient", "l1_warm_up_steps", "lp_norm"),
    *("aux_loss_coefficient", "use_sparse_activations"),
}


def _saelens(file: Path, weights: Weights, scale: float | None) -> Found:
    config = _json(file.with_name("cfg.json"))
    told, kind = config.get("metadata", config), config.get("architecture", "standard")
    activation = config.get("activation_fn_str", config.get("activation_fn", "relu"))
    further = config.get("activation_fn_kwargs") or {}
    kind = "topk" if activation == "topk" else kind
    if kind not in ("standard", "gated", "jumprelu", "topk"):
        raise Unsupported(f'has the architecture "{kind}"')
    unknown = [f'"{key}"' for key in config if key not in _SAELENS] if "metadata" in config else []
    unknown += [f'activation_fn="{activation}"'] * (activation not in ("relu", "topk"))
    unknown += ['"signed"'] * bool(further.get("signed"))
    unknown += ["of a single head"] * (
        told.get("hook_head_index", told.get("hook_point_head_index")) is not None
    )
    normalize = config.get("normalize_activations") or "none"
    if normalize in (True, "expected_average_only_in"):
        if scale is None:
            raise MechkitError(
                f"{file.parent} was trained on scaled activations, and does not hold the factor. "
                "Give it as scale=, or save the dictionary again with the factor folded in."
            )
        normalize = "none"
    unknown += [f'normalize_activations="{normalize}"'] * (
        normalize not in ("none", "constant_norm_rescale", "layer_norm")
    )
    if unknown:
        raise Unsupported(f"has the option {unknown[0]}")

    settings: dict[str, Any] = {}
    if kind == "gated":
        settings["gate"] = torch.stack([weights.pop("b_gate"), weights.pop("r_mag").exp()])
        weights["b_enc"] = weights.pop("b_mag")
    elif kind == "jumprelu":
        settings["threshold"] = weights.pop("threshold")
    elif kind == "topk":
        settings["k"] = config.get("k") or further["k"]
        if config.get("rescale_acts_by_decoder_norm"):
            lengths = weights["w_dec"].norm(dim=1)
            weights |= {name: weights[name] * lengths for name in ("w_enc", "b_enc")}
            weights["w_dec"] = weights["w_dec"] / lengths[:, None]
    coder = _coder(
        weights,
        subtracts_offset=config.get("apply_b_dec_to_input", True),
        normalize=normalize,
        center=bool((told.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")),
        **settings,
    )
    hook = str(told.get("hook_name", told.get("hook_point")))
    try:
        ((site, layer),) = parse_sites(hook)
    except MechkitError:  # trained on a model of transformers
        return _of_module(coder, hook, told.get("model_name"))
    return Found(coder, site, layer, told.get("model_name"))


_SPARSIFY = {"d_in", "expansion_factor", "num_latents", "k", "normalize_decoder", "multi_topk"}


def _sparsify(file: Path, weights: Weights, _: float | None) -> Found:
    config = _json(file.with_name("cfg.json"))
    run = _json(file.parent.with_name("config.json"), optional=True)
    if config.get("transcode") or run.get("transcode"):
        raise Unsupported("is a transcoder")
    for key, value in config.items():
        if key not in _SPARSIFY and value and (key, value) != ("activation", "topk"):
            raise Unsupported(f"has the option {key}={json.dumps(value)}")
    weights |= {"w_enc": weights.pop("encoder.weight").T, "b_enc": weights.pop("encoder.bias")}
    coder = _coder(weights, subtracts_offset=True, k=config["k"])
    return _of_module(coder, file.parent.name, run.get("model"))


def _gemma_scope(file: Path, weights: Weights, _: float | None) -> Found:
    """The first release has no config: its folders' names say where it reads."""
    config, path = _json(file.with_name("config.json"), optional=True), file.as_posix()
    release = re.search(r"gemma-scope-(\d+b-\w+)-(res|mlp|att|transcoders)\b", path)
    hook = config.get("hf_hook_point_in", "")
    if (release and release[2] == "transcoders") or config.get("hf_hook_point_out", hook) != hook:
        raise Unsupported("is a transcoder")
    if config.get("architecture", "jump_relu") != "jump_relu":
        raise Unsupported(f'has the architecture "{config["architecture"]}"')
    if release and "/embedding/" in path:
        raise Unsupported("reads embeddings before they are scaled")
    coder = _coder(weights, subtracts_offset=False, threshold=weights.pop("threshold"))
    if config or not release:
        return _of_module(coder, hook, config.get("model_name"))
    layer = re.search(r"/layer_(\d+)/", path)
    site = {"res": "resid_post", "mlp": "mlp_out", "att": "head"}[release[2]]
    return Found(coder, site, int(layer[1]) if layer else None, f"gemma-2-{release[1]}")


_MODULES = {
    "": "resid_post",
    **dict.fromkeys([".mlp", ".post_feedforward_layernorm"], "mlp_out"),
    **dict.fromkeys([".attn", ".attention", ".self_attn"], "attn_out"),
    ".self_attn.o_proj.input": "head",
}


def _of_module(coder: Coder, name: str, model: str | None) -> Found:
    found = re.search(r"(?:layers|\bh)[._](\d+)(.*?)(?:\.output)?$", name)
    if not found:
        return Found(coder, None, None, model)
    site = _MODULES.get(found[2])
    raw = site in ("mlp_out", "attn_out") and "norm" not in found[2]
    return Found(coder, site, int(found[1]), model, raw)


# By the name of the file of weights. A reader takes out of the weights all that it uses.
FORMATS: dict[str, Callable[[Path, Weights, float | None], Found]] = {
    "sae_weights.safetensors": _saelens,
    "sae.safetensors": _sparsify,
    "params.npz": _gemma_scope,
    "params.safetensors": _gemma_scope,
}
