import numpy as np
import pytest
from sklearn.decomposition import PCA

import mechkit as mk
from mechkit.cache.activations import Activations


def held(array, weights="w"):
    arrays = {("resid_post", layer, "last"): array * layer for layer in (1, 2)}
    rows = [f"row {i}" for i in range(len(array))]
    return Activations.from_arrays(arrays, rows, model={"name": "m", "weights": weights})


A, B = np.random.default_rng(0).normal(size=(2, 40, 8))


def test_a_mean_difference_keeps_its_length_and_knows_its_place():
    toward = mk.direction(held(A), held(B[:30]), layer=2)
    assert toward.vector == pytest.approx(2 * (A.mean(0) - B[:30].mean(0)), abs=1e-6)
    assert (toward.site, toward.layer, toward.position) == ("resid_post", 2, "last")
    assert toward.model["weights"] == "w"


def test_pca_is_the_first_component_of_the_differences_in_both_orders():
    a = A + 3 * np.eye(8)[2]
    axis = PCA(1).fit(np.r_[a - B, B - a]).components_[0]
    toward = mk.direction(held(a), held(B), layer=1, method="pca")
    assert toward.vector == pytest.approx(axis * (axis @ (a - B).mean(0)), abs=1e-5)
    assert toward.unit[2] > 0.9


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (held(B), {}, "Name a layer"),
        (held(B), {"layer": 7}, "no captured layer"),
        (held(B), {"layer": 1, "method": "pcaa"}, 'Did you mean "pca"'),
        (held(B[:5]), {"layer": 1, "method": "pca"}, "pairs the rows"),
        (held(B, weights="other"), {"layer": 1}, "different models"),
        (held(B).select(np.zeros(40, dtype=bool)), {"layer": 1}, "one side has none"),
        (held(A), {"layer": 1}, "same mean"),
    ],
)
def test_a_direction_that_cannot_be_made_is_refused(other, options, message):
    with pytest.raises(mk.MechkitError, match=message):
        mk.direction(held(A), other, **options)
