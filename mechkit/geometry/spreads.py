"""How a cloud of activations spreads: in how many dimensions, and how far from another cloud."""

import numpy as np
import pandas as pd

from mechkit.cache.activations import Activations
from mechkit.geometry.cells import (
    Position,
    groups_of,
    left_out,
    place_of,
    rows_of,
    shared_stack,
    stack_of,
    usual_tokens,
)
from mechkit.geometry.profiles import Profile
from mechkit.messages import MechkitError
from mechkit.results import new_manifest
from mechkit.results.models import model_name, other_model
from mechkit.results.verbs import verb
from mechkit.stats.groups import group_sums


@verb()
def dimension(acts: Activations, *, site: str | None = None, position: Position = None) -> Profile:
    """The effective dimension of each layer, from the variances of its principal components.

    Args:
        acts: From `mk.capture` or `mk.open`, with at least 3 vectors.
        site: Which captured site, if there are several.
        position: Which captured position, if there are several.

    Notes:
        `participation_ratio` is the squared sum of the variances over the sum of their squares.
        `components_90` counts the components that hold 90%, and `first_component` is the largest
        one's share.

    Example:
        >>> from mechkit import geometry
        >>> acts = mk.capture(model, ["A cat", "A dog", "To run", "So blue"], layers=4)
        >>> geometry.dimension(acts).table["participation_ratio"].between(1, 3).tolist()
        [True]
    """
    cells = stack_of(acts, site, position)
    usual = usual_tokens(acts, cells)
    count = int(usual.sum())
    if count < 3:
        raise MechkitError(f"A dimension needs at least 3 vectors, not {count}. Capture more rows.")
    return Profile(
        table=pd.DataFrame(
            {"layer": cell[1], **_spectrum(acts.get(*cell)[usual])} for cell in cells
        ),
        manifest=new_manifest("dimension", activations=acts.manifest, cells=cells),
        title="Effective dimension",
        caption=(
            f"{model_name(acts.model)}, {place_of(cells)}. The participation ratio is (sum of "
            "variances)² / sum of squared variances; components 90 is how many hold 90% of the "
            f"variance. With {count:,} vectors neither can exceed {count - 1:,}.{left_out(usual)}"
        ),
        panels={
            "dimensions": ["participation_ratio", "components_90"],
            "share of variance": ["first_component"],
        },
    )


def _spectrum(vectors: np.ndarray) -> dict[str, float]:
    x = vectors - vectors.mean(axis=0, dtype=float)
    variances = np.linalg.eigvalsh(x @ x.T if len(x) < x.shape[1] else x.T @ x)[::-1].clip(0)
    if not variances.any():
        return {"participation_ratio": 0, "components_90": 0, "first_component": np.nan}
    shares = variances / variances.sum()
    return {
        "participation_ratio": 1 / (shares @ shares),
        "components_90": int(np.searchsorted(shares.cumsum(), 0.9)) + 1,
        "first_component": shares[0],
    }


@verb()
def separation(
    acts_a: Activations,
    acts_b: Activations,
    *,
    site: str | None = None,
    position: Position = None,
    group: str | None = None,
    across_models: bool = False,
) -> Profile:
    """At each layer, the distance between two conditions' means against the spread within them.

    Two samples of one condition are apart too, and `chance` says how far. It resamples nothing
    and takes the `group` as the unit, so an item seen under both conditions counts as a pair.

    Args:
        acts_a: One condition, from `mk.capture` or `mk.open`.
        acts_b: The other.
        site: Which captured site, if there are several.
        position: Which captured position, if there are several.
        group: The column of source items, by default `group` if there is one.
        across_models: Let the two be from a fine-tune and its base, whose dimensions correspond.

    Notes:
        `spread` is the root-mean-square distance to a condition's own mean, and `ratio` the
        `distance` over that.

    Example:
        >>> from mechkit import geometry
        >>> pets = mk.capture(model, ["A cat", "A dog", "A rabbit"], layers=4)
        >>> days = mk.capture(model, ["On Monday", "On Tuesday", "On Friday"], layers=4)
        >>> table = geometry.separation(pets, days).table
        >>> (table["ratio"] > table["chance"]).tolist()
        [True]
    """
    cells = shared_stack(acts_a, acts_b, site, position)
    at = cells[0][2]
    of_rows = groups_of([acts_a, acts_b], group)
    usual_a, usual_b = usual_tokens(acts_a, cells), usual_tokens(acts_b, cells)
    groups = (
        of_rows[rows_of(acts_a, at)[usual_a]],
        of_rows[len(acts_a) + rows_of(acts_b, at)[usual_b]],
    )
    if min(len(set(group)) for group in groups) < 2:
        raise MechkitError("A spread needs at least 2 groups in each condition. Add rows.")
    if other_model(acts_a.model, acts_b.model) and not across_models:
        raise MechkitError(
            "The conditions are from two models, whose dimensions need not correspond. Compare "
            "them with similarity; or for a fine-tune and its base, give across_models=True."
        )
    rows = [
        {"layer": c[1], **_gap((acts_a.get(*c)[usual_a], acts_b.get(*c)[usual_b]), groups)}
        for c in cells
    ]
    manifests = [acts_a.manifest, acts_b.manifest]
    return Profile(
        table=pd.DataFrame(rows),
        manifest=new_manifest("separation", activations=manifests, cells=cells, group=group),
        title="Distance between conditions",
        caption=(
            f"{model_name(acts_a.model)}, {place_of(cells)}; {len(acts_a):,} and {len(acts_b):,} "
            "rows. Distance is between the two means, spread is the root-mean-square distance "
            "to a condition's own mean, and chance is the ratio that sampling alone would give."
            f"{left_out(usual_a, usual_b)}"
        ),
        panels={"distance / spread": ["ratio", "chance"], "length": ["distance", "spread"]},
    )


def _gap(clouds: tuple[np.ndarray, ...], groups: tuple[np.ndarray, ...]) -> dict[str, float]:
    if clouds[0].shape[1] != clouds[1].shape[1]:
        raise MechkitError("The conditions differ in width. Compare two models with similarity.")
    means = [cloud.mean(axis=0, dtype=float) for cloud in clouds]
    residuals = [cloud - mean for cloud, mean in zip(clouds, means, strict=True)]
    distance = np.linalg.norm(means[0] - means[1])
    spread = np.sqrt(np.mean([np.square(x).sum() / (len(x) - 1) for x in residuals]))
    # The cluster-robust standard error of the difference of means, summed over the width.
    for x, ids, sign in zip(residuals, groups, (1, -1), strict=True):
        x *= sign / len(x) / np.sqrt(1 - 1 / len(set(ids)))
    error = np.linalg.norm(group_sums(np.concatenate(residuals), np.concatenate(groups)))
    ratio, chance = np.array([distance, error]) / (spread or np.nan)
    return {"distance": distance, "spread": spread, "ratio": ratio, "chance": chance}
