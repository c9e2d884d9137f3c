import pytest

from mechkit.results.models import other_model, other_weights

MODEL = {"name": "m", "revision": "r", "weights": "1", "processing": None, "dtype": "float32"}
RECAST = MODEL | {"weights": "2", "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("other", "weights_differ", "model_differs"),
    [
        (MODEL, False, False),
        ({}, False, False),
        (MODEL | {"name": "a copy"}, False, False),
        (MODEL | {"weights": "2"}, True, True),
        (RECAST, True, False),
        (RECAST | {"name": "n"}, True, True),
        (RECAST | {"revision": "s"}, True, True),
        (RECAST | {"processing": "adapters 1"}, True, True),
    ],
)
def test_only_a_change_of_dtype_excuses_other_weights(other, weights_differ, model_differs):
    assert other_weights(MODEL, other) == other_weights(other, MODEL) == weights_differ
    assert other_model(MODEL, other) == other_model(other, MODEL) == model_differs
