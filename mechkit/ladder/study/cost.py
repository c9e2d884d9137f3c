"""About how much work a study asks of its model. Tokens that prompts share are counted once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mechkit.data import Prompt, shared_start
from mechkit.ladder.study.plan import Plan
from mechkit.steering.evidence import PLACEBOS
from mechkit.steering.intervention import runs_needed


@dataclass(frozen=True)
class Work:
    """Tokens through every block, and positions through the unembedding."""

    tokens: float = 0
    reads: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.reads + other.reads)


def work_of(prompts: Iterable[Prompt], *, answered: bool = True) -> Work:
    """One pass over these prompts and their answers."""
    runs, reads = set(), 0
    for prompt in prompts:
        answers = prompt.answers if answered else ()
        runs |= {prompt.tokens + answer[:-1] for answer in answers} or {prompt.tokens}
        reads += _read(prompt) if answers else 0
    distinct = (len(b) - len(shared_start([a, b])) for a, b in pairwise([(), *sorted(runs)]))
    return Work(sum(distinct), reads)


def work_of_study(plan: Plan, n_layers: int) -> dict[str, Work]:
    """The work of each part of a study, were nothing saved yet and every rung testable."""
    study, items, edit = plan.loaded.study, plan.target, plan.loaded.study.intervention
    prompts = {name: [p for own in sets for p in own.prompts] for name, sets in plan.items.items()}
    unedited = sum((work_of(own, answered=False) for own in prompts.values()), Work())
    above = 1 - (np.mean(plan.edit_layers) + 1) / n_layers

    def edited(some: Sequence[Prompt], times: float) -> Work:
        reads = times * sum(map(_read, some))
        return work_of(some) + Work(above * reads, reads)

    work = {"scores": sum(map(work_of, prompts.values()), Work())}
    if plan.audited.any():
        rounds = 1 + study.audit.repeats * (study.audit.repeats > 1)
        written = rounds * len(prompts) * plan.audited.sum() * study.audit.max_new_tokens
        swaps = sum((work_of(own.prompts) for own in plan.swapped.values()), Work())
        asked = rounds * plan.audited.mean() * unedited.tokens
        work["audit"] = swaps + Work(asked + written, written)
    if {3, 4, 5} & set(study.rungs):
        positions = set(plan.positions[study.target])
        generated = bool(positions & {"first_generated", "response_mean"})
        passes = 1 + generated + (generated and "decision" in positions)
        work["activations"] = Work(passes * unedited.tokens)
    if 5 in study.rungs:
        probes, rivals = 1 + items.shared_answers, len(study.named("control")) or 1
        kinds = {
            "steer_condition": rivals * len(edit.strengths),
            "steer_probe": probes * len(edit.strengths),
            "ablate": rivals + probes,
            "patch": len(study.conditions) - 1,
        }
        tried = len(plan.edit_layers) * sum(kinds[kind] for kind in edit.candidates)
        choosing, judging = runs_needed(tried, plan.tune, edit.placebos)
        tune, test = (items.subset(half).prompts for half in (plan.tune, ~plan.tune))
        work["intervention"] = edited(tune, choosing / len(tune)) + edited(
            test, judging / len(test)
        )
        work["link"] = edited(test, (1 + PLACEBOS) * (3 in study.rungs))
    if plan.batteries:
        work["batteries"] = sum((edited(own.prompts, 1) for own in plan.batteries.values()), Work())
    return work


def _read(prompt: Prompt) -> int:
    return len({answer[:length] for answer in prompt.answers for length in range(len(answer))})
