"""`mk.gradient`: a metric's gradient, kept as activations are."""

import os
from collections.abc import Iterator, Sequence
from typing import Unpack

import numpy as np

from mechkit.behavior.evaluation import with_references
from mechkit.behavior.items import Items, check_columns, prepare_for
from mechkit.cache.activations import Activations
from mechkit.cache.capture import with_groups
from mechkit.cache.layout import CellKey, Layout, name_of
from mechkit.cache.ragged import Ragged, offsets_of
from mechkit.cache.stores import claim, new_store
from mechkit.data import GENERATED, as_text, is_mean, is_ragged, parse_positions
from mechkit.data.positions import describe_position
from mechkit.data.task import Task, TaskLike
from mechkit.hooks import Edit, Edits, HookedModel, as_edits, bind, load
from mechkit.hooks.request import Spot
from mechkit.hooks.sites import Layers
from mechkit.messages import MechkitError, collecting_notices
from mechkit.metrics.built_in import MetricLike, parse_metrics
from mechkit.metrics.gradients import GradientRun, metric_gradients
from mechkit.metrics.measurement import Measurement
from mechkit.metrics.metric import Metric
from mechkit.options import ItemOptions
from mechkit.results import new_manifest, plain
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress

ROWS_AT_ONCE = 64


@verb("Looking inside")
def gradient(
    model: HookedModel | str,
    items: TaskLike,
    *,
    site: str | Sequence[str] = "resid_post",
    layers: Layers = "all",
    at: str | int | Sequence[str | int] = "last",
    metric: MetricLike | None = None,
    edits: Edits = (),
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Unpack[ItemOptions],
) -> Activations:
    """Take each row's gradient of a metric, at every site, layer and position named.

    The result is laid out as that of `mk.capture` is, so their product is a first-order effect.

    Args:
        site: One or several of `model.sites`.
        layers: A layer, a list, a slice such as "0::3", or "all".
        at: One or several positions of the prompt, as for `mk.capture`.
        metric: As for `mk.score`. By default logit_diff or, with no wrong answers,
            log_probability. A function must be written in torch.
        edits: In force during the run. At an edited site, the gradient is in the edited value.
        out: An `.h5` file; with none, the gradients stay in memory.
        overwrite: Replace what `out` holds.

    Notes:
        Gradients are never joined to activations, and a probe of the one is refused on the other.

    Example:
        >>> items = [{"prompt": "One, two, three,", "answer": " four", "wrong": " nine"}]
        >>> mk.gradient(model, items, layers=6).get().shape
        (1, 768)
    """
    task, positions = Task.of(items, options), parse_positions(at)
    metrics = parse_metrics(
        metric or ("logit_diff" if task.has_wrong or task.verbalizer else "log_probability")
    )
    chosen, *others = metrics.values()
    if others or GENERATED & set(positions):
        raise MechkitError("A gradient is of one metric, at positions in the prompt.")
    check_columns(task, [chosen])
    with collecting_notices() as notices, claim(out, overwrite) as destination:
        if destination and destination.path.exists() and not overwrite:
            raise MechkitError(
                f"{out} exists. Choose another file, or replace it with --overwrite."
            )
        model = load(model)
        task = task.drawn(model.tokenizer)
        edits = as_edits(edits, len(task.table), answers=task.has_wrong)
        prepared = prepare_for(model, task, [chosen], at=positions, edits=edits)
        prepared.join.run(model)
        spots = model.cells(site, layers)
        manifest = new_manifest(
            "gradient",
            model=model.describe(),
            gradient_of=chosen.name,
            **prepared.settings,
            positions={at: describe_position(at) for at in positions},
            edits=[edit.describe() for edit in edits],
            fingerprint={},  # so that no capture takes the file for its own
            notices=[*task.notices, *notices],
        )
        prompts = prepared.prompts
        layout = Layout(
            rows=with_groups(task),
            texts=list(map(as_text, prepared.contents)),
            tokens=Ragged.of(prompt.tokens for prompt in prompts),
            responses=None,
            offsets={
                at: offsets_of([len(prompt.positions(at)) for prompt in prompts])
                for at in filter(is_ragged, positions)
            },
            cells={
                (*s, at): (
                    model.site_width(s[0], [n for site, n in spots if site == s[0]]),
                    "float32",
                )
                for s in spots
                for at in positions
            },
            manifest=plain(manifest),
        )
        store = new_store(layout, destination)
        with progress("Taking gradients", len(prompts)) as advance:
            for first in range(0, len(prompts), ROWS_AT_ONCE):
                rows = range(first, min(first + ROWS_AT_ONCE, len(prompts)))
                found = list(
                    _gradients(
                        model, prepared.subset(np.array(rows)), chosen, edits, spots, positions
                    )
                )
                store.write(
                    rows, {c: np.concatenate([row[c] for row in found]) for c in layout.cells}
                )
                advance(len(rows))
        return store.finish()


def _gradients(
    model: HookedModel,
    items: Items,
    metric: Metric,
    edits: Sequence[Edit],
    spots: list[Spot],
    names: list[str],
) -> Iterator[dict[CellKey, np.ndarray]]:
    """For each row, each cell's `[position, width]`."""
    runs = [
        GradientRun(
            Measurement(example, (metric,)),
            prompt := example.prompt,
            bind(model, edits, prompt, example.index),
            spots,
            tuple(sorted({position for at in names for position in prompt.positions(at)})),
        )
        for example in with_references(model, items.examples([metric]), [metric])
    ]
    for run, (by_spot, _) in zip(runs, metric_gradients(model, metric.name, runs), strict=True):
        cells = {}
        for at in names:
            rows = np.searchsorted(run.positions, run.prompt.positions(at))
            for spot, slopes in by_spot.items():
                some = slopes.numpy()[rows]
                cells[*spot, at] = some.mean(0, keepdims=True) if is_mean(at) else some
                if not np.isfinite(some).all():
                    raise MechkitError(
                        f"Row {run.measurement.example.index + 1} has a gradient of NaN or "
                        f"infinity at {name_of((*spot, at))}. Use float32 or bfloat16, or mend "
                        "the metric."
                    )
        yield cells
