"""How far two conditions' next-token distributions lie apart, at each layer."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from mechkit.cache.activations import Activations
from mechkit.cache.layout import CellKey
from mechkit.geometry.cells import (
    Position,
    check_paired,
    groups_of,
    place_of,
    rows_of,
    shared_stack,
    tokens_of,
)
from mechkit.geometry.logit_lens import SITE, lens_logits, model_of
from mechkit.geometry.profiles import Profile
from mechkit.messages import check_seed
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress
from mechkit.stats import mean_interval

if TYPE_CHECKING:
    from mechkit.hooks import HookedModel


@verb()
def divergence(
    model: Any,
    acts_a: Activations,
    acts_b: Activations,
    *,
    position: Position = None,
    group: str | None = None,
    model_b: Any = None,
    seed: int = 0,
) -> Profile:
    """At each layer, KL(a || b) and JS between the logit lens of the same rows in two conditions.

    At the model's last layer these compare what the model itself would say next. `items` has each
    vector's values, with its row, and its position and token in `acts_a`.

    Args:
        model: The model that made `acts_a`, or its name.
        acts_a: `resid_post` under one condition, from `mk.capture`.
        acts_b: The same rows, in the same order, under the other.
        position: Which captured position, if there are several.
        group: The column of source items, by default `group` if there is one.
        model_b: The model that made `acts_b`, if it is another, such as a fine-tune's base. Each
            is then read through its own lens.
        seed: Of the resampling behind the intervals.

    Example:
        >>> from mechkit import geometry
        >>> bare = mk.capture(model, [" up:", " good:"], layers=11)
        >>> shown = mk.capture(model, [" up:", " good:"], layers=11, prefix=" hot: cold,")
        >>> (geometry.divergence(model, shown, bare).table["kl"] > 0.1).tolist()
        [True]
    """
    from mechkit.hooks.variants import check_alike  # it needs torch

    check_seed(seed)
    cells = shared_stack(acts_a, acts_b, SITE, position)
    at = cells[0][2]
    check_paired(acts_a, at, acts_b, at)
    model, rows = model_of(model, cells, acts_a), rows_of(acts_a, at)
    second = model_of(model if model_b is None else model_b, cells, acts_b)
    if between := second is not model:
        check_alike(model, second)
    groups = groups_of([acts_a], group)[rows]
    items, means, places = [], [], tokens_of(acts_a, at, model.tokenizer)
    with progress("Divergence", len(cells)) as advance:
        for cell in cells:
            both = _distributions(model, acts_a, cell), _distributions(second, acts_b, cell)
            values = pd.concat(
                [_compare(a, b) for a, b in zip(*both, strict=True)], ignore_index=True
            )
            mean = {"layer": cell[1], **values.mean()}
            for name in ("kl", "js"):
                interval = mean_interval(values[name], groups, seed=seed)
                mean[f"{name}_low"], mean[f"{name}_high"] = interval
            items.append(pd.DataFrame({"layer": cell[1], "row": rows, **places, **values}))
            means.append(mean)
            advance(1)
    manifests = [acts_a.manifest, acts_b.manifest]
    whose = f"Two models, {model.name} (a) and {second.name} (b)" if between else model.name
    return Profile(
        table=pd.DataFrame(means),
        items=pd.concat(items, ignore_index=True),
        manifest=new_manifest(
            "divergence",
            model=model.describe(),
            **({"model_b": second.describe()} if between else {}),
            activations=manifests,
            group=group,
            seed=seed,
        ),
        title=f"Divergence between {'models' if between else 'conditions'}",
        caption=(
            f"{whose}, {place_of(cells)}, through the logit lens; {len(acts_a):,} rows. "
            "Means in nats, with 95% intervals by group. JS is at most 0.693."
        ),
        panels={"KL(a || b)": ["kl"], "JS": ["js"], "entropy": ["entropy_a", "entropy_b"]},
    )


def _compare(a: np.ndarray, b: np.ndarray) -> pd.DataFrame:
    p, q, middle = np.exp(a), np.exp(b), np.logaddexp(a, b) - np.log(2)
    return pd.DataFrame(
        {
            "kl": np.vecdot(p, a - b),
            "js": (np.vecdot(p, a - middle) + np.vecdot(q, b - middle)) / 2,
            "entropy_a": -np.vecdot(p, a),
            "entropy_b": -np.vecdot(q, b),
        }
    )


def _distributions(model: "HookedModel", acts: Activations, cell: CellKey) -> Iterator[np.ndarray]:
    for _, logits in lens_logits(model, acts.get(*cell)):
        yield log_softmax(logits.numpy().astype(float), axis=1)
