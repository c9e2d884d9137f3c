"""Whether a lens shows a token more than it shows others like it.

Over hundreds of layers and positions, nearly any common word ranks high somewhere. So a token's
best rank is set against the best ranks of tokens of its form and frequency, in the same search.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mechkit.data import Prompter
from mechkit.data.neutral import neutral_sentences
from mechkit.data.spelling import Speller
from mechkit.messages import MechkitError
from mechkit.stats import LEVEL, holm, rank_p

if TYPE_CHECKING:
    from torch import Tensor

    from mechkit.hooks import HookedModel

MATCHED = 499  # tokens for each, and at most a fifth of the vocabulary
SENTENCES = 12  # of neutral text, on which frequency is measured


class Presence:
    """Keeps the best rank, in each row, of the tokens `ids` and of those matched to them."""

    def __init__(self, model: "HookedModel", ids: Sequence[int], rows: int) -> None:
        spell, self.ids = Speller(model.tokenizer), list(dict.fromkeys(ids))
        self.texts = [spell([token])[0] for token in self.ids]
        frequency = _frequencies(model) if self.ids else np.zeros(0)
        self._sets = np.array([[t, *_matched(t, frequency, spell)] for t in self.ids], dtype=int)
        if len(self.ids) > (most := int(LEVEL * self._sets.shape[-1] + 1e-9)) and self.ids:
            raise MechkitError(
                f"Among {len(self.ids)} tokens none could pass the corrected test of presence. "
                f"Name at most {most}."
            )
        self._best = np.full((rows, *self._sets.shape), np.iinfo(int).max)

    def see(self, logits: "Tensor", rows: np.ndarray) -> "Tensor":
        """The ranks `[vector, token]` of `ids`, from 1, in vectors of these rows."""
        import torch

        if not self.ids:
            return logits[:, :0].long()
        values, order = logits[:, self._sets.ravel()].sort()
        # Cheaper than sorting the vocabulary: count how many logits lie between two of these.
        passed = torch.searchsorted(values, logits.contiguous())
        counts = passed.new_zeros(len(logits), values.shape[1] + 1).scatter_add_(
            1, passed, torch.ones_like(passed)
        )
        above = logits.shape[1] - counts.cumsum(1)[:, :-1]
        ranks = torch.empty_like(order).scatter_(1, order, above + 1).view(-1, *self._sets.shape)
        np.minimum.at(self._best, rows, ranks.numpy())
        return ranks[..., 0]

    def table(self, followed: pd.DataFrame, prompts: Sequence[set[int]]) -> pd.DataFrame:
        """Each row of `followed` where a token ranks best in its prompt, with the test of that."""
        if not self.ids:
            return pd.DataFrame()
        followed = followed.reset_index(drop=True)
        which = np.arange(len(followed)) % len(self.ids)
        best = followed.loc[followed.groupby([followed["row"], which])["rank"].idxmin()]
        rows = best["row"].unique()
        ranks = -np.moveaxis(self._best[rows], -1, 0)
        ps = rank_p(ranks[0], ranks[1:])
        return best.reset_index(drop=True).assign(
            p=ps.ravel(),
            present=np.concatenate([holm(own) <= LEVEL for own in ps]),
            in_prompt=[token in prompts[row] for row in rows for token in self.ids],
        )


def said(presence: pd.DataFrame) -> str:
    """A sentence for each token, of one prompt's rows of a table of presence."""
    return " ".join(
        f'"{row.text}" is {"" if row.present else "not shown to be "}present'
        f"{', and is in the prompt' if row.present and row.in_prompt else ''}: at best rank "
        f"{row.rank:,} in layer {row.layer}, p = {row.p:.2g}."
        for row in presence.itertuples()
    )


def _frequencies(model: "HookedModel") -> np.ndarray:
    """How common the model takes each token to be: its summed log-probability on everyday text."""
    from mechkit.hooks.request import Distribution, Request

    prompter = Prompter(model.tokenizer)
    texts = (prompter.encode(text).tokens for text in neutral_sentences()[:SENTENCES])
    requests = (Request(text, reads=(Distribution(tuple(range(len(text)))),)) for text in texts)
    total: Any = sum(log_probs.sum(0) for (log_probs,) in model.run(requests))
    return total.numpy()[: len(model.tokenizer)]


def _matched(token: int, frequency: np.ndarray, spell: Speller) -> np.ndarray:
    """The nearest in frequency that have its form, and others only where those are too few."""

    def form(one: int) -> tuple[bool, ...]:
        text = spell([one])[0]
        return (
            text[:1] == " ",
            text.strip().isalpha(),
            text.strip()[:1].isupper(),
            text.strip().isdigit(),
        )

    count, own = min(MATCHED, len(frequency) // 5), form(token)
    near = np.argsort(abs(frequency - frequency[token]), kind="stable")[: 10 * count + 1]
    near = near[near != token]
    return near[np.argsort([form(int(other)) != own for other in near], kind="stable")[:count]]
