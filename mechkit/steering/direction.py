"""Directions from the activations of two conditions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import svd

from mechkit.cache.activations import Activations
from mechkit.data import tell_framings
from mechkit.data.positions import check_same_mean, meaning_of
from mechkit.hooks.sites import parse_layers
from mechkit.messages import MechkitError, choose
from mechkit.results import Direction
from mechkit.results.models import differences
from mechkit.results.verbs import verb

METHODS = ("mean_difference", "pca")


@verb()
def direction(
    acts_a: Activations,
    acts_b: Activations,
    *,
    layer: int | str | Sequence[int] | None = None,
    site: str | None = None,
    position: str | int | None = None,
    method: str = "mean_difference",
    across_models: bool = False,
) -> Direction:
    """Find the direction in activation space that leads from `acts_b` to `acts_a`, to steer with.

    Args:
        acts_a: The activations that it points toward, from `mk.capture` or `mk.open`.
        acts_b: Those that it points away from.
        layer: Which captured layer, if there are several. A list, a slice such as "4:12" or "all"
            gives a vector for each.
        site: Which captured site, if there are several.
        position: Which captured position, if there are several.
        method: "mean_difference" is the mean of a minus the mean of b. "pca" is the first
            principal axis of the differences between row i of a and row i of b, as long as the gap
            between the means on it.
        across_models: Let a and b be from two models of one shape, such as a fine-tune and its
            base. Both then accept the direction.

    Example:
        >>> good, bad = (mk.capture(model, [text], layers=4) for text in ("So good", "So bad"))
        >>> up = mk.direction(good, bad)
        >>> up.site, up.layer, up.position, up.vector.shape
        ('resid_post', 4, 'last', (768,))
    """
    choose(method, METHODS, "method")
    if layer is not None and not str(layer).lstrip("-").isdecimal():
        held = sorted({n for _, n, _ in acts_a.cells})
        count = acts_a.model.get("layers", held[-1] + 1)
        layers = held if str(layer) == "all" else parse_layers(layer, count)
        same: dict[str, Any] = {"site": site, "position": position, "method": method}
        each = [
            direction(acts_a, acts_b, layer=n, across_models=across_models, **same) for n in layers
        ]
        stacked = replace(each[0], layers=tuple(layers)).with_vector([one.vector for one in each])
        return replace(stacked, manifest=each[0].manifest)
    site, layer, position = cell = acts_a.cell(site, layer, position)  # type: ignore[arg-type]
    if not len(acts_a) or not len(acts_b):
        raise MechkitError("A direction needs rows on both sides, and one side has none.")
    a, b = acts_a.get(*cell), acts_b.get(*cell)
    # Between two dtypes, the difference would hold their rounding.
    changed = {"weights", "dtype"}.intersection(differences(acts_a.model, acts_b.model))
    between = across_models and changed == {"weights"}
    if between and acts_a.model.get("layers") != acts_b.model.get("layers"):
        raise MechkitError("The two models differ in depth, so their layers do not correspond.")
    if (changed and not between) or a.shape[1] != b.shape[1]:
        raise MechkitError(
            "The two sets of activations are from different models, and a direction belongs to "
            "one. Capture both with the same model, dtype and back end; or for a fine-tune and its "
            "base, in one dtype, give across_models=True."
        )
    tell_framings(acts_a.manifest, acts_b.manifest)
    check_same_mean((position, acts_a.manifest), (position, acts_b.manifest))
    vector = a.mean(axis=0, dtype=float) - b.mean(axis=0, dtype=float)
    if method == "pca":
        if not np.array_equal(acts_a.offsets(position), acts_b.offsets(position)):
            raise MechkitError(
                f"PCA pairs the rows in order, but {len(a):,} vectors do not line up with "
                f"{len(b):,}. Give matched rows, or use the method mean_difference."
            )
        # Not centred: what the differences have in common is the very thing that is sought.
        axis = svd(a.astype(float) - b, full_matrices=False)[2][0]
        vector = axis * (axis @ vector)
    if not vector.any():
        raise MechkitError(
            f"The two sides have the same mean at {site}, layer {layer}, position {position}. "
            "Choose a position at or after the place where their prompts differ."
        )
    found = Direction.of(
        vector,
        site=site,
        layer=layer,
        position=meaning_of(position, acts_a.manifest),
        model=acts_b.model if between else acts_a.model or acts_b.model,
        method=method,
        rows=[len(acts_a), len(acts_b)],
        activations=[acts_a.manifest, acts_b.manifest],
    )
    seen = np.union1d(acts_a.seen, acts_b.seen)
    return replace(found, seen=seen, toward_model=acts_a.model if between else None)
