"""Labels for single tokens: each labelled token becomes a row, in the group of its text."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mechkit.cache.activations import Activations
from mechkit.data import find_column, has_column
from mechkit.messages import MechkitError
from mechkit.probes.design import Design
from mechkit.probes.permutations import permute
from mechkit.probes.visible_text import seen_at

LABEL, TEXT, TOKEN, POSITION = "token label", "text number", "token id", "token position"


def token_labels(acts: Activations, label: Any, at: str) -> list[Any] | None:
    """Every token's label, one text after another; None where there is one label for a text."""
    lengths = np.diff(acts.offsets(at))
    if isinstance(label, str) or label is None:
        if not has_column(acts.rows, label or "label"):
            return None
        label = list(map(_parsed, acts.rows[find_column(acts.rows, label or "label")]))
    if not all(isinstance(cell, list | tuple | np.ndarray) for cell in label):
        return list(label) if len(label) == lengths.sum() > len(acts) else None
    if len(label) != len(acts):
        raise MechkitError(f"There are labels for {len(label):,} texts, and {len(acts):,} texts.")
    for row, (by_token, count) in enumerate(zip(label, lengths, strict=True)):
        if len(by_token) != count:
            raise MechkitError(
                f"Row {row + 1} has {len(by_token)} labels for {count} tokens. Give one for each "
                "token, a BOS too, and None where a token has no label."
            )
    return [one for cell in label for one in cell]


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


def tokens_so_far(acts: Activations, labels: list[Any], at: str) -> np.ndarray | None:
    """`[labelled token, feature]`: which of the commonest tokens it has seen, itself among them.

    A token of a response has also seen the words of its prompt. A span's ids are not stored, so its
    tokens get the words up to its end.
    """
    from mechkit.probes.baselines import MOST_FEATURES, bag_of_words  # which needs torch

    labelled = pd.notna(pd.Series(labels, dtype=object)).to_numpy()
    offsets = acts.offsets(at)
    texts = np.repeat(np.arange(len(acts)), np.diff(offsets))[labelled]
    ids = {"all": acts.tokens, "response": acts.responses}.get(at)
    if ids is None or not len(ids.values):
        words = seen_at(acts, at).joined() if at.startswith("all:") else []
        return bag_of_words(words)[0][texts] if any(words) else None
    _, codes, counts = np.unique(ids.values, return_inverse=True, return_counts=True)
    columns = np.argsort(-counts, kind="stable").argsort()[codes]
    common = np.flatnonzero(columns < MOST_FEATURES)
    firsts = np.full((len(acts), min(len(counts), MOST_FEATURES)), len(codes), dtype=np.int32)
    np.minimum.at(firsts, (offsets.searchsorted(common, "right") - 1, columns[common]), common)
    seen = firsts[texts] <= np.flatnonzero(labelled)[:, None]
    return np.hstack([bag_of_words(acts.texts)[0][texts], seen]) if at == "response" else seen


def with_traded_labels(design: Design, texts: np.ndarray, seed: int) -> Design:
    """Neighbouring tokens resemble each other, and so do their labels. Shuffling would count each
    as fresh evidence, so a text takes another's labels whole, stretched to its own length.
    """
    starts = np.flatnonzero(np.diff(texts, prepend=-1))
    lengths, count = np.diff(starts, append=len(texts)), len(design.labelings) - 1
    text = np.repeat(np.arange(len(starts)), lengths)
    along = (np.arange(len(texts)) - starts[text] + 0.5) / lengths[text]
    families = np.zeros(len(texts)) if design.families is None else design.families
    strata = pd.MultiIndex.from_arrays([design.levels, families])[starts].factorize()[0]
    donors = permute(np.arange(len(starts)), design.groups[starts], strata, count=count, seed=seed)

    def relabelled(turns: np.ndarray) -> Design:
        labelings = np.empty_like(design.labelings)
        for labeling, donor, turn in zip(labelings, donors, turns, strict=True):
            places = (along + turn[text]) % 1 * lengths[donor[text]]
            labeling[:] = design.labelings[0, starts[donor[text]] + places.astype(int)]
        return replace(design, labelings=labelings)

    turns = np.zeros(donors.shape)
    if not (traded := relabelled(turns)).too_alike():
        return traded
    # Position decides the label, so trading changes nothing. Each text's are turned round too.
    turns[1:] = np.random.default_rng(seed).random((count, len(starts)))
    return relabelled(turns)


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as its text."""
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    except ValueError:
        return cell
