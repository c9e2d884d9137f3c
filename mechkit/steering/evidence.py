"""Judging an intervention, as a pure function of margins. No model is needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mechkit.stats import LEVEL, Check, Judged, Verdict, rank_p, sign_flip
from mechkit.stats.verdicts import FEWEST_GROUPS, too_few_groups

PLACEBOS = 39  # with fewer, one lucky placebo would be enough to keep p above 0.05
FEWEST_PLACEBOS = 19  # allowed where each is a whole search; the edit must then beat them all
SOFT_MARGIN = 5.0  # nats, past which a larger margin counts for little in breaking a tie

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
class Evidence(Judged):
    """An intervention's net corrections, and the tests that they must pass.

    Where the edit is expected to disrupt, every `net` counts disrupted minus corrected.
    """

    net: int
    p: float  # that the net corrections are positive, by sign flips of whole groups
    placebo_nets: np.ndarray
    p_placebo: float  # their rank among the placebos
    offset_net: int | None  # None where the items do not share their answers
    p_offset: float | None  # that they exceed those of a constant for each answer, by sign flips
    level: float = LEVEL
    expect: str = "corrects"
    parts: dict[str, "Evidence"] = field(default_factory=dict)  # subsets that must each pass
    groups: int = FEWEST_GROUPS  # of the judged items
    tie_breaks: np.ndarray | None = None  # under a half each: the edit's, then the placebos'
    held_out: bool = True  # False where the edit was fitted on every one of them

    @property
    def verdict(self) -> Verdict:
        if not self.held_out:
            return Verdict.not_testable(
                "The edit was fitted on every one of these groups, so they flatter it. Judge it on "
                "other items or, if these are others, give their groups other names."
            )
        if too_few_groups(self.groups):
            return Verdict.too_few(self.groups)

        def exceeds(name: str, p: float, claim: str, lead: str = "", detail: str = "") -> Check:
            said = f"{claim} ({detail}p = {p:.2g})."
            return Check.positive(
                name, p, self.groups, yes=f"{lead}They {said}", no=f"{lead}They do not {said}"
            )

        rank = f"They {against_placebos(self.net, self.placebo_nets, tie_breaks=self.tie_breaks)}."
        checks = [
            exceeds(
                "effect", self.p, "exceed zero", f"Net {COUNTED[self.expect]} are {self.net:+d}. "
            ),
            Check.against_null(
                "placebos",
                *_ranked(self.net, self.placebo_nets, self.tie_breaks),
                yes=rank,
                no=rank,
            ),
        ]
        if self.p_offset is not None:
            detail = f"{self.offset_net:+d}; "
            checks.append(exceeds("offset", self.p_offset, "beat a constant offset", "", detail))
        if self.parts:
            each = Verdict(tuple(part.verdict.as_check(name) for name, part in self.parts.items()))
            text = f"They pass those tests in each of {len(self.parts)} parts alone."
            if failed := [check.name for check in each.checks if not check.passed]:
                text = f"They do not pass those tests for {', or for '.join(failed)}."
            checks.append(each.as_check("parts", text))
        return Verdict(tuple(checks))


def looks(placebos: int) -> list[int]:
    """After how many placebos the test asks whether it is lost."""
    return [n * _losing(placebos) for n in (1, 2) if n * _losing(placebos) < placebos] + [placebos]


def is_lost(so_far: Evidence, placebos: int) -> bool:
    """Whether so many do as well that p would be over 0.2 however the rest of `placebos` came out.

    That is Besag and Clifford's (1991) rule. It changes no verdict, and so keeps the test's level.
    """
    return round(so_far.p_placebo * (1 + len(so_far.placebo_nets))) - 1 >= _losing(placebos)


def _losing(placebos: int) -> int:
    return max(8, placebos // 5 + 1)


def _ranked(
    net: int, placebos: np.ndarray, tie_breaks: np.ndarray | None
) -> tuple[float, np.ndarray]:
    return (
        (net, placebos) if tie_breaks is None else (net + tie_breaks[0], placebos + tie_breaks[1:])
    )


def against_placebos(
    net: int, placebos: np.ndarray, what: str = "placebos", tie_breaks: np.ndarray | None = None
) -> str:
    """A clause, with a plural verb, that says how net corrections rank. A tie beats nothing."""
    ours, theirs = _ranked(net, placebos, tie_breaks)
    count, p = len(placebos), rank_p(ours, theirs)
    beaten, tied = int((theirs < ours).sum()), int((theirs == ours).sum())
    rank = f"beat all {count} {what}" if beaten == count else f"beat {beaten} of {count} {what}"
    if tied:
        rank += f" and tie with {tied}"
    if by_margins := int(((theirs < ours) & (placebos == net)).sum()):
        rank += f", {by_margins} of them only by their margins"
    if p > LEVEL:
        rank += ", which is too few"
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
    break_ties: bool = False,
    seed: int = 0,
) -> Evidence:
    """Test the margins `after[row]` against `before[row]` and `placebos[placebo, row]`.

    `offset[..., row]` is what a constant for each answer adds to the margins. Each must be beaten.
    `parts` marks subsets of the rows, in each of which the edit must pass too. With
    `break_ties`, of two that flip as many answers the one with the larger margins ranks higher.
    """
    shifted = None if offset is None else aimed(before + np.atleast_2d(offset), expect)
    before, after, placebos = (aimed(margins, expect) for margins in (before, after, placebos))

    def beats(rival: np.ndarray) -> float:
        gains = (after > 0).astype(int) - (rival > 0)
        return sign_flip(gains, groups, alternative="greater", seed=seed)

    net, placebo_nets = int(net_corrections(before, after)), net_corrections(before, placebos)
    softly = np.tanh(np.vstack([after, placebos]) / SOFT_MARGIN).mean(axis=1) / 3
    tie_breaks = softly if break_ties else None
    each = {
        name: judge(
            before[on], after[on], placebos[:, on], groups[on], break_ties=break_ties, seed=seed
        )
        for name, on in (parts or {}).items()
    }
    return Evidence(
        net=net,
        p=beats(before),
        placebo_nets=placebo_nets,
        p_placebo=rank_p(*_ranked(net, placebo_nets, tie_breaks)),
        tie_breaks=tie_breaks,
        offset_net=None if shifted is None else int(net_corrections(before, shifted).max()),
        p_offset=None if shifted is None else max(map(beats, shifted)),
        groups=len(set(groups)),
        expect=expect,
        parts={name: replace(part, expect=expect) for name, part in each.items()},
    )
