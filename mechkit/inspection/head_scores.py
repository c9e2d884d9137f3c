"""How far each head attends in one of a few known ways."""

from collections.abc import Sequence

import numpy as np

SCORES = {
    "previous": "on the previous token",
    "duplicate": "on earlier copies of the token",
    "induction": "on what followed those copies",
    "first": "on the first token",
    "entropy": "entropy",
}


def score_sums(patterns: np.ndarray, tokens: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For one prompt, each score's sum over queries `[layer, head, score]`, and their counts.

    The first token has nothing else to attend to, and is no query. Only a token that has occurred
    before is one for `duplicate` and `induction`.
    """
    ids, length = np.asarray(tokens), len(tokens)
    copies = np.tril(ids[:, None] == ids, -1)
    first = (np.arange(length)[:, None] > 0) & (np.arange(length) == 0)
    masks = np.stack([np.eye(length, k=-1, dtype=bool), copies, np.roll(copies, 1, axis=1), first])
    sums = np.stack([patterns[..., mask].sum(-1, dtype=float) for mask in masks], axis=-1)
    later = patterns[..., 1:, :]
    entropy = -(later * np.log(later, where=later > 0, out=np.zeros_like(later))).sum((-2, -1))
    counts = [*masks.any(axis=2).sum(axis=1), length - 1]
    return np.concatenate([sums, entropy[..., None]], axis=-1), np.array(counts)
