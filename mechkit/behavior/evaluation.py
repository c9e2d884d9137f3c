"""Any metrics of items, under many sets of edits at once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mechkit.behavior.items import Items
from mechkit.hooks import Edit, HookedModel, bind, check_edits
from mechkit.metrics.measurement import Measurement, references
from mechkit.metrics.metric import Example, Metric
from mechkit.runtime.progress import progress

REFERENCES_AT_ONCE = 256  # each is as long as the vocabulary


def evaluate(
    model: HookedModel, items: Items, metrics: Iterable[Metric], edit_sets: Sequence[Sequence[Edit]]
) -> dict[str, np.ndarray]:
    """Each metric's values, `[set, row]`. The work before an edit is done once for all sets."""
    metrics = tuple(metrics)
    values = {metric.name: np.empty((len(edit_sets), len(items))) for metric in metrics}
    if not metrics:
        return values
    check_edits(model, [edit for edits in edit_sets for edit in edits])
    items.join.run(model)
    compared = any(metric.needs_reference for metric in metrics)
    every, step = items.examples(metrics), REFERENCES_AT_ONCE if compared else len(items)
    with progress("Scoring", len(items)) as advance:
        for first in range(0, len(items), step):
            examples = with_references(model, every[first : first + step], metrics)
            measurements = [Measurement(example, metrics) for example in examples]
            answered = model.run(
                request
                for example, measurement in zip(examples, measurements, strict=True)
                for edits in edit_sets
                for request in measurement.requests(
                    example.prompt, bind(model, edits, example.prompt, example.index)
                )
            )
            for row, measurement in enumerate(measurements, first):
                for name, by_set in measurement.take(answered, len(edit_sets)).items():
                    values[name][:, row] = by_set.numpy()
                advance(1)
    return values


def with_references(
    model: HookedModel, examples: list[Example], metrics: Iterable[Metric]
) -> list[Example]:
    """The examples with their unedited predictions, if a metric compares with those."""
    if not any(metric.needs_reference for metric in metrics):
        return examples
    unedited = references(model, [(example.prompt, ()) for example in examples])
    return [replace(e, reference=r) for e, r in zip(examples, unedited, strict=True)]
