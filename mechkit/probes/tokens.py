"""Labels for single tokens: each labelled token becomes a row, in the group of its text."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mechkit.cache import Activations
from mechkit.data import find_column, has_column
from mechkit.messages import MechkitError
from mechkit.probes.design import Design

LABEL, TEXT, TOKEN, POSITION = "token label", "text number", "token id", "token position"


def token_labels(acts: Activations, label: Any, at: str) -> list[Any] | None:
    """Every token's label, one text after another; None where there is one label for a text."""
    lengths = np.diff(acts.offsets(at))
    if isinstance(label, str) or label is None:
        if not has_column(acts.rows, label or "label"):
            return None
        label = list(map(_parsed, acts.rows[find_column(acts.rows, label or "label")]))
    if not all(isinstance(own, list | tuple | np.ndarray) for own in label):
        return list(label) if len(label) == lengths.sum() > len(acts) else None
    if len(label) != len(acts):
        raise MechkitError(f"There are labels for {len(label):,} texts, and {len(acts):,} texts.")
    for row, (own, count) in enumerate(zip(label, lengths, strict=True)):
        if len(own) != count:
            raise MechkitError(
                f"Row {row + 1} has {len(own)} labels for {count} tokens. Give one for each token, "
                "a BOS too, and None where a token has no label."
            )
    return [one for own in label for one in own]


def by_token(acts: Activations, labels: list[Any], at: str, name: str) -> Activations:
    """A view with a row for each token that has a label, in the column `name`."""
    offsets = acts.offsets(at)
    texts = np.repeat(np.arange(len(acts)), np.diff(offsets))
    ids = {"all": acts.tokens, "response": acts.responses}.get(at)
    columns = {name: labels, TEXT: texts, POSITION: np.arange(len(texts)) - offsets[texts]}
    if ids is not None and len(ids.values):
        columns[TOKEN] = np.char.add("#", ids.values.astype(str))
    flat = acts.flattened(at)
    rows = flat.rows.assign(**columns)
    if not has_column(rows, "source_row"):
        rows["source_row"] = texts  # which ties a text's tokens into one group
    return replace(flat, rows=rows).select(pd.notna(rows[name]).to_numpy())


def with_shifted_labels(design: Design, texts: np.ndarray, seed: int) -> Design:
    """Neighbouring tokens resemble each other, and so do their labels. Shuffling would count each
    as fresh evidence, so a relabeling turns each text's labels round by a random distance, and
    then all of them together.
    """
    random, labelings = np.random.default_rng(seed), design.labelings.copy()
    starts = np.flatnonzero(np.diff(texts, prepend=-1))
    lengths = np.diff(starts, append=len(texts))
    first, size = np.repeat(starts, lengths), np.repeat(lengths, lengths)
    for own in labelings[1:]:
        turns = np.repeat(random.integers(lengths), lengths)
        turned = labelings[0, first + (np.arange(len(texts)) - first + turns) % size]
        own[:] = np.roll(turned, random.choice(starts))
    return replace(design, labelings=labelings)


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as its text."""
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    except ValueError:
        return cell
