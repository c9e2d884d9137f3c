"""`mk.load_sae`: a dictionary from a folder, from the hub or from sae-lens."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from safetensors import SafetensorError

from mechkit.hooks.sites import parse_sites
from mechkit.messages import MechkitError
from mechkit.sae.dictionary import Dictionary
from mechkit.sae.formats import FORMATS, StoredDictionary, Unsupported, read_file, read_live

_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError, BadZipFile)


def load_sae(
    source: Any,
    *,
    site: str | None = None,
    layer: int | None = None,
    center: bool | None = None,
    scale: float | None = None,
    revision: str | None = None,
) -> Dictionary:
    """Load a sparse autoencoder: ReLU, JumpReLU, TopK or gated.

    Args:
        source: A folder in the format of SAELens, sparsify or Gemma Scope; a repository of the
            hub with the folder inside it, as "owner/repository/layers.3"; or a `sae_lens.SAE`.
        site: Where it reads, if not where its file says.
        layer: Likewise. Given both, it is used there even if it fits badly.
        center: Whether it was trained on activations with their own mean taken away, as
            TransformerLens's processed weights give for GPT-2 and Pythia. By default, as its
            file says, unless the other way fits clearly better.
        scale: What activations were multiplied by in training, if the file leaves that out.
        revision: A branch, tag or commit of the repository.

    Notes:
        It reads SAELens's `sae_weights.safetensors` and `cfg.json`, old and new, and its training
        checkpoints; sparsify's `sae.safetensors`, placed by its folder's name; and Gemma Scope's
        `params.npz` or `params.safetensors`, placed by `config.json` or its folders' names.
        BatchTopK is read as the JumpReLU that it becomes. Transcoders, crosscoders, SAEs of one
        head and unknown options or weights are refused. No pickle is read.

        An SAE is given what it was trained on, and what it writes is converted back:

        - `prepend_bos` decides the BOS in every function that is given it or its edits. Early
          SAELens files and Gemma Scope count as true. Your own `bos=` comes first, ids are used as
          given, and a chat template keeps its own. With no BOS in the tokenizer, choose by
          `bos=False` and `prefix`.
        - `center_writing_weights` centres the residual and what is written to it, on a LayerNorm
          model. `fold_value_biases` takes the value bias from `head` and `v`; with `fold_ln`, the
          norm's share too.
        - A module such as `layers.3.mlp` is read before Granite's multiplier, and refused where a
          norm follows it.

        The first model that it meets settles the conversion, so call `check` before `encode` or
        `direction`, and load it again for another model. The check at first use takes the other
        centring if it fits clearly better. It leaves out tokens of over five times the median norm,
        and a check that passes on your own texts stands in for it.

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
    if scale is not None and not scale > 0:
        raise MechkitError(f"scale is {scale}. Give a positive number.")
    if _is_live(source):
        name = label = type(source).__name__
    elif isinstance(source, str | Path):
        name, label = "/".join(Path(source).parts[-2:]), str(source)
    else:
        raise MechkitError(
            f"Cannot use a {type(source).__name__} as a dictionary. Give a folder, "
            "owner/repository/folder or a sae_lens.SAE."
        )
    found = _read(source, label, scale, revision)
    named_site, named_layer = (None, None) if site is None else parse_sites(site)[0]
    options = {"site": site, "layer": named_layer if layer is None else layer, "center": center}
    given = frozenset(option for option, value in options.items() if value is not None)
    site = named_site or found.site
    layer = next((n for n in (layer, named_layer, found.layer) if n is not None), None)
    if site is None or layer is None or layer < 0:
        raise MechkitError(
            f"{label} does not name a place that mechkit knows. Say where it reads, as in "
            'site="resid_post", layer=6.'
        )
    training = found.training.at(site)
    if site != found.site:
        training = replace(training, sublayer=False)
    if center is not None:
        training = replace(training, center_writing_weights=False)
    coder = replace(
        found.coder, center=center or training.center_writing_weights, scale=scale or 1.0
    )
    return Dictionary(name, site, layer, coder, training, given)


def as_dictionary(site: Any) -> Dictionary | None:
    """The dictionary that a `site` is or, as "sae:SOURCE" or "sae:SOURCE@HOOK", names."""
    if isinstance(site, str) and site.startswith("sae:"):
        source, _, hook = site.removeprefix("sae:").partition("@")
        return load_sae(source, site=hook or None)
    if _is_live(site):
        return load_sae(site)
    return site if isinstance(site, Dictionary) else None


def _is_live(source: Any) -> bool:
    """Whether it is an autoencoder of sae-lens, which is not imported to find out."""
    return any(
        kind.__name__ == "SAE" and kind.__module__.startswith("sae_lens")
        for kind in type(source).__mro__
    )


def _read(source: Any, label: str, scale: float | None, revision: str | None) -> StoredDictionary:
    file = None if _is_live(source) else _file(source, revision)
    try:
        return read_file(file, scale) if file else read_live(source, scale)
    except Unsupported as error:
        raise MechkitError(
            f"{label} {error}, which mechkit does not support. It reads ReLU, JumpReLU, TopK and "
            "gated autoencoders that rebuild one site."
        ) from None
    except _DAMAGE as error:
        raise MechkitError(
            f"{label} is damaged or incomplete ({type(error).__name__}: {error}). Fetch it again."
        ) from None


def _file(source: str | Path, revision: str | None) -> Path:
    """The file of weights."""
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
    return file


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
