"""Judging an intervention, as a pure function of margins. No model is needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mechkit.stats import LEVEL, rank_p, sign_flip
from mechkit.stats.significance import beyond_p, is_borderline

PLACEBOS = 39  # with fewer, one lucky placebo would be enough to keep p above 0.05
FEWEST_PLACEBOS = 19  # allowed where each is a whole search; the edit must then beat them all


# What an edit may be expected to do, and what is then counted.
COUNTED = {"corrects": "corrections", "disrupts": "disruptions"}


def aimed(margins: np.ndarray, expect: str) -> np.ndarray:
    """Margins that are positive where an item is as the edit is expected to leave it."""
    if expect == "corrects":
        return margins
    return np.where(margins == 0, np.finfo(np.float32).tiny, -margins)  # 0 is a failure


def net_corrections(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Corrected minus disrupted, from the margins `before[row]` and `after[..., row]`."""
    return (after > 0).sum(axis=-1) - (before > 0).sum()


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """An intervention's net corrections, and the tests that they must pass.

    Where the edit is expected to disrupt, every `net` counts disrupted minus corrected.
    """

    net: int
    p: float  # that the net corrections are positive, by sign flips of whole groups
    placebo_nets: np.ndarray
    p_placebo: float  # their rank among the placebos
    offset_net: int | None  # None where the items do not share their answers
    p_offset: float | None  # that they exceed those of a constant for each answer, by sign flips
    level: float
    expect: str = "corrects"
    parts: dict[str, "Evidence"] = field(default_factory=dict)  # subsets that must each pass

    @property
    def checks(self) -> dict[str, tuple[bool, str]]:
        """For `effect`, `placebos`, `offset` and `parts`: whether it passed, and a clause."""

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
        if failed := [name for name, part in self.parts.items() if not part.supported]:
            checks["parts"] = False, f"do not pass those tests for {', or for '.join(failed)}"
        elif self.parts:
            checks["parts"] = True, f"pass those tests in each of {len(self.parts)} parts alone"
        return checks

    @property
    def supported(self) -> bool:
        """Whether every check passed."""
        return all(passed for passed, _ in self.checks.values())

    @property
    def borderline(self) -> bool:
        """Whether the check that decides is so close that another seed may reverse the verdict."""
        ps = (
            max(own.p, beyond_p(own.net, own.placebo_nets), own.p_offset or 0)
            for own in (self, *self.parts.values())
        )
        return is_borderline(max(ps))

    @property
    def reason(self) -> str:
        """The net corrections, and a sentence for each check."""
        checks = (f"They {clause}." for _, clause in self.checks.values())
        return " ".join([f"Net {COUNTED[self.expect]} are {self.net:+d}.", *checks])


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
    expect: str = "corrects",
    parts: Mapping[str, np.ndarray] | None = None,
    level: float = LEVEL,
    seed: int = 0,
) -> Evidence:
    """Test the margins `after[row]` against `before[row]` and `placebos[placebo, row]`.

    `offset[..., row]` is what a constant for each answer adds to the margins. Each must be beaten.
    `parts` marks subsets of the rows, in each of which the edit must pass too.
    """
    shifted = None if offset is None else aimed(before + np.atleast_2d(offset), expect)
    before, after, placebos = (aimed(margins, expect) for margins in (before, after, placebos))

    def beats(rival: np.ndarray) -> float:
        gains = (after > 0).astype(int) - (rival > 0)
        return sign_flip(gains, groups, alternative="greater", seed=seed)

    net, placebo_nets = int(net_corrections(before, after)), net_corrections(before, placebos)
    each = {
        name: judge(before[on], after[on], placebos[:, on], groups[on], level=level, seed=seed)
        for name, on in (parts or {}).items()
    }
    return Evidence(
        net=net,
        p=beats(before),
        placebo_nets=placebo_nets,
        p_placebo=rank_p(net, placebo_nets),
        offset_net=None if shifted is None else int(net_corrections(before, shifted).max()),
        p_offset=None if shifted is None else max(map(beats, shifted)),
        level=level,
        expect=expect,
        parts={name: replace(part, expect=expect) for name, part in each.items()},
    )
