"""`mk.monitor`: set a probe's threshold on control text."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from mechkit.data import Prompter, group_column, group_ids, labels
from mechkit.data.corpus import numbered_as, stream_tables
from mechkit.data.splits import digests
from mechkit.data.task import Task, corpus_of
from mechkit.data.texts import corrupt_texts
from mechkit.hooks import HookedModel, load
from mechkit.messages import MechkitError, notice
from mechkit.monitors.readers import check_source, of_direction, of_sweep
from mechkit.monitors.result import Monitor
from mechkit.monitors.scores import PlacedProbe, Scored, Text, scores, texts_of
from mechkit.monitors.threshold import ControlSet, at_length, longest_covered
from mechkit.options import InheritedFraming
from mechkit.probes.result import Sweep
from mechkit.results import Direction, new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.kernels import precision
from mechkit.runtime.progress import progress
from mechkit.stats import Estimate, mean_interval

BINS = 4


@verb("Probes and monitors")
def monitor(
    sweep: Sweep | Direction,
    model: HookedModel | str,
    controls: Any,
    *,
    false_positives: float = 0.01,
    positives: Any = None,
    text: str | None = None,
    response: str | None = None,
    group: str | None = None,
    **framing: Unpack[InheritedFraming],
) -> Monitor:
    """Give a probe or a direction the lowest threshold that keeps false alarms under a rate.

    Texts are framed as the probe's own were, but for the keywords that are given here.

    Args:
        sweep: From `mk.probe`, for a label of two classes; or a direction, along which a high
            projection raises the alarm.
        model: The model that it was fitted on.
        controls: Texts that should raise no alarm, and that the probe never saw: a table, a list,
            or a `.txt` file with a text on each line.
        false_positives: The rate, which holds with 95% confidence. 1% takes 299 controls, and 5%
            takes 59, that are at least as long as a text that is to be judged.
        positives: New texts that should raise an alarm, for recall. By default recall comes from
            the sweep's own held-out texts.
        response: The column of replies, if there are any.
        group: The column of source items. Controls of one group count once.

    Notes:
        Equal texts, and rows of one group, count once, by their highest score. Equal texts may also
        be separate draws, so the threshold is found both ways and the higher is taken. Controls
        that the probe was fitted on are refused, as is a row with no text.

        A text is judged against the controls cut to its length, and never under the threshold of
        whole ones. For a probe of one token, it is judged against controls within a factor of 1.5
        of its length. One past the context is read in overlapping windows. The probe must be at a
        site of the model itself, and the monitor is refused in another dtype.

        In `recall`, a text that is not covered counts as missed. The sweep's own texts are each
        scored by their fold's probe and its threshold, and do not count if they were read under
        edits, in another format or without the replies that the controls have.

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
    check_source(sweep)
    model = load(model)
    source = (
        of_direction(sweep, model, response)
        if isinstance(sweep, Direction)
        else of_sweep(sweep, model)
    )
    if isinstance(controls, Task):
        group = group or controls.group
    controls, text, framing = corpus_of(controls, text, framing, model.tokenizer)
    positives = corpus_of(positives, None, {}, model.tokenizer)[0]
    best, by_fold, held = source.probe, source.by_fold, source.held
    framed = {**source.framing, **framing}
    prompter = Prompter(model.tokenizer, **framed)
    columns: Any = {"text": text, "response": response or source.response}
    if positives is None and (why := source.read_otherwise(prompter, columns["response"])):
        notice(f"The sweep's texts were read {why}, so they give no recall. Give positives.")
        by_fold, held = [], held[:0]
    probes = [best, *by_fold] if positives is None else [best]
    unseen: Any = partial(_unseen, source.seen, prompter, probes, group=group, **columns)
    texts, groups, draws = unseen(controls, "controls")
    rounding = max(1e-4, 2 * torch.finfo(precision(model.device, model.dtype)).eps)
    units = ControlSet(groups, draws, false_positives, rounding)
    if positives is not None:
        given, their_groups, _ = unseen(positives, "positives")
        values = [found.score for found in _read(model, probes, given)[0]]
        columns_held = {"value": values, "length": _lengths(best, 0, given), "group": their_groups}
        held = pd.DataFrame({"probe": 0, **columns_held})

    scored = _read(model, probes, texts)
    whole = np.array([[found.score for found in by_text] for by_text in scored])
    thresholds = [
        units.cut([found.by_length for found in scored[n]])
        if probe.reads_many
        else units.near(whole[n], _lengths(probe, n, texts))
        for n, probe in enumerate(probes)
    ]
    highest = units.cut([np.fmax.accumulate(found.by_length) for found in scored[0]])
    table = pd.DataFrame({"group": groups, "tokens": _lengths(best, 0, texts), "score": whole[0]})
    limits = np.array([at_length(thresholds[0], length) for length in table["tokens"]])
    table = table.assign(flagged=whole[0] > limits, covered=~np.isnan(limits))
    # Each positive text is held against the controls under the probe that scored it.
    limits = np.array([at_length(thresholds[row.probe], row.length) for row in held.itertuples()])
    above = [(whole[row.probe] >= row.value).sum() for row in held.itertuples()]
    framed = {name: prompter.describe().get(name, False) for name in framed}
    manifest = new_manifest(
        "monitor",
        model=model.describe(),
        **columns,
        framing=framed,
        pool=best.readout.pool,
        target=source.target,
        positives=len(held),
        given=positives is not None,
        probe=source.manifest,
    )
    return Monitor(
        table=table,
        manifest=manifest,
        probe=best,
        threshold=units.threshold(whole[0]),
        thresholds=thresholds[0],
        running_threshold=at_length(highest, longest_covered(highest)),
        bound=units.bound,
        recall=Estimate.of_mean(held["value"] > limits, held["group"]),
        unjudged=int(np.isnan(limits).sum()),
        probe_verdict=source.verdict,
        chats=tuple({text.chat for text in texts}),
        model=model.describe(),
        framing=framed,
        response=columns["response"],
        target=source.target,
        false_positives=false_positives,
        curves=_curves(np.array(above), len(texts)),
        by_length=_by_length(table),
    )


def _unseen(
    seen: np.ndarray,
    prompter: Prompter,
    probes: Sequence[PlacedProbe],
    source: Any,
    role: str,
    *,
    group: str | None,
    text: str | None,
    response: str | None,
) -> tuple[list[Text], np.ndarray, np.ndarray]:
    """Texts that the probe was not fitted on; their groups; and those with equal texts apart."""
    tables = [table.set_axis(rows) for rows, table in stream_tables(source, text)[0]]
    if not tables:
        raise MechkitError(f"There are no {role}. Give texts that are not blank.")
    rows, table = (joined := pd.concat(tables)).index, joined.reset_index(drop=True)
    with numbered_as(rows):
        texts = list(chain.from_iterable(texts_of(table, prompter, probes, text, response)))
    if known := (rows[np.isin(digests([one.words for one in texts], []), seen)] + 1).tolist():
        raise MechkitError(
            f"The probe was fitted on {len(known):,} of the {role}, the first in row {known[0]}, "
            "so their scores flatter it. Leave those out."
        )
    if column := group_column(table, group):
        names = labels(table, column)
        if shared := names[np.isin(digests([], names.tolist()), seen)].tolist():
            raise MechkitError(
                f"{len(shared):,} of the {role} are in groups that the probe was fitted on, "
                f'such as "{shared[0]}", so their scores flatter it. Leave those out or, if they '
                "are other items, give their groups other names."
            )
    groups = group_ids(table, column, [one.words for one in texts], corrupt_texts(table))
    return texts, groups, labels(table, column) if column else np.arange(len(texts))


def _read(
    model: HookedModel, probes: Sequence[PlacedProbe], texts: list[Text]
) -> list[tuple[Scored, ...]]:
    """For each probe, what it makes of each text."""
    by_text = []
    with progress("Reading texts", len(texts)) as advance:
        for found in scores(model, probes, texts):
            by_text.append(found)
            advance(1)
    return list(zip(*by_text, strict=True))


def _lengths(probe: PlacedProbe, number: int, texts: list[Text]) -> np.ndarray:
    return np.array([probe.length_of(text, text.positions[number]) for text in texts])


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
            *some["tokens"].agg(["min", "max", "size"]),
            some["score"].mean(),
            some["flagged"].mean(),
            *mean_interval(some["flagged"], some["group"]),
        )
        for _, some in table.groupby(bins)
    ]
    return pd.DataFrame(
        rows, columns=["shortest", "longest", "controls", "mean_score", "alarms", "low", "high"]
    )
