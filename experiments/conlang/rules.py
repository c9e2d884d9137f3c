"""The rules, their wordings, and which wording each run gets."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from rapidfuzz.distance import Levenshtein

from mechkit import MechkitError

HERE = Path(__file__).parent
# The paper's inventory: letter pairs that English all but lacks.
BIGRAMS = tuple(
    re.findall(
        r"\w+",
        """VF PX ZD QT ZP QO DX HJ GV JW QC JY GJ QB PQ JG BZ MX QM MZ QF WJ
        ZQ XR ZK CX FX FV BX VW VJ MQ QV ZF QE YJ GX KX XG QD XJ SX VZ VX
        WV YQ BQ GQ VK ZJ XK QP HX FZ QH QJ JZ VQ KQ XD QX WX FQ XZ ZX""",
    )
)
LEAST_SHARE_OF_WORDS_CHANGED = 0.3


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One entry of rules.yaml, whose header explains the fields."""

    name: str
    wordings: Sequence[str]
    example: str
    scorer: str | None = None
    aim: str = "high"
    features: Sequence[str] = ()
    source: str | None = None


def load_rules(path: Path = HERE / "rules.yaml") -> dict[str, Rule]:
    """Read the rules by name, and refuse one whose wordings are near copies."""
    source = yaml.safe_load(path.read_text(encoding="utf-8"))
    rules = {}
    for name, entry in source["rules"].items():
        parts = [source["parts"][part] for part in entry.pop("parts")]
        templates = ["\n".join(pieces) for pieces in zip(*parts, strict=True)]
        # Checked before the inventory goes in, since every wording has to share that.
        _check_wordings_differ(name, templates)
        wordings = [t.format(bigrams=", ".join(BIGRAMS), vowels="A, E, I, O, U") for t in templates]
        rules[name] = Rule(name=name, wordings=wordings, **entry)
    return rules


def _check_wordings_differ(name: str, wordings: Sequence[str]) -> None:
    words = [re.findall(r"\w+", wording.casefold()) for wording in wordings]
    for (i, first), (j, second) in combinations(enumerate(words, 1), 2):
        if Levenshtein.normalized_distance(first, second) < LEAST_SHARE_OF_WORDS_CHANGED:
            raise MechkitError(
                f"Wordings {i} and {j} of {name} differ in under "
                f"{LEAST_SHARE_OF_WORDS_CHANGED:.0%} of their words. Rewrite one of them."
            )


def assign_wordings(rules: Iterable[Rule], *, repeats: int, seed: int) -> pd.DataFrame:
    """One row for each run of each rule. Wordings are dealt evenly, in an order set by the seed."""
    rows = []
    for rule in rules:
        # A stream for each rule, so that leaving one rule out does not move the others.
        rng = np.random.default_rng([seed, zlib.crc32(rule.name.encode())])
        dealt = rng.permutation(np.resize(rng.permutation(len(rule.wordings)), repeats))
        rows += [(rule.name, run, n + 1, rule.wordings[n]) for run, n in enumerate(dealt)]
    return pd.DataFrame(rows, columns=["rule", "run", "wording", "prompt"])
