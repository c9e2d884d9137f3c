"""Questions about the description of a model that every result, cache and direction carries.

A description is what `HookedModel.describe` gives. It is empty where the model is not known.
"""

from typing import Any


def model_name(model: dict[str, Any]) -> str:
    return model.get("name", "an unknown model")


def other_weights(model: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether the weights are known to differ, if only by rounding."""
    return len({model.get("weights"), other.get("weights")} - {None}) > 1


def other_model(model: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether the weights are known to differ, and are not one checkpoint in two dtypes."""
    recast = model.get("dtype") != other.get("dtype") and all(
        model.get(key) == other.get(key) for key in ("name", "revision", "processing")
    )
    return other_weights(model, other) and not recast
