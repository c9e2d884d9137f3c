"""The rival that any edit has: a prompt that asks for the same thing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mechkit.behavior.items import Items
from mechkit.data import text_or_file
from mechkit.data.task import Task
from mechkit.messages import MechkitError
from mechkit.stats import LEVEL, Check, Estimate, Judged, Verdict, sign_flip
from mechkit.stats.verdicts import too_few_groups

BaselineLike = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class PromptBaseline(Judged):
    """The mean score under the `prompt` and under the `edit`, on the same items.

    Its verdict is on the claim that the edit beats both the prompt and no edit.
    """

    prompt: Estimate
    edit: Estimate
    p_better: float
    p_worse: float
    groups: int
    p_effect: float = 0.0  # that the edit beats no edit, which a harmful prompt would not show

    @classmethod
    def of(
        cls,
        prompted: np.ndarray,
        edited: np.ndarray,
        plain: np.ndarray,
        groups: np.ndarray,
        seed: int,
        *,
        lower: bool = False,
    ) -> "PromptBaseline":
        """If `lower`, the edit is meant to lower the score."""
        known = ~np.isnan(prompted + edited.astype(float))
        prompted, edited, groups = prompted[known], edited[known], groups[known]
        gains = (edited.astype(float) - prompted) * (-1 if lower else 1)
        ps = (
            sign_flip(way * gains, groups, alternative="greater", seed=seed) if len(gains) else 1.0
            for way in (1, -1)
        )
        own = np.nan_to_num(edited.astype(float) - plain[known]) * (-1 if lower else 1)
        p_effect = sign_flip(own, groups, alternative="greater", seed=seed) if len(own) else 1.0
        prompt, edit = (
            Estimate.of_mean(values, groups, seed=seed) for values in (prompted, edited)
        )
        return cls(prompt, edit, next(ps), next(ps), len(set(groups)), p_effect)

    @property
    def verdict(self) -> Verdict:
        if too_few_groups(self.groups):
            return Verdict.too_few(self.groups)
        scores = f"{self.edit.value:.2f} against {self.prompt.value:.2f}"
        yes = f"The edit beats the prompt, with {scores} (p = {self.p_better:.2g})."
        no = f"The edit does not beat the prompt, with {scores} (p = {self.p_better:.2g})."
        if self.p_worse <= LEVEL:
            no = f"The prompt beats the edit, which has {scores} (p = {self.p_worse:.2g})."
        if self.p_better <= LEVEL < self.p_effect:
            no = (
                "The prompt scores less than the edit, but the edit does not beat no edit (p = "
                f"{self.p_effect:.2g})."
            )
        p = max(self.p_better, self.p_effect)
        return Verdict((Check.positive("baseline", p, self.groups, yes=yes, no=no),))


def prompted(items: Items, baseline: BaselineLike) -> Task:
    """The items' task with the baseline: after any system prompt of a chat, or else as a prefix."""
    chat = all(map(items.prompter.makes_chat_of, items.contents))
    given = (
        dict(baseline)
        if isinstance(baseline, Mapping)
        else {"system" if chat else "prefix": baseline}
    )
    texts = {place: text_or_file(text) or "" for place, text in given.items()}
    if not texts or set(texts) - {"system", "prefix"} or not all(map(str.strip, texts.values())):
        raise MechkitError('baseline is a text or its file; or {"system": ...} or {"prefix": ...}.')
    if "system" in texts and not chat:
        raise MechkitError(
            "A system prompt would make chats of these plain texts. Give chat=True, or a prefix."
        )
    if "system" in texts and items.prompter.system:
        texts["system"] = f"{items.prompter.system}\n\n{texts['system']}"
    if prefix := texts.get("prefix"):
        gap = "" if prefix[-1].isspace() else "\n"
        texts["prefix"] = prefix + gap + items.prompter.prefix
    return items.task.changed(**texts)
