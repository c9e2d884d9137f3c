import pytest

from mechkit.results.models import differences, other_model


def trial(value, machine="here", precision="float32"):
    return {"sketches": [[1.0, value]], "machine": machine, "precision": precision}


OLD = {"name": "m", "revision": "r", "weights": "1", "processing": None, "dtype": "float32"}
MODEL = OLD | {"checksum": "1", "config": "1", "transformers": "5", "behavior": trial(1.0)}
RECAST = MODEL | {"weights": "2", "checksum": "2", "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("other", "parts"),
    [
        (MODEL, []),
        ({}, []),
        (OLD, []),
        (MODEL | {"name": "a copy"}, []),
        (OLD | {"weights": "2"}, ["weights"]),
        (MODEL | {"checksum": "2"}, ["weights"]),
        (MODEL | {"config": "2"}, ["config"]),
        (MODEL | {"config": "2", "transformers": "6"}, []),
        (OLD | {"hooks": "some"}, ["hooks"]),
        (MODEL | {"behavior": trial(1.001)}, ["behavior"]),
        (MODEL | {"behavior": trial(1.001, "there")}, []),
        (MODEL | {"behavior": trial(1.02, "there")}, ["behavior"]),
        (MODEL | {"behavior": trial(1.02, "there", "float16")}, []),
        (RECAST, ["dtype"]),
        (RECAST | {"name": "n"}, ["weights", "dtype"]),
        (RECAST | {"revision": "s"}, ["weights", "dtype"]),
        (RECAST | {"behavior": trial(-0.4)}, ["weights", "dtype"]),
        (RECAST | {"processing": "adapters 1"}, ["weights", "dtype", "processing"]),
    ],
)
def test_each_known_difference_is_named_and_only_weights_void_a_direction(other, parts):
    assert differences(MODEL, other) == differences(other, MODEL) == parts
    assert other_model(MODEL, other) == ("weights" in parts)
