"""Edits that take information out, fitted to activations: LEACE and mean ablation."""

import numpy as np

from mechkit.cache.activations import Activations
from mechkit.data.positions import meaning_of
from mechkit.hooks import Erase, Replace
from mechkit.messages import MechkitError
from mechkit.results import Direction
from mechkit.results.verbs import verb
from mechkit.steering.direction import direction

LEAST_SHRINKAGE = 1e-6


@verb()
def leace(
    acts_a: Activations,
    acts_b: Activations,
    *,
    layer: int | None = None,
    site: str | None = None,
    position: str | int | None = None,
) -> Erase:
    """Fit the least edit after which no linear probe tells these rows of a from these of b.

    This is LEACE (Belrose et al. 2023) for two classes: it makes their means equal.

    Args:
        acts_a: One class, from `mk.capture` or `mk.open`.
        acts_b: The other.
        layer: Which captured layer, if there are several.
        site: Which captured site, if there are several.
        position: Which captured position, if there are several.

    Notes:
        Check it on fresh items, since on these same rows a cross-validated probe scores far below
        chance. With fewer rows than dimensions, some of the concept survives. The covariance is
        shrunk (Ledoit and Wolf 2004), which keeps the edit small there.

    Example:
        >>> texts = ["A cat", "A dog"], ["On Monday", "On Friday"]
        >>> erase = mk.leace(*(mk.capture(model, own, layers=4) for own in texts))
        >>> a, b = (mk.capture(model, own, layers=4, edits=erase).get() for own in texts)
        >>> bool(abs(a.mean(0) - b.mean(0)).max() < 0.001)
        True
    """
    gap = direction(acts_a, acts_b, layer=layer, site=site, position=position)
    cell = acts_a.cell(site, layer, position)
    return erasure(gap, np.concatenate([acts_a.get(*cell), acts_b.get(*cell)]))


def erasure(gap: Direction, vectors: np.ndarray) -> Erase:
    """LEACE among `vectors[row, width]`, of a concept whose classes' means differ by `gap`."""
    from sklearn.covariance import ledoit_wolf

    if not np.ptp(vectors, axis=0).any():
        raise MechkitError(
            f"LEACE needs activations that vary, and those at layer {gap.layer} are all equal. "
            "Add rows, or choose a position at which their prompts differ."
        )
    # Any `read` with read @ gap = 1 equalizes the means, so shrinkage costs no erasure. It keeps
    # the edit small on new rows where there are too few to estimate a covariance.
    covariance = ledoit_wolf(vectors.astype(float))[0]
    covariance += LEAST_SHRINKAGE * covariance.diagonal().mean() * np.eye(len(covariance))
    read = np.linalg.solve(covariance, gap.vector)
    return Erase(gap, read / (read @ gap.vector), vectors.mean(axis=0, dtype=float))


@verb()
def mean_ablation(
    acts: Activations,
    *,
    layer: int | None = None,
    site: str | None = None,
    position: str | int | None = None,
) -> Replace:
    """Make an edit that overwrites the whole activation with its mean over these rows.

    Args:
        acts: From `mk.capture` or `mk.open`.
        layer: Which captured layer, if there are several.
        site: Which captured site, if there are several.
        position: Which captured position, if there are several.

    Example:
        >>> acts = mk.capture(model, ["A cat", "A dog"], layers=4)
        >>> ablated = mk.capture(model, ["On Monday"], layers=4, edits=mk.mean_ablation(acts))
        >>> bool(abs(ablated.get() - acts.get().mean(0)).max() < 0.001)
        True
    """
    site, layer, position = cell = acts.cell(site, layer, position)
    if not len(acts):
        raise MechkitError("A mean needs rows, and these activations have none.")
    mean = acts.get(*cell).mean(axis=0, dtype=float)
    position = meaning_of(position, acts.manifest)
    return Replace(
        Direction.of(
            mean, site=site, layer=layer, position=position, model=acts.model, method="mean"
        )
    )
