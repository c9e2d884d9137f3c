"""The mean difference of two models' activations, and how much of their KL it accounts for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechkit.data.corpus import Window
from mechkit.diffing.predictions import divergences, finals, fresh
from mechkit.hooks import HookedModel
from mechkit.hooks.request import Activation, Request, Shift, Write
from mechkit.hooks.variants import scrambled
from mechkit.messages import MechkitError
from mechkit.runtime.progress import progress
from mechkit.stats import Check, Estimate, Judged, Verdict, sign_flip
from mechkit.stats.bootstrap import UNMEASURED, ratio_interval
from mechkit.stats.groups import group_sums
from mechkit.stats.verdicts import too_few_groups

FEWEST_SHAMS = 19
NO_CHANGE = 1e-6  # nats a token, which rounding alone can give


@dataclass(frozen=True)
class Restoration(Judged):
    """Each held-out text's KL `before` the direction is added to the base, and `after`.

    `shams` has the share that each shuffled change's own direction restores of its own KL.
    """

    before: np.ndarray = field(default_factory=lambda: np.zeros(0))
    after: np.ndarray = field(default_factory=lambda: np.zeros(0))
    shams: tuple[float, ...] = ()
    untestable: str = ""
    seed: int = 0

    @property
    def share(self) -> Estimate:
        """Of the KL, with its interval over texts."""
        if not self.before.sum():
            return UNMEASURED
        gained = self.before - self.after
        low, high = ratio_interval(gained, self.before, seed=self.seed)
        return Estimate(float(gained.sum() / self.before.sum()), float(low), float(high))

    @property
    def verdict(self) -> Verdict:
        if self.untestable:
            return Verdict.not_testable(self.untestable)
        if too_few_groups(count := len(self.before)):
            return Verdict.too_few(count)
        p = sign_flip(self.before - self.after, range(count), alternative="greater", seed=self.seed)
        text = (
            f"The mean difference restores {self.share:.0%} of the KL on {count:,} held-out texts."
        )
        restores = Check.positive("restores", p, count, yes=text, no=text)
        if not self.shams:
            return Verdict((restores, Check("shams", "not_run", "No shuffled change was tried.")))
        if max(self.shams) >= self.share.value:
            no = (
                "A shuffled change's own mean restores as much of its own KL "
                f"({max(self.shams):.0%})."
            )
            return Verdict((restores, Check("shams", "failed", no)))
        yes = (
            f"That of {len(self.shams)} shuffled changes restores at most {max(self.shams):.0%} "
            "of their own."
        )
        return Verdict(
            (restores, Check.against_null("shams", self.share.value, self.shams, yes=yes, no=yes))
        )


@dataclass(frozen=True, eq=False)
class MeanDifference:
    """It is fitted on the windows `tune`, and judged at `layer` on `test`."""

    base: HookedModel
    tune: Sequence[Window]
    test: Sequence[Window]
    groups: np.ndarray  # of each window of `test`
    layer: int

    def of(self, changed: HookedModel) -> Float[Tensor, "layer width"]:
        """Changed minus base. A text's first token is left out, since its norm dwarfs the rest."""
        return self._mean(changed) - self._base_mean

    def judged(self, tuned: HookedModel, vector: Tensor, shams: int, seed: int) -> Restoration:
        """Shams stop at the first that does as well, since one is enough to fail."""
        if not self.test:
            return Restoration(seed=seed)
        before, after = self._divergences(tuned, vector)
        if before.sum() <= NO_CHANGE * sum(len(fresh(window)) for window in self.test):
            return Restoration(untestable="The models do not differ on the held-out texts.")
        share, shares = 1 - after.sum() / before.sum(), list[float]()
        with progress("Shuffled changes", shams) as advance:
            for sham_seed in np.random.SeedSequence(seed).generate_state(shams).tolist():
                if share <= max(shares, default=0) or too_few_groups(len(before)):
                    break
                try:
                    sham = scrambled(tuned, self.base, sham_seed)
                except MechkitError as error:
                    return Restoration(before, after, untestable=str(error).partition(" Give ")[0])
                was, left = self._divergences(sham, self.of(sham)[self.layer])
                shares.append(float(1 - left.sum() / was.sum()) if was.sum() else 1.0)
                advance(1)
        return Restoration(before, after, tuple(shares), seed=seed)

    def _divergences(self, changed: HookedModel, vector: Tensor) -> np.ndarray:
        """`[2, text]`: from the base, and from the base with the vector added."""
        shift = Shift(vector)
        writes = [
            (Write("resid_post", self.layer, tuple(range(1, len(w.tokens))), shift),)
            for w in self.test
        ]
        runs = [self._base_finals, finals(self.base, self.test, writes)]
        by_token = divergences(changed, finals(changed, self.test), self.base, runs)
        return group_sums(by_token.T, np.repeat(self.groups, [len(fresh(w)) for w in self.test])).T

    @cached_property
    def _base_finals(self) -> Tensor:
        return finals(self.base, self.test)

    @cached_property
    def _base_mean(self) -> Tensor:
        return self._mean(self.base)

    def _mean(self, model: HookedModel) -> Tensor:
        counted = [tuple(filter(None, fresh(window))) for window in self.tune]
        layers = tuple(range(model.n_layers))
        requests = (
            Request(window.tokens, reads=(Activation("resid_post", layers, at, mean=True),))
            for window, at in zip(self.tune, counted, strict=True)
        )
        means = torch.stack([x[:, 0] for (x,) in model.run(requests)])
        sizes = torch.tensor(list(map(len, counted)), device="cpu")
        return torch.tensordot(sizes / sizes.sum(), means, 1)
