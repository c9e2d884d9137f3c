"""Choosing an intervention and judging it, as pure functions of margins. No model is needed."""

from dataclasses import dataclass

import numpy as np

from mechkit.stats import LEVEL, rank_p, sign_flip

PLACEBOS = 39  # with fewer, one lucky placebo would be enough to keep p above 0.05


def net_corrections(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Corrected minus disrupted, from the margins `before[row]` and `after[..., row]`."""
    return (after > 0).sum(axis=-1) - (before > 0).sum()


def choose(
    before: np.ndarray, after: np.ndarray, *, top1_before: np.ndarray, top1_after: np.ndarray
) -> int | None:
    """The row of `after[candidate, row]` with most net corrections, of those that keep top-1.

    A tie goes to the larger mean margin. None means that every candidate lowers top-1 accuracy.
    """
    harmless = np.flatnonzero(top1_after.sum(axis=-1) >= top1_before.sum())
    nets = net_corrections(before, after)
    return max(map(int, harmless), key=lambda i: (nets[i], after[i].mean()), default=None)


def fit_offset(margins: np.ndarray, signs: np.ndarray) -> float:
    """The constant that, added to s = sign * margin, makes the most rows right.

    A row's sign is +1 where its answer is the first of the two shared answers, and otherwise -1.
    """
    s = margins * signs
    values = np.unique(s)
    beyond = np.ptp(values) + 1
    cuts = np.r_[values[0] - beyond, (values[:-1] + values[1:]) / 2, values[-1] + beyond]
    first, second = np.sort(s[signs > 0]), np.sort(s[signs < 0])
    right = np.searchsorted(second, cuts) - np.searchsorted(first, cuts)
    best = cuts[right == right.max()]
    return -float(best[len(best) // 2])


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """An intervention's net corrections, and the three tests that they must pass."""

    net: int
    p: float  # that the net corrections are positive, by sign flips of whole groups
    placebo_nets: np.ndarray
    p_placebo: float  # their rank among the placebos
    offset_net: int | None  # None where the items do not share their answers
    p_offset: float | None  # that they exceed a constant offset's, by sign flips
    level: float

    @property
    def checks(self) -> dict[str, tuple[bool, str]]:
        """For `effect`, `placebos` and `offset`: whether it passed, and a clause that says so."""
        typical, best = self.placebo_nets.mean(), self.placebo_nets.max()
        tests = {
            "effect": (self.p, "exceed zero", ""),
            "placebos": (
                self.p_placebo,
                f"beat {len(self.placebo_nets)} placebos",
                f"mean {typical:+.1f}, best {best:+d}; ",
            ),
        }
        if self.p_offset is not None:
            tests["offset"] = (self.p_offset, "beat a constant offset", f"{self.offset_net:+d}; ")
        return {
            name: (p <= self.level, f"{'do not ' * (p > self.level)}{claim} ({detail}p = {p:.2g})")
            for name, (p, claim, detail) in tests.items()
        }

    @property
    def supported(self) -> bool:
        """Whether every check passed."""
        return all(passed for passed, _ in self.checks.values())

    @property
    def reason(self) -> str:
        """The net corrections, and a sentence for each check."""
        checks = (f"They {clause}." for _, clause in self.checks.values())
        return " ".join([f"Net corrections are {self.net:+d}.", *checks])


def judge(
    before: np.ndarray,
    after: np.ndarray,
    placebos: np.ndarray,
    groups: np.ndarray,
    *,
    offset: np.ndarray | None = None,
    level: float = LEVEL,
    seed: int = 0,
) -> Evidence:
    """Test the margins `after[row]` against `before[row]` and `placebos[placebo, row]`.

    `offset[row]` is what a constant offset adds to each margin: the signs times `fit_offset`.
    """

    def beats(rival: np.ndarray) -> float:
        gains = (after > 0).astype(int) - (rival > 0)
        return sign_flip(gains, groups, alternative="greater", seed=seed)

    net, placebo_nets = int(net_corrections(before, after)), net_corrections(before, placebos)
    return Evidence(
        net=net,
        p=beats(before),
        placebo_nets=placebo_nets,
        p_placebo=rank_p(net, placebo_nets),
        offset_net=None if offset is None else int(net_corrections(before, before + offset)),
        p_offset=None if offset is None else beats(before + offset),
        level=level,
    )
