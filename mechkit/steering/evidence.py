"""Judging an intervention, as a pure function of margins. No model is needed."""

from dataclasses import dataclass

import numpy as np

from mechkit.stats import LEVEL, rank_p, sign_flip
from mechkit.stats.significance import beyond_p, is_borderline

PLACEBOS = 39  # with fewer, one lucky placebo would be enough to keep p above 0.05
FEWEST_PLACEBOS = 19  # allowed where each is a whole search; the edit must then beat them all


def net_corrections(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Corrected minus disrupted, from the margins `before[row]` and `after[..., row]`."""
    return (after > 0).sum(axis=-1) - (before > 0).sum()


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """An intervention's net corrections, and the three tests that they must pass."""

    net: int
    p: float  # that the net corrections are positive, by sign flips of whole groups
    placebo_nets: np.ndarray
    p_placebo: float  # their rank among the placebos
    offset_net: int | None  # None where the items do not share their answers
    p_offset: float | None  # that they exceed those of a constant for each answer, by sign flips
    level: float

    @property
    def checks(self) -> dict[str, tuple[bool, str]]:
        """For `effect`, `placebos` and `offset`: whether it passed, and a clause that says so."""

        def check(p: float, claim: str, detail: str = "") -> tuple[bool, str]:
            return p <= self.level, f"{'do not ' * (p > self.level)}{claim} ({detail}p = {p:.2g})"

        checks = {
            "effect": check(self.p, "exceed zero"),
            "placebos": (
                self.p_placebo <= self.level,
                against_placebos(self.net, self.placebo_nets, self.level),
            ),
        }
        if self.p_offset is not None:
            detail = f"{self.offset_net:+d}; "
            checks["offset"] = check(self.p_offset, "beat a constant offset", detail)
        return checks

    @property
    def supported(self) -> bool:
        """Whether every check passed."""
        return all(passed for passed, _ in self.checks.values())

    @property
    def borderline(self) -> bool:
        """Whether the check that decides is so close that another seed may reverse the verdict."""
        return is_borderline(max(self.p, beyond_p(self.net, self.placebo_nets), self.p_offset or 0))

    @property
    def reason(self) -> str:
        """The net corrections, and a sentence for each check."""
        checks = (f"They {clause}." for _, clause in self.checks.values())
        return " ".join([f"Net corrections are {self.net:+d}.", *checks])


def against_placebos(
    net: int, placebos: np.ndarray, level: float = LEVEL, what: str = "placebos"
) -> str:
    """A clause, with a plural verb, that says how net corrections rank. A tie beats nothing."""
    count, p = len(placebos), rank_p(net, placebos)
    beaten, tied = int((placebos < net).sum()), int((placebos == net).sum())
    rank = f"beat all {count} {what}" if beaten == count else f"beat {beaten} of {count} {what}"
    rank += f" and tie with {tied}" * bool(tied) + ", which is too few" * (p > level)
    return f"{rank} (mean {placebos.mean():+.1f}, best {placebos.max():+d}; p = {p:.2g})"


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

    `offset[..., row]` is what a constant for each answer adds to the margins. Each must be beaten.
    """

    def beats(rival: np.ndarray) -> float:
        gains = (after > 0).astype(int) - (rival > 0)
        return sign_flip(gains, groups, alternative="greater", seed=seed)

    net, placebo_nets = int(net_corrections(before, after)), net_corrections(before, placebos)
    shifted = None if offset is None else before + np.atleast_2d(offset)
    return Evidence(
        net=net,
        p=beats(before),
        placebo_nets=placebo_nets,
        p_placebo=rank_p(net, placebo_nets),
        offset_net=None if shifted is None else int(net_corrections(before, shifted).max()),
        p_offset=None if shifted is None else max(map(beats, shifted)),
        level=level,
    )
