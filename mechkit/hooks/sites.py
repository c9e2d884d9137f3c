"""The names of sites and layers, as people type them."""

import re
from collections.abc import Iterable, Mapping
from typing import cast

from mechkit.messages import MechkitError, choose

SITES = (
    "resid_pre",
    "resid_mid",
    "resid_post",
    "attn_out",
    "mlp_out",
    "head",
    "neuron",
    "final_norm",
    "q",
    "k",
    "v",
    "pattern",
    "router",
)
ATTENTION_SITES = ("q", "k", "v", "pattern")  # the nnsight back end does not reach these
HEAD_SITES = ("head", *ATTENTION_SITES)  # their width is one slice after another, a head each
IN_SOME_LAYERS = (*HEAD_SITES, "neuron", "router")  # layers may lack these, or differ in them
# The order in which a layer computes its sites. q, k and v may come from one matrix.
STAGES = {"resid_pre": 0, "q": 1, "k": 1, "v": 1, "pattern": 2, "head": 3, "attn_out": 4}
STAGES |= {
    "resid_mid": 5,
    "neuron": 6,
    "router": 6,
    "mlp_out": 7,
    "layer_input": 7,
    "resid_post": 8,
    "final_norm": 9,
    "logits": 10,
}
PATTERN_KEYS = 1024  # columns for each head of a pattern, unless a prompt is longer

Layers = str | int | Iterable[int]

_ALIASES = {"z": "head", "post": "neuron"}
_LENS_NAME = re.compile(r"blocks\.([0-9]+)\.(?:attn\.|mlp\.)?hook_(\w+)")


def parse_sites(site: str | Iterable[str]) -> list[tuple[str, int | None]]:
    """Each site named, with its layer where the name holds one, as TransformerLens's do."""
    sites: list[tuple[str, int | None]] = []
    if hasattr(site, "n_features") or str(site).startswith("sae:"):
        raise MechkitError(
            "A dictionary is a site for capture, patch, top_examples and highlight. To edit its "
            "features, use its add, clamp or ablate."
        )
    for part in site.split(",") if isinstance(site, str) else site:
        name, layer = part.strip().lower(), None
        if match := _LENS_NAME.fullmatch(name):
            name, layer = match[2], int(match[1])
        sites.append((choose(_ALIASES.get(name, name), SITES, "site"), layer))
    if not sites:
        raise MechkitError('No site was given. Name one, such as "resid_post".')
    return sites


def parse_layers(layers: Layers, count: int, what: str = "layer") -> list[int]:
    """Turn `all`, `6`, `-1`, `0,4,8`, `4:12:2` or a list into sorted layers, or `what`s."""
    several = isinstance(layers, Iterable) and not isinstance(layers, str)
    # One at a time, so that range(10**9) ends at the first layer that the model lacks.
    parts = map(str, cast(Iterable[int], layers)) if several else str(layers).split(",")
    chosen = sorted(
        {layer for part in parts for layer in _expand(part.strip().lower(), count, what)}
    )
    if not chosen:
        raise MechkitError(f'"{layers}" selects none of the {what}s 0 to {count - 1}.')
    return chosen


def in_layers(values: Mapping[int, int], words: str = "{}") -> str:
    """As "4 in layers 0,2, and 8 in layers 1"."""
    by_value: dict[int, list[str]] = {}
    for layer, value in values.items():
        by_value.setdefault(value, []).append(str(layer))
    return ", and ".join(f"{words.format(v)} in layers {','.join(n)}" for v, n in by_value.items())


def _expand(part: str, count: int, what: str) -> Iterable[int]:
    if part == "all":
        return range(count)
    try:
        bounds = [int(bound) if bound.strip() else None for bound in part.split(":")]
        layers = range(count)[slice(*bounds)] if ":" in part else [range(count)[int(part)]]
        if all(abs(bound or 0) <= count for bound in bounds[:2]):
            return layers
    except IndexError:
        pass
    except (ValueError, TypeError):
        raise MechkitError(
            f'Cannot read "{part}" as {what}s. Write all, 6, -1, 0,4,8 or 4:12:2.'
        ) from None
    raise MechkitError(f"There is no {what} {part}: this model's {what}s are 0 to {count - 1}.")
