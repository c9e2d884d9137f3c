"""`mk.monitor`: set a probe's threshold on control text."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from mechkit.data import Framing, Prompter, group_column, group_ids
from mechkit.data.corpus import stream_tables
from mechkit.data.keywords import INHERITED_FRAMING, spelled_out
from mechkit.hooks import HookedModel, load
from mechkit.hooks.engine.kernels import precision
from mechkit.messages import MechkitError, progress
from mechkit.monitors.calibrated import Monitor
from mechkit.monitors.reading import Sensor, Text, scores, texts_of
from mechkit.monitors.threshold import Allowance
from mechkit.probes import Sweep
from mechkit.probes.readings import check_model
from mechkit.results import new_manifest
from mechkit.stats import mean_interval

BINS = 4


@spelled_out(INHERITED_FRAMING)
def monitor(
    sweep: Sweep,
    model: HookedModel | str,
    controls: Any,
    *,
    false_positives: float = 0.01,
    positives: Any = None,
    text: str | None = None,
    response: str | None = None,
    group: str | None = None,
    **framing: Unpack[Framing],
) -> Monitor:
    """Give a sweep's best probe the lowest threshold that keeps false alarms under a rate.

    Args:
        sweep: From `mk.probe`, for a label of two classes.
        model: The model that it was fitted on.
        controls: Texts that should raise no alarm, and that the probe never saw: a table, a list,
            or a `.txt` file with a text on each line.
        false_positives: The rate, which holds with 95% confidence. 1% takes 299 controls, 5% 59.
        positives: New texts that should raise an alarm, for recall. By default recall comes from
            the sweep's own held-out texts.
        text: A column or a template. By default `prompt`, `text` or `clean`.
        response: The column of replies, if there are any.
        group: The column of source items. Controls of one group count once.
        framing: By default, that of the probe's training texts.

    Example:
        >>> nouns = "dog cat bird king farmer pilot".split()
        >>> rows = [{"prompt": f"The {n}{s}", "many": bool(s), "group": n}
        ...         for n in nouns for s in ("", "s")]
        >>> sweep = mk.probe(mk.capture(model, rows, layers=4), "many", permutations=0)
        >>> controls = [f"The {n}" for n in "car tree book door lamp road".split()]
        >>> watch = mk.monitor(sweep, model, controls, false_positives=0.4)
        >>> watch.apply(model, ["The horses"]).table["flagged"].tolist()
        [True]
    """
    if not 0 < false_positives < 1:
        raise MechkitError(f"false_positives is {false_positives}. Give a share, such as 0.01.")
    if not isinstance(sweep, Sweep) or len(sweep.target.classes) != 2 or len(sweep.levels) > 1:
        raise MechkitError("A monitor takes a sweep from mk.probe, of two classes and no `within`.")
    if "dictionary" in sweep.manifest["capture"] or sweep.manifest.get("by_token"):
        raise MechkitError(
            "A monitor takes a probe of a model's own site, with a label for each text."
        )
    check_model((model := load(model)).describe(), sweep.manifest)
    cell, kept = sweep.find(None, None, None)
    sensors = [Sensor(*cell, kept.readouts[0])]
    held = sweep.predictions[sweep.predictions["label"] == sweep.target.classes[1]]
    if positives is None:
        cells = sweep.predictions.groupby("fold")[["site", "layer", "position"]].first()
        sensors += [
            Sensor(**cells.loc[n], readout=own)
            for n, own in enumerate(sweep.fold_probes)
            if n in cells.index
        ]
    framed = {**sweep.framing, **framing}
    prompter = Prompter(model.tokenizer, **framed)
    response = response or sweep.manifest["capture"].get("response")

    def prepared(source: Any, role: str) -> tuple[list[Text], np.ndarray]:
        tables = [table.set_axis(rows) for rows, table in stream_tables(source, text)[0]]
        table = pd.concat(tables or [pd.DataFrame()])
        if not len(table):
            raise MechkitError(f"There are no {role}. Give texts that are not blank.")
        rows, table = table.index, table.reset_index(drop=True)
        texts = [own for some in texts_of(table, prompter, sensors, text, response) for own in some]
        seen = set(sweep.predictions["text"])
        if known := [row + 1 for row, own in zip(rows, texts, strict=True) if own.words in seen]:
            raise MechkitError(
                f"The probe was fitted on {len(known):,} of the {role}, the first in row "
                f"{known[0]}, so their scores flatter it. Leave those out."
            )
        return texts, group_ids(table, group_column(table, group), [own.words for own in texts])

    texts, groups = prepared(controls, "controls")
    allowance = Allowance.of(len(set(groups)), false_positives)
    given = None if positives is None else prepared(positives, "positives")
    whole, highest = _read(model, sensors, texts)
    slack = max(1e-4, 2 * torch.finfo(precision(model.device, model.dtype)).eps)
    threshold_of = partial(allowance.threshold, groups=groups, rounding=slack)
    threshold = threshold_of(whole[0])

    # Each positive text is held against the controls under the probe that scored it.
    rivals, values, units = np.zeros(0, dtype=int), np.zeros(0), np.zeros(0)
    if given is not None:
        values, units = _read(model, sensors, given[0])[0][0], given[1]
        rivals = np.zeros(len(values), dtype=int)
    elif len(sensors) > 1:
        rivals, values, units = (
            1 + cells.index.get_indexer(held["fold"]),
            held["value"].to_numpy(),
            held["group"].to_numpy(),
        )
    caught = values > np.array([threshold_of(own) for own in whole])[rivals]
    lengths = [len(own.positions[0]) for own in texts]
    table = pd.DataFrame(
        {"group": groups, "tokens": lengths, "score": whole[0], "flagged": whole[0] > threshold}
    )
    settings = {
        "false_positives": false_positives,
        "text": text,
        "response": response,
        "group": group,
    }
    return Monitor(
        table=table,
        manifest=new_manifest(
            "monitor",
            model=model.describe(),
            **settings,
            framing={name: prompter.describe().get(name, False) for name in framed},
            pool=sensors[0].readout.pool,
            target=sweep.target.describe(),
            positives=len(values),
            given=given is not None,
            probe=sweep.manifest,
        ),
        sensor=sensors[0],
        threshold=threshold,
        running_threshold=threshold_of(highest),
        bound=allowance.bound,
        recall=tuple(map(float, (caught.mean(), *mean_interval(caught, units))))
        if len(values)
        else (np.nan,) * 3,
        curves=_curves(
            np.array([(whole[n] >= v).sum() for n, v in zip(rivals, values, strict=True)]),
            len(texts),
        ),
        by_length=_by_length(table),
    )


def _read(
    model: HookedModel, sensors: Sequence[Sensor], texts: list[Text]
) -> tuple[np.ndarray, np.ndarray]:
    """Each text's score `[sensor, text]`, and the highest that it has on its way, by the first."""
    rows = []
    with progress("Reading texts", len(texts)) as advance:
        for found in scores(model, sensors, texts):
            rows.append([found[0].so_far.max(), *(own.score for own in found)])
            advance(1)
    return np.transpose(rows)[1:], np.transpose(rows)[0]


def _curves(above: np.ndarray, controls: int) -> pd.DataFrame:
    """From how many controls score at least as high as each positive text."""
    counts = np.unique(np.r_[above, 0, controls]) if len(above) else np.zeros(0)
    caught = np.sort(above).searchsorted(counts, "right")
    with np.errstate(invalid="ignore"):
        columns = counts / controls, caught / len(above), caught / (caught + counts)
    return pd.DataFrame(dict(zip(("false_alarms", "recall", "precision"), columns, strict=True)))


def _by_length(table: pd.DataFrame) -> pd.DataFrame:
    bins = np.ceil(BINS * table["tokens"].rank(method="max", pct=True))
    rows = [
        (
            *own["tokens"].agg(["min", "max", "size"]),
            own["score"].mean(),
            own["flagged"].mean(),
            *mean_interval(own["flagged"], own["group"]),
        )
        for _, own in table.groupby(bins)
    ]
    return pd.DataFrame(
        rows, columns=["shortest", "longest", "controls", "mean_score", "alarms", "low", "high"]
    )
