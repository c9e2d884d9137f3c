"""Attention from one named span of each prompt to another."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from mechkit.data import Prompt
from mechkit.messages import MechkitError
from mechkit.stats import mean_interval

LAST = "last"


class SpanAttention:
    """For each prompt and head: the mean over the query's tokens of the sum over the key's."""

    def __init__(
        self, prompts: Sequence[Prompt], spans: Sequence[str], layers: int, heads: int
    ) -> None:
        if LAST in spans:
            raise MechkitError(f'"{LAST}" names the last token. Rename that column.')
        self._prompts, self._names = prompts, [*spans, LAST] if spans else []
        self._values = np.zeros((len(prompts), layers, heads, *[len(self._names)] * 2), np.float32)

    def add(self, row: int, layers: slice, start: int, patterns: np.ndarray) -> None:
        """`patterns` is `[layer, head, query, key]`, for the queries from `start` on."""
        prompt = self._prompts[row]
        inside = np.zeros((len(self._names), len(prompt.tokens)), np.float32)
        for mask, name in zip(inside, self._names, strict=True):
            mask[list(prompt.positions(name if name == LAST else f"all:{name}"))] = 1
        queries = (inside / inside.sum(1, keepdims=True))[:, start : start + patterns.shape[2]]
        self._values[row, layers] += queries @ patterns @ inside.T

    def table(self, heads: pd.DataFrame, groups: np.ndarray, seed: int) -> pd.DataFrame:
        """A row for each of `heads`, query and key. A key that no query can see has none."""
        parts = []
        for (i, query), (j, key) in product(enumerate(self._names), repeat=2):
            if (values := self._values[..., i, j].reshape(len(groups), -1).astype(float)).any():
                low, high = np.clip(mean_interval(values, groups, seed=seed), 0, 1)
                found = {"attention": values.mean(0), "low": low, "high": high}
                parts.append(heads.assign(query=query, key=key, **found))
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
